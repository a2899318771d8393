"""The backward pass of attention, in one kernel for the queries and one for the keys and values.

Each gradient belongs to one program, or to a fixed set of pieces that are added in order, so no atomics are needed.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.flash import (
    LOG2_E,
    NO_WINDOW,
    TILE_FIELDS,
    WORD_TOKENS,
    capped_scores,
    is_selected,
    kv_offsets,
    load_heads,
    read_query_tile,
    selected_in_step,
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
@triton.jit
def backward_outputs(
    qkv: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_ungated: tl.tensor,
    delta: tl.tensor,
    d_qkv: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """Writes the gradient of any gates, and `d_ungated` and `delta` for the kernels below. The grid is (rows,).

    `delta` is the dot product of each head's output with its gradient, which the softmax's gradient subtracts.
    """
    await_inputs()
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)
    own, real = row * SHAPE.heads + heads, heads < SHAPE.heads
    d_outs = load_heads(d_out, own * SHAPE.size, real, SHAPE).to(tl.float32)
    products = load_heads(out, own * SHAPE.size, real, SHAPE).to(tl.float32) * d_outs
    if SHAPE.q_stride > SHAPE.size:
        gate_offsets = row * SHAPE.width + heads * SHAPE.q_stride + SHAPE.size
        gates = tl.sigmoid(load_heads(qkv, gate_offsets, real, SHAPE).to(tl.float32))
        store_heads(d_qkv, gate_offsets, products * (1 - gates), real, SHAPE)
        store_heads(d_ungated, own * SHAPE.size, d_outs * gates, real, SHAPE)
    tl.store(delta + own, tl.sum(products, 1) * value_scale, real)


@launched_early
@triton.jit(do_not_specialize=["window", "words"])
def backward_queries(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    d_ungated: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    d_q: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    selection: tl.tensor,
    words: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes the gradient of each tile's queries. The grid is (KV heads, any)."""
    await_inputs()
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = tiles + 1 + index * TILE_FIELDS
        rows, heads, real, position, table_start, begin, end = read_query_tile(tile, TILE, STEP, SHAPE)
        own = rows * SHAPE.heads + heads
        positions = position + tl.arange(0, TILE) // SHAPE.group
        queries = load_heads(q, own * SHAPE.size, real, SHAPE)
        d_outs = load_heads(d_ungated, own * SHAPE.size, real, SHAPE)
        deltas = tl.load(delta + own, real, 0.0)
        normalizers = tl.load(logsumexp + own, real, 0.0)
        total = zeros(TILE, SHAPE.padded_size)
        for at in range(begin, end, STEP):
            seen = at + tl.arange(0, STEP)
            offsets = kv_offsets(pages + table_start, page_stride, seen, end, SHAPE)
            seen_keys = load_heads(keys, offsets, seen < end, SHAPE).to(queries.dtype)
            scores = capped_scores(queries, seen_keys, SHAPE)
            d_weights = tl.dot(d_outs, tl.trans(load_heads(values, offsets, seen < end, SHAPE).to(queries.dtype)))
            weights = tl.exp2(scores * (SHAPE.scale * LOG2_E) - normalizers[:, None])
            if (at + STEP > position) | (position + TILE - at > window):
                behind = positions[:, None] - seen[None, :]
                weights = tl.where((behind >= 0) & (behind < window), weights, 0.0)
            if selection is not None:
                weights = tl.where(selected_in_step(selection, words, rows, real, at, STEP), weights, 0.0)
            d_scores = _through_cap(weights * (d_weights - deltas[:, None]), scores, SHAPE)
            total = tl.dot(d_scores.to(queries.dtype), seen_keys, total)
        store_heads(d_q, own * SHAPE.size, total * SHAPE.scale, real, SHAPE)


@triton.jit
def _store_gradient(
    d_k: tl.tensor,
    d_qkv: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    gradient: tl.tensor,
    OF_VALUES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    head = tl.program_id(0) * SHAPE.size
    if OF_VALUES:
        store_heads(d_qkv, (rows + 1) * SHAPE.width - SHAPE.kv_width + head, gradient, real, SHAPE)
    else:
        store_heads(d_k, rows * SHAPE.kv_width + head, gradient * SHAPE.scale, real, SHAPE)


@triton.jit
def _piece_offsets(piece: tl.tensor, OF_VALUES: tl.constexpr, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    return ((piece * TILE + tl.arange(0, TILE)) * 2 + OF_VALUES) * SHAPE.kv_width + tl.program_id(0) * SHAPE.size


@triton.jit
def _key_tile_gradients(
    inputs: tl.tuple,
    outputs: tl.tuple,
    tile: tl.tensor,
    window: tl.tensor,
    selection: tl.tensor,
    words: tl.tensor,
    OF_KEYS: tl.constexpr,
    OF_VALUES: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes the gradient of one tile's keys, of its values, or of both."""
    q, keys, values, d_ungated, logsumexp, delta, positions = inputs
    d_k, d_qkv, pieces = outputs
    dtype: tl.constexpr = q.dtype.element_ty
    within = tl.arange(0, TILE)
    start = tl.load(tile)
    real = within < tl.load(tile + 1)
    begin, end = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    # Without children, the rows follow the keys in order, so those beyond the window need no visit.
    end = tl.where(tl.load(tile + 4) > 0, end, tl.minimum(end, TILE + window - 1))
    seen = tl.load(positions + start).to(tl.int32) + within
    offsets = (start + within) * SHAPE.kv_width + tl.program_id(0) * SHAPE.size
    own_keys = load_heads(keys, offsets, real, SHAPE).to(dtype)
    if OF_KEYS:
        own_values = load_heads(values, offsets, real, SHAPE).to(dtype)
    d_keys, d_values = zeros(TILE, SHAPE.padded_size), zeros(TILE, SHAPE.padded_size)
    first = start * SHAPE.heads + tl.program_id(0) * SHAPE.group
    # Naming the stages makes Triton load ahead the rows' sums too, and not only the matmuls' operands.
    for at in tl.range(begin * SHAPE.group, end * SHAPE.group, STEP, num_stages=STAGES):
        pairs = at + tl.arange(0, STEP)
        asks = pairs < end * SHAPE.group
        theirs = first + (pairs // SHAPE.group * SHAPE.heads + pairs % SHAPE.group)
        queries = load_heads(q, theirs * SHAPE.size, asks, SHAPE)
        d_outs = load_heads(d_ungated, theirs * SHAPE.size, asks, SHAPE)
        scores = capped_scores(own_keys, queries, SHAPE)
        if OF_KEYS:
            d_weights = tl.dot(own_values, tl.trans(d_outs))
        weights = tl.exp2(scores * (SHAPE.scale * LOG2_E) - tl.load(logsumexp + theirs, asks, 0.0)[None, :])
        if (at < TILE * SHAPE.group) | (window < NO_WINDOW):
            behind = tl.load(positions + start + pairs // SHAPE.group, asks, -1).to(tl.int32)[None, :] - seen[:, None]
            weights = tl.where((behind >= 0) & (behind < window), weights, 0.0)
        if selection is not None:
            # A tile's keys lie within two words.
            first_word = tl.load(positions + start).to(tl.int32) // WORD_TOKENS
            own = selection + (start + pairs // SHAPE.group) * words + first_word
            is_in_first = (seen // WORD_TOKENS == first_word)[:, None]
            own_words = tl.where(is_in_first, tl.load(own, asks, 0)[None, :], tl.load(own + 1, asks, 0)[None, :])
            weights = tl.where(is_selected(own_words, seen[:, None]), weights, 0.0)
        if OF_VALUES:
            d_values = tl.dot(weights.to(dtype), d_outs, d_values)
        if OF_KEYS:
            d_scores = weights * (d_weights - tl.load(delta + theirs, asks, 0.0)[None, :])
            d_keys = tl.dot(_through_cap(d_scores, scores, SHAPE).to(dtype), queries, d_keys)
    piece = tl.load(tile + 5)
    for of_values in tl.static_range(0 if OF_KEYS else 1, 2 if OF_VALUES else 1):
        gradient = d_values if of_values else d_keys
        if piece < 0:
            _store_gradient(d_k, d_qkv, start + within, real, gradient, of_values, SHAPE)
        else:
            store_heads(pieces, _piece_offsets(piece, of_values, SHAPE, TILE), gradient, real, SHAPE)


@launched_early
@triton.jit(do_not_specialize=["window", "words"])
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
    selection: tl.tensor,
    words: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    VALUES_APART: tl.constexpr,
) -> None:
    """Writes the gradients of each tile's keys and values, or one piece of them. The grid is (KV heads, any).

    With `VALUES_APART`, the values have a program of their own. It computes the scores once more, but a tile can then
    be twice as large before its gradient outgrows the registers.
    """
    await_inputs()
    inputs = q, keys, values, d_ungated, logsumexp, delta, positions
    outputs = d_k, d_qkv, pieces
    PROGRAMS: tl.constexpr = 2 if VALUES_APART else 1
    for index in range(tl.program_id(1), PROGRAMS * tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = tiles + 1 + index // PROGRAMS * _KEY_TILE_FIELDS
        if PROGRAMS == 1:
            _key_tile_gradients(inputs, outputs, tile, window, selection, words, True, True, SHAPE, TILE, STEP, STAGES)
        elif index % 2 == 0:
            _key_tile_gradients(inputs, outputs, tile, window, selection, words, True, False, SHAPE, TILE, STEP, STAGES)
        else:
            # This program holds no values, which leaves shared memory for one more stage.
            _key_tile_gradients(
                inputs, outputs, tile, window, selection, words, False, True, SHAPE, TILE, STEP, STAGES + 1
            )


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
        for of_values in tl.static_range(2):
            gradient = zeros(TILE, SHAPE.padded_size)
            for piece in range(tl.load(tile + 2), tl.load(tile + 3)):
                gradient += load_heads(pieces, _piece_offsets(piece, of_values, SHAPE, TILE), real, SHAPE)
            _store_gradient(d_k, d_qkv, tl.load(tile) + within, real, gradient, of_values, SHAPE)
