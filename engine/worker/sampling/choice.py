"""Chooses tokens, without waiting for the device. A choice depends on its row's logits, key and position alone.

It is the Gumbel-max trick in two rounds: a block of the vocabulary, then a token within it. That needs hundreds
of random numbers a row instead of one for every token, and a rounding error changes the choice only in a near tie.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.sampling import SamplingParams
from engine.worker import noise
from engine.worker.kernels.interface import VOCABULARY_BLOCK as BLOCK
from engine.worker.kernels.interface import Cutoffs, SamplingLimits
from engine.worker.model.model import Model


class Chooser:
    """For one batch of rows, over any number of steps."""

    def __init__(self, model: Model, params: Sequence[SamplingParams]) -> None:
        self._kernels, self._vocabulary = model.kernels, model.head.vocabulary
        # Padded, so that every row of the table is aligned as the kernels were compiled for.
        table = np.zeros((5, -(-len(params) // 4) * 4), np.float32)
        table[:, : len(params)] = np.array(
            [(row.temperature, max(row.top_k, 0), row.top_p, row.min_p, -math.inf) for row in params]
        ).T
        *limits, lowest = model.device.upload(table)[:, : len(params)]
        self._truncation, self._keeping_all = SamplingLimits(*limits), Cutoffs(lowest, lowest)
        self._truncates = any(row.top_k > 0 or row.top_p < 1 or row.min_p > 0 for row in params)

    def draw_noise(self, keys: Tensor, positions: Tensor) -> Tensor:
        """`keys` is [rows, 2] and `positions` [steps, rows]. The result's steps go to `choose` one by one."""
        counters = torch.arange(BLOCK + math.ceil(self._vocabulary / BLOCK), device=keys.device)
        gumbel = -(-noise.uniform(keys[:, None], positions[..., None], counters).log()).log()
        return gumbel * self._truncation.temperature[:, None]

    def choose(self, logits: Tensor, drawn: Tensor) -> Tensor:
        cutoffs = self._kernels.cutoffs(logits, self._truncation) if self._truncates else self._keeping_all
        maxima = self._kernels.soft_maxima(logits, self._truncation.temperature, cutoffs)
        return self._kernels.choose(logits, maxima, cutoffs, drawn)
