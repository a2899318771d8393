"""Stacked adapters give the results of one matmul for each, however the rows are divided among them."""

import random

import pytest
import torch

from engine.records.launch import WorkerSettings
from engine.records.weights import AdapterSpec
from engine.worker.batch.packed import segments_of
from engine.worker.device import Device
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.kernels.torch.stacked_lora import StackedLora
from engine.worker.layers.builder import factors
from engine.worker.layout import Matrices, Section, Target, Weights

A, B = factors(
    [
        Target("q", Section.ATTN, Matrices(0, 8), Matrices(8, 16)),
        Target("k", Section.ATTN, Matrices(24, 8), Matrices(32, 4)),
    ]
)
SIZE = 36


def adapter(rank, adapts_attention=True):
    return Weights(AdapterSpec(rank, 0), torch.randn(SIZE * rank), (0 if adapts_attention else None,))


def adapted(lora, x, y):
    return lora.expand(y.clone(), lora.shrink(x, A), B)


@pytest.mark.parametrize("lengths", [[4], [1, 2, 3, 5], [1, 7, 8, 60]], ids=["even", "uneven", "far apart"])
def test_any_mix_of_adapters_matches_the_loop_and_a_nan_stays_in_its_rows(lengths):
    torch.manual_seed(0)
    dice, device = random.Random(0), Device(WorkerSettings(device="cpu"))
    poisoned = adapter(2)
    poisoned.values.fill_(torch.nan)
    choices = [None, poisoned, adapter(2), adapter(2), adapter(2), adapter(3), adapter(2, adapts_attention=False)]
    stacked = None
    for _ in range(100):
        segments = segments_of((each, dice.choice(lengths)) for each in dice.choices(choices, k=dice.randint(1, 6)))
        x, y = torch.randn(segments[-1].end, A.width), torch.randn(segments[-1].end, B.width)
        stacked = StackedLora(segments, device, stacked)
        expected = adapted(LoopedLora(segments), x, y)
        torch.testing.assert_close(adapted(stacked, x, y), expected, atol=1e-3, rtol=1e-4, equal_nan=True)
