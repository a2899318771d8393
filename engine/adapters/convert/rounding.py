"""Rounds merged weights to a 16-bit type without losing a small update.

A few steps at a low learning rate move most weights by less than half the gap between two bfloat16 values, so rounding
to the nearest would put them back where they started. Stochastic rounding moves each by the right amount on average.
"""

import numpy as np
import torch
from torch import Tensor

_CHUNK_VALUES = 1 << 18  # The temporaries stay in the CPU's cache, however large the weight is.


def round_stochastically(weight: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """Returns a contiguous copy in which each value is one of its two neighbours in `dtype`, the nearer more often.

    A value that `dtype` can hold stays as it is, and the same `seed` gives the same result.
    """
    rounded = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype == weight.dtype or dtype.itemsize != 2:
        return rounded
    generator = np.random.default_rng(list(seed.encode()))
    chunks = zip(weight.reshape(-1).split(_CHUNK_VALUES), rounded.view(-1).split(_CHUNK_VALUES), strict=True)
    for exact, nearest in chunks:
        # The bits of floats count upwards with their magnitude, so the other neighbour is one integer away.
        bits = nearest.view(torch.int16)
        error = exact.float().abs() - nearest.float().abs()
        step = error.sign().to(torch.int16)
        gap = ((bits + step).view(dtype).float() - nearest.float()).abs()
        draws = torch.from_numpy(generator.random(len(exact), np.float32))
        bits += step * (draws * gap < error.abs())
    return rounded
