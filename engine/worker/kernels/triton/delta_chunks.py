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
from engine.worker.kernels.triton.convolution import CHUNK, input_rows, open_chunk
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early
from engine.worker.kernels.triton.recurrence import chunk_decays, softplus
from engine.worker.kernels.triton.rows import zeros


@triton.jit
def _rows_of(mixed: tl.tensor, index: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return mixed + index.to(tl.int64) * CHUNK * SHAPE.conv_width


@triton.jit
def _queries_and_keys(own_mixed: tl.tensor, head: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    rows = own_mixed + tl.arange(0, CHUNK)[:, None] * SHAPE.conv_width
    pointers = rows + head // SHAPE.group * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    return tl.load(pointers, real[:, None], 0.0), tl.load(pointers + SHAPE.key_heads * SHAPE.size, real[:, None], 0.0)


@triton.jit
def _gates(gates: tl.tensor, own: tl.tensor) -> tuple:
    """Returns a chunk's g, the last value of g, and beta."""
    row = gates + own * 2 * CHUNK
    tokens = tl.arange(0, CHUNK)
    return tl.load(row + tokens), tl.load(row + CHUNK - 1), tl.load(row + CHUNK + tokens)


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
    """Writes g and beta to `gates`, and T and P to `squares`. The grid is (chunks, value heads)."""
    await_inputs()
    index = tl.program_id(0)
    head = tl.program_id(1)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        rows, real = input_rows(projected, chunk, tl.arange(0, CHUNK), ring_offset, SHAPE)
        beta = tl.where(real, tl.sigmoid(tl.load(rows + SHAPE.conv_width + head, real, 0.0).to(tl.float32)), 0.0)
        a = tl.load(rows + SHAPE.conv_width + SHAPE.value_heads + head, real, 0.0).to(tl.float32)
        a += tl.load(dt_bias + head).to(tl.float32)
        dt = softplus(a)
        g = tl.cumsum(tl.where(real, -tl.exp(tl.load(a_log + head).to(tl.float32)) * dt, 0.0), 0)
        own = index.to(tl.int64) * SHAPE.value_heads + head
        tokens = tl.arange(0, CHUNK)
        tl.store(gates + own * 2 * CHUNK + tokens, g)
        tl.store(gates + (own * 2 + 1) * CHUNK + tokens, beta)
        if mixed is None:
            q, k = _queries_and_keys(open_chunk(chunk, ring_offset, squares.dtype.element_ty, SHAPE), head, real, SHAPE)
        else:
            q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
        i = tokens[:, None]
        j = tokens[None, :]
        decays = chunk_decays(g)
        pointers = squares + own * 2 * CHUNK * CHUNK + i * CHUNK + j
        tl.store(pointers + CHUNK * CHUNK, tl.dot(q, tl.trans(k)) * decays)
        below = tl.where(i > j, tl.dot(k, tl.trans(k)) * decays * beta[:, None], 0.0)
        # This inverts the blocks on the diagonal, and doubles their size each time. A short chunk needs fewer levels.
        inverse = tl.where(i == j, 1.0, tl.where(i >> 1 == j >> 1, -below, 0.0))
        for level in tl.static_range(1, 5):
            if chunk_length(chunk) > 1 << level:
                corners = tl.where((i ^ j) >> level == 1, below, 0.0)
                inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        tl.store(pointers, inverse)


@triton.jit
def _gradient_pointers(address: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return (
        tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
        + values * SHAPE.size
        + tl.arange(0, SHAPE.size)[None, :]
    )


@triton.jit
def _state_halves(address: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    """Returns pointers to the high and the low 16 bits of a stored S.

    The high halves lie together, and are S rounded to bfloat16. That is all that a decoding step needs until it fills
    a chunk, so it reads half as many bytes. The low halves are signed, and make up the exact float32.
    """
    first = tl.multiple_of(address.to(tl.pointer_type(tl.int16)), 16)
    high = first + values * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    return high, high + SHAPE.value_heads * SHAPE.size * SHAPE.size


@triton.jit
def _load_state(address: tl.tensor, values: tl.tensor, exists: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    high, low = _state_halves(address, values, SHAPE)
    bits = (tl.load(high, exists, 0).to(tl.int32) << 16) + tl.load(low, exists, 0).to(tl.int32)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _store_state(address: tl.tensor, values: tl.tensor, state: tl.tensor, SHAPE: tl.constexpr) -> None:
    high, low = _state_halves(address, values, SHAPE)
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
def _chunk_outputs(
    own_mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    index: tl.tensor,
    state: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """Writes O, given the rounded S. Returns U, and for the next S the decayed U, k, and the decay of S."""
    values = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    head = tl.program_id(0) * BLOCK // SHAPE.size
    tokens = tl.arange(0, CHUNK)
    width = SHAPE.value_heads * SHAPE.size
    chunk = chunks + 1 + index * CHUNK_FIELDS
    own = index * SHAPE.value_heads + head
    length = chunk_length(chunk)
    real = tokens < length
    q, k = _queries_and_keys(own_mixed, head, real, SHAPE)
    v = tl.load(own_mixed + (tokens[None, :] + 1) * SHAPE.conv_width - width + values, real[None, :], 0.0)
    g, last, beta = _gates(gates, own)
    flipped = squares + own * 2 * CHUNK * CHUNK + tokens[:, None] + tokens[None, :] * CHUNK
    inverse = tl.load(flipped)
    scores = tl.load(flipped + CHUNK * CHUNK)
    decay = tl.exp(g)[None, :]
    errors = tl.fma(tl.dot(state, tl.trans(k)), -decay, v.to(tl.float32)) * beta[None, :]
    u = tl.dot(errors.to(state.dtype), inverse)
    result = tl.dot(u.to(state.dtype), scores, tl.dot(state, tl.trans(q)) * decay)
    is_new = real & (tokens >= chunk_first_new(chunk))
    tl.store(out + (chunk_row(chunk) + tokens)[None, :] * width + values, result, is_new[None, :])
    # An open chunk leaves the state as it is.
    is_whole = length == CHUNK
    kept = tl.where(is_whole, u * tl.exp(last - g)[None, :], 0.0)
    return u, kept.to(state.dtype), k, tl.where(is_whole, tl.exp(last), 1.0)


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
    width = SHAPE.value_heads * SHAPE.size
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        source = span_source(span)
        target = span_target(span)
        state = _load_state(source + state_offset, values, source != 0, SHAPE)
        first = span_first_chunk(span)
        for ahead in range(span_chunks_end(span) - first):
            index = first + ahead
            rounded = _rounded(state, mixed.dtype.element_ty)
            own_mixed = _rows_of(mixed, index, SHAPE)
            u, kept, k, decay = _chunk_outputs(own_mixed, gates, squares, out, chunks, index, rounded, SHAPE, BLOCK)
            if states is not None:
                tl.store(states + (index * width + values) * SHAPE.size + tl.arange(0, SHAPE.size)[None, :], rounded)
                tl.store(updates + (index * CHUNK + tl.arange(0, CHUNK))[None, :] * width + values, u)
            state = tl.dot(kept, k, state * decay)
        if target != 0:
            _store_state(target + state_offset, values, state, SHAPE)


@launched_early
@triton.jit(do_not_specialize=["state_offset"])
def step(
    gates: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    state_offset: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Does `scan` for decoding, where a span is one chunk. It holds no float32 state, so more programs run at once."""
    await_inputs()
    values = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    index = tl.program_id(1).to(tl.int64)
    if index < tl.load(spans):
        # These are the span's `span_source` and `span_target`.
        source = tl.load(spans + 3 + index * SPAN_FIELDS)
        target = tl.load(spans + 4 + index * SPAN_FIELDS)
        if out.dtype.element_ty == tl.bfloat16:
            high, _low = _state_halves(source + state_offset, values, SHAPE)
            rounded = tl.load(high, source != 0, 0).to(tl.bfloat16, bitcast=True)
        else:
            rounded = _load_state(source + state_offset, values, source != 0, SHAPE)
        ring_offset = state_offset + SHAPE.value_heads * SHAPE.size * SHAPE.size * 4
        own_mixed = open_chunk(chunks + 1 + index * CHUNK_FIELDS, ring_offset, out.dtype.element_ty, SHAPE)
        _u, kept, k, decay = _chunk_outputs(own_mixed, gates, squares, out, chunks, index, rounded, SHAPE, BLOCK)
        if target != 0:
            state = tl.dot(kept, k, _load_state(target + state_offset, values, source != 0, SHAPE) * decay)
            _store_state(target + state_offset, values, state, SHAPE)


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
        for behind in range(end - span_first_chunk(span)):
            index = end - 1 - behind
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

    The grid is (chunks, value heads).
    """
    dtype: tl.constexpr = mixed.dtype.element_ty
    index = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        tokens = tl.arange(0, CHUNK)
        width = SHAPE.value_heads * SHAPE.size
        real = tokens < chunk_length(chunk)
        rows = chunk_row(chunk) + tokens
        padded = (index * CHUNK + tokens)[:, None]
        g, last, beta = _gates(gates, index * SHAPE.value_heads + head)
        keys = tl.arange(0, SHAPE.size)[None, :]
        by_result = zeros(CHUNK, SHAPE.size)
        by_error = zeros(CHUNK, SHAPE.size)
        by_next = zeros(CHUNK, SHAPE.size)
        d_beta = tl.zeros((CHUNK,), tl.float32)
        d_p = tl.zeros((CHUNK, CHUNK), tl.float32)
        d_below = tl.zeros((CHUNK, CHUNK), tl.float32)
        d_last = 0.0
        for first in range(0, SHAPE.size, BLOCK):
            values = head * SHAPE.size + first + tl.arange(0, BLOCK)
            d_result = tl.load(d_out + rows[:, None] * width + values[None, :], real[:, None], 0.0)
            u = tl.load(updates + padded * width + values[None, :])
            d_error = tl.load(d_errors + padded * width + values[None, :])
            state_offsets = (index * width + values[:, None]) * SHAPE.size + keys
            state = tl.load(states + state_offsets)
            d_state = tl.load(d_states + state_offsets)
            by_result = tl.dot(d_result, state, by_result)
            by_error = tl.dot(d_error, state, by_error)
            by_next = tl.dot(u, d_state, by_next)
            d_p = tl.dot(d_result, tl.trans(u), d_p)
            d_below = tl.dot(d_error, tl.trans(u), d_below)
            d_last += tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
            v_pointers = mixed + (padded + 1) * SHAPE.conv_width - width + values[None, :]
            d_beta += tl.sum(d_error.to(tl.float32) * tl.load(v_pointers, real[:, None], 0.0).to(tl.float32), 1)
            tl.debug_barrier()
            tl.store(v_pointers, d_error * beta[:, None])
        q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
        decays = chunk_decays(g)
        decay = tl.exp(g)[:, None]
        by_result = by_result * decay
        by_error = -by_error * decay
        by_next = by_next * tl.exp(last - g)[:, None]
        d_p = d_p * decays
        d_below = tl.where(tokens[:, None] > tokens[None, :], -d_below * decays, 0.0)
        below_terms = d_below * tl.dot(k, tl.trans(k))
        error_terms = tl.sum(by_error * k, 1)
        d_beta += error_terms + tl.sum(below_terms, 1)
        terms = d_p * tl.dot(q, tl.trans(k)) + below_terms * beta[:, None]
        next_terms = tl.sum(by_next * k, 1)
        d_g = tl.sum(terms, 1) - tl.sum(terms, 0) + tl.sum(by_result * q, 1) + error_terms * beta - next_terms
        d_log_decay = tl.cumsum(d_g, 0, reverse=True) + tl.sum(next_terms) + d_last * tl.exp(last)

        d_below = d_below * beta[:, None]
        own = d_qk + (padded * 2 * SHAPE.value_heads + head) * SHAPE.size + keys
        tl.store(own, tl.dot(d_p.to(dtype), k, by_result))
        d_k = tl.dot(tl.trans(d_p.to(dtype)), q, by_error * beta[:, None] + by_next)
        tl.store(own + width, tl.dot((d_below + tl.trans(d_below)).to(dtype), k, d_k))
        b_offsets = rows * SHAPE.width + SHAPE.conv_width + head
        a = tl.load(projected + b_offsets + SHAPE.value_heads, real, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(
            tl.float32
        )
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        tl.store(d_projected + b_offsets, d_beta * beta * (1 - beta), real)
        tl.store(d_projected + b_offsets + SHAPE.value_heads, -d_log_decay * rate * tl.sigmoid(a), real)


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
    inverse = tl.rsqrt(tl.sum(values * values, 1) / SHAPE.size + SHAPE.norm_eps)[:, None]
    sigmoid = tl.sigmoid(z)
    unit = values * inverse
    scales = tl.load(weight + within).to(tl.float32)
    if dy is None:
        tl.store(out + offsets, unit * scales * z * sigmoid, inside)
    else:
        scaled = tl.load(dy + offsets, inside, 0.0).to(tl.float32) * scales
        tl.store(d_projected + z_offsets, scaled * unit * sigmoid * (1 + z * (1 - sigmoid)), inside)
        d_unit = scaled * z * sigmoid
        tl.store(out + offsets, (d_unit - unit * (tl.sum(d_unit * unit, 1) / SHAPE.size)[:, None]) * inverse, inside)
