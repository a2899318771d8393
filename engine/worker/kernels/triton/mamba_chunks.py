"""Mamba-2 in its chunked form (Dao and Gu, arXiv 2405.21060) and its gated norm, forward and backward.

With g the running sum of log decays in a chunk, L_ij = exp(g_i - g_j) for i >= j, and S the state [values, keys]:

    Y = exp(g) * C S' + (L * C B' * dt') x + D x        next S = exp(g_last) S + (exp(g_last - g) * dt * x)' B

The scans work on the transposes, which keeps S in registers as a left operand. Training, prefill and decoding run the
same compiled kernels, and so give the same bits. `inputs` points at x in the fused projection.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.convolution import CHUNK, CHUNK_FIELDS, input_rows
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.recurrence import SPAN_FIELDS, chunk_decays, softplus
from engine.worker.kernels.triton.rows import zeros


@triton.jit
def _rows_of(
    mixed: tl.tensor, chunks: tl.tensor, index: tl.tensor, open_offset: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """A chunk's x, B and C. In decoding they are `open_offset` bytes into the sequence's state, which is else -1."""
    size: tl.constexpr = mixed.dtype.element_ty.primitive_bitwidth // 8
    in_state = tl.load(chunks + 1 + index * CHUNK_FIELDS + 4) + open_offset
    address = tl.where(open_offset < 0, mixed.to(tl.int64) + index * (CHUNK * SHAPE.conv_width * size), in_state)
    return tl.multiple_of(address.to(mixed.dtype), 16)


@triton.jit
def _b_cells(group: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Within a chunk's rows. C lies SHAPE.key_width further."""
    columns = SHAPE.value_width + group * SHAPE.state_size + tl.arange(0, SHAPE.state_size)
    return tl.arange(0, CHUNK)[:, None] * SHAPE.conv_width + columns[None, :]


@triton.jit
def _b_and_c(own_mixed: tl.tensor, group: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    cells = own_mixed + _b_cells(group, SHAPE)
    return tl.load(cells, real[:, None], 0.0), tl.load(cells + SHAPE.key_width, real[:, None], 0.0)


@triton.jit
def _gates(gates: tl.tensor, index: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    """g, its last, and dt."""
    row, tokens = gates + (index * SHAPE.heads + head) * 2 * CHUNK, tl.arange(0, CHUNK)
    return tl.load(row + tokens), tl.load(row + CHUNK - 1), tl.load(row + CHUNK + tokens)


@triton.jit
def _own_values(SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """A scanning program's head, its block of values among those of all heads, and which of them exist."""
    head, block = tl.program_id(0) // SHAPE.blocks, tl.program_id(0) % SHAPE.blocks
    within = (block * BLOCK + tl.arange(0, BLOCK))[:, None]
    return head, head * SHAPE.head_size + within, within < SHAPE.head_size


@triton.jit
def _state_cells(address: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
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
    """Grid: (chunks, groups). Writes g and dt of the group's heads to `gates`, and B C' to `squares`."""
    await_inputs()
    index, group, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, CHUNK)
    if index < tl.load(chunks):
        rows, real = input_rows(inputs, chunks + 1 + index * CHUNK_FIELDS, tokens, ring_offset, SHAPE)
        members = tl.arange(0, triton.next_power_of_2(SHAPE.group))
        heads, inside = group * SHAPE.group + members, members < SHAPE.group
        dt = tl.load(rows[:, None] + SHAPE.conv_width + heads[None, :], real[:, None] & inside[None, :], 0.0)
        dt = softplus(dt.to(tl.float32) + tl.load(dt_bias + heads, inside, 0.0).to(tl.float32)[None, :])
        dt = tl.where(dt < SHAPE.least_dt, SHAPE.least_dt, tl.where(dt > SHAPE.most_dt, SHAPE.most_dt, dt))
        dt = tl.where(real[:, None], dt, 0.0)
        g = tl.cumsum(dt * -tl.exp(tl.load(a_log + heads, inside, 0.0).to(tl.float32))[None, :], 0)
        cells = gates + (index * SHAPE.heads + heads[None, :]) * 2 * CHUNK + tokens[:, None]
        tl.store(cells, g, inside[None, :])
        tl.store(cells + CHUNK, dt, inside[None, :])
        b, c = _b_and_c(_rows_of(mixed, chunks, index, open_offset, SHAPE), group, real, SHAPE)
        square = squares + (index * SHAPE.groups + group) * CHUNK * CHUNK
        tl.store(square + tokens[:, None] * CHUNK + tokens[None, :], tl.dot(b, tl.trans(c)))


@triton.jit
def _products(
    squares: tl.tensor, index: tl.tensor, group: tl.tensor, g: tl.tensor, dt: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The transpose of L * C B' * dt'."""
    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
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
    """Grid: (heads * blocks, any number). For a backward pass it also keeps each chunk's S."""
    await_inputs()
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, values, inside = _own_values(SHAPE, BLOCK)
    tokens, keys, d = tl.arange(0, CHUNK), tl.arange(0, SHAPE.state_size)[None, :], tl.load(skip + head).to(tl.float32)
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        first, source, target = tl.load(span), tl.load(span + 2), tl.load(span + 3)
        state = tl.load(_state_cells(source + state_offset, values, SHAPE), inside & (source != 0), 0.0)
        for ahead in range(tl.load(span + 1) - first):
            index, rounded = first + ahead, state.to(dtype)
            chunk, own_mixed = chunks + 1 + index * CHUNK_FIELDS, _rows_of(mixed, chunks, index, open_offset, SHAPE)
            length = tl.load(chunk + 2)
            real = tokens < length
            b, c = _b_and_c(own_mixed, head // SHAPE.group, real, SHAPE)
            x = tl.load(own_mixed + tokens[None, :] * SHAPE.conv_width + values, inside & real[None, :], 0.0)
            g, last, dt = _gates(gates, index, head, SHAPE)
            products = _products(squares, index, head // SHAPE.group, g, dt, SHAPE).to(dtype)
            result = tl.dot(x, products, tl.dot(rounded, tl.trans(c)) * tl.exp(g)[None, :]) + x.to(tl.float32) * d
            is_new = real & (tokens >= tl.load(chunk + 1))
            rows = (tl.load(chunk) + tokens)[None, :]
            tl.store(out + rows * SHAPE.value_width + values, result, inside & is_new[None, :])
            if states is not None:
                tl.store(states + (index * SHAPE.value_width + values) * SHAPE.state_size + keys, rounded, inside)
            # An open chunk leaves the state as it is.
            is_whole = length == CHUNK
            kept = tl.where(is_whole, x.to(tl.float32) * (tl.exp(last - g) * dt)[None, :], 0.0)
            state = tl.dot(kept.to(dtype), b, state * tl.where(is_whole, tl.exp(last), 1.0))
        if target != 0:
            tl.store(_state_cells(target + state_offset, values, SHAPE), state, inside)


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
    """Grid: as `scan`. Writes the gradient of x, and keeps that of each chunk's next S.

    Here a span's second address is where its first state's gradient goes, and `children` has those of its children.
    """
    dtype: tl.constexpr = mixed.dtype.element_ty
    head, values, inside = _own_values(SHAPE, BLOCK)
    tokens, keys, d = tl.arange(0, CHUNK), tl.arange(0, SHAPE.state_size)[None, :], tl.load(skip + head).to(tl.float32)
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span, d_state = spans + 1 + which * SPAN_FIELDS, zeros(BLOCK, SHAPE.state_size)
        for child in range(tl.load(span + 4), tl.load(span + 5)):
            d_state += tl.load(_state_cells(tl.load(children + child), values, SHAPE), inside, 0.0)
        end = tl.load(span + 1)
        for behind in range(end - tl.load(span)):
            index, rounded = end - 1 - behind, d_state.to(dtype)
            chunk, start = chunks + 1 + index * CHUNK_FIELDS, index * CHUNK * SHAPE.conv_width
            real, rows = tokens < tl.load(chunk + 2), (tl.load(chunk) + tokens)[None, :]
            b, c = _b_and_c(mixed + start, head // SHAPE.group, real, SHAPE)
            d_result = tl.load(d_out + rows * SHAPE.value_width + values, inside & real[None, :], 0.0)
            g, last, dt = _gates(gates, index, head, SHAPE)
            products = _products(squares, index, head // SHAPE.group, g, dt, SHAPE).to(dtype)
            tl.store(d_states + (index * SHAPE.value_width + values) * SHAPE.state_size + keys, rounded, inside)
            by_next = tl.dot(rounded, tl.trans(b)) * (tl.exp(last - g) * dt)[None, :]
            d_x = tl.dot(d_result, tl.trans(products), by_next) + d_result.to(tl.float32) * d
            tl.store(d_mixed + start + tokens[None, :] * SHAPE.conv_width + values, d_x, inside)
            d_state = tl.dot((d_result * tl.exp(g)[None, :]).to(dtype), c, d_state * tl.exp(last))
        if tl.load(span + 2) != 0:
            tl.store(_state_cells(tl.load(span + 3), values, SHAPE), d_state, inside)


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
    """Grid: (chunks, groups). Writes the gradients of dt, and those of B and C, adding the group's heads in order."""
    dtype: tl.constexpr = mixed.dtype.element_ty
    index, group, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, CHUNK)
    if index < tl.load(chunks):
        chunk, start = chunks + 1 + index * CHUNK_FIELDS, index * CHUNK * SHAPE.conv_width
        real, rows, keys = tokens < tl.load(chunk + 2), tl.load(chunk) + tokens, tl.arange(0, SHAPE.state_size)[None, :]
        b, c = _b_and_c(mixed + start, group, real, SHAPE)
        square, d_square = tl.dot(c, tl.trans(b)), zeros(CHUNK, CHUNK)
        d_b, d_c = zeros(CHUNK, SHAPE.state_size), zeros(CHUNK, SHAPE.state_size)
        for member in range(SHAPE.group):
            head = group * SHAPE.group + member
            by_result, by_next = zeros(CHUNK, SHAPE.state_size), zeros(CHUNK, SHAPE.state_size)
            d_products, d_last = zeros(CHUNK, CHUNK), 0.0
            for block in tl.static_range(tl.constexpr(SHAPE.blocks)):
                within = block * BLOCK + tl.arange(0, BLOCK)
                values, inside = head * SHAPE.head_size + within, within < SHAPE.head_size
                exists = real[:, None] & inside[None, :]
                d_result = tl.load(d_out + rows[:, None] * SHAPE.value_width + values[None, :], exists, 0.0)
                x = tl.load(mixed + start + tokens[:, None] * SHAPE.conv_width + values[None, :], exists, 0.0)
                cells = (index * SHAPE.value_width + values[:, None]) * SHAPE.state_size + keys
                state = tl.load(states + cells, inside[:, None], 0.0)
                d_state = tl.load(d_states + cells, inside[:, None], 0.0)
                by_result, by_next = tl.dot(d_result, state, by_result), tl.dot(x, d_state, by_next)
                d_products = tl.dot(d_result, tl.trans(x), d_products)
                d_last += tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
            g, last, dt = _gates(gates, index, head, SHAPE)
            by_result, by_next = by_result * tl.exp(g)[:, None], by_next * tl.exp(last - g)[:, None]
            d_products *= chunk_decays(g)
            d_c += by_result
            d_b += by_next * dt[:, None]
            d_square += d_products * dt[None, :]

            terms, next_terms = d_products * square, tl.sum(by_next * b, 1)
            d_dt = tl.sum(terms, 0) + next_terms
            d_g = tl.sum(terms * dt[None, :], 1) + tl.sum(by_result * c, 1) - d_dt * dt
            d_log_decay = tl.cumsum(d_g, 0, reverse=True) + tl.sum(next_terms * dt) + d_last * tl.exp(last)
            d_dt -= d_log_decay * tl.exp(tl.load(a_log + head).to(tl.float32))
            dt_cells = rows * SHAPE.width + SHAPE.conv_width + head
            raw = tl.load(inputs + dt_cells, real, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
            is_clamped = (dt <= SHAPE.least_dt) | (dt >= SHAPE.most_dt)
            tl.store(d_inputs + dt_cells, tl.where(is_clamped, 0.0, d_dt * tl.sigmoid(raw)), real)
        own = d_mixed + start + _b_cells(group, SHAPE)
        tl.store(own, tl.dot(tl.trans(d_square.to(dtype)), c, d_b))
        tl.store(own + SHAPE.key_width, tl.dot(d_square.to(dtype), b, d_c))


@launched_early
@triton.jit
def gated_norm(
    x: tl.tensor, projected: tl.tensor, weight: tl.tensor, dy: tl.tensor, d_projected: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Grid: (rows, groups). Overwrites `x` with the result; given `dy`, with its own gradient, and writes z's too."""
    await_inputs()
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SHAPE.norm_size))
    columns, inside = tl.program_id(1) * SHAPE.norm_size + within, within < SHAPE.norm_size
    cells, z_cells = row * SHAPE.value_width + columns, row * SHAPE.width + columns
    values, z = tl.load(x + cells, inside, 0.0).to(tl.float32), tl.load(projected + z_cells, inside, 0.0).to(tl.float32)
    share, scales = tl.sigmoid(z), tl.load(weight + columns, inside, 0.0).to(tl.float32)
    gated = values * z * share
    inverse = tl.rsqrt(tl.sum(gated * gated) / SHAPE.norm_size + SHAPE.norm_eps)
    unit = gated * inverse
    if dy is None:
        tl.store(x + cells, unit * scales, inside)
    else:
        d_unit = tl.load(dy + cells, inside, 0.0).to(tl.float32) * scales
        d_gated = (d_unit - unit * (tl.sum(d_unit * unit) / SHAPE.norm_size)) * inverse
        tl.store(d_projected + z_cells, d_gated * values * share * (1 + z * (1 - share)), inside)
        tl.store(x + cells, d_gated * z * share, inside)
