"""Chooses the tiles and launch options of the attention kernels, for a GPU and a head size.

A query tile has pairs of a token and a head. Its size changes no bit of the forward pass, but the tiles that read
FP8 keys must either all have 64 or more, or all have one size.
"""

from typing import NamedTuple

from engine.worker.kernels.triton.query_tiles import STEP_TOKENS
from engine.worker.kernels.triton.sizes import IS_HOPPER, SHARED_MEMORY_BYTES, next_power_of_2

WIDE_TILE = 64
_DECODING_TILE = 16


class AttentionTiling(NamedTuple):
    """The sizes of the tiles, and each launch's options."""

    by_queries: dict[str, int]
    by_keys: dict[str, int]
    query_tile: int = WIDE_TILE
    key_tile: int = WIDE_TILE
    # The forward pass takes so many keys at a time. This does decide its bits, so all its launches have the same.
    step: int = STEP_TOKENS
    forward: dict[str, int] = {"num_warps": 4, "num_stages": 3}  # noqa: RUF012
    # This launch reads the prompts that decoding sequences share, in tiles of WIDE_TILE.
    prompts: dict[str, int] = forward
    # With so few registers, three programs share a multiprocessor.
    decoding: dict[str, int] = {"num_warps": 4, "num_stages": 3, "maxnreg": 168}  # noqa: RUF012


_SMALL_HEADS = AttentionTiling(
    by_queries={"STEP": 64, "num_warps": 4, "num_stages": 2},
    by_keys={"STEP": 64, "STAGES": 2, "VALUES_APART": False, "num_warps": 4},
)
_LARGE_HEADS = AttentionTiling(
    by_queries={"STEP": 64, "num_warps": 8, "num_stages": 2},
    by_keys={"STEP": 32, "STAGES": 3, "VALUES_APART": False, "num_warps": 8},
    step=32,
)
if SHARED_MEMORY_BYTES < 160 << 10:
    _LARGE_HEADS = AttentionTiling(
        by_queries={"STEP": 16, "num_warps": 8, "num_stages": 2},
        by_keys={"STEP": 16, "STAGES": 2, "VALUES_APART": False, "num_warps": 8},
        step=32,
    )

# On a Hopper, each group of four warps needs 64 rows of its own, or the groups repeat each other's matmuls. A page's
# address is loaded before its keys, so it takes five stages to fetch the keys two steps ahead.
_HOPPER_128 = AttentionTiling(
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
    step=32,
    decoding={"num_warps": 4, "num_stages": 5, "maxnreg": 255},
)

# With heads of 512, only the smallest tiles fit the shared memory of every GPU.
_HUGE_HEADS = AttentionTiling(
    by_queries={"STEP": 16, "num_warps": 8, "num_stages": 1},
    by_keys={"STEP": 16, "STAGES": 1, "VALUES_APART": False, "num_warps": 8},
    query_tile=16,
    key_tile=16,
    step=16,
    forward={"num_warps": 8, "num_stages": 3},
    prompts={"num_warps": 8, "num_stages": 3},
    decoding={"num_warps": 8, "num_stages": 3},
)
# Here both groups of four warps compute a tile's scores, and each then takes half of the columns of its result.
_HOPPER_512 = _HUGE_HEADS._replace(
    by_queries={"STEP": 16, "num_warps": 8, "num_stages": 3},
    by_keys={"STEP": 16, "STAGES": 2, "VALUES_APART": True, "num_warps": 8},
    query_tile=WIDE_TILE,
    key_tile=WIDE_TILE,
    step=32,
)


def tiling_for(head_size: int) -> AttentionTiling:
    if head_size > 256:
        return _HOPPER_512 if IS_HOPPER else _HUGE_HEADS
    if IS_HOPPER and 64 < head_size <= 256:
        return _HOPPER_128 if head_size <= 128 else _HOPPER_256
    return _SMALL_HEADS if head_size <= 128 else _LARGE_HEADS


def decoding_tile(group: int) -> int:
    """Returns the size of a decoding tile, which has room for at least one token's `group` of query heads."""
    return max(_DECODING_TILE, next_power_of_2(group))
