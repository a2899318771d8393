"""Divides the gradients of a batch's keys and values among the programs of a GPU.

Spans lie in depth-first order, so the rows that can see a key are those from it to the end of its subtree. Where a tile
is cut depends on its own tree alone, because the cuts decide how its gradient is rounded.
"""

from typing import NamedTuple

import numpy as np

from engine.records.base import Array
from engine.worker.batch.packed import PackedBatch
from engine.worker.kernels.tables import cut

# A prompt of up to this length has few tiles of keys, and a whole group's rows see them. Each is cut into pieces.
_LONGEST_SPLIT_SPAN = 2048
_PIECE_ROWS = 2048


class KeyTiles(NamedTuple):
    """Runs of keys, each with a range of the rows that see them. Each field is a column of the kernel's table."""

    first_rows: Array
    key_counts: Array
    # The tile visits the rows from `begins` up to `ends`, which are counted from its first row.
    begins: Array
    ends: Array
    has_children: Array
    # This is where the tile leaves its piece of the gradient, or -1 if it writes the whole gradient.
    pieces: Array


class SplitKeyTiles(NamedTuple):
    """The runs of keys that were cut into pieces, each with its range of those pieces."""

    first_rows: Array
    key_counts: Array
    first_pieces: Array
    end_pieces: Array


def most_pieces(rows: int, tile_keys: int) -> int:
    """Returns how many pieces a graph of so many rows has room for. Only prompts within prompts can need more."""
    return rows // _PIECE_ROWS * (_LONGEST_SPLIT_SPAN // tile_keys)


def key_tiles(batch: PackedBatch, tile_keys: int) -> tuple[KeyTiles, SplitKeyTiles]:
    spans, within = cut(batch.lengths, tile_keys)
    first_rows = batch.starts[spans] + within
    key_counts = np.minimum(batch.lengths[spans] - within, tile_keys)
    seen_by = batch.subtree_ends[spans] - first_rows
    has_children = (batch.subtree_ends > batch.ends)[spans]
    is_short_prompt = has_children & (batch.lengths[spans] <= _LONGEST_SPLIT_SPAN)
    piece_counts = np.where(is_short_prompt, (seen_by // _PIECE_ROWS).clip(1), 1)

    owners, piece = cut(piece_counts, 1)
    is_piece = piece_counts[owners] > 1
    tiles = KeyTiles(
        first_rows=first_rows[owners],
        key_counts=key_counts[owners],
        begins=piece * _PIECE_ROWS,
        ends=np.where(piece + 1 == piece_counts[owners], seen_by[owners], (piece + 1) * _PIECE_ROWS),
        has_children=has_children[owners],
        pieces=np.where(is_piece, is_piece.cumsum() - 1, -1),
    )
    split = np.flatnonzero(piece_counts > 1)
    end_pieces = piece_counts[split].cumsum()
    return tiles, SplitKeyTiles(first_rows[split], key_counts[split], end_pieces - piece_counts[split], end_pieces)
