"""Two replicas that share a GPU, whose tensors pass through pinned memory, give one replica's bits."""

import pytest

from engine.records.wire import Inspect
from tests import tiny
from tests.worker.distributed import faulty_worker
from tests.worker.distributed.test_replicas import (
    LENGTHS,
    assert_same_bits,
    fault,
    life,
    logprobs_of,
    replicas,
    trained_tokens,
)
from tests.worker.harness import needs_gpu, train
from tests.worker.remote import Remote

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs_gpu]


def as_a_program(model, folder, orders, index, **settings):
    """Only the worker's own entry point sets up CUDA's allocators as a server would have them."""
    return Remote(model, folder, (faulty_worker.__file__, orders), index, **settings)


def test_a_helper_on_the_same_gpu_changes_no_bit_even_if_it_is_killed(tmp_path):
    model = tiny.save_tiny_model(tmp_path / "model", "qwen3")
    with replicas(model, tmp_path, 2, as_a_program, device="cuda", memory_fraction=0.06) as (home, helper):
        assert home.do(Inspect()).exact
        requests = [train("", LENGTHS * 3), train("", LENGTHS, 1, loss="ppo")]
        alone = life(home, requests, steps=3)

        assert_same_bits(life(home, requests, [helper], steps=3), alone)
        assert trained_tokens(helper)
        version = home.publish(*home.tenant())
        assert_same_bits(logprobs_of(helper, version, home.peer), logprobs_of(home, version))
        with fault(helper, "send SIGKILL"):
            assert_same_bits(life(home, requests, [helper], steps=3), alone)
