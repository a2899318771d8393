"""Sparse attention's kernels on a sequence far past the budget: against plain torch, and bit for bit."""

import numpy as np
import pytest
import torch
import triton.language as tl

from engine.worker.batch.packed import PAGE_TOKENS, CacheView, LayerCache, Mode, PackedBatch, Segment
from engine.worker.device import Device
from engine.worker.kernels.interface import Mixers
from engine.worker.kernels.look_back import ring_floats
from engine.worker.kernels.specs import AttentionSpec, IndexerSpec, KvFormat, Norm, Ring, Rotation
from engine.worker.kernels.tables import FreshTables, StaticTables
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.kernels.triton import indexer, query_tiles
from engine.worker.kernels.triton.kernels import TritonKernels
from tests.worker.harness import launch_for
from tests.worker.kernels.interpreter import ON_GPU

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# A GPU gets the published sizes. With one head, half of the scores tie at 0.
LENGTH, BUDGET_BLOCKS, HEADS, SIZE = (5003, 512, 4, 256) if ON_GPU else (151, 26, 1, 16)
PAGES = LENGTH // PAGE_TOKENS + 1


class Layer:
    def __init__(self, device):
        self.device, options = device, {"device": device.where, "dtype": device.dtype}
        self.kernels = TritonKernels(device, 8, exact=False)
        torch.manual_seed(0)
        norms = [Norm(torch.randn(SIZE, **options) / 4, 1e-6, 1.0) for _ in range(2)]
        ring = Ring(SIZE + 8, torch.float32, 3)
        self.indexer = IndexerSpec(0, HEADS, SIZE, BUDGET_BLOCKS, *norms, device.dtype, ring)
        self.spec = AttentionSpec(0, 8, 1, SIZE, SIZE**-0.5, KvFormat(device.dtype), gated=True, indexer=self.indexer)
        self.qkv = torch.randn(LENGTH, 18 * SIZE, **options)
        self.projected = torch.randn(LENGTH, (HEADS + 1) * SIZE, device=device.where)
        self.angles = torch.randn(LENGTH, 4, device=device.where)
        keys_and_values = torch.full((2, PAGES, PAGE_TOKENS, 1, SIZE), torch.nan, **options)
        self.cache = LayerCache(
            *keys_and_values, 0, self.spec.window, torch.full((PAGES, 4, SIZE), torch.nan, **options)
        )
        self.state = torch.full((ring_floats(ring),), torch.nan, device=device.where)

    def run(self, spans, mode, qkv=None, tables=FreshTables, shared=0, in_torch=False, selection=None):
        """Returns the attention's output and its selection."""
        firsts, lengths = np.array(spans).T
        rows = self.device.upload(np.concatenate([np.arange(first, first + length) for first, length in spans]))
        view, starts = None, np.zeros_like(firsts)
        if mode in (Mode.PREFILL, Mode.DECODE):
            states = [self.state] if len(spans) == 1 else [self.state.clone() for _ in spans]
            view = CacheView([self.cache], np.arange(PAGES)[None], starts, starts + shared, states, [])
        batch = PackedBatch(mode, rows, lengths, firsts, [Segment(0, len(rows), None)], view)
        kernels, written = TorchKernels(self.device) if in_torch else self.kernels, tables(self.device)
        context = kernels.context(batch, len(rows), Mixers([self.spec], None, {self.indexer.ring: 0}), written)
        if written.is_static:
            written.flush()
        rotation = Rotation(self.angles[rows].cos(), self.angles[rows].sin())
        if selection is None:
            selection = context.look_back.select_blocks(self.projected[rows], self.indexer, rotation)
        with torch.set_grad_enabled(mode is Mode.TRAIN):
            out = context.attention(self.qkv[rows] if qkv is None else qkv, self.spec, rotation, False, selection)
        return out, selection


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            # A row's scores then take several steps of each loop, and the batch several rounds.
            for name, value in {"_COMPARED": 32, "_SCORED": 16}.items():
                patch.setattr(indexer, name, tl.constexpr(value))
            patch.setattr(indexer, "_BUSY_PROGRAMS", 2)
        patch.setattr(indexer, "_ROUND_SCORES", 1 << 20 if ON_GPU else 1 << 10)
        patch.setattr(query_tiles, "_FEWEST_SAVED_TOKENS", 1)
        layer = Layer(Device(launch_for("", tmp_path_factory.mktemp("device"), device="auto").settings))
        layer.leaf = layer.qkv.clone().requires_grad_()
        layer.trained, layer.selection = layer.run([(0, LENGTH)], Mode.TRAIN, layer.leaf)
        yield layer


def selected_blocks(words):
    """Returns bool [rows, blocks], without the blocks that lie after each row."""
    bits = (words[:, :, None] >> torch.arange(32, device=words.device) & 1).flatten(1).bool()
    blocks, rows = (torch.arange(size, device=words.device) for size in bits.T.shape)
    return bits & (blocks <= rows[:, None] // 4)


def test_each_row_selects_the_blocks_that_torch_selects(layer):
    found = selected_blocks(layer.selection)
    indices = layer.run([(0, LENGTH)], Mode.SCORE, in_torch=True)[1]
    expected = torch.zeros_like(found).scatter(1, indices, True) & selected_blocks(torch.full_like(layer.selection, -1))
    assert torch.equal(found.sum(1), expected.sum(1))
    assert found[-1].sum() == BUDGET_BLOCKS + 1
    # In bfloat16, a query that is rounded the other way can swap two blocks at the edge of the budget.
    assert (found != expected).sum() <= (LENGTH // 10 if ON_GPU else 0)


def test_attention_and_its_gradient_match_torch_on_the_same_blocks(layer):
    found = selected_blocks(layer.selection)
    blocks = torch.arange(found.shape[1], device=found.device)
    leaf = layer.qkv.float().clone().requires_grad_()
    indices = blocks.where(found, len(blocks))
    expected, _ = layer.run([(0, LENGTH)], Mode.TRAIN, leaf, in_torch=True, selection=indices)
    d_out = torch.randn_like(layer.trained)
    layer.trained.backward(d_out)
    expected.backward(d_out.float())
    for ours, theirs in ((layer.trained, expected), (layer.leaf.grad, leaf.grad)):
        # Only the later rows would show a wrong mask.
        later = slice(4 * BUDGET_BLOCKS, None)
        for rows in (slice(None), later):
            assert (ours[rows] - theirs[rows]).norm() < (0.02 if ON_GPU else 1e-5) * theirs[rows].norm()


def test_prefill_decoding_and_a_shared_prompt_have_the_bits_of_training(layer):
    def check(spans, mode, **options):
        expected = torch.cat([layer.trained[first : first + length] for first, length in spans])
        assert torch.equal(layer.run(spans, mode, **options)[0], expected)

    check([(0, LENGTH - 21)], Mode.PREFILL)
    check([(LENGTH - 21, 14)], Mode.PREFILL, tables=StaticTables)
    check([(LENGTH - 7, 1)], Mode.DECODE)
    check([(LENGTH - 6, 6)], Mode.DECODE, tables=StaticTables)
    shared = (LENGTH - 9) // PAGE_TOKENS * PAGE_TOKENS
    check([(LENGTH - 1, 1), (LENGTH - 9, 3), (LENGTH - 4, 1)], Mode.DECODE, shared=shared, tables=StaticTables)
