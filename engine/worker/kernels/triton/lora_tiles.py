"""How LoRA's kernels find a tile of rows, its adapter and that adapter's matrices.

`tiles` is a counted table of (start, end, segment, expert). `adapters` has a row for each segment: the rank, and then
for each section the addresses of the values and of the gradient, which are 0 where there are none. A kernel's `field`
is the column of the address that it needs. `slices` has a row for each `ColumnSlice`, in units of ALIGN.
"""

import triton
import triton.language as tl

from engine.records.weights import LORA_ALPHA
from engine.worker.kernels.triton.launch import prefetch
from engine.worker.layout import Section

RANK_BLOCK = tl.constexpr(32)
ALPHA = tl.constexpr(float(LORA_ALPHA))
ADAPTER_FIELDS = tl.constexpr(1 + 2 * len(Section))
# A row of `tiles` has this many fields. `read_tile` and the sort in `experts` know their order.
TILE_FIELDS = 4


def values_field(section: Section) -> int:
    return 1 + 2 * section


def gradient_field(section: Section) -> int:
    return 2 + 2 * section


@triton.jit
def slice_at(slices: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns a pointer to a slice's row, which has the seven fields of `ColumnSlice` in their order."""
    return slices + index * 7


@triton.jit
def read_part(piece: tl.tensor) -> tl.tensor:
    return tl.load(piece)


@triton.jit
def read_adapter(adapters: tl.tensor, segment: tl.tensor, field: tl.tensor) -> tuple:
    """Returns a segment's rank and the address in `field`. The rank is 0 if there is no address."""
    row = adapters + segment * ADAPTER_FIELDS
    address = tl.load(row + field)
    return tl.where(address == 0, 0, tl.load(row)).to(tl.int32), address


@triton.jit
def read_tile(tiles: tl.tensor, index: tl.tensor, adapters: tl.tensor, field: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Returns a tile's rows, which of them are real, its rank, its adapter's address and its expert."""
    row = tiles + 1 + index * 4
    segment = tl.load(row + 2)
    rank, address = read_adapter(adapters, segment, field)
    start = tl.load(row)
    rows = (start + tl.arange(0, ROWS))[:, None]
    end = tl.load(row + 1)
    real = rows < end
    expert = tl.load(row + 3)
    return rows, real, rank, address, expert


@triton.jit
def read_columns(piece: tl.tensor, ALIGN: tl.constexpr) -> tuple:
    """Returns a slice's first column and its width."""
    # Multiplying by ALIGN tells the compiler that it may load vectors.
    column = tl.load(piece + 1).to(tl.int32) * ALIGN
    width = tl.load(piece + 2).to(tl.int32) * ALIGN
    return column, width


@triton.jit
def find_matrix(
    piece: tl.tensor, address: tl.tensor, rank: tl.tensor, expert: tl.tensor, dtype: tl.constexpr, ALIGN: tl.constexpr
) -> tuple:
    """Returns a pointer to the slice's first element, and the stride between ranks."""
    pointer = address.to(tl.pointer_type(dtype))
    if ALIGN > 1:
        pointer = tl.multiple_of(pointer, 16)
    offset = tl.load(piece + 3)
    expert_stride = tl.load(piece + 6)
    start = (offset + expert * expert_stride) * rank
    skip = tl.load(piece + 4)
    first = pointer + (start + skip) * ALIGN
    stride = tl.load(piece + 5).to(tl.int32) * ALIGN
    return first, stride


@triton.jit
def prefetch_columns(
    piece: tl.tensor, tile: tl.tuple, first: tl.tensor, most: tl.tensor, dtype: tl.constexpr, ALIGN: tl.constexpr
) -> None:
    """Prefetches at most `most` columns of a slice's matrix, from `first` on."""
    _rows, _real, rank, address, expert = tile
    matrix, stride = find_matrix(piece, address, rank, expert, dtype, ALIGN)
    prefetch(matrix + first, stride, rank, tl.maximum(tl.minimum(most, read_columns(piece, ALIGN)[1] - first), 0))


@triton.jit
def scale_of(rank: tl.tensor, IS_B: tl.constexpr) -> tl.tensor:
    return tl.full((), ALPHA, tl.float32) / tl.maximum(rank, 1).to(tl.float32) if IS_B else 1.0


@triton.jit
def side_by_side(pieces: tl.tensor, PARTS: tl.constexpr) -> tuple:
    """Lays a block of ranks of each of PARTS consecutive slices side by side.

    Returns the part and the rank at each place, and a column of their slices. The padding has parts from PARTS on.
    """
    places = tl.arange(0, triton.next_power_of_2(PARTS) * RANK_BLOCK)
    part = places // RANK_BLOCK
    return part, places % RANK_BLOCK, pieces if PARTS == 1 else slice_at(pieces, tl.minimum(part, PARTS - 1)[:, None])


@triton.jit
def find_term(
    hidden: tl.tensor,
    ranks_stride: tl.tensor,
    pieces: tl.tensor,
    tile: tl.tuple,
    ALIGN: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple:
    """Returns the pointers and masks of one LoRA update, `hidden` times a matrix, without reading `hidden`.

    It lays the ranks of the slices of PARTS parts side by side. `hidden` has a pointer for each row.
    """
    _rows, real, rank, address, expert = tile
    part, ranks, piece = side_by_side(pieces, PARTS)
    matrix, stride = find_matrix(piece, address, rank, expert, hidden.dtype.element_ty, ALIGN)
    hidden = hidden + (part * ranks_stride + ranks)[None, :]
    real = real & (rank > 0) & (part < PARTS)[None, :]
    ranks_left = tl.where(part < PARTS, rank - ranks, 0)[:, None]
    return hidden, real, matrix + ranks[:, None] * stride, stride, ranks_left, rank


@triton.jit
def read_term(found: tl.tuple) -> tuple:
    """Returns what `update` needs. Unlike `find_term`, it reads an earlier kernel's output."""
    hidden, real, matrix, stride, ranks_left, rank = found
    return tl.load(hidden, real, 0.0), hidden, real, matrix, stride, ranks_left, rank


@triton.jit
def update(term: tl.tuple, columns: tl.tensor, inside: tl.tensor, IS_WIDE: tl.constexpr) -> tuple:
    """Returns `lora_hidden` times some columns of the matrix, and the matrix's first block of ranks.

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
