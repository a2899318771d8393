"""Causal attention with an online softmax in base 2. One forward kernel serves training, prefill and decoding.

Keys and values are read through page tables, in steps and splits that start at fixed positions, so a query adds up the
same terms in the same order in any forward pass. Nothing outside its own sequence is ever loaded.

The rows of a tile are pairs of a token and a head, for the query heads that share one KV head. `query_tiles.py`
describes the tables of tiles and of partial results.

Sparse attention masks the keys that a row has not selected (see `indexer.py`), and decoding does not load them.
"""

import triton
import triton.language as tl

from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.kernels import specs
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early, prefetch_lines
from engine.worker.kernels.triton.query_tiles import PartialResults, QueryTiles
from engine.worker.kernels.triton.rows import zeros

PAGE = tl.constexpr(PAGE_TOKENS)
NO_WINDOW = tl.constexpr(specs.NO_WINDOW)
# One word of a row's selection covers this many keys, and so all those of a step.
WORD_TOKENS = tl.constexpr(32 * specs.INDEX_BLOCK_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)
TILE_FIELDS = tl.constexpr(len(QueryTiles._fields))
# A partial result has the weighted values, the greatest score, the sum of the weights, and padding for vector loads.
PARTIAL_EXTRAS = tl.constexpr(4)
_ENTRY_FIELDS = tl.constexpr(len(PartialResults._fields))
_FEW_PARTIALS = tl.constexpr(8)
# The running maximum starts here because, unlike -inf, this can be subtracted from itself.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def load_heads(base: tl.tensor, offsets: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, SHAPE.padded_size)[None, :]
    return tl.load(base + offsets[:, None] + within, real[:, None] & (within < SHAPE.size), 0.0)


@triton.jit
def store_heads(base: tl.tensor, offsets: tl.tensor, heads: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> None:
    within = tl.arange(0, SHAPE.padded_size)[None, :]
    tl.store(base + offsets[:, None] + within, heads, real[:, None] & (within < SHAPE.size))


@triton.jit
def read_query_tile(tile: tl.tensor, TILE: tl.constexpr, STEP: tl.constexpr, SHAPE: tl.constexpr) -> tuple:
    """Returns the rows, their heads, which of them are real, the first position, the page table and the keys' range."""
    tokens = tl.arange(0, TILE) // SHAPE.group
    heads = tl.program_id(0) * SHAPE.group + tl.arange(0, TILE) % SHAPE.group
    position = tl.load(tile + 2).to(tl.int32)
    begin = tl.load(tile + 4).to(tl.int32) // STEP * STEP
    end = tl.load(tile + 5).to(tl.int32)
    return tl.load(tile) + tokens, heads, tokens < tl.load(tile + 1), position, tl.load(tile + 3), begin, end


@triton.jit
def capped_scores(left: tl.tensor, right: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the attention scores after any soft cap, but still to be multiplied by the scale."""
    scores = tl.dot(left, tl.trans(right))
    if SHAPE.softcap > 0:
        scores = (2 * tl.sigmoid(scores * (2 * SHAPE.scale / SHAPE.softcap)) - 1) * (SHAPE.softcap / SHAPE.scale)
    return scores


@triton.jit
def is_selected(words: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Returns whether the keys at these positions are selected, given the words that have their bits."""
    return (words >> (positions % WORD_TOKENS // (WORD_TOKENS // 32)) & 1) != 0


@triton.jit
def selected_in_step(
    selection: tl.tensor, words: tl.tensor, rows: tl.tensor, real: tl.tensor, at: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """Returns which of a step's keys each row has selected. Each row of `selection` has so many `words`."""
    own = tl.load(selection + rows * words + at // WORD_TOKENS, real, 0)
    return is_selected(own[:, None], at + tl.arange(0, STEP)[None, :])


@triton.jit
def _selected_by_tile(
    selection: tl.tensor, words: tl.tensor, tile: tl.tensor, positions: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns which of these keys any row of a decoding tile has selected."""
    own = selection + tl.load(tile) * words + positions // WORD_TOKENS
    union = tl.load(own, positions < end, 0)
    for token in tl.static_range(1, tl.constexpr(SHAPE.decoding_tokens)):
        union |= tl.load(own + token * words, (positions < end) & (token < tl.load(tile + 1)), 0)
    return is_selected(union, positions)


@triton.jit
def kv_offsets(
    page_table: tl.tensor, page_stride: tl.tensor, positions: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns where this program's KV head has its keys, or its values, for these positions."""
    within = positions % PAGE * SHAPE.kv_width + tl.program_id(0) * SHAPE.size
    return tl.load(page_table + positions // PAGE, positions < end, 0) * page_stride + within


@triton.jit
def _prefetch_two_steps(
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    page_stride: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SHAPE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    LINES_PER_HEAD: tl.constexpr = (SHAPE.padded_size * keys.dtype.element_ty.primitive_bitwidth + 1023) // 1024
    lines = tl.arange(0, 2 * STEP * LINES_PER_HEAD)
    positions = begin + lines // LINES_PER_HEAD
    offsets = kv_offsets(page_table, page_stride, positions, end, SHAPE)
    offsets += lines % LINES_PER_HEAD * (SHAPE.size // LINES_PER_HEAD)
    prefetch_lines(keys + offsets, positions < end)
    prefetch_lines(values + offsets, positions < end)


@triton.jit
def _no_keys(ROWS: tl.constexpr, SHAPE: tl.constexpr) -> tuple:
    """Returns the partial result of no keys, which changes no bit of a result that it is merged with."""
    return tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), zeros(ROWS, SHAPE.padded_size)


@triton.jit
def _merged(earlier: tl.tuple, later: tl.tuple) -> tuple:
    """Merges two partial results. Each is the greatest score, the sum of the weights, and the weighted values."""
    row_max = tl.maximum(earlier[0], later[0])
    kept = tl.exp2(earlier[0] - row_max)
    added = tl.exp2(later[0] - row_max)
    row_sum = tl.fma(later[1], added, earlier[1] * kept)
    return row_max, row_sum, tl.fma(later[2], added[:, None], earlier[2] * kept[:, None])


@triton.jit
def _partial_offsets(index: tl.tensor, heads: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return (index * SHAPE.heads + heads) * (SHAPE.size + PARTIAL_EXTRAS)


@triton.jit
def _load_partial(
    partials: tl.tensor, index: tl.tensor, heads: tl.tensor, exists: tl.tensor, SHAPE: tl.constexpr
) -> tuple:
    offsets = _partial_offsets(index, heads, SHAPE)
    row_max = tl.load(partials + offsets + SHAPE.size, exists, _LOWEST)
    row_sum = tl.load(partials + offsets + SHAPE.size + 1, exists, 0.0)
    return row_max, row_sum, load_heads(partials, offsets, exists, SHAPE)


@triton.jit
def _sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """Sums each row of weights between 0 and 1 in fixed point, so that the result does not depend on the tile's shape.

    Adding 2 leaves a weight in the low bits of the float, in units of 2^-22.
    """
    units = (weights + 2.0).to(tl.int32, bitcast=True) - 0x40000000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-22


@triton.jit
def _finish(
    result: tl.tuple,
    rows: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    qkv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Normalizes and gates the result of all keys, stores it in `out`, and returns the logsumexp of the scores."""
    row_max, row_sum, total = result
    share = 1.0
    if sinks is not None:
        sink = tl.load(sinks + heads, real, 0.0).to(tl.float32) * LOG2_E
        share = tl.exp2(row_max - tl.maximum(row_max, sink))
        row_max = tl.maximum(row_max, sink)
        row_sum = row_sum * share + tl.exp2(sink - row_max)
    total *= (share / (row_sum * value_scale))[:, None]
    if SHAPE.q_stride > SHAPE.size:
        gates = load_heads(qkv, rows * SHAPE.width + heads * SHAPE.q_stride + SHAPE.size, real, SHAPE)
        total *= tl.sigmoid(gates.to(tl.float32))
    store_heads(out, (rows * SHAPE.heads + heads) * SHAPE.size, total, real, SHAPE)
    return row_max + tl.log2(row_sum)


@launched_early
@triton.jit(do_not_specialize=["window", "words"])
def forward(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    partial_table: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    value_scale: tl.tensor,
    selection: tl.tensor,
    words: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    IS_DECODING: tl.constexpr,
    FOLLOWS_WIDE: tl.constexpr,
) -> None:
    """Attends for each tile, and either finishes its rows or leaves a partial result. The grid is (KV heads, any).

    A decoding tile may start where an earlier launch stopped, after a prompt that several sequences share.

    A launch that `FOLLOWS_WIDE` runs beside the launch of wide tiles, and waits only for that one's partial results.
    This is safe because wide tiles let the next kernel start only once their own inputs, which it shares, are there.
    """
    if IS_DECODING:
        launch_next()
    SCALE: tl.constexpr = SHAPE.scale * LOG2_E
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = tiles + 1 + index * TILE_FIELDS
        rows, heads, real, position, table_start, begin, end = read_query_tile(tile, TILE, STEP, SHAPE)
        tokens = tl.arange(0, TILE) // SHAPE.group
        entry, ordinal, finishes = tl.load(tile + 6), tl.load(tile + 7).to(tl.int32), tl.load(tile + 8) != 0
        if partials is not None:
            first_partials = tl.load(partial_table + 2 + (entry + tokens) * _ENTRY_FIELDS, real & (entry >= 0), 0)
        if IS_DECODING:
            _prefetch_two_steps(keys, values, pages + table_start, page_stride, begin, end, SHAPE, STEP)
        if not FOLLOWS_WIDE or (finishes & (ordinal > 0)) | ((begin % SPLIT > 0) & (window == NO_WINDOW)):
            await_inputs()
        queries = load_heads(q, (rows * SHAPE.heads + heads) * SHAPE.size, real, SHAPE)
        done_max, done_sum, done_total = _no_keys(TILE, SHAPE)
        if IS_DECODING:
            for earlier in range(tl.where(finishes, ordinal, 0)):
                shared = _load_partial(partials, first_partials + earlier, heads, real, SHAPE)
                done_max, done_sum, done_total = _merged((done_max, done_sum, done_total), shared)
        for split in range(begin // SPLIT * SPLIT, end, SPLIT):
            row_max, row_sum, total = _no_keys(TILE, SHAPE)
            if IS_DECODING:  # noqa: SIM102 (this condition is decided at compile time, and the inner one is not)
                if (split < begin) & (window == NO_WINDOW):
                    row_max, row_sum, total = _load_partial(partials, first_partials + ordinal, heads, real, SHAPE)
            for at in range(tl.maximum(split, begin), tl.minimum(split + SPLIT, end), STEP):
                seen = at + tl.arange(0, STEP)
                offsets = kv_offsets(pages + table_start, page_stride, seen, end, SHAPE)
                is_read = seen < end
                if IS_DECODING and selection is not None:
                    is_read = _selected_by_tile(selection, words, tile, seen, end, SHAPE)
                scores = capped_scores(queries, load_heads(keys, offsets, is_read, SHAPE).to(queries.dtype), SHAPE)
                if selection is not None:
                    scores = tl.where(selected_in_step(selection, words, rows, real, at, STEP), scores, float("-inf"))
                if (at + STEP > position) | (position + TILE - at > window):
                    behind = (position + tokens)[:, None] - seen[None, :]
                    scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
                weights = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
                rescale = tl.exp2(row_max - new_max)
                row_max = new_max
                row_sum = tl.fma(row_sum, rescale, _sum_in_any_order(weights))
                seen_values = load_heads(values, offsets, is_read, SHAPE).to(queries.dtype)
                total = tl.dot(weights.to(queries.dtype), seen_values, total * rescale[:, None])
            done_max, done_sum, done_total = _merged((done_max, done_sum, done_total), (row_max, row_sum, total))
        if finishes:
            result = done_max, done_sum, done_total
            normalizers = _finish(result, rows, heads, real, qkv, sinks, out, value_scale, SHAPE)
            tl.store(logsumexp + rows * SHAPE.heads + heads, normalizers, real)
        elif partials is not None:
            own = _partial_offsets(first_partials + ordinal, heads, SHAPE)
            store_heads(partials, own, done_total, real, SHAPE)
            tl.store(partials + own + SHAPE.size, done_max, real)
            tl.store(partials + own + SHAPE.size + 1, done_sum, real)
    if not IS_DECODING or tl.program_id(0) + tl.program_id(1) == 0:
        await_inputs()


@triton.jit
def _merged_partials(
    partials: tl.tensor, first: tl.tensor, count: tl.tensor, heads: tl.tensor, SHAPE: tl.constexpr, UNROLL: tl.constexpr
) -> tuple:
    row_max, row_sum, total = _no_keys(1, SHAPE)
    for at in range(0, count, UNROLL):
        loaded = ()
        for ahead in tl.static_range(UNROLL):
            exists = at + ahead + tl.arange(0, 1) < count
            loaded += (_load_partial(partials, first + at + ahead, heads, exists, SHAPE),)  # type: ignore[assignment]
        # The barrier makes the loads overlap. Without it, the compiler moves each one down to where it is used.
        tl.debug_barrier()
        for ahead in tl.static_range(UNROLL):
            row_max, row_sum, total = _merged((row_max, row_sum, total), loaded[ahead])
    return row_max, row_sum, total


@launched_early
@triton.jit
def merge(
    partials: tl.tensor,
    qkv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partial_table: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Merges the partial results of each row that no tile has finished. The grid is (heads, any)."""
    launch_next()
    heads = tl.program_id(0) + tl.arange(0, 1)
    for index in range(tl.program_id(1), tl.load(partial_table).to(tl.int32), tl.num_programs(1)):
        entry = partial_table + 1 + index * _ENTRY_FIELDS
        row, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2).to(tl.int32)
        if count > 0:
            await_inputs()
            if count > _FEW_PARTIALS:
                result = _merged_partials(partials, first, count, heads, SHAPE, UNROLL)
            else:
                result = _merged_partials(partials, first, count, heads, SHAPE, _FEW_PARTIALS)
            _finish(result, row, heads, heads >= 0, qkv, sinks, out, value_scale, SHAPE)
    if tl.program_id(0) + tl.program_id(1) == 0:
        await_inputs()
