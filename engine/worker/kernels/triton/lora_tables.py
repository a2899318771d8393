"""Builds the tables of the LoRA kernels: those of a batch's tiles and adapters, and those of a factor's slices."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.worker.batch.packed import Segment
from engine.worker.kernels.interface import Tables
from engine.worker.kernels.lora import ColumnSlice, LoraFactor
from engine.worker.kernels.tables import counted_rows
from engine.worker.kernels.triton import lora_tiles
from engine.worker.kernels.triton.sizes import cdiv
from engine.worker.layout import ALIGNMENT, Weights

# A graph has this many extra programs, for the short tile that ends each segment.
_SPARE_TILES = 8


class LoraTables(NamedTuple):
    """The tables that `lora_tiles` reads, and the numbers of programs that share them.

    `adapter_ranges` is a counted table of the ranges of consecutive segments that have the same adapter.
    """

    adapters: Tensor
    adapter_ranges: Tensor
    range_programs: int
    tiles: Tensor
    tile_rows: int
    tile_programs: int
    # The shape is [experts, at least segments + 1]. A row has the first row of each segment, and then the end.
    edges: Tensor
    # These are the counters of `shrink_overlapped`, which are zero between launches.
    arrivals: Tensor
    first_expert: int = 0


class Slices(NamedTuple):
    """A factor's slices on the device, in units of `align`."""

    table: Tensor
    align: int
    # These are the index of each part's first slice, and then the end.
    edges: Tensor
    widest: int


def upload_tables(
    segments: Sequence[Segment], rows: int, tile_rows: int, tables: Tables, arrivals: Tensor
) -> LoraTables:
    """Uploads the tables for these segments. `rows` includes any padding."""
    # Lists are faster than numpy here, because these are short and every decoding step makes them.
    tiles = [
        (at, min(at + tile_rows, end), owner, 0)
        for owner, (start, end, _) in enumerate(segments)
        for at in range(start, end, tile_rows)
    ]
    ranges = [list(indices) for _, indices in groupby(range(len(segments)), lambda index: segments[index].weights)]
    return LoraTables(
        adapters=tables.put("adapters", np.array([_adapter(segment.weights) for segment in segments])),
        adapter_ranges=tables.put(
            "adapter ranges", counted_rows([(indices[0], indices[-1] + 1) for indices in ranges])
        ),
        range_programs=_SPARE_TILES if tables.is_static else len(ranges),
        tiles=tables.put("lora tiles", counted_rows(tiles)),
        tile_rows=tile_rows,
        tile_programs=cdiv(rows, tile_rows) + _SPARE_TILES if tables.is_static else len(tiles),
        edges=tables.put("segment edges", np.array([0, *(segment.end for segment in segments)]))[None],
        arrivals=arrivals,
    )


def shrink_columns(width: int) -> int:
    """Returns the columns of one program. They follow from the width alone, since they decide how a sum is rounded."""
    return 1024 if width <= 1 << 16 else 8192


# CUDA graphs read these tables, so both caches have room for all the factors of any model.
@lru_cache(maxsize=1 << 14)
def cut_slices(factor: LoraFactor, most: int | None, device: torch.device, by_column: bool = False) -> Slices:
    """Returns the factor's slices, cut to at most `most` columns or to those of one program of `shrink`."""
    most = most or shrink_columns(factor.slices[0].width)
    pieces = [
        piece._replace(column=piece.column + at, width=min(most, piece.width - at), skip=piece.skip + at)
        for piece in factor.slices
        for at in range(0, piece.width, most)
    ]
    return _upload(sorted(pieces, key=lambda piece: piece.column) if by_column else pieces, device)


@lru_cache(maxsize=1 << 14)
def whole_slices(factors: tuple[LoraFactor, LoraFactor], device: torch.device) -> Slices:
    """Returns the uncut slices of an MLP's inside: those of gate's and up's B, and then the down projection's A."""
    return _upload([*factors[0].slices, *factors[1].slices], device)


def _upload(pieces: list[ColumnSlice], device: torch.device) -> Slices:
    table = np.array(pieces, np.int64)
    align = 1 if (table[:, 1:] % ALIGNMENT).any() else ALIGNMENT
    table[:, 1:] //= align
    edges = np.concatenate([[0], np.bincount(table[:, 0]).cumsum()])
    return Slices(
        torch.from_numpy(table).to(device),
        align,
        torch.from_numpy(edges).to(device),
        max(piece.width for piece in pieces),
    )


def _adapter(weights: Weights | None) -> list[int]:
    """Returns a segment's row of the table of adapters, as `lora_tiles` describes it."""
    if weights is None or weights.is_full:
        return [0] * lora_tiles.ADAPTER_FIELDS.value
    row = [weights.spec.rank]
    for start in weights.starts:
        for flat in (weights.values, weights.gradient):
            row.append(0 if start is None or flat is None else flat.data_ptr() + start * flat.itemsize)
    return row
