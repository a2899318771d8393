"""Compares cuBLAS's matmuls with Triton's on a real weight.

Few rows go through Triton and many through cuBLAS. Exact numerics need both to add their terms in one order, and cuBLAS
chooses its order by the GPU, its release and the matmul's shape.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from engine.worker.device import Device
from engine.worker.kernels.triton.matmul import ScaledWeight, UnsplitWeight
from engine.worker.kernels.triton.quantized_weights import TiledWeight

CheckedWeight: TypeAlias = UnsplitWeight | ScaledWeight | TiledWeight

_ROW_COUNTS = (200, 512, 2048, 8192)
# An input or an output has at most this many elements, so that the check fits beside the weights.
_MOST_ELEMENTS = 1 << 27


@torch.no_grad()
def agrees_with_triton(weight: CheckedWeight, shape: torch.Size, device: Device) -> bool:
    """Returns whether many rows at once get the bits that they get a few at a time."""
    outputs, inputs = shape
    few_rows = int(weight.most_rows)
    generator = torch.Generator(device.where).manual_seed(0)

    def agrees(matmul: Callable[[Tensor], Tensor], rows: int, width: int) -> bool:
        x = torch.randn(rows, width, generator=generator, device=device.where, dtype=device.dtype)
        pieces = zip(x.split(few_rows), matmul(x).split(few_rows), strict=True)
        return all(torch.equal(matmul(piece), expected) for piece, expected in pieces)

    matmuls: list[tuple[Callable[[Tensor], Tensor], int]] = [(weight.matmul, inputs)]
    # In FP8, cuBLAS computes the backward matmul for any number of rows.
    if not isinstance(weight, ScaledWeight):
        matmuls.append((weight.transposed_matmul, outputs))
    most_rows = max(2, _MOST_ELEMENTS // max(outputs, inputs) // few_rows) * few_rows
    row_counts = sorted({min(rows, most_rows) for rows in _ROW_COUNTS})
    return all(agrees(matmul, rows, width) for matmul, width in matmuls for rows in row_counts)
