"""The backward pass of attention, in one kernel for the queries and one for the keys and values.

Each gradient belongs to one program, or to a fixed set of pieces that are added in order, so no atomics are needed.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.flash import (
    LOG2_E,
    NO_WINDOW,
    TILE_FIELDS,
    capped_scores,
    kv_offsets,
    load_heads,
    read_query_tile,
    store_heads,
)
from engine.worker.kernels.triton.key_tiles import KeyTiles, SplitKeyTiles
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.rows import zeros

_KEY_TILE_FIELDS = tl.constexpr(len(KeyTiles._fields))
_SPLIT_TILE_FIELDS = tl.constexpr(len(SplitKeyTiles._fields))


@triton.jit
def _through_cap(d_scores: tl.tensor, scores: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the gradient of the scores as they were before any soft cap."""
    if SHAPE.softcap > 0:
        capped = scores * (SHAPE.scale / SHAPE.softcap)
        d_scores *= 1 - capped * capped
    return d_scores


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
    """Writes the gradients of the queries and of any gates. The grid is (KV heads, any).

    It also writes `d_ungated` and `delta`, which `backward_keys` reads.
    """
    await_inputs()
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = tiles + 1 + index * TILE_FIELDS
        rows, heads, real, position, table_start, begin, end = read_query_tile(tile, TILE, STEP, SHAPE)
        own = rows * SHAPE.heads + heads
        positions = position + tl.arange(0, TILE) // SHAPE.group
        queries = load_heads(q, own * SHAPE.size, real, SHAPE)
        d_outs = load_heads(d_out, own * SHAPE.size, real, SHAPE)
        products = load_heads(out, own * SHAPE.size, real, SHAPE).to(tl.float32) * d_outs.to(tl.float32)
        if SHAPE.q_stride > SHAPE.size:
            gate_offsets = rows * SHAPE.width + heads * SHAPE.q_stride + SHAPE.size
            gates = tl.sigmoid(load_heads(qkv, gate_offsets, real, SHAPE).to(tl.float32))
            store_heads(d_qkv, gate_offsets, products * (1 - gates), real, SHAPE)
            d_outs = (d_outs * gates).to(queries.dtype)
            store_heads(d_ungated, own * SHAPE.size, d_outs, real, SHAPE)
        deltas = tl.sum(products, 1) * value_scale
        normalizers = tl.load(logsumexp + own, real, 0.0)
        tl.store(delta + own, deltas, real)
        total = zeros(TILE, SHAPE.padded_size)
        for at in range(begin, end, STEP):
            seen = at + tl.arange(0, STEP)
            offsets = kv_offsets(pages + table_start, page_stride, seen, end, SHAPE)
            seen_keys = load_heads(keys, offsets, seen < end, SHAPE).to(queries.dtype)
            scores = capped_scores(queries, seen_keys, SHAPE)
            weights = tl.exp2(scores * (SHAPE.scale * LOG2_E) - normalizers[:, None])
            if (at + STEP > position) | (position + TILE - at > window):
                behind = positions[:, None] - seen[None, :]
                weights = tl.where((behind >= 0) & (behind < window), weights, 0.0)
            d_weights = tl.dot(d_outs, tl.trans(load_heads(values, offsets, seen < end, SHAPE).to(queries.dtype)))
            d_scores = _through_cap(weights * (d_weights - deltas[:, None]), scores, SHAPE)
            total = tl.dot(d_scores.to(queries.dtype), seen_keys, total)
        store_heads(d_q, own * SHAPE.size, total * SHAPE.scale, real, SHAPE)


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
    store_heads(d_k, rows * SHAPE.kv_width + head, d_keys * SHAPE.scale, real, SHAPE)
    store_heads(d_qkv, (rows + 1) * SHAPE.width - SHAPE.kv_width + head, d_values, real, SHAPE)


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
    pieces: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes the gradients of each tile's keys and values, or one piece of them. The grid is (KV heads, any)."""
    await_inputs()
    dtype: tl.constexpr = q.dtype.element_ty
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = tiles + 1 + index * _KEY_TILE_FIELDS
        within = tl.arange(0, TILE)
        start = tl.load(tile)
        real = within < tl.load(tile + 1)
        begin, end = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
        # Without children, the rows follow the keys in order, so those beyond the window need no visit.
        end = tl.where(tl.load(tile + 4) > 0, end, tl.minimum(end, TILE + window - 1))
        head = tl.program_id(0) * SHAPE.size
        seen = tl.load(positions + start).to(tl.int32) + within
        offsets = (start + within) * SHAPE.kv_width + head
        own_keys = load_heads(keys, offsets, real, SHAPE).to(dtype)
        own_values = load_heads(values, offsets, real, SHAPE).to(dtype)
        d_keys, d_values = zeros(TILE, SHAPE.padded_size), zeros(TILE, SHAPE.padded_size)
        for at in range(begin * SHAPE.group, end * SHAPE.group, STEP):
            pairs = at + tl.arange(0, STEP)
            rows = start + pairs // SHAPE.group
            asks = pairs < end * SHAPE.group
            theirs = rows * SHAPE.heads + tl.program_id(0) * SHAPE.group + pairs % SHAPE.group
            queries = load_heads(q, theirs * SHAPE.size, asks, SHAPE)
            d_outs = load_heads(d_ungated, theirs * SHAPE.size, asks, SHAPE)
            scores = capped_scores(own_keys, queries, SHAPE)
            weights = tl.exp2(scores * (SHAPE.scale * LOG2_E) - tl.load(logsumexp + theirs, asks, 0.0)[None, :])
            if (at < TILE * SHAPE.group) | (window < NO_WINDOW):
                behind = tl.load(positions + rows, asks, -1).to(tl.int32)[None, :] - seen[:, None]
                weights = tl.where((behind >= 0) & (behind < window), weights, 0.0)
            d_values = tl.dot(weights.to(dtype), d_outs, d_values)
            d_weights = tl.dot(own_values, tl.trans(d_outs)) - tl.load(delta + theirs, asks, 0.0)[None, :]
            d_keys = tl.dot(_through_cap(weights * d_weights, scores, SHAPE).to(dtype), queries, d_keys)
        piece = tl.load(tile + 5)
        if piece < 0:
            _store_key_gradients(d_k, d_qkv, start + within, real, d_keys, d_values, SHAPE)
        else:
            own = (piece * TILE + within) * 2 * SHAPE.kv_width + head
            store_heads(pieces, own, d_keys, real, SHAPE)
            store_heads(pieces, own + SHAPE.kv_width, d_values, real, SHAPE)


@launched_early
@triton.jit
def sum_pieces(
    pieces: tl.tensor, d_k: tl.tensor, d_qkv: tl.tensor, tiles: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Finishes the tiles that `backward_keys` took in pieces. The grid is (KV heads, any)."""
    await_inputs()
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = tiles + 1 + index * _SPLIT_TILE_FIELDS
        within = tl.arange(0, TILE)
        real = within < tl.load(tile + 1)
        d_keys, d_values = zeros(TILE, SHAPE.padded_size), zeros(TILE, SHAPE.padded_size)
        for piece in range(tl.load(tile + 2), tl.load(tile + 3)):
            own = (piece * TILE + within) * 2 * SHAPE.kv_width + tl.program_id(0) * SHAPE.size
            d_keys += load_heads(pieces, own, real, SHAPE)
            d_values += load_heads(pieces, own + SHAPE.kv_width, real, SHAPE)
        _store_key_gradients(d_k, d_qkv, tl.load(tile) + within, real, d_keys, d_values, SHAPE)
