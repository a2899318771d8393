"""Random weights in each quantized format, with their values worked out apart from the code under test."""

import torch

from engine.worker.kernels.quantized import Quantized, packed_codes
from tests.tiny import FP4_VALUES

FP8 = torch.float8_e4m3fn
# Each format has its kind of number, its scales' dtype and its group. A group of 0 is a whole row.
FORMATS = {
    "nvfp4": ("e2m1", FP8, 16),
    "nvfp4-power-of-two": ("e2m1", FP8, 16),
    "mxfp4": ("e2m1", torch.uint8, 32),
    "int4": ("int4", torch.bfloat16, 32),
    "int4-zeros-32": ("int4", torch.float16, 32),
    "int4-zeros-128": ("int4", torch.float16, 128),
    "int4-row": ("int4", torch.float32, 0),
    "fp8-block": ("e4m3", torch.float32, 128),
    "mxfp8": ("e4m3", torch.uint8, 32),
}


def example(name, shape, seed=0, device="cpu"):
    """Returns weights that use every code, under scales that span a wide range, and their values in float32."""
    number, dtype, group = FORMATS[name]
    group = group or shape[-1]
    generator = torch.Generator(device).manual_seed(seed)
    by_group = (*shape[:-1], -(-shape[-1] // group))
    groups = torch.arange(shape[-1], device=device) // group

    def integers(least, end, size):
        return torch.randint(least, end, size, generator=generator, device=device, dtype=torch.uint8)

    def fractions(size):
        return torch.rand(size, generator=generator, device=device)

    zeros = integers(0, 16, by_group) if "zeros" in name else None
    if number == "e4m3":
        codes = integers(0, 127, shape) | integers(0, 2, shape) << 7
        numbers = codes.view(FP8).float()
    else:
        codes = integers(0, 16, shape)
        numbers = codes.float() - (8 if zeros is None else zeros[..., groups])
        numbers = torch.tensor(FP4_VALUES, device=device)[codes.int()] if number == "e2m1" else numbers
        codes = packed_codes(codes)
    output_scales = None
    if dtype == FP8:
        scales, output_scales = integers(0, 127, by_group).view(FP8), fractions(shape[:-1]) / 448
        if "power-of-two" in name:
            output_scales = 1 / (1 << integers(1, 30, shape[:-1]).int())
        factors = scales.float() * output_scales[..., None]
    elif dtype == torch.uint8:
        scales = integers(107, 139, by_group)
        factors = 2.0 ** (scales.float() - 127)
    else:
        scales = (fractions(by_group) ** 4 - 0.01).to(dtype)
        factors = scales.float()
    return Quantized(number, codes, scales, group, zeros, output_scales), numbers * factors[..., groups]
