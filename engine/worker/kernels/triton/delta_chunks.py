"""The gated delta rule in its chunked form (Yang, Kautz and Hatamizadeh, arXiv 2412.06464), forward and backward.

With g the running sum of log decays in a chunk, D_ij = exp(g_i - g_j) for i >= j, and S the state [values, keys]:

    T = (I + below_diagonal(beta * D * k k'))^-1        P = D * q k'
    U = T (beta * (v - exp(g) * k S'))                  O = exp(g) * q S' + P U
    next S = exp(g_last) S + (exp(g_last - g) * U)' k

The scans work on the transposes, which keeps S in registers as a left operand.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.chunk_tables import (
    CHUNK_FIELDS,
    SPAN_FIELDS,
    chunk_first_new,
    chunk_length,
    chunk_row,
    span_children_end,
    span_chunks_end,
    span_first_child,
    span_first_chunk,
    span_source,
    span_target,
)
from engine.worker.kernels.triton.convolution import (
    CHUNK,
    chunk_and_head,
    input_fields,
    input_rows,
    sigmoid,
    sums_of_squares,
)
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early, prefetch_run, prefetch_tile
from engine.worker.kernels.triton.recurrence import chunk_decays, softplus
from engine.worker.kernels.triton.rows import zeros

# A scan's chunks follow one another, so it fetches their inputs into the L2 cache this many chunks early.
_CHUNKS_AHEAD = tl.constexpr(2)


@triton.jit
def _rows_of(mixed: tl.tensor, index: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return mixed + index.to(tl.int64) * CHUNK * SHAPE.conv_width


@triton.jit
def _queries_and_keys(own_mixed: tl.tensor, head: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    rows = own_mixed + tl.arange(0, CHUNK)[:, None] * SHAPE.conv_width
    pointers = rows + head // SHAPE.group * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    return tl.load(pointers, real[:, None], 0.0), tl.load(pointers + SHAPE.key_heads * SHAPE.size, real[:, None], 0.0)


@triton.jit
def _prefetch_chunk(
    mixed: tl.tensor, gates: tl.tensor, squares: tl.tensor, index: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Fetches what both scans read of a chunk into the L2 cache: one head's q, k, gates, T and P."""
    queries = _rows_of(mixed, index, SHAPE) + head // SHAPE.group * SHAPE.size
    prefetch_tile(queries, SHAPE.conv_width, CHUNK, CHUNK, SHAPE.size)
    prefetch_tile(queries + SHAPE.key_heads * SHAPE.size, SHAPE.conv_width, CHUNK, CHUNK, SHAPE.size)
    own = index * SHAPE.value_heads + head
    prefetch_run(squares + own * 2 * CHUNK * CHUNK, 2 * CHUNK * CHUNK)
    prefetch_run(gates + own * 2 * CHUNK, 2 * CHUNK)


@triton.jit
def _gates(gates: tl.tensor, own: tl.tensor) -> tuple:
    """Returns a chunk's g, the last value of g, and beta."""
    row = gates + own * 2 * CHUNK
    tokens = tl.arange(0, CHUNK)
    return tl.load(row + tokens), tl.load(row + CHUNK - 1), tl.load(row + CHUNK + tokens)


@triton.jit
def _add_and_keep(total: tl.tensor, _earlier: tl.tensor, value: tl.tensor, own: tl.tensor) -> tuple:
    return total + value, own


@triton.jit
def gates_from(b: tl.tensor, a: tl.tensor, real: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tuple:
    """Returns g and beta from a chunk's inputs b and a, and its head's two parameters."""
    dt = softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    log_decays = tl.where(real, -tl.exp(a_log.to(tl.float32)) * dt, 0.0)
    beta = tl.where(real, sigmoid(b.to(tl.float32)), 0.0)
    # The scan leaves beta as it is. Without it, Triton would load b and compute beta again for each of its uses.
    g, beta = tl.associative_scan((log_decays, beta), 0, _add_and_keep)
    return g, beta


@triton.jit
def squares_from(q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, length: tl.tensor) -> tuple:
    """Returns T and P for a chunk of this length."""
    i = tl.arange(0, k.shape[0])[:, None]
    j = tl.arange(0, k.shape[0])[None, :]
    decays = chunk_decays(g)
    scores = (tl.dot(q, tl.trans(k)) * decays).to(k.dtype)
    below = tl.where(i > j, tl.dot(k, tl.trans(k)) * decays * beta[:, None], 0.0)
    # No element of T exceeds 1, so float16 has the range for it, and is as precise as TF32 at half the work.
    narrow: tl.constexpr = tl.float16 if k.dtype == tl.bfloat16 else k.dtype
    # This inverts the blocks on the diagonal, and doubles their size each time. A short chunk needs fewer levels.
    inverse = tl.where(i == j, 1.0, tl.where(i >> 1 == j >> 1, -below, 0.0))
    for level in tl.static_range(1, tl.constexpr(k.shape[0].value.bit_length() - 1)):
        if length > 1 << level:
            corners = tl.where((i ^ j) >> level == 1, -below, 0.0).to(narrow)
            blocks = inverse.to(narrow)
            inverse = tl.dot(tl.dot(blocks, corners).to(narrow), blocks, inverse)
    return inverse.to(k.dtype), scores


@launched_early
@triton.jit(do_not_specialize=["ring_offset"])
def prepare(
    projected: tl.tensor,
    mixed: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    chunks: tl.tensor,
    ring_offset: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes g and beta to `gates`, and T and P to `squares`. The grid is (chunks * value heads,)."""
    await_inputs()
    index, head = chunk_and_head(SHAPE.value_heads)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        tokens = tl.arange(0, CHUNK)
        rows, real = input_rows(projected, input_fields(chunk), tokens, ring_offset, SHAPE)
        b = tl.load(rows + SHAPE.conv_width + head, real, 0.0)
        a = tl.load(rows + SHAPE.conv_width + SHAPE.value_heads + head, real, 0.0)
        q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
        g, beta = gates_from(b, a, real, tl.load(a_log + head), tl.load(dt_bias + head))
        own = index.to(tl.int64) * SHAPE.value_heads + head
        tl.store(gates + own * 2 * CHUNK + tokens, g)
        tl.store(gates + (own * 2 + 1) * CHUNK + tokens, beta)
        inverse, scores = squares_from(q, k, g, beta, chunk_length(chunk))
        pointers = squares + own * 2 * CHUNK * CHUNK + tokens[:, None] * CHUNK + tokens[None, :]
        tl.store(pointers, inverse)
        tl.store(pointers + CHUNK * CHUNK, scores)


@triton.jit
def _gradient_pointers(address: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return (
        tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
        + values * SHAPE.size
        + tl.arange(0, SHAPE.size)[None, :]
    )


@triton.jit
def state_halves(address: tl.tensor, offsets: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    """Returns pointers to the high and the low 16 bits of these elements of a stored S.

    The high halves lie together, and are S rounded to bfloat16. That is all that a decoding step needs until it fills
    a chunk, so it reads half as many bytes. The low halves are signed, and make up the exact float32.
    """
    first = tl.multiple_of(address.to(tl.pointer_type(tl.int16)), 16)
    high = first + offsets
    return high, high + SHAPE.value_heads * SHAPE.size * SHAPE.size


@triton.jit
def load_state(address: tl.tensor, offsets: tl.tensor, exists: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    high, low = state_halves(address, offsets, SHAPE)
    bits = (tl.load(high, exists, 0).to(tl.int32) << 16) + tl.load(low, exists, 0).to(tl.int32)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def store_state(address: tl.tensor, offsets: tl.tensor, state: tl.tensor, SHAPE: tl.constexpr) -> None:
    high, low = state_halves(address, offsets, SHAPE)
    # The minimum keeps a NaN from carrying into the sign bit, which would turn it into zero.
    bits = tl.minimum(state.to(tl.int32, bitcast=True), 0x7FFF7FFF)
    tl.store(high, ((bits + 0x8000) >> 16).to(tl.int16))
    tl.store(low, bits.to(tl.int16))


@triton.jit
def _rounded(state: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds S as its stored high half is rounded. Setting the lowest bit sends every tie away from zero."""
    if dtype == tl.bfloat16:
        state = (state.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
    return state.to(dtype)


@triton.jit
def updates_and_outputs(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
) -> tuple:
    """Returns the transposes of U and O, given the rounded S and the transposes of v, T and P."""
    decay = tl.exp(g)[None, :]
    errors = tl.fma(tl.dot(state, tl.trans(k)), -decay, v.to(tl.float32)) * beta[None, :]
    u = tl.dot(errors.to(state.dtype), inverse)
    return u, tl.dot(u.to(state.dtype), scores, tl.dot(state, tl.trans(q)) * decay)


@triton.jit(do_not_specialize=["state_offset"])
def scan(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    state_offset: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scans each span's chunks in order. For a backward pass it also keeps each chunk's S and U.

    The grid is (all heads' values / BLOCK, any number).
    """
    values = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    head = tl.program_id(0) * BLOCK // SHAPE.size
    tokens = tl.arange(0, CHUNK)
    width = SHAPE.value_heads * SHAPE.size
    offsets = values * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        source = span_source(span)
        target = span_target(span)
        state = load_state(source + state_offset, offsets, source != 0, SHAPE)
        first = span_first_chunk(span)
        end = span_chunks_end(span)
        for ahead in range(end - first):
            index = first + ahead
            later = tl.minimum(index + _CHUNKS_AHEAD, end - 1)
            _prefetch_chunk(mixed, gates, squares, later, head, SHAPE)
            later_v = _rows_of(mixed, later, SHAPE) + (2 * SHAPE.key_heads + head) * SHAPE.size
            prefetch_tile(later_v, SHAPE.conv_width, CHUNK, CHUNK, SHAPE.size)
            chunk = chunks + 1 + index * CHUNK_FIELDS
            own = index * SHAPE.value_heads + head
            own_mixed = _rows_of(mixed, index, SHAPE)
            length = chunk_length(chunk)
            real = tokens < length
            q, k = _queries_and_keys(own_mixed, head, real, SHAPE)
            v = tl.load(own_mixed + (tokens[None, :] + 1) * SHAPE.conv_width - width + values, real[None, :], 0.0)
            g, last, beta = _gates(gates, own)
            flipped = squares + own * 2 * CHUNK * CHUNK + tokens[:, None] + tokens[None, :] * CHUNK
            rounded = _rounded(state, k.dtype)
            inverse, scores = tl.load(flipped), tl.load(flipped + CHUNK * CHUNK)
            u, result = updates_and_outputs(rounded, q, k, v, g, beta, inverse, scores)
            is_new = real & (tokens >= chunk_first_new(chunk))
            tl.store(out + (chunk_row(chunk) + tokens)[None, :] * width + values, result, is_new[None, :])
            if states is not None:
                tl.store(states + index * width * SHAPE.size + offsets, rounded)
                tl.store(updates + (index * CHUNK + tokens)[None, :] * width + values, u)
            # An open chunk leaves the state as it is.
            is_whole = length == CHUNK
            kept = tl.where(is_whole, u * tl.exp(last - g)[None, :], 0.0)
            state = tl.dot(kept.to(k.dtype), k, state * tl.where(is_whole, tl.exp(last), 1.0))
        if target != 0:
            store_state(target + state_offset, offsets, state, SHAPE)


@triton.jit
def scan_backward(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    d_out: tl.tensor,
    d_states: tl.tensor,
    d_errors: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    children: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scans backward on the grid of `scan`, and keeps the gradients of each chunk's next S and of what T multiplies.

    Here a span's target is where its first state's gradient goes, and `children` has the targets of its children.
    """
    dtype: tl.constexpr = mixed.dtype.element_ty
    values = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    head = tl.program_id(0) * BLOCK // SHAPE.size
    tokens = tl.arange(0, CHUNK)
    width = SHAPE.value_heads * SHAPE.size
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        d_state = zeros(BLOCK, SHAPE.size)
        for child in range(span_first_child(span), span_children_end(span)):
            d_state += tl.load(_gradient_pointers(tl.load(children + child), values, SHAPE))
        end = span_chunks_end(span)
        first = span_first_chunk(span)
        for behind in range(end - first):
            index = end - 1 - behind
            earlier = tl.maximum(index - _CHUNKS_AHEAD, first)
            _prefetch_chunk(mixed, gates, squares, earlier, head, SHAPE)
            earlier_row = chunk_row(chunks + 1 + first * CHUNK_FIELDS) + (earlier - first) * CHUNK
            earlier_d_out = d_out + earlier_row * width + tl.program_id(0) * BLOCK
            prefetch_tile(earlier_d_out, width, tl.where(index > first, CHUNK, 0), CHUNK, BLOCK)
            chunk = chunks + 1 + index * CHUNK_FIELDS
            own = index * SHAPE.value_heads + head
            real = tokens < chunk_length(chunk)
            q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
            d_result = tl.load(d_out + (chunk_row(chunk) + tokens)[None, :] * width + values, real[None, :], 0.0)
            g, last, beta = _gates(gates, own)
            pointers = squares + own * 2 * CHUNK * CHUNK + tokens[:, None] * CHUNK + tokens[None, :]
            rounded = d_state.to(dtype)
            decay = tl.exp(g)[None, :]
            tl.store(d_states + (index * width + values) * SHAPE.size + tl.arange(0, SHAPE.size)[None, :], rounded)
            d_u = tl.dot(
                d_result, tl.load(pointers + CHUNK * CHUNK), tl.dot(rounded, tl.trans(k)) * tl.exp(last - g)[None, :]
            )
            d_error = tl.dot(d_u.to(dtype), tl.load(pointers))
            tl.store(d_errors + (index * CHUNK + tokens)[None, :] * width + values, d_error)
            d_state = tl.dot((d_result * decay).to(dtype), q, d_state * tl.exp(last))
            d_state = tl.dot((d_error * (-beta[None, :] * decay)).to(dtype), k, d_state)
        if span_source(span) != 0:
            tl.store(_gradient_pointers(span_target(span), values, SHAPE), d_state)


@triton.jit
def chunk_backward(
    projected: tl.tensor,
    mixed: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gates: tl.tensor,
    d_out: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    updates: tl.tensor,
    d_errors: tl.tensor,
    d_qk: tl.tensor,
    d_projected: tl.tensor,
    chunks: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the gradients of q, k, b and a, and overwrites v in `mixed` with its gradient.

    The grid is (chunks * value heads,).
    """
    dtype: tl.constexpr = mixed.dtype.element_ty
    index, head = chunk_and_head(SHAPE.value_heads)
    index = index.to(tl.int64)
    if index < tl.load(chunks):
        matrix = (index * SHAPE.value_heads + head) * SHAPE.size * SHAPE.size
        prefetch_run(states + matrix, SHAPE.size * SHAPE.size)
        prefetch_run(d_states + matrix, SHAPE.size * SHAPE.size)
        chunk = chunks + 1 + index * CHUNK_FIELDS
        tokens = tl.arange(0, CHUNK)
        width = SHAPE.value_heads * SHAPE.size
        real = tokens < chunk_length(chunk)
        rows = chunk_row(chunk) + tokens
        padded = (index * CHUNK + tokens)[:, None]
        g, last, beta = _gates(gates, index * SHAPE.value_heads + head)
        within = tl.arange(0, SHAPE.size)
        values = head * SHAPE.size + within[None, :]
        own_mixed = _rows_of(mixed, index, SHAPE)
        d_result = tl.load(d_out + rows[:, None] * width + values, real[:, None], 0.0)
        u = tl.load(updates + padded * width + values)
        d_error = tl.load(d_errors + padded * width + values)
        v_pointers = own_mixed + (tokens[:, None] + 1) * SHAPE.conv_width - width + values
        v = tl.load(v_pointers, real[:, None], 0.0)
        d_beta = tl.sum(d_error.to(tl.float32) * v.to(tl.float32), 1)
        decays = chunk_decays(g)
        d_scores = (tl.dot(d_result, tl.trans(u)) * decays).to(dtype)
        d_below = tl.where(tokens[:, None] > tokens[None, :], -tl.dot(d_error, tl.trans(u)) * decays, 0.0)
        d_kk = (d_below * beta[:, None]).to(dtype)
        d_below = d_below.to(dtype)
        tl.debug_barrier()
        tl.store(v_pointers, d_error * beta[:, None])

        # The rest is on transposes, BLOCK keys at a time, which are tall enough for a Hopper's faster matmuls. A key
        # reads earlier updates and writes its own, and the two parts of its gradient reach g with opposite signs.
        decay = tl.exp(g)[None, :]
        by_reading = zeros(BLOCK, CHUNK)
        by_decay = zeros(BLOCK, CHUNK)
        by_last = tl.zeros((BLOCK,), tl.float32)
        by_state = 0.0
        for first in range(0, SHAPE.size, BLOCK):
            keys = first + tl.arange(0, BLOCK)[:, None]
            state_offsets = (index * width + values) * SHAPE.size + keys
            state = tl.load(states + state_offsets)
            d_state = tl.load(d_states + state_offsets)
            pointers = own_mixed + tokens[None, :] * SHAPE.conv_width + head // SHAPE.group * SHAPE.size + keys
            q = tl.load(pointers, real[None, :], 0.0)
            k = tl.load(pointers + SHAPE.key_heads * SHAPE.size, real[None, :], 0.0)
            by_state += tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
            d_q = tl.dot(k, tl.trans(d_scores), tl.dot(state, tl.trans(d_result)) * decay)
            own = d_qk + ((index * CHUNK + tokens)[None, :] * 2 * SHAPE.value_heads + head) * SHAPE.size + keys
            tl.store(own, d_q)
            by_decay += d_q * q
            d_reading = tl.dot(k, tl.trans(d_below), tl.dot(state, tl.trans(d_error)) * -decay)
            d_writing = tl.dot(d_state, tl.trans(u)) * tl.exp(last - g)[None, :]
            by_last += tl.sum(d_writing * k, 1)
            d_writing = tl.dot(k, d_kk, tl.dot(q, d_scores, d_writing))
            tl.store(own + width, d_reading * beta[None, :] + d_writing)
            by_reading += d_reading * k
            by_decay -= d_writing * k
        reading_terms = tl.sum(by_reading, 0)
        d_beta += reading_terms
        d_g = tl.sum(by_decay, 0) + reading_terms * beta
        d_log_decay = tl.cumsum(d_g, 0, reverse=True) + tl.sum(by_last) + by_state * tl.exp(last)
        b_offsets = rows * SHAPE.width + SHAPE.conv_width + head
        a = tl.load(projected + b_offsets + SHAPE.value_heads, real, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(
            tl.float32
        )
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        tl.store(d_projected + b_offsets, d_beta * beta * (1 - beta), real)
        tl.store(d_projected + b_offsets + SHAPE.value_heads, -d_log_decay * rate * tl.sigmoid(a), real)


@triton.jit
def gated_norm_of(x: tl.tensor, z: tl.tensor, scales: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the gated norm of each row. All three arguments are float32."""
    normed = x * tl.rsqrt(sums_of_squares(x) / SHAPE.size + SHAPE.norm_eps) * scales
    return (normed if SHAPE.has_sigmoid_gate else normed * z) * sigmoid(z)


@launched_early
@triton.jit
def gated_norm(
    x: tl.tensor,
    out: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    d_projected: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes the gated norm of a row of `x` to `out`. Given `dy`, it writes the gradients of `x` and z instead."""
    launch_next()
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, triton.next_power_of_2(SHAPE.value_heads))[:, None]
    within = tl.arange(0, SHAPE.size)[None, :]
    inside = heads < SHAPE.value_heads
    offsets = (row * SHAPE.value_heads + heads) * SHAPE.size + within
    z_offsets = row * SHAPE.width + SHAPE.ring_width + heads * SHAPE.size + within
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    z = tl.load(projected + z_offsets, inside, 0.0).to(tl.float32)
    scales = tl.load(weight + within).to(tl.float32)
    if dy is None:
        tl.store(out + offsets, gated_norm_of(values, z, scales, SHAPE), inside)
    else:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / SHAPE.size + SHAPE.norm_eps)[:, None]
        gate = sigmoid(z)
        unit = values * inverse
        scaled = tl.load(dy + offsets, inside, 0.0).to(tl.float32) * scales
        slope = 1 - gate if SHAPE.has_sigmoid_gate else 1 + z * (1 - gate)
        tl.store(d_projected + z_offsets, scaled * unit * gate * slope, inside)
        d_unit = (scaled if SHAPE.has_sigmoid_gate else scaled * z) * gate
        tl.store(out + offsets, (d_unit - unit * (tl.sum(d_unit * unit, 1) / SHAPE.size)[:, None]) * inverse, inside)
