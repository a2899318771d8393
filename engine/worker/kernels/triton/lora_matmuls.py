"""The three matmuls of LoRA, over tiles of rows that each have their own adapter. `lora_tiles` describes the tables."""

import triton
import triton.language as tl

from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early
from engine.worker.kernels.triton.lora_tiles import (
    RANK_BLOCK,
    find_matrix,
    find_term,
    prefetch_columns,
    read_adapter,
    read_columns,
    read_part,
    read_term,
    read_tile,
    scale_of,
    side_by_side,
    slice_at,
    update,
)


@triton.jit
def _await_in_last_program() -> None:
    """Keeps this kernel from ending before the previous one, even if no program has needed that one's results.

    Only one program waits. The others end, and so make room for those that have yet to start.
    """
    programs = tl.num_programs(0) + tl.num_programs(1) + tl.num_programs(2)
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == programs - 3:
        await_inputs()


@triton.jit
def _shrink_tile(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    ranks_stride: tl.tensor,
    tile: tl.tuple,
    matrix: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    part: tl.tensor,
    own_ranks: tl.tensor,
    IS_B: tl.constexpr,
    FIRST_RANK: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Multiplies a tile's rows by one slice of each of PARTS matrices, which `side_by_side` has laid out.

    `x` and `matrix` point to the start of those slices.
    """
    rows, real, rank, _address, _expert = tile
    for first in range(FIRST_RANK, rank, RANK_BLOCK):
        ranks = first + own_ranks
        is_ranked = ((ranks < rank) & (part < PARTS))[:, None]
        total = tl.zeros((rows.shape[0], ranks.shape[0]), tl.float32)
        for at in range(0, width, STEP):
            columns = at + tl.arange(0, STEP)
            inside = columns < width
            # This load bypasses the L1 cache, which may be stale in a kernel that has not awaited its inputs.
            inputs = tl.load(x + rows * x_stride + columns[None, :], real & inside[None, :], 0.0, cache_modifier=".cg")
            factor = tl.load(matrix + ranks[:, None] * stride + columns[None, :], is_ranked & inside[None, :], 0.0)
            total = tl.dot(inputs, tl.trans(factor), total)
        own = out + ((rows * PARTS + part[None, :]) * tl.num_programs(0) + tl.program_id(0)) * ranks_stride
        tl.store(own + ranks[None, :], total * scale_of(rank, IS_B), real & (part < PARTS)[None, :])


@triton.jit
def _sum_tile(
    partials: tl.tensor,
    out: tl.tensor,
    ranks_stride: tl.tensor,
    tile: tl.tuple,
    part: tl.tensor,
    parts: tl.tensor,
    edges: tl.tuple,
    AT_ONCE: tl.constexpr,
) -> None:
    """Sums a part's slices, from [rows, slices, ranks] to [rows, parts, ranks].

    `edges` are the part's first slice, the end of its slices, and the end of all slices.
    """
    rows, real, rank, _address, _expert = tile
    begin, end, slices = edges
    for first in range(0, rank, RANK_BLOCK):
        ranks = (first + tl.arange(0, RANK_BLOCK))[None, :]
        total = tl.zeros((rows.shape[0], RANK_BLOCK), tl.float32)
        # Several slices are taken at once, so that their loads overlap.
        for group in range(begin.to(tl.int32), end.to(tl.int32), AT_ONCE):
            for one in tl.static_range(AT_ONCE):
                own = partials + (rows * slices + group + one) * ranks_stride
                total += tl.load(own + ranks, real & (group + one < end), 0.0)
        tl.store(out + (rows * parts + part) * ranks_stride + ranks, total, real)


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
    OVERLAPS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes each slice's term of `lora_hidden` to `out`, [rows, slices, ranks].

    The grid is (slices / PARTS, any number). A program takes PARTS slices that meet the same columns of `x`. With
    OVERLAPS it runs beside the `accumulate` before it.
    """
    launch_next()
    pieces = slice_at(slices, tl.program_id(0) * PARTS)
    column, width = read_columns(pieces, ALIGN)
    part, ranks, piece = side_by_side(pieces, PARTS)
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = read_tile(tiles, index, adapters, field, ROWS)
        _rows, _real, rank, address, expert = tile
        matrix, stride = find_matrix(piece, address, rank, expert, x.dtype.element_ty, ALIGN)
        if not OVERLAPS:
            await_inputs()
        _shrink_tile(
            x + column,
            x_stride,
            out,
            ranks_stride,
            tile,
            matrix,
            stride,
            width,
            part,
            ranks,
            IS_B,
            FIRST_RANK,
            PARTS,
            STEP,
        )
    _await_in_last_program()


@launched_early
@triton.jit(do_not_specialize=["field", "parts"])
def shrink_overlapped(
    x: tl.tensor,
    x_stride: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    arrivals: tl.tensor,
    parts: tl.tensor,
    ranks_stride: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    slices: tl.tensor,
    part_edges: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Does the work of `shrink` by A and, given `out`, of `sum_slices`, while the base matmul of `x` still runs.

    That matmul awaited `x` before it launched this kernel, so this one need not wait for it. The last program to finish
    a part's slices adds them up, in their order. `arrivals` counts the programs, and is left at zero.
    """
    launch_next()
    piece = slice_at(slices, tl.program_id(0))
    column, width = read_columns(piece, ALIGN)
    part = read_part(piece)
    first_part, ranks, _piece = side_by_side(piece, 1)
    begin = tl.load(part_edges + part)
    end = tl.load(part_edges + part + 1)
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = read_tile(tiles, index, adapters, field, ROWS)
        _rows, _real, rank, address, expert = tile
        matrix, stride = find_matrix(piece, address, rank, expert, x.dtype.element_ty, ALIGN)
        _shrink_tile(
            x + column,
            x_stride,
            partials,
            ranks_stride,
            tile,
            matrix,
            stride,
            width,
            first_part,
            ranks,
            False,
            0,
            1,
            STEP,
        )
        if out is not None:
            # Every thread's stores must come before the count.
            tl.debug_barrier()
            if tl.atomic_add(arrivals + index * parts + part, 1) == end - begin - 1:
                tl.store(arrivals + index * parts + part, 0)
                _sum_tile(partials, out, ranks_stride, tile, part, parts, (begin, end, tl.num_programs(0)), 4)
    _await_in_last_program()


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
    AT_ONCE: tl.constexpr,
) -> None:
    """Adds up the terms that `shrink` wrote for each part. The grid is (parts, any number)."""
    launch_next()
    part = tl.program_id(0)
    parts = tl.num_programs(0)
    edges = tl.load(part_edges + part), tl.load(part_edges + part + 1), tl.load(part_edges + parts)
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = read_tile(tiles, index, adapters, field, ROWS)
        await_inputs()
        _sum_tile(partials, out, ranks_stride, tile, part, parts, edges, AT_ONCE)
    await_inputs()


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
    OVERLAPS: tl.constexpr,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds `hidden` times the factor, and any `residual`, to `y`.

    The grid is (any number, ranges of columns, any number). A range has one slice of B, or one slice of each part's A.
    With OVERLAPS it runs beside the `accumulate` before it.
    """
    launch_next()
    pieces = slice_at(slices, tl.program_id(1) * SUMMED)
    column, width = read_columns(pieces, ALIGN)
    for index in range(tl.program_id(2), tl.load(tiles).to(tl.int32), tl.num_programs(2)):
        tile = read_tile(tiles, index, adapters, field, ROWS)
        rows, changed, rank, _address, _expert = tile
        if residual is None:
            changed &= rank > 0
        own_hidden = hidden + (rows * parts + read_part(pieces)) * ranks_stride
        found = find_term(own_hidden, ranks_stride, pieces, tile, ALIGN, SUMMED)
        if STAGES == 1:
            prefetch_columns(pieces, tile, tl.program_id(0) * COLUMNS, COLUMNS, hidden.dtype.element_ty, ALIGN)
        if not OVERLAPS:
            await_inputs()
        term = read_term(found)
        starts = rows * y_stride + column
        scale = scale_of(rank, IS_B)
        if rank > RANK_BLOCK:
            _expand_tile(y, residual, starts, changed, width, term, scale, True, COLUMNS, 1)
        else:
            _expand_tile(y, residual, starts, changed, width, term, scale, False, COLUMNS, STAGES)
    _await_in_last_program()


@triton.jit(do_not_specialize=["field", "parts", "edges_stride"])
def accumulate(
    x: tl.tensor,
    x_stride: tl.tensor,
    hidden: tl.tensor,
    parts: tl.tensor,
    ranks_stride: tl.tensor,
    adapter_ranges: tl.tensor,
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
    """Adds `hidden.T @ x` to each adapter's gradient. The grid is (slices, experts, any number).

    One program owns each block of a gradient and adds the segments' sums to it in order, so no atomics are needed.

    A narrow factor has too few blocks to fill the GPU. So this kernel starts only once all before it have ended, and
    lets the next one start at once. That one need not wait for anything, unless it writes these inputs.
    """
    launch_next()
    piece = slice_at(slices, tl.program_id(0))
    edges = edges + tl.program_id(1) * edges_stride
    column, width = read_columns(piece, ALIGN)
    columns = tl.arange(0, COLUMNS)[:, None]
    part = read_part(piece)
    for index in range(tl.program_id(2), tl.load(adapter_ranges).to(tl.int32), tl.num_programs(2)):
        begin = tl.load(adapter_ranges + 1 + 2 * index).to(tl.int32)
        stop = tl.load(adapter_ranges + 2 + 2 * index).to(tl.int32)
        rank, address = read_adapter(adapters, begin, field)
        gradient, stride = find_matrix(piece, address, rank, first_expert + tl.program_id(1), tl.float32, ALIGN)
        for first in range(0, rank, RANK_BLOCK):
            ranks = (first + tl.arange(0, RANK_BLOCK))[None, :]
            pointers = gradient + ranks * stride + columns
            owned = (ranks < rank) & (columns < width)
            running = tl.load(pointers, owned, 0.0)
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
            tl.store(pointers, running, owned)
