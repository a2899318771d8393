"""Random numbers as a pure function of a key and a counter.

They are the same on any device, in any batch and in any release.
"""

import numpy as np
import torch
import xxhash
from torch import Tensor

from engine.records.base import Array

_WORD = 0xFFFFFFFF


def key_of(*names: object) -> Array:
    """Returns a key made from the names, as two int64 numbers of 32 bits each."""
    digest = xxhash.xxh64_intdigest(" ".join(map(str, names)).encode())
    return np.array([digest >> 32, digest & _WORD], dtype=np.int64)


def uniform(keys: Tensor, major: Tensor, minor: Tensor) -> Tensor:
    """Returns float32 numbers strictly between 0 and 1.

    `keys` is [..., 2], and its other dimensions broadcast with the two counters, `major` and `minor`.
    """
    bits = _scramble(_scramble(keys[..., 0] ^ major) + _scramble(keys[..., 1] ^ minor))
    return ((bits >> 9).to(torch.float32) + 0.5) * 2.0**-23


def _scramble(words: Tensor) -> Tensor:
    # The multipliers are below 2^31, so no multiplication overflows int64.
    words = words & _WORD
    words = ((words ^ (words >> 16)) * 0x21F0AAAD) & _WORD
    words = ((words ^ (words >> 15)) * 0x735A2D97) & _WORD
    return words ^ (words >> 15)
