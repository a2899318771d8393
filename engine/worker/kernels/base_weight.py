"""A frozen weight with its forward and backward matmuls, in the model's dtype or quantized."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from engine.worker.kernels.quantized import Quantized

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# This floor keeps the scale of an all-zero row from being zero.
TINY = 1e-30


class BaseWeight(Protocol):
    """A matrix of the base model, of shape [outputs, inputs]."""

    def matmul(self, x: Tensor) -> Tensor:
        """Returns `x @ weight.T`."""

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        """Returns `dy @ weight`."""

    def dequantized(self) -> Tensor: ...


@runtime_checkable
class TransposingWeight(Protocol):
    """A weight whose backward matmul first makes a transposed copy, unless it has been given one to keep."""

    kept_transpose: Tensor | None

    @property
    def transpose_bytes(self) -> int: ...

    def transpose(self) -> Tensor: ...


class DenseWeight:
    """A weight that is kept in the model's dtype."""

    def __init__(self, values: Tensor) -> None:
        self._values = values

    def matmul(self, x: Tensor) -> Tensor:
        return x @ self._values.T

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        return dy @ self._values

    def dequantized(self) -> Tensor:
        return self._values


class NarrowWeight(DenseWeight):
    """A weight with few outputs, such as a router's, whose forward matmul returns float32."""

    def matmul(self, x: Tensor) -> Tensor:
        return x.float() @ self._values.float().T

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        return dy.to(self._values.dtype) @ self._values


class QuantizedWeight:
    """A weight that is dequantized for each matmul, whose inputs stay in the model's dtype. It works on any device."""

    def __init__(self, values: Quantized) -> None:
        self._values = values

    def matmul(self, x: Tensor) -> Tensor:
        return x @ self._values.dequantized(x.dtype).T

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        return dy @ self._values.dequantized(dy.dtype)

    def dequantized(self) -> Tensor:
        return self._values.dequantized()


class Fp8Weight:
    """A weight in FP8, with a scale for each output channel.

    Its inputs are scaled row by row, because one scale for a whole batch would carry a NaN to all of it. This class
    computes in float32 what an FP8 matmul gives, so it works on any device.
    """

    def __init__(self, values: Tensor) -> None:
        self._values, scales = quantize_rows(values)
        self._scales = scales.T  # [1, outputs]

    def matmul(self, x: Tensor) -> Tensor:
        rows, scales = quantize_rows(x)
        return (rows.float() @ self._values.float().T * scales * self._scales).to(x.dtype)

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        rows, scales = quantize_rows(dy * self._scales)
        return (rows.float() @ self._values.float() * scales).to(dy.dtype)

    def dequantized(self) -> Tensor:
        return self._values.float().mul_(self._scales.T)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values and float32 scales [rows, 1]. The scales are powers of two, so they apply in any order."""
    scales = (x.abs().amax(1, keepdim=True).float().clamp(min=TINY) / FP8_MAX).log2().ceil().exp2()
    return (x / scales).to(FP8).contiguous(), scales
