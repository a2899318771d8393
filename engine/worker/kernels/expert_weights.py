"""The frozen matrices of a layer's experts. Only they are quantized, never their inputs."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.base_weight import quantize_rows

MXFP4_GROUP = 32  # inputs that share a power of two
STEP_GROUPS = 4
MOST_EXPONENT = 32  # either way; no trained weight comes near it
# For each group of a step, how far left its sizes and its signs must move to reach their places in a bfloat16.
# Where the two are equal, one shift and one mask unpack a code.
SIZE_SHIFTS, SIGN_SHIFTS = (0, 3, 6, -3), (0, 3, 1, 2)
_SIZE_BIT, _SIGN_BIT = 6, 15
_MXFP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # a code's low three bits; the fourth is its sign
_EXPONENT_BIAS = 127


class StackedExperts:
    """In the model's dtype, or in FP8 with a scale for each output."""

    def __init__(self, parameter: Tensor, is_transposed: bool, bias: Tensor | None, fp8: bool) -> None:
        self._parameter, self._is_transposed, self.bias = parameter, is_transposed, bias
        self.scales: Tensor | None = None  # [experts, outputs]
        if fp8:
            values, scales = zip(*map(quantize_rows, self.values), strict=True)
            self._parameter, self._is_transposed = torch.stack(values), False
            self.scales = torch.stack(scales)[..., 0]

    @property
    def values(self) -> Tensor:
        """[experts, outputs, inputs]"""
        return self._parameter.mT if self._is_transposed else self._parameter

    def dequantized(self) -> Tensor:
        return self.values if self.scales is None else self.values.float().mul_(self.scales[..., None])

    def by_expert(self) -> Callable[[int], Tensor]:
        """Returns a function that gives one expert's matrix, dequantized."""
        matrices, scales = self.values.unbind(), self.scales
        return matrices.__getitem__ if scales is None else lambda at: matrices[at].float() * scales[at, :, None]


class Mxfp4Experts:
    """In the format of gpt-oss's checkpoints, whose weights so stay exactly what they are. The layout is our own.

    Inputs are cut into steps of four groups. For each step and output, `codes` has a word for each place in a group,
    with the four groups' codes, and `exponents` has the four groups' biased exponents.
    """

    def __init__(self, values: Tensor, bias: Tensor | None) -> None:
        """`values` is [experts, outputs, inputs]."""
        self.shape, self.bias, self._dtype = values.shape, bias, values.dtype
        sizes = torch.tensor(_MXFP4_SIZES, device=values.device)
        self._numbers, self._midpoints = torch.cat([sizes, -sizes]), (sizes[1:] + sizes[:-1]) / 2
        shifts = torch.tensor([SIZE_SHIFTS, SIGN_SHIFTS], dtype=torch.int32, device=values.device)[..., None]
        self._size_bits, self._sign_bits = _SIZE_BIT - shifts[0], _SIGN_BIT - shifts[1]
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
        sizes, signs = torch.bucketize(scaled.abs(), self._midpoints), (scaled < 0).int()
        codes = sizes << self._size_bits | signs << self._sign_bits
        return codes.sum(2).to(torch.int16), (exponents + _EXPONENT_BIAS).to(torch.uint8)

    def _dequantize(self, expert: int) -> Tensor:
        words = self.codes[expert, :, :, None]
        numbers = self._numbers[words >> self._size_bits & 7 | (words >> self._sign_bits & 1) << 3]
        groups = numbers * (self.exponents[expert, ..., None].float() - _EXPONENT_BIAS).exp2()
        return groups.transpose(0, 1).flatten(1)[:, : self.shape[2]].to(self._dtype)


ExpertWeights: TypeAlias = StackedExperts | Mxfp4Experts
