import numpy as np
import pytest

from engine.records.base import encode
from engine.records.training import Batch, ForwardBackward, Logprobs
from engine.scheduling.queue.commands import with_cross_entropy
from engine.store.packing import pack, unpack


@pytest.mark.parametrize("size_bytes", [1, 1023, 1024, 1025, 1026, 1027, (1 << 19) - 1, 1 << 19])
def test_a_record_of_any_size_comes_back_as_it_was(size_bytes):
    encoded = b"\x81" + np.random.default_rng(0).bytes(size_bytes - 1)
    assert unpack(pack(encoded)) == unpack(encoded) == encoded


def test_a_small_step_takes_under_a_third_of_its_size():
    random = np.random.default_rng(0)
    tokens, weights = random.integers(151_936, size=901, dtype=np.int32), np.ones((900, 1), np.float32)
    lengths, widths = np.array([900], np.int32), np.zeros(1, np.int32)
    batch = Batch(lengths, widths, tokens[:-1], tokens[1:, None], {"weights": weights})
    result = Logprobs(lengths, widths, -random.gamma(2, size=(900, 1)).astype(np.float32), 1.0)
    records = [encode(ForwardBackward("run", batch, "cross_entropy", {})), encode(with_cross_entropy(result, weights))]
    assert sum(len(pack(record)) for record in records) < sum(map(len, records)) / 3
