"""The frozen matrices of a layer's experts. They may be quantized, but their inputs never are."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from engine.worker.kernels.base_weight import quantize_rows
from engine.worker.kernels.quantized import Quantized


class ExpertWeights(Protocol):
    """A matrix of shape [outputs, inputs] for each expert, and perhaps a bias."""

    bias: Tensor | None

    def dequantized(self) -> Tensor: ...

    def by_expert(self) -> Callable[[int], Tensor]:
        """Returns a function that gives one expert's matrix, dequantized."""


class StackedExperts:
    """The matrices of all experts in one tensor, in the model's dtype or in FP8 with a scale for each output."""

    def __init__(self, parameter: Tensor, is_transposed: bool, bias: Tensor | None, fp8: bool) -> None:
        self._parameter = parameter
        self._is_transposed = is_transposed
        self.bias = bias
        self.scales: Tensor | None = None  # [experts, outputs]
        if fp8:
            # Rounding one expert at a time keeps the temporaries small, but would be slow on the meta device.
            pieces = [self.values.flatten(0, 1)] if parameter.is_meta else self.values
            values, scales = zip(*map(quantize_rows, pieces), strict=True)
            self._parameter = torch.cat(values).view(self.values.shape)
            self._is_transposed = False
            self.scales = torch.cat(scales).view(self._parameter.shape[:2])

    @property
    def values(self) -> Tensor:
        """The matrices, as [experts, outputs, inputs]."""
        return self._parameter.mT if self._is_transposed else self._parameter

    def dequantized(self) -> Tensor:
        if self.scales is None:
            return self.values
        # The scales are powers of two, so bfloat16 is exact. The memory plan leaves no room for a stack in float32.
        return self.values.bfloat16().mul_(self.scales[..., None].bfloat16())

    def by_expert(self) -> Callable[[int], Tensor]:
        matrices = self.values.unbind()
        scales = self.scales
        return matrices.__getitem__ if scales is None else lambda at: matrices[at].float() * scales[at, :, None]


class QuantizedExperts:
    """The matrices of all experts, quantized in groups. Each is dequantized when it is needed."""

    def __init__(self, values: Quantized, bias: Tensor | None) -> None:
        self._values = values
        self.bias = bias

    def dequantized(self) -> Tensor:
        return self._values.dequantized()

    def by_expert(self) -> Callable[[int], Tensor]:
        return lambda at: self._values[at].dequantized()
