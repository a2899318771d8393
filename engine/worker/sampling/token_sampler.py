"""Samples tokens from logits, without waiting for the device.

A token depends only on its row's logits, noise key and position. The method is the Gumbel-max trick in two rounds:
first a block of the vocabulary, then a token within it. That needs hundreds of random numbers for a row instead of one
for every token, and a rounding error changes the result only in a near tie.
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


class TokenSampler:
    """Applies temperature, top-k, top-p and min-p to one batch of rows, over any number of steps."""

    def __init__(self, model: Model, params: Sequence[SamplingParams]) -> None:
        self._kernels = model.kernels
        self._vocabulary = model.head.vocabulary
        # The table is padded, so that each of its rows is aligned as the compiled kernels expect.
        table = np.zeros((5, -(-len(params) // 4) * 4), np.float32)
        table[:, : len(params)] = np.array(
            [(row.temperature, max(row.top_k, 0), row.top_p, row.min_p, -math.inf) for row in params]
        ).T
        *limits, lowest = model.device.upload(table)[:, : len(params)]
        self._limits = SamplingLimits(*limits)
        self._no_cutoffs = Cutoffs(lowest, lowest)
        self._truncates = any(row.top_k > 0 or row.top_p < 1 or row.min_p > 0 for row in params)

    def draw_noise(self, keys: Tensor, positions: Tensor) -> Tensor:
        """Returns each step's Gumbel noise for `choose`. `keys` is [rows, 2], and `positions` [steps, rows]."""
        counters = torch.arange(BLOCK + math.ceil(self._vocabulary / BLOCK), device=keys.device)
        gumbel = -(-noise.uniform(keys[:, None], positions[..., None], counters).log()).log()
        return gumbel * self._limits.temperature[:, None]

    def choose(self, logits: Tensor, gumbel_noise: Tensor) -> Tensor:
        """Returns one token for each row of logits."""
        cutoffs = self._kernels.cutoffs(logits, self._limits) if self._truncates else self._no_cutoffs
        maxima = self._kernels.soft_maxima(logits, self._limits.temperature, cutoffs)
        return self._kernels.choose(logits, maxima, cutoffs, gumbel_noise)
