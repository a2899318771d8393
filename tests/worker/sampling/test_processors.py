"""Penalties, biases, masks and grammars."""

import json
import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.records.errors import Failure
from tests.tiny import EOS
from tests.worker.harness import Rig, all_logprobs, completion_logprobs, record_passes, sample, tokens_of

pytestmark = pytest.mark.slow

PROMPT = [5, 80, 9, 5]
DIGITS = 'start: /[0-9]{20}/ "!"'


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model).eval()


def greedy(rig, **params):
    return rig.do(sample(None, PROMPT, max_tokens=16, params={"temperature": 0.0} | params)).completions[0]


def test_greedy_choices_match_transformers_and_logprobs_stay_the_models_own(rig, oracle):
    allowed, plain = [1, 7, 8, 200], greedy(rig).tokens.tolist()
    ends = {"stop_tokens": (plain[1],)}
    for params, theirs in [
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"logit_bias": ((plain[0], -100), (7, 1.5))}, {"sequence_bias": [[[plain[0]], -100.0], [[7], 1.5]]}),
        ({"allowed_tokens": tuple(allowed)}, {"prefix_allowed_tokens_fn": lambda *_: allowed}),
        ({"min_tokens": 2} | ends, {"min_new_tokens": 2, "eos_token_id": plain[1]}),
        ({"min_tokens": 1} | ends, {"min_new_tokens": 1, "eos_token_id": plain[1]}),
    ]:
        found = greedy(rig, **params)
        expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=16, **{"eos_token_id": None} | theirs)
        assert plain != found.tokens.tolist() == expected[0, len(PROMPT) :].tolist(), params
        assert found.logprobs == pytest.approx(completion_logprobs(oracle, PROMPT, found), abs=1e-4)


def test_presence_counts_a_token_once_and_frequency_each_time(rig):
    two = {"allowed_tokens": (1, 2), "logit_bias": ((1, 50),)}
    assert greedy(rig, **two, presence_penalty=20).tokens.tolist() == [1] * 16
    assert greedy(rig, **two, presence_penalty=60).tokens.tolist()[:3] == [1, 2, 1]
    assert greedy(rig, **two, frequency_penalty=20).tokens.tolist()[:4] == [1, 1, 1, 2]


@pytest.mark.parametrize("params", [{}, {"top_k": 50, "top_p": 0.999}])
def test_allowed_tokens_keep_their_odds(rig, oracle, params):
    params = params | {"allowed_tokens": (3, 270), "logit_bias": ((3, 100), (270, 100), (4, 100))}
    drawn = tokens_of(rig.do(sample(None, PROMPT, max_tokens=1, params=params, num_samples=400)))
    expected = all_logprobs(oracle, PROMPT)[-1, [3, 270]].softmax(0).tolist()
    assert [drawn.count([token]) / 400 for token in (3, 270)] == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("async_decode", [False, True])
def test_a_grammar_holds_through_preemption_and_changes_no_neighbour(rig, tiny_model, tmp_path, async_decode):
    options = [{"grammar": DIGITS, "stop_at_eos": True, "min_tokens": 30}, {}, {"repetition_penalty": 2.0}]
    requests = [sample(None, 30, max_tokens=40, params=params, num_samples=3) for params in options]
    alone = [tokens_of(rig.do(request)) for request in requests]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    assert all(re.fullmatch(r"\d{20}!", tokenizer.decode(tokens[:-1])) and tokens[-1] == EOS for tokens in alone[0])

    tight, preempted = Rig(tiny_model, tmp_path, {"slab_pages": 12, "async_decode": async_decode}), []
    scheduler, preempt = tight.worker.sampler.scheduler, tight.worker.sampler.scheduler.preempt
    scheduler.preempt = lambda sequence: (preempted.append(sequence), preempt(sequence))
    outcomes = {}
    tight.submit(*((request, lambda got, at=at: outcomes.update({at: got})) for at, request in enumerate(requests)))
    while tight.worker.has_work:
        tight.worker.step()
        for sequence in [each for each in scheduler.admitted if len(each.tokens) == 7 and each not in preempted]:
            scheduler.preempt(sequence)
    assert sum(sequence.matched_tokens > 0 for sequence in preempted) >= 3
    assert [tokens_of(outcomes[at]) for at in range(3)] == alone
    assert tight.holds_no_pages


@pytest.mark.parametrize("async_decode", [False, True])
def test_a_prefill_a_grammar_a_penalty_and_plain_decoding_share_one_forward_pass(
    rig, tiny_model, tmp_path, async_decode
):
    options = [{"grammar": DIGITS}, {}, {"repetition_penalty": 2.0, "frequency_penalty": 0.5}, {"grammar": DIGITS}]
    requests = [sample(None, 20 + at, params=own, num_samples=2) for at, own in enumerate(options)]
    mixing, outcomes = Rig(tiny_model, tmp_path, {"async_decode": async_decode, "decode_steps": 3}), {}
    mixing.worker.sampler.mixes_passes = True
    batches = record_passes(mixing)
    for at, request in enumerate(requests):
        mixing.submit((request, partial(outcomes.__setitem__, at)))
    mixing.run()
    # Only a grammar that has yet to be compiled leaves its first token to the next pass.
    assert [batch.lengths.tolist() for batch in batches[:5]] == [
        [19],
        [21, 1, 1],
        [22, *[1] * 4],
        [23, *[1] * 6],
        [1] * 8,
    ]
    assert [tokens_of(outcomes[at]) for at in range(4)] == [tokens_of(rig.do(request)) for request in requests]


def test_a_token_counts_as_overridden_if_it_would_not_have_been_drawn_without_the_mask(rig):
    options = [{"logit_bias": ((3, 4.0),)} | own for own in ({}, {"allowed_tokens": tuple(range(100))})]
    free, masked = rig.run(*(sample(None, PROMPT, max_tokens=1, params=own, num_samples=60) for own in options))
    expected = [[own != other] for own, other in zip(tokens_of(masked), tokens_of(free), strict=True)]
    assert [each.overridden.tolist() for each in masked.completions] == expected
    assert [True] in expected and [False] in expected and free.completions[0].overridden is None
    assert greedy(rig, min_tokens=2).overridden.tolist() == [False] * 16


def test_a_grammar_that_cannot_be_followed_fails_its_request_alone(rig):
    grammars = [f"start: %json {json.dumps({'type': 'nothing'})}", DIGITS]
    failed, served = rig.run(*(sample(None, 5, params={"grammar": each}, num_samples=2) for each in grammars))
    assert isinstance(failed, Failure)
    assert "cannot follow this schema" in failed.message
    assert [len(tokens) for tokens in tokens_of(served)] == [8, 8]
    assert rig.holds_no_pages
