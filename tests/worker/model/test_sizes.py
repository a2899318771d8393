"""What cannot fit is refused with the size that can, and what is taken stays within the worker's memory."""

import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.records.errors import Failure
from engine.records.training import AdamParams, Attach, OptimStep
from engine.records.weights import AdapterSpec
from engine.worker.kernels.torch import attention
from engine.worker.training.capacity import longest_sequence
from tests.worker.families import save_family
from tests.worker.harness import (
    Rig,
    backpropagate,
    branching,
    completion_logprobs,
    gradient_error,
    record_passes,
    sample,
    train,
    with_tokens,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A worker for a family, on a machine with 8 MB."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 8_000_000}))
    return lambda family: Rig(save_family(tmp_path / "model", family), tmp_path, memory_fraction=1)


def test_an_adapter_with_no_weights_is_refused(tmp_path):
    rig = Rig(save_family(tmp_path / "model", "nemotron_h"), tmp_path)
    (refused,) = rig.run(Attach("empty", AdapterSpec(4, 0, train_attn=False, train_unembed=False)))
    assert refused.kind == "user" and "none of the layers" in refused.message


@pytest.mark.parametrize(("family", "layout"), [("qwen3", "per_expert"), ("qwen3_5_moe_text", "shared_outer")])
def test_a_rank_that_cannot_fit_is_refused_with_the_largest_that_can(small, family, layout):
    rig = small(family)
    (refused,) = rig.run(Attach("large", AdapterSpec(128, 0, expert_layout=layout)))
    assert refused.kind == "user" and "large" not in rig.worker.trainer.slots.specs
    largest = int(
        re.fullmatch(r"rank 128 on this model needs .*: the largest rank that fits is (\d+)", refused.message)[1]
    )

    assert isinstance(rig.run(Attach("large", AdapterSpec(largest + 1, 0, expert_layout=layout)))[0], Failure)
    rig.do(sample(rig.publish(*rig.tenant(rank=largest, steps=2, expert_layout=layout)), 20, num_samples=2))
    assert rig.worker.budget.free_bytes >= 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text"])
def test_sizes_up_to_the_limits_are_served_and_larger_ones_are_refused_alone(small, family):
    rig = small(family)
    name, spec = rig.tenant()
    longest = longest_sequence(rig.worker.model, rig.worker.plan, spec)
    version, batches = rig.publish(name, spec), record_passes(rig)
    (refused,) = rig.run(sample(version, 30_000))
    capacity = int(re.search(r"the sampler's memory holds (\d+)", refused.message)[1])
    opening = np.arange(longest * 3 // 4) % 256
    pair = [np.concatenate([opening, np.full(longest - len(opening), token)]) for token in (1, 2)]

    *served, too_long, too_large = rig.run(
        with_tokens(train(name, [longest] * 2), pair),
        train(name, [1] * 300),
        train(name, [3], width=272),
        OptimStep(name, AdamParams()),
        sample(version, capacity, max_tokens=30_000, num_samples=2),
        sample(version, 3, max_tokens=2, num_samples=200, top_logprobs=272),
        train(name, [4, longest + 1]),
        sample(version, capacity + 1),
    )

    assert not [outcome for outcome in served if isinstance(outcome, Failure)]
    assert (too_long.kind, too_large.kind) == ("user", "user")
    assert max(len(batch.tokens) for batch in batches if not batch.cache) <= longest
    assert rig.holds_no_pages


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_attention_with_a_mask_never_holds_a_square_of_the_length(family, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 1 << 17)
    rig = Rig(save_family(tmp_path / "model", family), tmp_path)
    tenant, sequences = rig.tenant(), branching(np.random.default_rng(0), prefix=800)[:2]
    command = with_tokens(train(tenant[0], list(map(len, sequences))), sequences)
    request, oracle = sample(rig.publish(*tenant), 900, max_tokens=1), rig.oracle(*tenant)

    with LargestTensor() as largest:
        scored = rig.do(command)
    (completion,) = rig.do(request).completions

    assert largest.elements < 800**2
    np.testing.assert_allclose(scored.logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4
    np.testing.assert_allclose(completion.logprobs, completion_logprobs(oracle, request.prompt, completion), atol=1e-4)
