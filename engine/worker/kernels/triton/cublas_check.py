"""Compares cuBLAS's products with Triton's on a real weight.

Few rows go through Triton and many through cuBLAS. Exact numerics need both to add their terms in one order, and cuBLAS
chooses its order by the GPU, its release and the product's shape.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.worker.kernels.triton.matmul import ScaledWeight, UnsplitWeight

_ROW_COUNTS = (200, 512, 2048, 8192)
_MOST_ELEMENTS = 1 << 27  # of an input or an output, so that the check fits beside the weights


@torch.no_grad()
def agrees_with_triton(weight: UnsplitWeight | ScaledWeight, values: Tensor) -> bool:
    """Returns whether many rows at once get the bits that they get a few at a time. `values` made the `weight`."""
    (outputs, inputs), few_rows = values.shape, int(weight.most_rows)
    generator = torch.Generator(values.device).manual_seed(0)

    def agrees(product: Callable[[Tensor], Tensor], rows: int, width: int) -> bool:
        x = torch.randn(rows, width, generator=generator, device=values.device, dtype=values.dtype)
        pieces = zip(x.split(few_rows), product(x).split(few_rows), strict=True)
        return all(torch.equal(product(piece), expected) for piece, expected in pieces)

    products: list[tuple[Callable[[Tensor], Tensor], int]] = [(weight.product, inputs)]
    if isinstance(weight, UnsplitWeight):  # In FP8, the backward product is cuBLAS's for any number of rows.
        products.append((weight.transposed_product, outputs))
    most_rows = max(2, _MOST_ELEMENTS // max(outputs, inputs) // few_rows) * few_rows
    row_counts = sorted({min(rows, most_rows) for rows in _ROW_COUNTS})
    return all(agrees(product, rows, width) for product, width in products for rows in row_counts)
