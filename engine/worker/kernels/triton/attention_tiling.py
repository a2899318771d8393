"""Chooses the tiles and launch options of the attention kernels, for a GPU and a head size.

A query tile has pairs of a token and a head. Its size changes no bit of the forward pass, but FP8 keys need 64 or more.
"""

from typing import NamedTuple

from engine.worker.kernels.triton.sizes import IS_HOPPER, SHARED_MEMORY_BYTES

WIDE_TILE = 64


class Tiling(NamedTuple):
    """The sizes of the tiles, and each launch's options."""

    by_queries: dict[str, int]
    by_keys: dict[str, int]
    query_tile: int = WIDE_TILE
    key_tile: int = WIDE_TILE
    forward: dict[str, int] = {"num_warps": 4, "num_stages": 3}  # noqa: RUF012
    # This launch reads the prompts that decoding sequences share, in tiles of WIDE_TILE.
    prompts: dict[str, int] = forward
    # With so few registers, three programs share a multiprocessor.
    decoding: dict[str, int] = {"num_warps": 4, "num_stages": 3, "maxnreg": 168}  # noqa: RUF012


_SMALL_HEADS = Tiling(
    by_queries={"STEP": 64, "num_warps": 4, "num_stages": 2},
    by_keys={"STEP": 64, "STAGES": 2, "VALUES_APART": False, "num_warps": 4},
)
_LARGE_HEADS = Tiling(
    by_queries={"STEP": 64, "num_warps": 8, "num_stages": 2},
    by_keys={"STEP": 32, "STAGES": 3, "VALUES_APART": False, "num_warps": 8},
)
if SHARED_MEMORY_BYTES < 160 << 10:
    _LARGE_HEADS = Tiling(
        by_queries={"STEP": 16, "num_warps": 8, "num_stages": 2},
        by_keys={"STEP": 16, "STAGES": 2, "VALUES_APART": False, "num_warps": 8},
    )

# On a Hopper, each group of four warps needs 64 rows of its own, or the groups repeat each other's matmuls. A page's
# address is loaded before its keys, so it takes five stages to fetch the keys two steps ahead.
_HOPPER_128 = Tiling(
    by_queries={"STEP": 64, "num_warps": 8, "num_stages": 5},
    by_keys=_SMALL_HEADS.by_keys,
    query_tile=128,
    forward={"num_warps": 8, "num_stages": 5},
    prompts={"num_warps": 4, "num_stages": 5},
    decoding=_SMALL_HEADS.decoding | {"num_stages": 2},
)
_HOPPER_256 = _HOPPER_128._replace(
    by_queries={"STEP": 32, "num_warps": 8, "num_stages": 5},
    by_keys={"STEP": 32, "STAGES": 3, "VALUES_APART": True, "num_warps": 8},
    key_tile=128,
    decoding={"num_warps": 4, "num_stages": 5, "maxnreg": 255},
)


def tiling_for(head_size: int) -> Tiling:
    if IS_HOPPER and 64 < head_size <= 256:
        return _HOPPER_128 if head_size <= 128 else _HOPPER_256
    return _SMALL_HEADS if head_size <= 128 else _LARGE_HEADS
