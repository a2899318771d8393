"""Causal attention with an online softmax in base 2. One forward kernel serves training, prefill and decoding.

Keys and values are read through page tables, in steps that start at multiples of STEP, so a query adds up the same
terms in the same order in any pass. Nothing outside its own sequence is ever loaded.

GQA: a tile's rows are (token, head) for the heads that share one KV head. A tile of queries is (first row, tokens,
first position, start of the page table, first key to read, end of the keys).
"""

import triton
import triton.language as tl

from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early, prefetch_lines
from engine.worker.kernels.triton.rows import zeros

PAGE = tl.constexpr(PAGE_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a running maximum that, unlike -inf, can be subtracted from itself


@triton.jit
def _load(base: tl.tensor, offsets: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, SHAPE.wide)[None, :]
    return tl.load(base + offsets[:, None] + within, real[:, None] & (within < SHAPE.size), 0.0)


@triton.jit
def _store(base: tl.tensor, offsets: tl.tensor, heads: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> None:
    within = tl.arange(0, SHAPE.wide)[None, :]
    tl.store(base + offsets[:, None] + within, heads, real[:, None] & (within < SHAPE.size))


@triton.jit
def _query_tile(tiles: tl.tensor, index: tl.tensor, TILE: tl.constexpr, SHAPE: tl.constexpr) -> tuple:
    tile, tokens = tiles + 1 + index * 6, tl.arange(0, TILE) // SHAPE.group
    heads = tl.program_id(0) * SHAPE.group + tl.arange(0, TILE) % SHAPE.group
    position, begin, end = (
        tl.load(tile + 2).to(tl.int32),
        tl.load(tile + 4).to(tl.int32),
        tl.load(tile + 5).to(tl.int32),
    )
    return tl.load(tile) + tokens, heads, tokens < tl.load(tile + 1), position, tl.load(tile + 3), begin, end


@triton.jit
def _scores(left: tl.tensor, right: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Still to be multiplied by the scale."""
    scores = tl.dot(left, tl.trans(right))
    if SHAPE.softcap > 0:
        scores = (2 * tl.sigmoid(scores * (2 * SHAPE.scale / SHAPE.softcap)) - 1) * (SHAPE.softcap / SHAPE.scale)
    return scores


@triton.jit
def _through_cap(d_scores: tl.tensor, scores: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.softcap > 0:
        capped = scores * (SHAPE.scale / SHAPE.softcap)
        d_scores *= 1 - capped * capped
    return d_scores


@triton.jit
def _paged(pages: tl.tensor, page_stride: tl.tensor, seen: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    within = seen % PAGE * SHAPE.kv_width + tl.program_id(0) * SHAPE.size
    return tl.load(pages + seen // PAGE, seen < end, 0) * page_stride + within


@triton.jit
def _prefetch_steps(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SHAPE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first two from `begin`."""
    lines: tl.constexpr = (SHAPE.wide * keys.dtype.element_ty.primitive_bitwidth + 1023) // 1024  # of a head
    places = tl.arange(0, 2 * STEP * lines)
    seen = begin + places // lines
    cells = _paged(pages, page_stride, seen, end, SHAPE) + places % lines * (SHAPE.size // lines)
    prefetch_lines(keys + cells, seen < end)
    prefetch_lines(values + cells, seen < end)


@launched_early
@triton.jit(do_not_specialize=["window"])
def forward(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    carry: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """Grid: (KV heads, any number).

    Without `out`, it stops after a prompt that the tile's sequences share, and leaves its running sums in `carry`
    [rows, heads, size + 4]. A second launch goes on from there, with the same bits as if it had read the prompt itself.
    """
    launch_next()
    SCALE: tl.constexpr = SHAPE.scale * LOG2_E
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        rows, heads, real, position, table, begin, end = _query_tile(tiles, index, TILE, SHAPE)
        own, positions = rows * SHAPE.heads + heads, position + tl.arange(0, TILE) // SHAPE.group
        if carry is None or out is None:
            begin = tl.maximum(position - window + 1, 0) // STEP * STEP
        if PREFETCHES:
            _prefetch_steps(keys, values, pages + table, page_stride, begin, end, SHAPE, STEP)
        await_inputs()
        queries = _load(q, own * SHAPE.size, real, SHAPE)
        if carry is not None and out is not None:
            carried, kept = real & (begin > 0), own * (SHAPE.size + 4)
            total = _load(carry, kept, carried, SHAPE)
            row_max = tl.load(carry + kept + SHAPE.size, carried, LOWEST)
            row_sum = tl.load(carry + kept + SHAPE.size + 1, carried, 0.0)
        else:
            total = zeros(TILE, SHAPE.wide)
            row_max, row_sum = tl.full((TILE,), LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
        for at in range(begin, end, STEP):
            seen = at + tl.arange(0, STEP)
            cells = _paged(pages + table, page_stride, seen, end, SHAPE)
            scores = _scores(queries, _load(keys, cells, seen < end, SHAPE).to(queries.dtype), SHAPE)
            if (at + STEP > position) | (position + TILE - at > window):
                behind = positions[:, None] - seen[None, :]
                scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
            shares, rescale = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None])), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(shares, 1)
            seen_values = _load(values, cells, seen < end, SHAPE).to(queries.dtype)
            total = tl.dot(shares.to(queries.dtype), seen_values, total * rescale[:, None])
        if out is None:
            _store(carry, own * (SHAPE.size + 4), total, real, SHAPE)
            tl.store(carry + own * (SHAPE.size + 4) + SHAPE.size, row_max, real)
            tl.store(carry + own * (SHAPE.size + 4) + SHAPE.size + 1, row_sum, real)
        else:
            share = 1.0
            if sinks is not None:
                sink = tl.load(sinks + heads).to(tl.float32) * LOG2_E
                share = tl.exp2(row_max - tl.maximum(row_max, sink))
                row_max = tl.maximum(row_max, sink)
                row_sum = row_sum * share + tl.exp2(sink - row_max)
            total *= (share / (row_sum * value_scale))[:, None]
            if SHAPE.q_stride > SHAPE.size:
                gates = _load(qkv, rows * SHAPE.width + heads * SHAPE.q_stride + SHAPE.size, real, SHAPE)
                total *= tl.sigmoid(gates.to(tl.float32))
            _store(out, own * SHAPE.size, total, real, SHAPE)
            tl.store(logsumexp + own, row_max + tl.log2(row_sum), real)
    await_inputs()


@launched_early
@triton.jit(do_not_specialize=["window"])
def backward_queries(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_ungated: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    d_q: tl.tensor,
    d_qkv: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Grid: (KV heads, any number). Also writes the gates' gradient, and `d_ungated` and `delta` for the keys."""
    await_inputs()
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        rows, heads, real, position, table, _begin, end = _query_tile(tiles, index, TILE, SHAPE)
        own, positions = rows * SHAPE.heads + heads, position + tl.arange(0, TILE) // SHAPE.group
        queries, d_outs = _load(q, own * SHAPE.size, real, SHAPE), _load(d_out, own * SHAPE.size, real, SHAPE)
        products = _load(out, own * SHAPE.size, real, SHAPE).to(tl.float32) * d_outs.to(tl.float32)
        if SHAPE.q_stride > SHAPE.size:
            gate_cells = rows * SHAPE.width + heads * SHAPE.q_stride + SHAPE.size
            gates = tl.sigmoid(_load(qkv, gate_cells, real, SHAPE).to(tl.float32))
            _store(d_qkv, gate_cells, products * (1 - gates), real, SHAPE)
            d_outs = (d_outs * gates).to(queries.dtype)
            _store(d_ungated, own * SHAPE.size, d_outs, real, SHAPE)
        deltas, normalizers = tl.sum(products, 1) * value_scale, tl.load(logsumexp + own, real, 0.0)
        tl.store(delta + own, deltas, real)
        total = zeros(TILE, SHAPE.wide)
        for at in range(tl.maximum(position - window + 1, 0) // STEP * STEP, end, STEP):
            seen = at + tl.arange(0, STEP)
            cells = _paged(pages + table, page_stride, seen, end, SHAPE)
            seen_keys = _load(keys, cells, seen < end, SHAPE).to(queries.dtype)
            scores = _scores(queries, seen_keys, SHAPE)
            shares = tl.exp2(scores * (SHAPE.scale * LOG2_E) - normalizers[:, None])
            if (at + STEP > position) | (position + TILE - at > window):
                behind = positions[:, None] - seen[None, :]
                shares = tl.where((behind >= 0) & (behind < window), shares, 0.0)
            d_shares = tl.dot(d_outs, tl.trans(_load(values, cells, seen < end, SHAPE).to(queries.dtype)))
            d_scores = _through_cap(shares * (d_shares - deltas[:, None]), scores, SHAPE)
            total = tl.dot(d_scores.to(queries.dtype), seen_keys, total)
        _store(d_q, own * SHAPE.size, total * SHAPE.scale, real, SHAPE)


@triton.jit
def _store_key_gradients(
    d_k: tl.tensor,
    d_qkv: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    head = tl.program_id(0) * SHAPE.size
    _store(d_k, rows * SHAPE.kv_width + head, d_keys * SHAPE.scale, real, SHAPE)
    _store(d_qkv, (rows + 1) * SHAPE.width - SHAPE.kv_width + head, d_values, real, SHAPE)


@launched_early
@triton.jit(do_not_specialize=["window"])
def backward_keys(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    d_ungated: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    d_k: tl.tensor,
    d_qkv: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Grid: (KV heads, any number). Tiles are as `_key_tiles` gives them.

    Spans lie in depth-first order, so the rows that can see a key are the ones from it to the end of its subtree.
    """
    await_inputs()
    dtype: tl.constexpr = q.dtype.element_ty
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile, within = tiles + 1 + index * 6, tl.arange(0, TILE)
        start, real = tl.load(tile), within < tl.load(tile + 1)
        skipped, count = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
        count = tl.where(tl.load(tile + 4) > 0, count, tl.minimum(count, TILE + window - 1))
        head, seen = tl.program_id(0) * SHAPE.size, tl.load(positions + start).to(tl.int32) + within
        cells = (start + within) * SHAPE.kv_width + head
        own_keys, own_values = _load(keys, cells, real, SHAPE).to(dtype), _load(values, cells, real, SHAPE).to(dtype)
        d_keys, d_values = zeros(TILE, SHAPE.wide), zeros(TILE, SHAPE.wide)
        for at in range(skipped * SHAPE.group, count * SHAPE.group, STEP):
            pairs = at + tl.arange(0, STEP)
            rows, asks = start + pairs // SHAPE.group, pairs < count * SHAPE.group
            theirs = rows * SHAPE.heads + tl.program_id(0) * SHAPE.group + pairs % SHAPE.group
            queries, d_outs = (
                _load(q, theirs * SHAPE.size, asks, SHAPE),
                _load(d_ungated, theirs * SHAPE.size, asks, SHAPE),
            )
            scores = _scores(own_keys, queries, SHAPE)
            shares = tl.exp2(scores * (SHAPE.scale * LOG2_E) - tl.load(logsumexp + theirs, asks, 0.0)[None, :])
            if (at < TILE * SHAPE.group) | (window < (1 << 30)):
                behind = tl.load(positions + rows, asks, -1).to(tl.int32)[None, :] - seen[:, None]
                shares = tl.where((behind >= 0) & (behind < window), shares, 0.0)
            d_values = tl.dot(shares.to(dtype), d_outs, d_values)
            d_shares = tl.dot(own_values, tl.trans(d_outs)) - tl.load(delta + theirs, asks, 0.0)[None, :]
            d_keys = tl.dot(_through_cap(shares * d_shares, scores, SHAPE).to(dtype), queries, d_keys)
        piece = tl.load(tile + 5)
        if piece < 0:
            _store_key_gradients(d_k, d_qkv, start + within, real, d_keys, d_values, SHAPE)
        else:
            own = (piece * TILE + within) * 2 * SHAPE.kv_width + head
            _store(partials, own, d_keys, real, SHAPE)
            _store(partials, own + SHAPE.kv_width, d_values, real, SHAPE)


@launched_early
@triton.jit
def sum_pieces(
    partials: tl.tensor, d_k: tl.tensor, d_qkv: tl.tensor, tiles: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Grid: (KV heads, any number). Finishes the tiles that `backward_keys` took in pieces."""
    await_inputs()
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile, within = tiles + 1 + index * 4, tl.arange(0, TILE)
        real, d_keys, d_values = within < tl.load(tile + 1), zeros(TILE, SHAPE.wide), zeros(TILE, SHAPE.wide)
        for piece in range(tl.load(tile + 2), tl.load(tile + 3)):
            own = (piece * TILE + within) * 2 * SHAPE.kv_width + tl.program_id(0) * SHAPE.size
            d_keys += _load(partials, own, real, SHAPE)
            d_values += _load(partials, own + SHAPE.kv_width, real, SHAPE)
        _store_key_gradients(d_k, d_qkv, tl.load(tile) + within, real, d_keys, d_values, SHAPE)
