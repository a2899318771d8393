"""How LoRA's kernels find a tile of rows, its adapter and that adapter's matrices.

A tile is (start, end, segment, expert). A segment's adapter is its rank, then the addresses of its values and its
gradient for each section, which are 0 where it has none. A slice is as `ColumnSlice`, in units of ALIGN.
"""

import triton
import triton.language as tl

from engine.records.weights import LORA_ALPHA
from engine.worker.kernels.triton.launch import prefetch
from engine.worker.layout import Section

RANK_BLOCK = tl.constexpr(32)
ALPHA = tl.constexpr(float(LORA_ALPHA))
ADAPTER_FIELDS = tl.constexpr(1 + 2 * len(Section))


@triton.jit
def read_adapter(adapters: tl.tensor, segment: tl.tensor, field: tl.tensor) -> tuple:
    row = adapters + segment * ADAPTER_FIELDS
    address = tl.load(row + field)
    return tl.where(address == 0, 0, tl.load(row)).to(tl.int32), address


@triton.jit
def read_tile(tiles: tl.tensor, index: tl.tensor, adapters: tl.tensor, field: tl.tensor, ROWS: tl.constexpr) -> tuple:
    row = tiles + 1 + index * 4
    rank, address = read_adapter(adapters, tl.load(row + 2), field)
    rows = (tl.load(row) + tl.arange(0, ROWS))[:, None]
    return rows, rows < tl.load(row + 1), rank, address, tl.load(row + 3)


@triton.jit
def read_columns(piece: tl.tensor, ALIGN: tl.constexpr) -> tuple:
    # The units tell the compiler that it may load vectors.
    return tl.load(piece + 1).to(tl.int32) * ALIGN, tl.load(piece + 2).to(tl.int32) * ALIGN


@triton.jit
def find_matrix(
    piece: tl.tensor, address: tl.tensor, rank: tl.tensor, expert: tl.tensor, dtype: tl.constexpr, ALIGN: tl.constexpr
) -> tuple:
    """The slice's first element, and the stride between ranks."""
    pointer = address.to(tl.pointer_type(dtype))
    if ALIGN > 1:
        pointer = tl.multiple_of(pointer, 16)
    offset = (tl.load(piece + 3) + expert * tl.load(piece + 6)) * rank + tl.load(piece + 4)
    return pointer + offset * ALIGN, tl.load(piece + 5).to(tl.int32) * ALIGN


@triton.jit
def prefetch_columns(
    piece: tl.tensor, tile: tl.tuple, first: tl.tensor, most: tl.tensor, dtype: tl.constexpr, ALIGN: tl.constexpr
) -> None:
    """Of a slice's matrix."""
    _rows, _real, rank, address, expert = tile
    matrix, stride = find_matrix(piece, address, rank, expert, dtype, ALIGN)
    prefetch(matrix + first, stride, rank, tl.maximum(tl.minimum(most, read_columns(piece, ALIGN)[1] - first), 0))


@triton.jit
def scale_of(rank: tl.tensor, IS_B: tl.constexpr) -> tl.tensor:
    return tl.full((), ALPHA, tl.float32) / tl.maximum(rank, 1).to(tl.float32) if IS_B else 1.0


@triton.jit
def find_term(
    hidden: tl.tensor,
    ranks_stride: tl.tensor,
    pieces: tl.tensor,
    tile: tl.tuple,
    ALIGN: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple:
    """For the slices of PARTS parts, whose ranks it lays side by side. `hidden` is by row."""
    _rows, real, rank, address, expert = tile
    inner = tl.arange(0, triton.next_power_of_2(PARTS) * RANK_BLOCK)
    part, ranks = inner // RANK_BLOCK, inner % RANK_BLOCK
    piece = pieces if PARTS == 1 else pieces + tl.minimum(part, PARTS - 1)[:, None] * 7
    matrix, stride = find_matrix(piece, address, rank, expert, hidden.dtype.element_ty, ALIGN)
    hidden, real = hidden + (part * ranks_stride + ranks)[None, :], real & (rank > 0) & (part < PARTS)[None, :]
    ranks_left = tl.where(part < PARTS, rank - ranks, 0)[:, None]
    return hidden, real, matrix + ranks[:, None] * stride, stride, ranks_left, rank


@triton.jit
def read_term(found: tl.tuple) -> tuple:
    """What `update` needs. Unlike `find_term`, it reads an earlier kernel's output."""
    hidden, real, matrix, stride, ranks_left, rank = found
    return tl.load(hidden, real, 0.0), hidden, real, matrix, stride, ranks_left, rank


@triton.jit
def update(term: tl.tuple, columns: tl.tensor, inside: tl.tensor, IS_WIDE: tl.constexpr) -> tuple:
    """`lora_hidden` times some columns of the matrix, and the matrix's first block of ranks.

    Only a loop with no loop inside is pipelined, so callers are compiled both with and without further blocks.
    """
    first_hidden, hidden, real, matrix, stride, ranks_left, rank = term
    first_factor = tl.load(matrix + columns, (ranks_left > 0) & inside, 0.0)
    total = tl.dot(first_hidden, first_factor)
    if IS_WIDE:
        for first in tl.range(RANK_BLOCK, rank, RANK_BLOCK, num_stages=1):
            factor = tl.load(matrix + first * stride + columns, (ranks_left > first) & inside, 0.0)
            total = tl.dot(tl.load(hidden + first, real, 0.0), factor, total)
    return total, first_factor
