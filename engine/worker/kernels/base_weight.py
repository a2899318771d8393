"""A frozen weight and its two products, in the model's dtype or in FP8."""

from typing import Protocol

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
TINY = 1e-30  # keeps the scale of an all-zero row from being zero


class BaseWeight(Protocol):
    """[outputs, inputs]"""

    def product(self, x: Tensor) -> Tensor:
        """`x @ weight.T`"""

    def transposed_product(self, dy: Tensor) -> Tensor:
        """`dy @ weight`"""

    def dequantized(self) -> Tensor: ...


class DenseWeight:
    def __init__(self, values: Tensor) -> None:
        self._values = values

    def product(self, x: Tensor) -> Tensor:
        return x @ self._values.T

    def transposed_product(self, dy: Tensor) -> Tensor:
        return dy @ self._values

    def dequantized(self) -> Tensor:
        return self._values


class NarrowWeight(DenseWeight):
    def product(self, x: Tensor) -> Tensor:
        return x.float() @ self._values.float().T

    def transposed_product(self, dy: Tensor) -> Tensor:
        return dy.to(self._values.dtype) @ self._values


class Fp8Weight:
    """Scaled by output channel, and its inputs by row: one scale for a whole batch would carry a NaN to all of it.

    This form computes in float32 what an FP8 product gives, on any device.
    """

    def __init__(self, values: Tensor) -> None:
        self._values, scales = quantize_rows(values)
        self._scales = scales.T  # [1, outputs]

    def product(self, x: Tensor) -> Tensor:
        rows, scales = quantize_rows(x)
        return (rows.float() @ self._values.float().T * scales * self._scales).to(x.dtype)

    def transposed_product(self, dy: Tensor) -> Tensor:
        rows, scales = quantize_rows(dy * self._scales)
        return (rows.float() @ self._values.float() * scales).to(dy.dtype)

    def dequantized(self) -> Tensor:
        return self._values.float().mul_(self._scales.T)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and float32 scales [rows, 1]. As powers of two, they can be applied in any order."""
    scales = (x.abs().amax(1, keepdim=True).float().clamp(min=TINY) / FP8_MAX).log2().ceil().exp2()
    return (x / scales).to(FP8).contiguous(), scales
