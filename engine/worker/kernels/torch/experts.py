"""Groups tokens by expert on the host, and runs one matmul for each expert."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import Segment
from engine.worker.kernels.autograd import LinearMap
from engine.worker.kernels.expert_weights import ExpertWeights, QuantizedExperts
from engine.worker.kernels.torch.lora import LoopedLora


class LoopedGroups:
    """The `ExpertGroups` of the torch kernels."""

    def __init__(self, chosen: Tensor, experts: range, lora: LoopedLora) -> None:
        self._rows, self._per_token = chosen.shape
        segments = lora.segments
        choices = chosen.flatten().cpu().numpy()
        owners = np.searchsorted([segment.end for segment in segments], np.arange(self._rows), "right")
        own = np.flatnonzero((choices >= experts.start) & (choices < experts.stop))
        groups = (choices[own] - experts.start) * len(segments) + owners[own // self._per_token]
        self._order = torch.from_numpy(own[np.argsort(groups, kind="stable")]).to(chosen.device)
        # The sort is stable, so each expert's pairs are again a few segments.
        sizes = np.bincount(groups, minlength=len(experts) * len(segments)).reshape(-1, len(segments))
        self._sizes = sizes.sum(1).tolist()
        ends = sizes.cumsum().reshape(sizes.shape)
        occupied = np.argwhere(sizes).tolist()
        self.lora = LoopedLora(
            [Segment(int(ends[e, s] - sizes[e, s]), int(ends[e, s]), segments[s].weights) for e, s in occupied],
            [experts.start + expert for expert, _ in occupied],
            lora.width,
        )

    def sort(self, by_choice: Tensor) -> Tensor:
        return by_choice.flatten()[self._order]

    def dispatch(self, x: Tensor) -> Tensor:
        return x[self._order // self._per_token]

    def combine(self, pairs: Tensor) -> Tensor:
        by_choice = pairs.new_zeros(self._rows * self._per_token, *pairs.shape[1:]).index_copy(0, self._order, pairs)
        return torch.unflatten(by_choice, 0, (self._rows, self._per_token)).sum(1)

    def dispatch_matmul(self, x: Tensor, weights: ExpertWeights) -> Tensor:
        return self.matmul(self.dispatch(x), weights)

    def combine_matmul(self, pairs: Tensor, weights: ExpertWeights, stand_in: Tensor | None = None) -> Tensor:
        return self.combine(self.matmul(pairs, weights))

    def matmul(self, pairs: Tensor, weights: ExpertWeights) -> Tensor:
        matrix = weights.by_expert()
        biases = [None] * len(self._sizes) if weights.bias is None else weights.bias.unbind()
        # The first expert runs even if it has no pairs, so that there is something to concatenate.
        by_expert = ((at, own) for at, own in enumerate(pairs.split(self._sizes)) if len(own) or not at)
        if isinstance(weights, QuantizedExperts):
            return torch.cat([_forgetful_linear(own, partial(matrix, at), biases[at]) for at, own in by_expert])
        return torch.cat([functional.linear(own, matrix(at).to(own.dtype), biases[at]) for at, own in by_expert])


def _forgetful_linear(x: Tensor, matrix: Callable[[], Tensor], bias: Tensor | None) -> Tensor:
    """Returns a linear layer's output. Its backward pass dequantizes the matrix again, so that no pass keeps it."""
    return LinearMap.of(
        x,
        lambda rows: functional.linear(rows, matrix().to(rows.dtype), bias),
        lambda dy: dy @ matrix().to(dy.dtype),
    )
