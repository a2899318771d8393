"""Base weights that are made of others, for the quantized checkpoints that one matrix cannot represent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.worker.kernels.base_weight import BaseWeight


class JoinedWeight:
    """Fused linear layers whose formats differ, so that each run of like ones has a matmul of its own."""

    def __init__(self, parts: Sequence[BaseWeight], outputs: Sequence[int]) -> None:
        self._parts, self._outputs = parts, list(outputs)

    def matmul(self, x: Tensor) -> Tensor:
        return torch.cat([part.matmul(x) for part in self._parts], 1)

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        pieces = zip(self._parts, dy.split(self._outputs, 1), strict=True)
        first, *others = (part.transposed_matmul(own.contiguous()) for part, own in pieces)
        return sum(others, first)

    def dequantized(self) -> Tensor:
        return torch.cat([part.dequantized() for part in self._parts])


class ReorderedWeight:
    """A weight whose column `j` belongs to input `order[j]`, which is how GPTQ's act-order gets contiguous groups."""

    def __init__(self, weight: BaseWeight, order: Tensor) -> None:
        self._weight, self._order, self._inverse = weight, order, order.argsort()

    def matmul(self, x: Tensor) -> Tensor:
        return self._weight.matmul(x.index_select(1, self._order))

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        return self._weight.transposed_matmul(dy).index_select(1, self._inverse)

    def dequantized(self) -> Tensor:
        return self._weight.dequantized().index_select(1, self._inverse)
