"""Tokens are drawn from the distribution that the parameters describe."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.records.sampling import PromptScoring, SamplingParams
from engine.worker import noise
from engine.worker.kernels.interface import Noise
from engine.worker.kernels.tables import FreshTables
from engine.worker.sampling.logprobs import top_tokens
from engine.worker.sampling.token_sampler import TokenSampler
from tests.worker.harness import sample, tokens_of

VOCABULARY = 1100  # two whole blocks and a short one
DRAWS = 4000


@pytest.fixture
def choose(rig):
    def choose(logits, params, draws=DRAWS):
        token_sampler = TokenSampler(rig.worker.model.kernels, [params] * draws, FreshTables(rig.worker.device))
        keys = torch.from_numpy(np.array([noise.key_of(row % 50) for row in range(draws)]))
        return token_sampler.choose(logits.expand(draws, -1), Noise(keys, torch.arange(draws) // 50))

    return choose


def likely_few():
    logits = torch.full((VOCABULARY,), -4.0)
    logits[[3, 511, 512, 700, 1024, 1099]] = torch.tensor([3.0, 2.0, 2.5, 1.0, 1.5, 2.8])
    return logits


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.6}, [TemperatureLogitsWarper(0.6)]),
        ({"top_k": 4, "top_p": 0.8}, [TopKLogitsWarper(4), TopPLogitsWarper(0.8)]),
        ({"temperature": 2.0, "min_p": 0.4}, [TemperatureLogitsWarper(2.0), MinPLogitsWarper(0.4)]),
    ],
)
def test_frequencies_match_transformers_distribution(choose, params, warpers):
    shaped = likely_few()[None]
    for warper in warpers:
        shaped = warper(None, shaped)
    expected = shaped[0].softmax(0)
    found = choose(likely_few(), SamplingParams(1, 0, **params)).bincount(minlength=VOCABULARY) / DRAWS
    assert not found[expected == 0].any()
    assert ((found - expected).abs() < 4 * (expected / DRAWS).sqrt() + 1e-3).all()


def test_temperature_zero_is_greedy(choose):
    assert set(choose(likely_few(), SamplingParams(1, 0, 0.0), draws=20).tolist()) == {3}


@pytest.mark.parametrize(("params", "kept"), [({"top_k": 1}, 1), ({"top_k": 3}, 3), ({"top_p": 1e-6}, 1)])
def test_ties_are_cut_in_the_order_of_the_reported_top_tokens(choose, params, kept):
    logits = torch.zeros(VOCABULARY, dtype=torch.bfloat16)
    logits[[40, 600, 601, 700, 1099]] = 5
    drawn = choose(logits, SamplingParams(1, 0, **params), draws=100).unique().tolist()
    assert drawn == top_tokens(logits[None], kept)[0].tolist() == [40, 600, 601][:kept]


def test_one_seed_gives_different_prompts_independent_draws(rig):
    """So hot that a draw is its noise alone. 100 fair draws of about 256 tokens give about 83 different ones."""
    options = {"max_tokens": 1, "params": {"temperature": 1e4}, "scoring": PromptScoring(draws=1)}
    results = rig.run(*(sample(None, [first, 7], **options) for first in range(100)))
    assert len({tokens_of(each)[0][0] for each in results}) > 70
    assert len({each.scores.draws.tokens.item() for each in results}) > 70
