"""A logprob that is not finite fails its own request, wherever it turns up, and no other."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.sampling import PromptScoring
from tests.worker.harness import Rig, sample, tokens_of

pytestmark = pytest.mark.slow

PROMPT = np.arange(10, 20)


@pytest.fixture(scope="module", params=[False, True], ids=["in step", "running ahead"])
def multi_step(request, tiny_model, tmp_path_factory):
    return Rig(tiny_model, tmp_path_factory.mktemp("multi_step"), {"decode_steps": 4, "async_decode": request.param})


def spoil(rig, monkeypatch, position):
    """Makes the last hidden state NaN at this position. Keys and values stay sound, so later positions are finite."""
    forward = rig.worker.model.forward

    def spoiling(batch):
        result = forward(batch)
        spans = zip(batch.firsts, batch.lengths, strict=True)
        positions = np.concatenate([first + np.arange(length) for first, length in spans])
        result.hidden[positions == position] = torch.nan
        return result

    monkeypatch.setattr(rig.worker.model, "forward", spoiling)


def assert_diverged(outcome):
    assert (outcome.kind, "not finite" in outcome.message) == ("user", True)


@pytest.mark.parametrize("step", range(6))
@pytest.mark.parametrize("options", [{"stream": True}, {"top_logprobs": 2, "is_tempered": True}], ids=str)
def test_nan_in_any_step_of_a_decode_fails_that_request_alone(multi_step, monkeypatch, step, options):
    neighbour = sample(None, 1, max_tokens=6)
    expected = tokens_of(multi_step.do(neighbour))
    spoil(multi_step, monkeypatch, len(PROMPT) - 1 + step)

    spoilt, healthy = multi_step.run(sample(None, PROMPT, max_tokens=6, num_samples=2, **options), neighbour)

    assert_diverged(spoilt)
    assert tokens_of(healthy) == expected
    assert all(np.isfinite(each.gained.logprobs).all() for each in multi_step.progress)
    assert multi_step.holds_no_pages


def test_nan_after_a_samples_last_token_does_not_count(multi_step, monkeypatch):
    request = sample(None, PROMPT)
    [tokens] = tokens_of(multi_step.do(request))
    spoil(multi_step, monkeypatch, len(PROMPT) + 1)
    stopped = multi_step.do(replace(request, params=replace(request.params, stop_tokens=(tokens[1],))))
    assert tokens_of(stopped) == [tokens[:2]]


def test_nan_in_the_prompts_logprobs_fails_only_the_request_that_asks_for_them(multi_step, monkeypatch):
    spoil(multi_step, monkeypatch, 3)
    requests = [sample(None, PROMPT, scoring=PromptScoring(first, top_k=2, draws=1)) for first in (1, 5)]

    spoilt, healthy = multi_step.run(*requests)

    assert_diverged(spoilt)
    assert np.isfinite(healthy.scores.logprobs).all()
    assert multi_step.holds_no_pages
