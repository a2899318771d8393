"""The three products of LoRA, over tiles of rows that each have their own adapter.

A tile is (start, end, segment, expert). A segment's adapter is its rank, then the addresses of its values and its
gradient for each section, which are 0 where it has none. A slice is as `ColumnSlice`, in units of ALIGN.
"""

import triton
import triton.language as tl

from engine.records.weights import LORA_ALPHA
from engine.worker.kernels.triton.launch import await_inputs, launched_early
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
def scale_of(rank: tl.tensor, IS_B: tl.constexpr) -> tl.tensor:
    return tl.full((), ALPHA, tl.float32) / tl.maximum(rank, 1).to(tl.float32) if IS_B else 1.0


@triton.jit
def read_term(
    hidden: tl.tensor,
    ranks_stride: tl.tensor,
    pieces: tl.tensor,
    tile: tl.tuple,
    ALIGN: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple:
    """What `update` needs for the slices of PARTS parts, whose ranks it lays side by side. `hidden` is by row."""
    _rows, real, rank, address, expert = tile
    inner = tl.arange(0, triton.next_power_of_2(PARTS) * RANK_BLOCK)
    part, ranks = inner // RANK_BLOCK, inner % RANK_BLOCK
    piece = pieces if PARTS == 1 else pieces + tl.minimum(part, PARTS - 1)[:, None] * 7
    matrix, stride = find_matrix(piece, address, rank, expert, hidden.dtype.element_ty, ALIGN)
    hidden, real = hidden + (part * ranks_stride + ranks)[None, :], real & (rank > 0) & (part < PARTS)[None, :]
    ranks_left = tl.where(part < PARTS, rank - ranks, 0)[:, None]
    return tl.load(hidden, real, 0.0), hidden, real, matrix + ranks[:, None] * stride, stride, ranks_left, rank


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


@launched_early
@triton.jit(do_not_specialize=["field"])
def shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    ranks_stride: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    slices: tl.tensor,
    IS_B: tl.constexpr,
    ALIGN: tl.constexpr,
    FIRST_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Grid: (slices, any number). `out` is [rows, slices, ranks]."""
    await_inputs()
    piece = slices + tl.program_id(0) * 7
    column, width = read_columns(piece, ALIGN)
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        rows, real, rank, address, expert = read_tile(tiles, index, adapters, field, ROWS)
        matrix, stride = find_matrix(piece, address, rank, expert, x.dtype.element_ty, ALIGN)
        for first in range(FIRST_RANK, rank, RANK_BLOCK):
            ranks = (first + tl.arange(0, RANK_BLOCK))[None, :]
            total = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
            for at in range(0, width, STEP):
                columns = at + tl.arange(0, STEP)
                inside = columns < width
                inputs = tl.load(x + rows * x_stride + column + columns[None, :], real & inside[None, :], 0.0)
                factor = tl.load(matrix + ranks * stride + columns[:, None], (ranks < rank) & inside[:, None], 0.0)
                total = tl.dot(inputs, factor, total)
            own = out + (rows * tl.num_programs(0) + tl.program_id(0)) * ranks_stride
            tl.store(own + ranks, total * scale_of(rank, IS_B), real)


@launched_early
@triton.jit(do_not_specialize=["field"])
def sum_slices(
    partials: tl.tensor,
    out: tl.tensor,
    ranks_stride: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    part_edges: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Grid: (parts, any number). From [rows, slices, ranks] to [rows, parts, ranks]."""
    await_inputs()
    part, parts = tl.program_id(0), tl.num_programs(0)
    begin, end, slices = tl.load(part_edges + part), tl.load(part_edges + part + 1), tl.load(part_edges + parts)
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        rows, real, rank, _address, _expert = read_tile(tiles, index, adapters, field, ROWS)
        for first in range(0, rank, RANK_BLOCK):
            ranks = (first + tl.arange(0, RANK_BLOCK))[None, :]
            total = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
            for four in range(begin.to(tl.int32), end.to(tl.int32), 4):  # so that their loads overlap
                for one in tl.static_range(4):
                    own = partials + (rows * slices + four + one) * ranks_stride
                    total += tl.load(own + ranks, real & (four + one < end), 0.0)
            tl.store(out + (rows * parts + part) * ranks_stride + ranks, total, real)


@triton.jit
def _expand_tile(
    y: tl.tensor,
    residual: tl.tensor,
    starts: tl.tensor,
    changed: tl.tensor,
    width: tl.tensor,
    term: tl.tuple,
    scale: tl.tensor,
    IS_WIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    for at in tl.range(tl.program_id(0) * COLUMNS, width, tl.num_programs(0) * COLUMNS, num_stages=STAGES):
        columns = tl.multiple_of(at, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        inside = columns < width
        before = tl.load(y + starts + columns, changed & inside, 0.0)
        if residual is not None:
            added = tl.load(residual + starts + columns, changed & inside, 0.0)
        total = tl.fma(update(term, columns, inside, IS_WIDE)[0], scale, before.to(tl.float32))
        if residual is not None:
            total += added.to(tl.float32)
        tl.store(y + starts + columns, total, changed & inside)


@launched_early
@triton.jit(do_not_specialize=["field", "parts"])
def expand(
    y: tl.tensor,
    residual: tl.tensor,
    y_stride: tl.tensor,
    hidden: tl.tensor,
    parts: tl.tensor,
    ranks_stride: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    slices: tl.tensor,
    IS_B: tl.constexpr,
    ALIGN: tl.constexpr,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: (any number, ranges of columns, any number). A range has one slice of B, or one of each part's A."""
    await_inputs()
    pieces = slices + tl.program_id(1) * SUMMED * 7
    column, width = read_columns(pieces, ALIGN)
    for index in range(tl.program_id(2), tl.load(tiles).to(tl.int32), tl.num_programs(2)):
        tile = read_tile(tiles, index, adapters, field, ROWS)
        rows, changed, rank, _address, _expert = tile
        if residual is None:
            changed &= rank > 0
        term = read_term(
            hidden + (rows * parts + tl.load(pieces)) * ranks_stride, ranks_stride, pieces, tile, ALIGN, SUMMED
        )
        starts, scale = rows * y_stride + column, scale_of(rank, IS_B)
        if rank > RANK_BLOCK:
            _expand_tile(y, residual, starts, changed, width, term, scale, True, COLUMNS, 1)
        else:
            _expand_tile(y, residual, starts, changed, width, term, scale, False, COLUMNS, STAGES)


@triton.jit(do_not_specialize=["field", "parts", "edges_stride"])
def accumulate(
    x: tl.tensor,
    x_stride: tl.tensor,
    hidden: tl.tensor,
    parts: tl.tensor,
    ranks_stride: tl.tensor,
    learners: tl.tensor,
    edges: tl.tensor,
    edges_stride: tl.tensor,
    first_expert: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    slices: tl.tensor,
    IS_B: tl.constexpr,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Grid: (slices, experts, any number). A learner is a range of segments with one gradient.

    One program owns each block of a gradient and adds the segments' sums to it in order, so no atomics are needed.
    """
    piece, edges = slices + tl.program_id(0) * 7, edges + tl.program_id(1) * edges_stride
    column, width = read_columns(piece, ALIGN)
    columns, part = tl.arange(0, COLUMNS)[:, None], tl.load(piece)
    for learner in range(tl.program_id(2), tl.load(learners).to(tl.int32), tl.num_programs(2)):
        begin, stop = tl.load(learners + 1 + 2 * learner).to(tl.int32), tl.load(learners + 2 + 2 * learner).to(tl.int32)
        rank, address = read_adapter(adapters, begin, field)
        gradient, stride = find_matrix(piece, address, rank, first_expert + tl.program_id(1), tl.float32, ALIGN)
        for first in range(0, rank, RANK_BLOCK):
            ranks = (first + tl.arange(0, RANK_BLOCK))[None, :]
            cells, owned = gradient + ranks * stride + columns, (ranks < rank) & (columns < width)
            running = tl.load(cells, owned, 0.0)
            for segment in range(begin, stop):
                end = tl.load(edges + segment + 1).to(tl.int32)
                total = tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
                for at in range(tl.load(edges + segment).to(tl.int32), end, STEP):
                    rows = (at + tl.arange(0, STEP)).to(tl.int64)
                    real = rows < end
                    inputs = tl.load(
                        x + rows[None, :] * x_stride + column + columns, real[None, :] & (columns < width), 0.0
                    )
                    own = tl.load(hidden + (rows[:, None] * parts + part) * ranks_stride + ranks, real[:, None], 0.0)
                    total = tl.dot(inputs, own, total)
                running += total * scale_of(rank, IS_B)
            tl.store(cells, running, owned)
