"""The delta rule's decoding kernel against its kernels for training, bit for bit."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine.worker.batch.packed import CacheView, Mode, PackedBatch
from engine.worker.kernels.specs import DeltaRuleSpec, Norm
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.triton.delta_rule import ChunkedDeltaRule
from tests.worker.harness import needs_gpu
from tests.worker.kernels.interpreter import ON_GPU

DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)

# Each pass has this many rows of two sequences. Short spans start a sequence, lie in either half of a chunk, fill a
# first and a later chunk, and follow or precede a scan. The first pass has nothing to scan.
PASSES = [
    (Mode.PREFILL, [3, 1]),
    (Mode.PREFILL, [13, 58]),
    (Mode.DECODE, [1, 5]),
    (Mode.DECODE, [15, 1]),
    (Mode.PREFILL, [2, 33]),
    (Mode.DECODE, [1, 2]),
]


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def run(spec, mode, inputs, firsts, states=None):
    projected = torch.cat(inputs)
    cache = None if states is None else CacheView([], None, None, None, list(states), [])
    tokens = torch.zeros(len(projected), device=DEVICE)
    batch = PackedBatch(mode, tokens, np.array([len(each) for each in inputs]), firsts, [], cache)
    tables = FreshTables(SimpleNamespace(upload=lambda values: torch.from_numpy(values).to(DEVICE)))
    return ChunkedDeltaRule(batch, len(projected), spec, tables).forward(projected, spec).split(batch.lengths.tolist())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("key_heads", "value_heads", "size"),
    [(1, 2, 16), *(pytest.param(16, heads, 128, marks=[pytest.mark.gpu, needs_gpu]) for heads in (32, 48))],
)
def test_spans_of_any_length_decode_to_the_bits_of_one_scan(key_heads, value_heads, size):
    torch.manual_seed(0)
    spec = DeltaRuleSpec(
        index=0,
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=size,
        value_size=size,
        conv_weight=random((2 * key_heads + value_heads) * size, 1, 4),
        a_log=random(value_heads) - 3,
        dt_bias=random(value_heads),
        norm=Norm(random(size), 1e-6),
    )
    inputs = [random(length, spec.ring_shape[1] + spec.value_width) for length in sum(np.array(n) for _, n in PASSES)]
    firsts = np.zeros(len(inputs), np.int64)
    expected = run(spec, Mode.SCORE, inputs, firsts)
    states = torch.full((len(inputs), 1, spec.state_floats), -1, dtype=torch.int32, device=DEVICE).view(torch.float32)

    for mode, lengths in PASSES:
        spans = list(map(slice, firsts, firsts + lengths))
        found = run(spec, mode, [each[span] for each, span in zip(inputs, spans, strict=True)], firsts, states)
        for own, whole, span in zip(found, expected, spans, strict=True):
            assert torch.equal(own, whole[span]), span
        firsts = firsts + lengths
