"""Mamba-2 in its chunked form (Dao and Gu, arXiv 2405.21060) and its gated norm, forward and backward.

With g the running sum of log decays in a chunk, L_ij = exp(g_i - g_j) for i >= j, and S the state [values, keys]:

    Y = exp(g) * C S' + (L * C B' * dt') x + D x        next S = exp(g_last) S + (exp(g_last - g) * dt * x)' B

The scans work on the transposes, which keeps S in registers as a left operand. Training, prefill and decoding run the
same compiled kernels, and so give the same bits. `inputs` points at x in the fused projection.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.chunk_tables import (
    CHUNK_FIELDS,
    SPAN_FIELDS,
    chunk_earlier,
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
from engine.worker.kernels.triton.convolution import CHUNK, input_fields, input_rows
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.recurrence import chunk_decays, softplus
from engine.worker.kernels.triton.rows import zeros


@triton.jit
def _rows_of(
    mixed: tl.tensor, chunks: tl.tensor, index: tl.tensor, open_offset: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns a pointer to a chunk's x, B and C.

    In decoding they lie `open_offset` bytes into the sequence's state. Otherwise `open_offset` is -1.
    """
    size: tl.constexpr = mixed.dtype.element_ty.primitive_bitwidth // 8
    in_state = chunk_earlier(chunks + 1 + index * CHUNK_FIELDS) + open_offset
    address = tl.where(open_offset < 0, mixed.to(tl.int64) + index * (CHUNK * SHAPE.conv_width * size), in_state)
    return tl.multiple_of(address.to(mixed.dtype), 16)


@triton.jit
def _b_offsets(group: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the offsets of a group's B within a chunk's rows. C lies SHAPE.key_width further on."""
    columns = SHAPE.value_width + group * SHAPE.state_size + tl.arange(0, SHAPE.state_size)
    return tl.arange(0, CHUNK)[:, None] * SHAPE.conv_width + columns[None, :]


@triton.jit
def _b_and_c(own_mixed: tl.tensor, group: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    pointers = own_mixed + _b_offsets(group, SHAPE)
    return tl.load(pointers, real[:, None], 0.0), tl.load(pointers + SHAPE.key_width, real[:, None], 0.0)


@triton.jit
def _gates(gates: tl.tensor, index: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    """Returns a chunk's g, the last value of g, and dt."""
    row = gates + (index * SHAPE.heads + head) * 2 * CHUNK
    tokens = tl.arange(0, CHUNK)
    return tl.load(row + tokens), tl.load(row + CHUNK - 1), tl.load(row + CHUNK + tokens)


@triton.jit
def _own_values(SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Returns a scanning program's head, its block of values among those of all heads, and which of them exist."""
    head = tl.program_id(0) // SHAPE.blocks
    block = tl.program_id(0) % SHAPE.blocks
    within = (block * BLOCK + tl.arange(0, BLOCK))[:, None]
    return head, head * SHAPE.head_size + within, within < SHAPE.head_size


@triton.jit
def _state_pointers(address: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    start = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
    return start + values * SHAPE.state_size + tl.arange(0, SHAPE.state_size)[None, :]


@launched_early
@triton.jit(do_not_specialize=["ring_offset", "open_offset"])
def prepare(
    inputs: tl.tensor,
    mixed: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    chunks: tl.tensor,
    ring_offset: tl.tensor,
    open_offset: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes g and dt of a group's heads to `gates`, and B C' to `squares`. The grid is (chunks, groups)."""
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    tokens = tl.arange(0, CHUNK)
    if index < tl.load(chunks):
        rows, real = input_rows(inputs, input_fields(chunks + 1 + index * CHUNK_FIELDS), tokens, ring_offset, SHAPE)
        members = tl.arange(0, triton.next_power_of_2(SHAPE.group))
        heads = group * SHAPE.group + members
        inside = members < SHAPE.group
        dt = tl.load(rows[:, None] + SHAPE.conv_width + heads[None, :], real[:, None] & inside[None, :], 0.0)
        dt = softplus(dt.to(tl.float32) + tl.load(dt_bias + heads, inside, 0.0).to(tl.float32)[None, :])
        dt = tl.where(dt < SHAPE.least_dt, SHAPE.least_dt, tl.where(dt > SHAPE.most_dt, SHAPE.most_dt, dt))
        dt = tl.where(real[:, None], dt, 0.0)
        g = tl.cumsum(dt * -tl.exp(tl.load(a_log + heads, inside, 0.0).to(tl.float32))[None, :], 0)
        pointers = gates + (index * SHAPE.heads + heads[None, :]) * 2 * CHUNK + tokens[:, None]
        tl.store(pointers, g, inside[None, :])
        tl.store(pointers + CHUNK, dt, inside[None, :])
        b, c = _b_and_c(_rows_of(mixed, chunks, index, open_offset, SHAPE), group, real, SHAPE)
        square = squares + (index * SHAPE.groups + group) * CHUNK * CHUNK
        tl.store(square + tokens[:, None] * CHUNK + tokens[None, :], tl.dot(b, tl.trans(c)))


@triton.jit
def _scores(
    squares: tl.tensor, index: tl.tensor, group: tl.tensor, g: tl.tensor, dt: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns the transpose of L * C B' * dt'."""
    j = tl.arange(0, CHUNK)[:, None]
    i = tl.arange(0, CHUNK)[None, :]
    square = tl.load(squares + (index * SHAPE.groups + group) * CHUNK * CHUNK + j * CHUNK + i)
    return tl.where(i >= j, square * tl.exp(g[None, :] - g[:, None]) * dt[:, None], 0.0)


@launched_early
@triton.jit(do_not_specialize=["state_offset", "open_offset"])
def scan(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    state_offset: tl.tensor,
    open_offset: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scans each span's chunks in order. For a backward pass it also keeps each chunk's S.

    The grid is (heads * blocks, any number).
    """
    await_inputs()
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, values, inside = _own_values(SHAPE, BLOCK)
    tokens = tl.arange(0, CHUNK)
    keys = tl.arange(0, SHAPE.state_size)[None, :]
    d = tl.load(skip + head).to(tl.float32)
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        first = span_first_chunk(span)
        source = span_source(span)
        target = span_target(span)
        state = tl.load(_state_pointers(source + state_offset, values, SHAPE), inside & (source != 0), 0.0)
        for ahead in range(span_chunks_end(span) - first):
            index = first + ahead
            rounded = state.to(dtype)
            chunk = chunks + 1 + index * CHUNK_FIELDS
            own_mixed = _rows_of(mixed, chunks, index, open_offset, SHAPE)
            length = chunk_length(chunk)
            real = tokens < length
            b, c = _b_and_c(own_mixed, head // SHAPE.group, real, SHAPE)
            x = tl.load(own_mixed + tokens[None, :] * SHAPE.conv_width + values, inside & real[None, :], 0.0)
            g, last, dt = _gates(gates, index, head, SHAPE)
            scores = _scores(squares, index, head // SHAPE.group, g, dt, SHAPE).to(dtype)
            result = tl.dot(x, scores, tl.dot(rounded, tl.trans(c)) * tl.exp(g)[None, :]) + x.to(tl.float32) * d
            is_new = real & (tokens >= chunk_first_new(chunk))
            rows = (chunk_row(chunk) + tokens)[None, :]
            tl.store(out + rows * SHAPE.value_width + values, result, inside & is_new[None, :])
            if states is not None:
                tl.store(states + (index * SHAPE.value_width + values) * SHAPE.state_size + keys, rounded, inside)
            # An open chunk leaves the state as it is.
            is_whole = length == CHUNK
            kept = tl.where(is_whole, x.to(tl.float32) * (tl.exp(last - g) * dt)[None, :], 0.0)
            state = tl.dot(kept.to(dtype), b, state * tl.where(is_whole, tl.exp(last), 1.0))
        if target != 0:
            tl.store(_state_pointers(target + state_offset, values, SHAPE), state, inside)


@triton.jit
def scan_backward(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    skip: tl.tensor,
    d_out: tl.tensor,
    d_states: tl.tensor,
    d_mixed: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    children: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scans backward on the grid of `scan`. It writes the gradient of x, and keeps that of each chunk's next S.

    Here a span's target is where its first state's gradient goes, and `children` has the targets of its children.
    """
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, values, inside = _own_values(SHAPE, BLOCK)
    tokens = tl.arange(0, CHUNK)
    keys = tl.arange(0, SHAPE.state_size)[None, :]
    d = tl.load(skip + head).to(tl.float32)
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        d_state = zeros(BLOCK, SHAPE.state_size)
        for child in range(span_first_child(span), span_children_end(span)):
            d_state += tl.load(_state_pointers(tl.load(children + child), values, SHAPE), inside, 0.0)
        end = span_chunks_end(span)
        for behind in range(end - span_first_chunk(span)):
            index = end - 1 - behind
            rounded = d_state.to(dtype)
            chunk = chunks + 1 + index * CHUNK_FIELDS
            start = index * CHUNK * SHAPE.conv_width
            real = tokens < chunk_length(chunk)
            rows = (chunk_row(chunk) + tokens)[None, :]
            b, c = _b_and_c(mixed + start, head // SHAPE.group, real, SHAPE)
            d_result = tl.load(d_out + rows * SHAPE.value_width + values, inside & real[None, :], 0.0)
            g, last, dt = _gates(gates, index, head, SHAPE)
            scores = _scores(squares, index, head // SHAPE.group, g, dt, SHAPE).to(dtype)
            tl.store(d_states + (index * SHAPE.value_width + values) * SHAPE.state_size + keys, rounded, inside)
            by_next = tl.dot(rounded, tl.trans(b)) * (tl.exp(last - g) * dt)[None, :]
            d_x = tl.dot(d_result, tl.trans(scores), by_next) + d_result.to(tl.float32) * d
            tl.store(d_mixed + start + tokens[None, :] * SHAPE.conv_width + values, d_x, inside)
            d_state = tl.dot((d_result * tl.exp(g)[None, :]).to(dtype), c, d_state * tl.exp(last))
        if span_source(span) != 0:
            tl.store(_state_pointers(span_target(span), values, SHAPE), d_state, inside)


@triton.jit
def chunk_backward(
    inputs: tl.tensor,
    mixed: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gates: tl.tensor,
    d_out: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    d_mixed: tl.tensor,
    d_inputs: tl.tensor,
    chunks: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the gradients of dt, B and C, adding a group's heads in order. The grid is (chunks, groups)."""
    dtype: tl.constexpr = mixed.dtype.element_ty
    index = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    tokens = tl.arange(0, CHUNK)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        start = index * CHUNK * SHAPE.conv_width
        real = tokens < chunk_length(chunk)
        rows = chunk_row(chunk) + tokens
        keys = tl.arange(0, SHAPE.state_size)[None, :]
        b, c = _b_and_c(mixed + start, group, real, SHAPE)
        square = tl.dot(c, tl.trans(b))
        d_square = zeros(CHUNK, CHUNK)
        d_b = zeros(CHUNK, SHAPE.state_size)
        d_c = zeros(CHUNK, SHAPE.state_size)
        for member in range(SHAPE.group):
            head = group * SHAPE.group + member
            by_result = zeros(CHUNK, SHAPE.state_size)
            by_next = zeros(CHUNK, SHAPE.state_size)
            d_scores = zeros(CHUNK, CHUNK)
            d_last = 0.0
            for block in tl.static_range(tl.constexpr(SHAPE.blocks)):
                within = block * BLOCK + tl.arange(0, BLOCK)
                values = head * SHAPE.head_size + within
                inside = within < SHAPE.head_size
                exists = real[:, None] & inside[None, :]
                d_result = tl.load(d_out + rows[:, None] * SHAPE.value_width + values[None, :], exists, 0.0)
                x = tl.load(mixed + start + tokens[:, None] * SHAPE.conv_width + values[None, :], exists, 0.0)
                offsets = (index * SHAPE.value_width + values[:, None]) * SHAPE.state_size + keys
                state = tl.load(states + offsets, inside[:, None], 0.0)
                d_state = tl.load(d_states + offsets, inside[:, None], 0.0)
                by_result = tl.dot(d_result, state, by_result)
                by_next = tl.dot(x, d_state, by_next)
                d_scores = tl.dot(d_result, tl.trans(x), d_scores)
                d_last += tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
            g, last, dt = _gates(gates, index, head, SHAPE)
            by_result = by_result * tl.exp(g)[:, None]
            by_next = by_next * tl.exp(last - g)[:, None]
            d_scores *= chunk_decays(g)
            d_c += by_result
            d_b += by_next * dt[:, None]
            d_square += d_scores * dt[None, :]

            terms = d_scores * square
            next_terms = tl.sum(by_next * b, 1)
            d_dt = tl.sum(terms, 0) + next_terms
            d_g = tl.sum(terms * dt[None, :], 1) + tl.sum(by_result * c, 1) - d_dt * dt
            d_log_decay = tl.cumsum(d_g, 0, reverse=True) + tl.sum(next_terms * dt) + d_last * tl.exp(last)
            d_dt -= d_log_decay * tl.exp(tl.load(a_log + head).to(tl.float32))
            dt_offsets = rows * SHAPE.width + SHAPE.conv_width + head
            raw = tl.load(inputs + dt_offsets, real, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
            is_clamped = (dt <= SHAPE.least_dt) | (dt >= SHAPE.most_dt)
            tl.store(d_inputs + dt_offsets, tl.where(is_clamped, 0.0, d_dt * tl.sigmoid(raw)), real)
        own = d_mixed + start + _b_offsets(group, SHAPE)
        tl.store(own, tl.dot(tl.trans(d_square.to(dtype)), c, d_b))
        tl.store(own + SHAPE.key_width, tl.dot(d_square.to(dtype), b, d_c))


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
    """Writes the gated norm of `x` to `out`. Given `dy`, it writes the gradients of `x` and z instead.

    The grid is (rows, groups).
    """
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, triton.next_power_of_2(SHAPE.norm_size))
    columns = tl.program_id(1) * SHAPE.norm_size + within
    inside = within < SHAPE.norm_size
    offsets = row * SHAPE.value_width + columns
    z_offsets = row * SHAPE.width + columns
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    z = tl.load(projected + z_offsets, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(z)
    scales = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    gated = values * z * sigmoid
    inverse = tl.rsqrt(tl.sum(gated * gated) / SHAPE.norm_size + SHAPE.norm_eps)
    unit = gated * inverse
    if dy is None:
        tl.store(out + offsets, unit * scales, inside)
    else:
        d_unit = tl.load(dy + offsets, inside, 0.0).to(tl.float32) * scales
        d_gated = (d_unit - unit * (tl.sum(d_unit * unit) / SHAPE.norm_size)) * inverse
        tl.store(d_projected + z_offsets, d_gated * values * sigmoid * (1 + z * (1 - sigmoid)), inside)
        tl.store(out + offsets, d_gated * z * sigmoid, inside)
