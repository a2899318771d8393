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
from engine.worker.kernels.interface import Cutoffs, Kernels, Noise, SamplingLimits, Tables


class TokenSampler:
    """Applies temperature, top-k, top-p and min-p to one batch of rows, over any number of steps."""

    def __init__(self, kernels: Kernels, params: Sequence[SamplingParams], tables: Tables) -> None:
        self._kernels = kernels
        # The table is padded, so that each of its rows is aligned as the compiled kernels expect.
        table = np.zeros((5, -(-len(params) // 4) * 4), np.float32)
        table[:, : len(params)] = np.array(
            [(row.temperature, max(row.top_k, 0), row.top_p, row.min_p, -math.inf) for row in params]
        ).T
        uploaded = tables.put("sampling limits", table.view(np.int64)).view(torch.float32)
        *limits, lowest = uploaded[: table.size].view(table.shape)[:, : len(params)]
        self._limits = SamplingLimits(*limits)
        self._no_cutoffs = Cutoffs(lowest, lowest)
        # A CUDA graph must serve later batches too.
        self._truncates = tables.is_static or any(row.top_k > 0 or row.top_p < 1 or row.min_p > 0 for row in params)

    def choose(self, logits: Tensor, noise: Noise) -> Tensor:
        """Returns one token for each row of logits."""
        temperatures = self._limits.temperature
        cutoffs = self._kernels.cutoffs(logits, self._limits) if self._truncates else self._no_cutoffs
        maxima = self._kernels.soft_maxima(logits, temperatures, cutoffs)
        return self._kernels.choose(logits, maxima, temperatures, cutoffs, noise)
