"""A recurrent state is shared, reused and rebuilt without changing what a request gets."""

import numpy as np
import pytest

from engine.worker.batch.packed import Mode
from tests.worker.families import save_family
from tests.worker.harness import Rig, completion_logprobs, record_passes, rows_of, sample, tokens_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_memory_is_nan")]

TEXT = np.random.default_rng(0).integers(0, 256, 600)


@pytest.fixture(scope="module", params=["qwen3_5_text", "nemotron_h", "qwen4_moe_text"])
def hybrid(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), request.param)


def check(oracle, request, samples):
    for completion in samples.completions:
        expected = completion_logprobs(oracle, request.prompt, completion)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_a_groups_prompt_is_prefilled_once_wherever_it_ends(hybrid, tmp_path):
    rig = Rig(hybrid, tmp_path, micro_batch_tokens=48)
    tenant, batches = rig.tenant(), record_passes(rig)
    oracle = rig.oracle(*tenant)
    for length in (1, 2, 16, 17, 32, 33, 34, 49, 70, 97):
        batches.clear()
        request = sample(rig.publish(*tenant), length, max_tokens=3, num_samples=3)
        check(oracle, request, rig.do(request))
        # The samples share their first token's row too, unless that token's input fills a chunk.
        assert sum(len(batch.tokens) for batch in batches) == length + (3 * 3 - 1 if length == 32 else 3 * 2)


def test_a_later_turn_starts_from_the_earlier_ones_of_its_own_version(hybrid, tmp_path):
    rig = Rig(hybrid, tmp_path)
    tenant, other, prompt = rig.tenant(), rig.tenant(seed=1), TEXT[:70]
    version, oracle, batches = rig.publish(*tenant), rig.oracle(*tenant), record_passes(rig)
    for reused in (0, 64, 96):
        batches.clear()
        request = sample(version, prompt, max_tokens=10)
        samples = rig.do(request)
        check(oracle, request, samples)
        assert (samples.cached_tokens, rows_of(batches, Mode.PREFILL)) == (reused, len(prompt) - reused)
        prompt = np.concatenate([prompt, samples.completions[0].tokens, TEXT[-30:]])
    assert rig.do(sample(rig.publish(*other), prompt)).cached_tokens == 0


def test_prompts_that_part_after_a_long_opening_compute_it_twice_at_most(hybrid, tmp_path):
    rig = Rig(hybrid, tmp_path)
    tenant, batches = rig.tenant(), record_passes(rig)
    version, oracle = rig.publish(*tenant), rig.oracle(*tenant)
    requests = [sample(version, [*TEXT[:288], *TEXT[300 + at : 350 + at]], max_tokens=2) for at in range(5)]
    for request, samples in zip(requests, rig.run(*requests), strict=True):
        check(oracle, request, samples)
    assert rows_of(batches, Mode.PREFILL) == 2 * 288 + 5 * 50


@pytest.mark.parametrize("plan", [{}, {"decode_steps": 3, "async_decode": True}], ids=["in step", "running ahead"])
def test_preemption_changes_no_token(hybrid, tmp_path, plan):
    rig = Rig(hybrid, tmp_path, plan, micro_batch_tokens=48)
    version, answers = rig.publish(*rig.tenant()), {}
    requests = [sample(version, TEXT[:length], max_tokens=40, num_samples=2) for length in (5, 33, 70)]
    expected = list(map(tokens_of, rig.run(*requests)))

    rig.submit(*((each, lambda done, at=at: answers.update({at: done})) for at, each in enumerate(requests)))
    scheduler, rng, preempted = rig.worker.sampler.scheduler, np.random.default_rng(0), 0
    while rig.worker.has_work:
        if scheduler.admitted and rng.random() < 0.5:
            scheduler.preempt(list(scheduler.admitted)[rng.integers(len(scheduler.admitted))])
            preempted += 1
        rig.worker.step()
    assert preempted >= 8
    assert [tokens_of(answers[at]) for at in range(3)] == expected
    assert rig.holds_no_pages
