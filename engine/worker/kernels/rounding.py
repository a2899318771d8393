"""Rounds weights to the nearest numbers of a 4-bit format, as `--quantize` asks. It works on the meta device too."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.base_weight import FP8, FP8_MAX, TINY
from engine.worker.kernels.quantized import (
    E2M1_MAGNITUDES,
    EXPONENT_BIAS,
    Quantized,
    fuse,
    packed_codes,
    row_pieces,
    stack,
)

_NVFP4_GROUP = 16
_MXFP4_GROUP = 32
_LARGEST = E2M1_MAGNITUDES[-1]
# MXFP4's exponents are clamped to plus or minus this value, which no trained weight comes near.
_MOST_EXPONENT = 32


def to_nvfp4(values: Tensor) -> Quantized:
    """Rounds a matrix, or a stack of them. Each matrix's global scale puts its largest scale near the top of FP8.

    The global scale is a power of two. bfloat16 then holds every weight exactly, and kernels unpack them faster.
    """
    if values.dim() == 3:
        return _each_expert(values, to_nvfp4)
    least_scale = values.abs().amax().float().clamp(min=TINY) / (_LARGEST * FP8_MAX)
    global_scale = least_scale / least_scale.frexp().mantissa

    def rounded(rows: Tensor) -> Quantized:
        groups = _groups(rows, _NVFP4_GROUP)
        scales = (groups.abs().amax(2) / _LARGEST / global_scale).clamp(max=FP8_MAX).to(FP8)
        codes = _nearest_codes(groups, (scales.float() * global_scale).clamp(min=TINY), rows.shape[1])
        return Quantized("e2m1", codes, scales, _NVFP4_GROUP, output_scales=global_scale.repeat(len(rows)))

    return rounded(values) if values.is_meta else fuse([rounded(values[where]) for where in row_pieces(values.shape)])


def to_mxfp4(values: Tensor) -> Quantized:
    """Rounds a matrix, or a stack of them. Weights that were in MXFP4 before keep their values."""
    if values.dim() == 3:
        return _each_expert(values, to_mxfp4)
    groups = _groups(values, _MXFP4_GROUP)
    exponents = (groups.abs().amax(2) / _LARGEST).log2().ceil().clamp(-_MOST_EXPONENT, _MOST_EXPONENT)
    codes = _nearest_codes(groups, exponents.exp2(), values.shape[1])
    return Quantized("e2m1", codes, (exponents + EXPONENT_BIAS).to(torch.uint8), _MXFP4_GROUP)


def _each_expert(values: Tensor, to_format: Callable[[Tensor], Quantized]) -> Quantized:
    # On the meta device, where `doctor` builds a model, one expert gives the shapes of all.
    if values.is_meta:
        return to_format(values[0]).map(lambda each: each.new_empty(len(values), *each.shape))
    return stack(list(map(to_format, values)))


def _groups(matrix: Tensor, group: int) -> Tensor:
    return functional.pad(matrix.float(), (0, -matrix.shape[1] % group)).reshape(len(matrix), -1, group)


def _nearest_codes(groups: Tensor, scales: Tensor, inputs: int) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=groups.device)
    scaled = (groups / scales[..., None]).flatten(1)[:, :inputs].contiguous()
    nearest = torch.bucketize(scaled.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True)
    return packed_codes(nearest.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3)
