"""The gated delta rule in its chunked form (Yang, Kautz and Hatamizadeh, arXiv 2412.06464), forward and backward.

With g the running sum of log decays in a chunk, D_ij = exp(g_i - g_j) for i >= j, and S the state [values, keys]:

    T = (I + below_diagonal(beta * D * k k'))^-1        P = D * q k'
    U = T (beta * (v - exp(g) * k S'))                  O = exp(g) * q S' + P U
    next S = exp(g_last) S + (exp(g_last - g) * U)' k

The scans work on the transposes, which keeps S in registers as a left operand.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.convolution import CHUNK, CHUNK_FIELDS, input_rows, open_chunk
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early
from engine.worker.kernels.triton.recurrence import SPAN_FIELDS, chunk_decays, softplus
from engine.worker.kernels.triton.rows import zeros


@triton.jit
def _rows_of(mixed: tl.tensor, index: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return mixed + index.to(tl.int64) * CHUNK * SHAPE.conv_width


@triton.jit
def _queries_and_keys(own_mixed: tl.tensor, head: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tuple:
    rows = own_mixed + tl.arange(0, CHUNK)[:, None] * SHAPE.conv_width
    cells = rows + head // SHAPE.group * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    return tl.load(cells, real[:, None], 0.0), tl.load(cells + SHAPE.key_heads * SHAPE.size, real[:, None], 0.0)


@triton.jit
def _gates(gates: tl.tensor, own: tl.tensor) -> tuple:
    """g, its last, and beta."""
    row, tokens = gates + own * 2 * CHUNK, tl.arange(0, CHUNK)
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
    """Grid: (chunks, value heads). For each, writes g and beta to `gates`, and T and P to `squares`."""
    await_inputs()
    index, head = tl.program_id(0), tl.program_id(1)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        rows, real = input_rows(projected, chunk, tl.arange(0, CHUNK), ring_offset, SHAPE)
        beta = tl.where(real, tl.sigmoid(tl.load(rows + SHAPE.conv_width + head, real, 0.0).to(tl.float32)), 0.0)
        a = tl.load(rows + SHAPE.conv_width + SHAPE.value_heads + head, real, 0.0).to(tl.float32)
        a += tl.load(dt_bias + head).to(tl.float32)
        dt = softplus(a)
        g = tl.cumsum(tl.where(real, -tl.exp(tl.load(a_log + head).to(tl.float32)) * dt, 0.0), 0)
        own, tokens = index.to(tl.int64) * SHAPE.value_heads + head, tl.arange(0, CHUNK)
        tl.store(gates + own * 2 * CHUNK + tokens, g)
        tl.store(gates + (own * 2 + 1) * CHUNK + tokens, beta)
        if mixed is None:
            q, k = _queries_and_keys(open_chunk(chunk, ring_offset, squares.dtype.element_ty, SHAPE), head, real, SHAPE)
        else:
            q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
        i, j, decays = tokens[:, None], tokens[None, :], chunk_decays(g)
        cells = squares + own * 2 * CHUNK * CHUNK + i * CHUNK + j
        tl.store(cells + CHUNK * CHUNK, tl.dot(q, tl.trans(k)) * decays)
        below = tl.where(i > j, tl.dot(k, tl.trans(k)) * decays * beta[:, None], 0.0)
        # Inverts the blocks on the diagonal, doubling their size each time.
        inverse = tl.where(i == j, 1.0, tl.where(i >> 1 == j >> 1, -below, 0.0))
        for level in tl.static_range(1, 5):
            corners = tl.where((i ^ j) >> level == 1, below, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        tl.store(cells, inverse)


@triton.jit
def _state_cells(address: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return (
        tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
        + values * SHAPE.size
        + tl.arange(0, SHAPE.size)[None, :]
    )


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
    values, head = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.program_id(0) * BLOCK // SHAPE.size
    tokens, width = tl.arange(0, CHUNK), SHAPE.value_heads * SHAPE.size
    chunk, own = chunks + 1 + index * CHUNK_FIELDS, index * SHAPE.value_heads + head
    length = tl.load(chunk + 2)
    real = tokens < length
    q, k = _queries_and_keys(own_mixed, head, real, SHAPE)
    v = tl.load(own_mixed + (tokens[None, :] + 1) * SHAPE.conv_width - width + values, real[None, :], 0.0)
    g, last, beta = _gates(gates, own)
    flipped = squares + own * 2 * CHUNK * CHUNK + tokens[:, None] + tokens[None, :] * CHUNK
    inverse, products, decay = tl.load(flipped), tl.load(flipped + CHUNK * CHUNK), tl.exp(g)[None, :]
    errors = tl.fma(tl.dot(state, tl.trans(k)), -decay, v.to(tl.float32)) * beta[None, :]
    u = tl.dot(errors.to(state.dtype), inverse)
    result = tl.dot(u.to(state.dtype), products, tl.dot(state, tl.trans(q)) * decay)
    is_new = real & (tokens >= tl.load(chunk + 1))
    tl.store(out + (tl.load(chunk) + tokens)[None, :] * width + values, result, is_new[None, :])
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
    """Grid: (all heads' values / BLOCK, any number). For a backward pass it also keeps each chunk's S and U."""
    values, width = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], SHAPE.value_heads * SHAPE.size
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span = spans + 1 + which * SPAN_FIELDS
        source, target = tl.load(span + 2), tl.load(span + 3)
        state = tl.load(_state_cells(source + state_offset, values, SHAPE), source != 0, 0.0)
        first = tl.load(span)
        for ahead in range(tl.load(span + 1) - first):
            index, rounded = first + ahead, state.to(mixed.dtype.element_ty)
            own_mixed = _rows_of(mixed, index, SHAPE)
            u, kept, k, decay = _chunk_outputs(own_mixed, gates, squares, out, chunks, index, rounded, SHAPE, BLOCK)
            if states is not None:
                tl.store(states + (index * width + values) * SHAPE.size + tl.arange(0, SHAPE.size)[None, :], rounded)
                tl.store(updates + (index * CHUNK + tl.arange(0, CHUNK))[None, :] * width + values, u)
            state = tl.dot(kept, k, state * decay)
        if target != 0:
            tl.store(_state_cells(target + state_offset, values, SHAPE), state)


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
    """`scan` for decoding, where a span is one chunk. It holds no float32 state, so more programs run at once."""
    await_inputs()
    values, index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.program_id(1).to(tl.int64)
    if index < tl.load(spans):
        source, target = tl.load(spans + 3 + index * SPAN_FIELDS), tl.load(spans + 4 + index * SPAN_FIELDS)
        rounded = tl.load(_state_cells(source + state_offset, values, SHAPE), source != 0, 0.0).to(out.dtype.element_ty)
        ring_offset = state_offset + SHAPE.value_heads * SHAPE.size * SHAPE.size * 4
        own_mixed = open_chunk(chunks + 1 + index * CHUNK_FIELDS, ring_offset, out.dtype.element_ty, SHAPE)
        _u, kept, k, decay = _chunk_outputs(own_mixed, gates, squares, out, chunks, index, rounded, SHAPE, BLOCK)
        if target != 0:
            cells = _state_cells(target + state_offset, values, SHAPE)
            tl.store(cells, tl.dot(kept, k, tl.load(cells, source != 0, 0.0) * decay))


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
    """Grid: as `scan`. Keeps the gradients of each chunk's next S, and of what T multiplies.

    Here a span's second address is where its first state's gradient goes, and `children` has those of its children.
    """
    dtype: tl.constexpr = mixed.dtype.element_ty
    values, head = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.program_id(0) * BLOCK // SHAPE.size
    tokens, width = tl.arange(0, CHUNK), SHAPE.value_heads * SHAPE.size
    for which in range(tl.program_id(1), tl.load(spans).to(tl.int32), tl.num_programs(1)):
        span, d_state = spans + 1 + which * SPAN_FIELDS, zeros(BLOCK, SHAPE.size)
        for child in range(tl.load(span + 4), tl.load(span + 5)):
            d_state += tl.load(_state_cells(tl.load(children + child), values, SHAPE))
        end = tl.load(span + 1)
        for behind in range(end - tl.load(span)):
            index = end - 1 - behind
            chunk, own = chunks + 1 + index * CHUNK_FIELDS, index * SHAPE.value_heads + head
            real = tokens < tl.load(chunk + 2)
            q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
            d_result = tl.load(d_out + (tl.load(chunk) + tokens)[None, :] * width + values, real[None, :], 0.0)
            g, last, beta = _gates(gates, own)
            cells = squares + own * 2 * CHUNK * CHUNK + tokens[:, None] * CHUNK + tokens[None, :]
            rounded, decay = d_state.to(dtype), tl.exp(g)[None, :]
            tl.store(d_states + (index * width + values) * SHAPE.size + tl.arange(0, SHAPE.size)[None, :], rounded)
            d_u = tl.dot(
                d_result, tl.load(cells + CHUNK * CHUNK), tl.dot(rounded, tl.trans(k)) * tl.exp(last - g)[None, :]
            )
            d_error = tl.dot(d_u.to(dtype), tl.load(cells))
            tl.store(d_errors + (index * CHUNK + tokens)[None, :] * width + values, d_error)
            d_state = tl.dot((d_result * decay).to(dtype), q, d_state * tl.exp(last))
            d_state = tl.dot((d_error * (-beta[None, :] * decay)).to(dtype), k, d_state)
        if tl.load(span + 2) != 0:
            tl.store(_state_cells(tl.load(span + 3), values, SHAPE), d_state)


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
    """Grid: (chunks, value heads). Writes the gradients of q, k, b and a, and overwrites v in `mixed` with its own."""
    dtype: tl.constexpr = mixed.dtype.element_ty
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if index < tl.load(chunks):
        chunk, tokens, width = chunks + 1 + index * CHUNK_FIELDS, tl.arange(0, CHUNK), SHAPE.value_heads * SHAPE.size
        real, rows, padded = tokens < tl.load(chunk + 2), tl.load(chunk) + tokens, (index * CHUNK + tokens)[:, None]
        g, last, beta = _gates(gates, index * SHAPE.value_heads + head)
        keys = tl.arange(0, SHAPE.size)[None, :]
        by_result, by_error = zeros(CHUNK, SHAPE.size), zeros(CHUNK, SHAPE.size)
        by_next, d_beta = zeros(CHUNK, SHAPE.size), tl.zeros((CHUNK,), tl.float32)
        d_p, d_below, d_last = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32), 0.0
        for first in range(0, SHAPE.size, BLOCK):
            values = head * SHAPE.size + first + tl.arange(0, BLOCK)
            d_result = tl.load(d_out + rows[:, None] * width + values[None, :], real[:, None], 0.0)
            u, d_error = (
                tl.load(updates + padded * width + values[None, :]),
                tl.load(d_errors + padded * width + values[None, :]),
            )
            state_cells = (index * width + values[:, None]) * SHAPE.size + keys
            state, d_state = tl.load(states + state_cells), tl.load(d_states + state_cells)
            by_result, by_error = tl.dot(d_result, state, by_result), tl.dot(d_error, state, by_error)
            by_next = tl.dot(u, d_state, by_next)
            d_p, d_below = tl.dot(d_result, tl.trans(u), d_p), tl.dot(d_error, tl.trans(u), d_below)
            d_last += tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
            v_cells = mixed + (padded + 1) * SHAPE.conv_width - width + values[None, :]
            d_beta += tl.sum(d_error.to(tl.float32) * tl.load(v_cells, real[:, None], 0.0).to(tl.float32), 1)
            tl.debug_barrier()
            tl.store(v_cells, d_error * beta[:, None])
        q, k = _queries_and_keys(_rows_of(mixed, index, SHAPE), head, real, SHAPE)
        decays, decay = chunk_decays(g), tl.exp(g)[:, None]
        by_result, by_error, by_next = by_result * decay, -by_error * decay, by_next * tl.exp(last - g)[:, None]
        d_p, d_below = d_p * decays, tl.where(tokens[:, None] > tokens[None, :], -d_below * decays, 0.0)
        below_terms, error_terms = d_below * tl.dot(k, tl.trans(k)), tl.sum(by_error * k, 1)
        d_beta += error_terms + tl.sum(below_terms, 1)
        terms, next_terms = d_p * tl.dot(q, tl.trans(k)) + below_terms * beta[:, None], tl.sum(by_next * k, 1)
        d_g = tl.sum(terms, 1) - tl.sum(terms, 0) + tl.sum(by_result * q, 1) + error_terms * beta - next_terms
        d_log_decay = tl.cumsum(d_g, 0, reverse=True) + tl.sum(next_terms) + d_last * tl.exp(last)

        d_below, own = d_below * beta[:, None], d_qk + (padded * 2 * SHAPE.value_heads + head) * SHAPE.size + keys
        tl.store(own, tl.dot(d_p.to(dtype), k, by_result))
        d_k = tl.dot(tl.trans(d_p.to(dtype)), q, by_error * beta[:, None] + by_next)
        tl.store(own + width, tl.dot((d_below + tl.trans(d_below)).to(dtype), k, d_k))
        b_cells = rows * SHAPE.width + SHAPE.conv_width + head
        a = tl.load(projected + b_cells + SHAPE.value_heads, real, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(
            tl.float32
        )
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        tl.store(d_projected + b_cells, d_beta * beta * (1 - beta), real)
        tl.store(d_projected + b_cells + SHAPE.value_heads, -d_log_decay * rate * tl.sigmoid(a), real)


@launched_early
@triton.jit
def gated_norm(
    x: tl.tensor, projected: tl.tensor, weight: tl.tensor, dy: tl.tensor, d_projected: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Grid: (rows,). Overwrites `x` with the result; given `dy`, with its own gradient, and writes z's too."""
    launch_next()
    await_inputs()
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SHAPE.value_heads))[:, None]
    within, inside = tl.arange(0, SHAPE.size)[None, :], heads < SHAPE.value_heads
    cells = (row * SHAPE.value_heads + heads) * SHAPE.size + within
    z_cells = row * SHAPE.width + SHAPE.ring_width + heads * SHAPE.size + within
    values, z = tl.load(x + cells, inside, 0.0).to(tl.float32), tl.load(projected + z_cells, inside, 0.0).to(tl.float32)
    inverse, share = tl.rsqrt(tl.sum(values * values, 1) / SHAPE.size + SHAPE.norm_eps)[:, None], tl.sigmoid(z)
    unit, scales = values * inverse, tl.load(weight + within).to(tl.float32)
    if dy is None:
        tl.store(x + cells, unit * scales * z * share, inside)
    else:
        scaled = tl.load(dy + cells, inside, 0.0).to(tl.float32) * scales
        tl.store(d_projected + z_cells, scaled * unit * share * (1 + z * (1 - share)), inside)
        d_unit = scaled * z * share
        tl.store(x + cells, (d_unit - unit * (tl.sum(d_unit * unit, 1) / SHAPE.size)[:, None]) * inverse, inside)
