"""The frozen matrices of a layer's experts. They may be quantized, but their inputs never are."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.base_weight import quantize_rows
from engine.worker.kernels.quantized import Quantized

# This many inputs share one power of two as their scale.
MXFP4_GROUP = 32
STEP_GROUPS = 4
# Exponents are clamped to plus or minus this value, which no trained weight comes near.
MOST_EXPONENT = 32
# For each group of a step, these say how far left a code's magnitude ("size") and its sign must move to reach their
# places in a bfloat16.
# Where the two are equal, one shift and one mask unpack a code.
SIZE_SHIFTS = (0, 3, 6, -3)
SIGN_SHIFTS = (0, 3, 1, 2)
_SIZE_BIT, _SIGN_BIT = 6, 15
# A code's low three bits index these magnitudes, and its fourth bit is the sign.
_MXFP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS = 127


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
            values, scales = zip(*map(quantize_rows, self.values), strict=True)
            self._parameter = torch.stack(values)
            self._is_transposed = False
            self.scales = torch.stack(scales)[..., 0]

    @property
    def values(self) -> Tensor:
        """The matrices, as [experts, outputs, inputs]."""
        return self._parameter.mT if self._is_transposed else self._parameter

    def dequantized(self) -> Tensor:
        return self.values if self.scales is None else self.values.float().mul_(self.scales[..., None])

    def by_expert(self) -> Callable[[int], Tensor]:
        matrices = self.values.unbind()
        scales = self.scales
        return matrices.__getitem__ if scales is None else lambda at: matrices[at].float() * scales[at, :, None]


class Mxfp4Experts:
    """The matrices of all experts in MXFP4, the format of gpt-oss's checkpoints, whose weights it keeps exactly.

    The memory layout is our own. Inputs are cut into steps of four groups. For each step and output, `codes` has a
    16-bit word for each place in a group, which holds the four groups' codes, and `exponents` has the four groups'
    biased exponents.
    """

    def __init__(self, values: Tensor, bias: Tensor | None) -> None:
        """Quantizes `values`, which is [experts, outputs, inputs]."""
        self.shape = values.shape
        self.bias = bias
        self._dtype = values.dtype
        sizes = torch.tensor(_MXFP4_SIZES, device=values.device)
        self._numbers = torch.cat([sizes, -sizes])
        self._midpoints = (sizes[1:] + sizes[:-1]) / 2
        shifts = torch.tensor([SIZE_SHIFTS, SIGN_SHIFTS], dtype=torch.int32, device=values.device)[..., None]
        self._size_bits = _SIZE_BIT - shifts[0]
        self._sign_bits = _SIGN_BIT - shifts[1]
        # On the meta device, where `doctor` builds a model, one expert gives the shapes of all.
        quantized = [self._quantize(values[0])] * len(values) if values.is_meta else map(self._quantize, values)
        codes, exponents = zip(*quantized, strict=True)
        self.codes = torch.stack(codes)  # int16 [experts, steps, outputs, group]
        self.exponents = torch.stack(exponents)  # uint8 [experts, steps, outputs, groups]

    def dequantized(self) -> Tensor:
        return torch.stack(list(map(self._dequantize, range(len(self.codes)))))

    def by_expert(self) -> Callable[[int], Tensor]:
        return self._dequantize

    def _quantize(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        padded = functional.pad(matrix.float(), (0, -matrix.shape[1] % (STEP_GROUPS * MXFP4_GROUP)))
        groups = padded.reshape(len(matrix), -1, STEP_GROUPS, MXFP4_GROUP).transpose(0, 1).contiguous()
        exponents = (groups.abs().amax(3) / _MXFP4_SIZES[-1]).log2().ceil().clamp(-MOST_EXPONENT, MOST_EXPONENT)
        scaled = groups / exponents.exp2()[..., None]
        sizes = torch.bucketize(scaled.abs(), self._midpoints)
        signs = (scaled < 0).int()
        codes = sizes << self._size_bits | signs << self._sign_bits
        return codes.sum(2).to(torch.int16), (exponents + _EXPONENT_BIAS).to(torch.uint8)

    def _dequantize(self, expert: int) -> Tensor:
        words = self.codes[expert, :, :, None]
        numbers = self._numbers[words >> self._size_bits & 7 | (words >> self._sign_bits & 1) << 3]
        groups = numbers * (self.exponents[expert, ..., None].float() - _EXPONENT_BIAS).exp2()
        return groups.transpose(0, 1).flatten(1)[:, : self.shape[2]].to(self._dtype)


class QuantizedExperts:
    """The matrices of all experts, quantized in groups. Each is dequantized when it is needed."""

    def __init__(self, values: Quantized, bias: Tensor | None) -> None:
        self._values = values
        self.bias = bias

    def dequantized(self) -> Tensor:
        return self._values.dequantized()

    def by_expert(self) -> Callable[[int], Tensor]:
        return lambda at: self._values[at].dequantized()
