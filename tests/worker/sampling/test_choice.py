"""Tokens are drawn from the distribution that the parameters describe."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.records.sampling import SamplingParams
from engine.worker import noise
from engine.worker.sampling.choice import Chooser

VOCABULARY = 1100  # two whole blocks and a short one
DRAWS = 4000


@pytest.fixture
def choose(rig, monkeypatch):
    monkeypatch.setattr(rig.worker.model.head, "vocabulary", VOCABULARY)

    def choose(logits, params, draws=DRAWS):
        chooser = Chooser(rig.worker.model, [params] * draws)
        keys = torch.from_numpy(np.array([noise.key_of(row % 50) for row in range(draws)]))
        return chooser.choose(logits.expand(draws, -1), chooser.draw_noise(keys, torch.arange(draws)[None] // 50)[0])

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
