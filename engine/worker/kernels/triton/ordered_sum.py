"""Adds up the terms of the tensor-parallel ranks."""

import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.triton.sizes import cdiv

_BLOCK = 2048


# It follows a collective, which knows nothing of early launches, so it is launched as usual.
@triton.jit
def _sum_in_order(terms: tl.tensor, out: tl.tensor, size: tl.tensor, TERMS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    pointers = terms + places
    total = tl.load(pointers, inside, 0.0).to(tl.float32)
    for _ in tl.static_range(1, TERMS):
        pointers += size
        total += tl.load(pointers, inside, 0.0).to(tl.float32)
    tl.store(out + places, total, inside)


def sum_in_order(terms: Tensor) -> Tensor:
    out = terms.new_empty(terms.shape[1:])
    _sum_in_order[(cdiv(out.numel(), _BLOCK),)](terms, out, size=out.numel(), TERMS=len(terms), BLOCK=_BLOCK)
    return out
