"""Logprobs under a request's temperature, over the whole vocabulary. A row's bits depend on that row alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.sampling import Sample
from engine.worker.kernels.interface import COLDEST, Cutoffs
from engine.worker.layers.head import Logits
from engine.worker.model.model import Model

_FIXED_POINT = 2.0**40  # a sum of integers does not depend on its order


class Tempering:
    """For one batch of rows, over any number of steps. Rows that do not ask keep the model's own logprobs."""

    def __init__(self, model: Model, commands: Sequence[Sample]) -> None:
        self._kernels, upload = model.kernels, model.device.upload
        self._temperatures = upload(np.array([max(each.params.temperature, COLDEST) for each in commands], np.float32))
        self._asks = upload(np.array([[each.is_tempered] for each in commands]))
        lowest = torch.full_like(self._temperatures, -math.inf)
        self._keeping_all = Cutoffs(lowest, lowest)

    def logprobs(self, logits: Logits, tokens: Tensor) -> Tensor:
        maxima = self._kernels.soft_maxima(logits.values, self._temperatures, self._keeping_all)
        row_max, temperatures = maxima.amax(1, keepdim=True), self._temperatures[:, None]
        row_sum = (((maxima - row_max) / temperatures).exp() * _FIXED_POINT).long().sum(1, keepdim=True)
        tempered = (logits.values.gather(1, tokens) - row_max) / temperatures - (row_sum / _FIXED_POINT).log()
        # The sums above can lose a NaN, which the model's own logprobs keep.
        own = logits.logprobs(tokens)
        return torch.where(self._asks & own.isfinite(), tempered, own)
