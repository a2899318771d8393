"""Computes what a request may ask to have reported beside its tokens: tempered logprobs, and the likeliest tokens.

A row's result depends on that row alone, bit for bit, whatever else is in the batch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.sampling import Sample
from engine.worker.kernels.interface import MIN_TEMPERATURE, Cutoffs
from engine.worker.layers.head import Logits
from engine.worker.model.model import Model

# Probabilities are summed in fixed point, because a sum of integers does not depend on its order.
_FIXED_POINT = 2.0**40
# The search for the likeliest tokens cuts the vocabulary into blocks of at most this size.
_LARGEST_BLOCK = 128


class TemperedLogprobs:
    """Logprobs under each request's temperature, over the whole vocabulary, for one batch and any number of steps.

    Rows that do not ask for them keep the model's own logprobs.
    """

    def __init__(self, model: Model, commands: Sequence[Sample]) -> None:
        self._kernels = model.kernels
        upload = model.device.upload
        self._temperatures = upload(
            np.array([max(each.params.temperature, MIN_TEMPERATURE) for each in commands], np.float32)
        )
        self._is_tempered = upload(np.array([[each.is_tempered] for each in commands]))
        lowest = torch.full_like(self._temperatures, -math.inf)
        self._no_cutoffs = Cutoffs(lowest, lowest)

    def logprobs(self, logits: Logits, tokens: Tensor) -> Tensor:
        maxima = self._kernels.soft_maxima(logits.values, self._temperatures, self._no_cutoffs)
        row_max = maxima.amax(1, keepdim=True)
        temperatures = self._temperatures[:, None]
        row_sum = (((maxima - row_max) / temperatures).exp() * _FIXED_POINT).long().sum(1, keepdim=True)
        tempered = (logits.values.gather(1, tokens) - row_max) / temperatures - (row_sum / _FIXED_POINT).log()
        # The sums above can lose a NaN, which the model's own logprobs keep.
        own = logits.logprobs(tokens)
        return torch.where(self._is_tempered & own.isfinite(), tempered, own)


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """Returns each row's likeliest tokens as int64 [rows, count], in order. Of equal ones, the lower id comes first.

    `torch.topk` breaks ties by the batch's shape, and reads the vocabulary several times. This reads it once, for each
    block's maximum, because the best k tokens lie in the best k blocks.
    """
    vocabulary = logits.shape[1]
    # This block size makes the two sorts about equally long.
    block = min(_LARGEST_BLOCK, 1 << (vocabulary // count).bit_length() // 2)
    whole = vocabulary - vocabulary % block
    maxima = logits[:, :whole].unflatten(1, (-1, block)).amax(2)
    if whole < vocabulary:
        maxima = torch.cat([maxima, logits[:, whole:].amax(1, keepdim=True)], 1)
    blocks = _highest(maxima, count).sort().values
    tokens = torch.add(torch.arange(block, device=logits.device), blocks[..., None], alpha=block).flatten(1)
    if whole < vocabulary:
        values = logits.gather(1, tokens.clamp(max=vocabulary - 1)).masked_fill_(tokens >= vocabulary, -math.inf)
    else:
        values = logits.gather(1, tokens)
    return tokens.gather(1, _highest(values, count))


def _highest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
