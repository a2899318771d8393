"""Batching, paging and caching never change what a request gets."""

import itertools

import numpy as np
import pytest
import torch
from msgspec.structs import replace as changed
from transformers import AutoTokenizer

from engine.records.sampling import PromptScoring
from engine.records.wire import Cancel
from engine.worker.batch.packed import Mode
from tests.tiny import EOS
from tests.worker.harness import (
    Rig,
    all_logprobs,
    completion_logprobs,
    record_passes,
    rows_of,
    sample,
    tokens_of,
    train,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def replan(tiny_model, tmp_path):
    """Another worker, with another plan. It can read the versions that the first has written."""
    return lambda **changes: Rig(tiny_model, tmp_path, changes, micro_batch_tokens=48)


@pytest.mark.parametrize(
    "changes",
    [{"decode_steps": 5}, {"slab_pages": 12, "decode_steps": 3}, {"max_sequences": 2}],
    ids=["multi-step", "preempted", "queued"],
)
@pytest.mark.parametrize("async_decode", [False, True])
def test_seeded_requests_repeat_in_any_company(rig, replan, changes, async_decode):
    versions = [None, *(rig.publish(*rig.tenant(rank=rank), write=True) for rank in (2, 0))]
    requests = [
        sample(versions[index % 3], length, f"user-{index % 2}", 20 - index, seed=index, num_samples=3)
        for index, length in enumerate([1, 17, 16, 70, 33, 2])
    ]
    alone = [tokens_of(rig.do(request)) for request in requests]
    other = replan(async_decode=async_decode, **changes)
    assert [tokens_of(samples) for samples in other.run(*requests)] == alone
    assert all(len({tuple(tokens) for tokens in samples}) == 3 for samples in alone)
    assert other.holds_no_pages


def test_like_adapters_with_unequal_numbers_of_sequences_each_match_peft(rig):
    tenants = [rig.tenant(rank=4, seed=seed) for seed in range(2)]
    requests = [sample(rig.publish(*tenant), 9, num_samples=3 + index) for index, tenant in enumerate(tenants)]
    for tenant, request, samples in zip(tenants, requests, rig.run(*requests), strict=True):
        oracle = rig.oracle(*tenant)
        for completion in samples.completions:
            expected = completion_logprobs(oracle, request.prompt, completion)
            np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_a_prompt_is_prefilled_once_for_all_its_samples_and_each_version(rig, monkeypatch):
    monkeypatch.setattr(rig.worker.model, "forward", rig.worker.model.forward)  # to be put back
    first, second = rig.tenant(seed=1), rig.tenant(seed=2)
    request, batches = sample(rig.publish(*first), 60, num_samples=8), record_passes(rig)
    assert rig.do(request).cached_tokens == 0
    assert rows_of(batches, Mode.PREFILL) == 60
    assert rig.do(request).cached_tokens == 48

    other = rig.do(changed(request, version=rig.publish(*second)))
    assert other.cached_tokens == 0
    oracle = rig.oracle(*second)
    for completion in other.completions:
        expected = completion_logprobs(oracle, request.prompt, completion)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(("length", "first"), [(100, 1), (100, 61), (1, 1)])
def test_prompt_scores_match_transformers_also_when_the_prompt_is_cached(rig, length, first):
    tenant = rig.tenant()
    targets = np.tile(np.array([[5, -1]], np.int32), (length - first, 1))
    scoring = PromptScoring(first, top_k=3, targets=targets, draws=2)
    request = sample(rig.publish(*tenant), length, max_tokens=2, params={"temperature": 0.0}, top_logprobs=2)
    rig.do(request)
    result = rig.do(changed(request, scoring=scoring))

    scores, (completion,) = result.scores, result.completions
    everything = all_logprobs(rig.oracle(*tenant), request.prompt).detach()
    expected, top = everything[first - 1 : -1], everything[first - 1 : -1].topk(3)
    np.testing.assert_allclose(scores.logprobs, expected[range(length - first), request.prompt[first:]], atol=1e-4)
    np.testing.assert_allclose(scores.top.logprobs, top.values, atol=1e-4)
    np.testing.assert_allclose(scores.targets, torch.stack([expected[:, 5], expected[:, 5] * 0], 1), atol=1e-4)
    np.testing.assert_array_equal(scores.draws.tokens, top.indices[:, [0, 0]])
    assert completion.top.tokens[0].tolist() == everything[-1].topk(2).indices.tolist()
    assert completion.tokens[0] == everything[-1].argmax()


@pytest.mark.parametrize(("decode_steps", "async_decode"), [(1, False), (8, False), (2, True)])
def test_a_sequence_ends_with_the_token_that_stops_it(replan, decode_steps, async_decode):
    rig = replan(decode_steps=decode_steps, async_decode=async_decode)
    tokenizer = AutoTokenizer.from_pretrained(rig.base)

    def run(**params):
        return rig.do(sample(None, 5, max_tokens=12, seed=seed, params=params)).completions[0]

    for seed in itertools.count():  # noqa: B007
        free = run()
        tokens, text = free.tokens.tolist(), tokenizer.decode(free.tokens[4:6])
        if text.isascii() and len(set(tokens)) == 12 and EOS not in tokens:
            break
    assert free.stop_reason == "length"
    by_string, by_token = run(stop_strings=("never", text)), run(stop_tokens=(tokens[9], tokens[2]))
    assert (by_string.tokens.tolist(), by_string.stop_reason) == (tokens[:6], "stop")
    assert (by_token.tokens.tolist(), by_token.stop_reason) == (tokens[:3], "stop")


def test_the_end_of_text_stops_unless_asked_not_to(rig):
    request = sample(None, 5, max_tokens=25, num_samples=64)
    stopping = changed(request, params=changed(request.params, stop_at_eos=True))
    free, stopped = tokens_of(rig.do(request)), tokens_of(rig.do(stopping))
    assert stopped != free
    assert stopped == [tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens for tokens in free]


def test_a_cancelled_stream_frees_its_pages(rig):
    heard = []
    (request_id,) = rig.submit((sample(None, 40, max_tokens=500, num_samples=2, stream=True), heard.append))
    assert [progress.index for progress in heard] == [0, 1]
    rig.submit((Cancel(request_id), heard.append))
    assert heard[-1].message == "the request was cancelled"
    assert not rig.worker.has_work
    assert rig.holds_no_pages


def test_running_ahead_changes_nothing_for_sequences_that_stop_are_penalised_or_meet_training(rig, replan):
    version = rig.publish(*rig.tenant(), write=True)
    requests = [
        sample(version, 5, max_tokens=40, num_samples=6, params={"stop_tokens": tuple(range(20))}, top_logprobs=2),
        sample(None, 20, max_tokens=9, params={"frequency_penalty": 2.0, "temperature": 0.0}),
    ]
    alone = [rig.do(request) for request in requests]
    other = replan(decode_steps=2, async_decode=True, max_sequences=5)
    *together, _ = other.run(*requests, train(other.tenant()[0], [40] * 6))
    assert list(map(tokens_of, together)) == list(map(tokens_of, alone))
    assert len(set(map(len, tokens_of(alone[0])))) > 2
    for found, expected in zip(together[0].completions, alone[0].completions, strict=True):
        np.testing.assert_array_equal(found.top.tokens, expected.top.tokens)
    assert other.holds_no_pages


def test_a_sequence_that_fills_the_cache_ends_at_one_length_wherever_its_decodes_fall(replan):
    rig = replan(slab_pages=5, decode_steps=4, async_decode=True)
    for prompt in range(10, 14):
        (completion,) = rig.do(sample(None, prompt, max_tokens=500)).completions
        assert (prompt + len(completion.tokens), completion.stop_reason) == (57, "length")


@pytest.mark.parametrize("async_decode", [False, True])
def test_running_out_of_memory_preempts_and_changes_no_token(rig, replan, monkeypatch, async_decode):
    request = sample(rig.publish(*rig.tenant(), write=True), 50, num_samples=2)
    expected = tokens_of(rig.do(request))
    rig = replan(async_decode=async_decode)
    for keys_or_values in itertools.chain(*(layer[:2] for layer in rig.worker.cache.layers)):
        keys_or_values.fill_(float("nan"))
    calls, forward = itertools.count(), rig.worker.model.forward

    def failing(pack):
        if next(calls) in (0, 6):
            raise torch.OutOfMemoryError
        return forward(pack)

    monkeypatch.setattr(rig.worker.model, "forward", failing)
    assert tokens_of(rig.do(request)) == expected


@pytest.mark.parametrize(("sequences", "max_tokens", "first"), [(1, 500, "Logprobs"), (200, 2, "Samples")])
def test_neither_training_nor_sampling_waits_for_the_others_backlog(rig, sequences, max_tokens, first):
    answers, commands = [], [train(rig.tenant()[0], [40] * sequences), sample(None, 5, max_tokens=max_tokens)]
    rig.submit(*((command, answers.append) for command in commands))
    rig.run()
    assert type(answers[0]).__name__ == first


def test_a_sample_for_another_epoch_is_refused(rig):
    (refused,) = rig.run(sample(None, 3, epoch=7))
    assert refused.kind == "stale"


def test_a_light_tenant_does_not_wait_for_a_heavy_ones_sequences_to_end(rig, replan):
    heavy = sample(None, 5, "heavy", max_tokens=12, num_samples=50)
    expected, answers = tokens_of(rig.do(heavy)), []
    rig = replan(max_sequences=40)
    rig.submit((heavy, answers.append))
    rig.submit((sample(None, 20, "light", max_tokens=1, num_samples=3), answers.append))
    assert [len(samples.completions) for samples in answers] == [3]
    rig.run()
    assert tokens_of(answers[1]) == expected
