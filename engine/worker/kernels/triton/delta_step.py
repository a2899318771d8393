"""A gated delta net's decoding step in one kernel, from the convolution to the gated norm.

A span is one token, or that and a draft, within one chunk. A program takes one value head of one span, and reads its
state once for all the span's rows. It does the arithmetic of `convolution` and `delta_chunks` in their order, so its
results have the bits of theirs.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.chunk_tables import (
    CHUNK_FIELDS,
    chunk_earlier,
    chunk_first_new,
    chunk_length,
    chunk_position,
    chunk_row,
)
from engine.worker.kernels.triton.convolution import (
    CHUNK,
    input_fields,
    load_filters,
    load_inputs,
    normalized,
    open_chunk,
    ring_rows,
    sigmoid,
    sum_over_taps,
)
from engine.worker.kernels.triton.delta_chunks import (
    gated_norm_of,
    gates_from,
    load_state,
    squares_from,
    state_halves,
    store_state,
    updates_and_outputs,
)
from engine.worker.kernels.triton.launch import await_inputs, launched_early

# The convolution and the norm work on this many rows at once, which is one for each warp.
_ROWS = tl.constexpr(4)
# The next state is computed for this many keys at a time, so that it fits in the registers.
_KEY_BLOCK = tl.constexpr(64)


@launched_early
@triton.jit(do_not_specialize=["state_offset"])
def step(
    projected: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    state_offset: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes each span's rows of `out`, and adds its tokens to its state. The grid is (value heads, spans)."""
    head = tl.program_id(0)
    if tl.program_id(1) < tl.load(chunks):
        chunk = chunks + 1 + tl.program_id(1) * CHUNK_FIELDS
        ring_offset = state_offset + SHAPE.value_heads * SHAPE.size * SHAPE.size * 4
        head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
        scales = tl.load(norm_weight + tl.arange(0, SHAPE.size)[None, :] + tl.zeros((_ROWS, 1), tl.int32))
        _convolve(projected, conv_weight, chunk, ring_offset, SHAPE)
        # Each stage reads what other threads have stored in the one before.
        tl.debug_barrier()
        # A chunk that is at most half full takes half the work. The zeros that this leaves out change no sum.
        if chunk_length(chunk) <= CHUNK // 2:
            _recur(head_a_log, head_dt_bias, out, chunk, state_offset, ring_offset, SHAPE, CHUNK // 2)
        else:
            _recur(head_a_log, head_dt_bias, out, chunk, state_offset, ring_offset, SHAPE, CHUNK)
        tl.debug_barrier()
        _norm(projected, scales, out, chunk, SHAPE)


@triton.jit
def _convolve(
    projected: tl.tensor, weight: tl.tensor, chunk: tl.tensor, ring_offset: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Adds this head's new q, k and v to the open chunk, and their inputs to the ring buffer.

    The value heads that share a key head all store the same q and k, so none has to wait for another.
    """
    dtype: tl.constexpr = projected.dtype.element_ty
    parts = tl.arange(0, _ROWS)[:, None]
    head = tl.program_id(0)
    # The rows are q, k and v. The last one is a second v, which is not stored.
    heads = tl.where(parts < 2, parts * SHAPE.key_heads + head // SHAPE.group, 2 * SHAPE.key_heads + head)
    columns = heads * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    b_and_a = SHAPE.conv_width + head + tl.arange(0, 2) * SHAPE.value_heads
    own_mixed = open_chunk(chunk, ring_offset, dtype, SHAPE)
    fields = input_fields(chunk)
    row, first_new, length, _position, _earlier = fields
    window = load_inputs(projected, fields, first_new + 1 - SHAPE.taps, columns, ring_offset, SHAPE, SHAPE.taps - 1)
    filters = load_filters(weight, None, columns, SHAPE)
    await_inputs()
    for token in range(first_new, length):
        new = projected + (row + token) * SHAPE.width
        ring = ring_rows(fields, token, ring_offset, dtype, SHAPE)
        inputs = window
        inputs += (tl.load(new + columns),)
        scalars = tl.load(new + b_and_a)
        total = sum_over_taps(inputs, filters, 0, SHAPE)
        values = total * sigmoid(total)
        values = tl.where(parts < 2, normalized(values, heads, SHAPE), values)
        tl.store(ring + columns, inputs[SHAPE.taps - 1], parts < 3)
        tl.store(own_mixed + token * SHAPE.conv_width + columns, values, parts < 3)
        tl.store(ring + b_and_a, scalars)
        window = inputs[1:]


@triton.jit
def _recur(
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    chunk: tl.tensor,
    state_offset: tl.tensor,
    ring_offset: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Writes O for the new tokens, and the next S if they fill the chunk. The chunk has at most TOKENS tokens."""
    dtype: tl.constexpr = out.dtype.element_ty
    head = tl.program_id(0)
    tokens = tl.arange(0, TOKENS)
    within = tl.arange(0, SHAPE.size)
    values = (head * SHAPE.size + within)[:, None]
    width = SHAPE.value_heads * SHAPE.size
    length = chunk_length(chunk).to(tl.int32)
    real = tokens < length
    is_new = real & (tokens >= chunk_first_new(chunk).to(tl.int32))
    address = chunk_earlier(chunk) + state_offset
    has_state = chunk_position(chunk) > 0
    own_mixed = open_chunk(chunk, ring_offset, dtype, SHAPE)
    new_out = out + chunk_row(chunk) * width
    ring = ring_rows(input_fields(chunk), tokens, ring_offset, dtype, SHAPE) + SHAPE.conv_width + head

    b = tl.load(ring, real, 0.0)
    a = tl.load(ring + SHAPE.value_heads, real, 0.0)
    queries = own_mixed + tokens[:, None] * SHAPE.conv_width + head // SHAPE.group * SHAPE.size
    keys = queries + SHAPE.key_heads * SHAPE.size
    q = tl.load(queries + within[None, :], is_new[:, None], 0.0)
    k = tl.load(keys + within[None, :], real[:, None], 0.0)
    g, beta = gates_from(b, a, real, a_log, dt_bias)
    inverse, scores = squares_from(q, k, g, beta, length)

    # Loaded any earlier, v would push other values out of the registers.
    v = tl.load(own_mixed + (tokens[None, :] + 1) * SHAPE.conv_width - width + values, real[None, :], 0.0)
    if dtype == tl.bfloat16:
        high, _low = state_halves(address, values * SHAPE.size + within[None, :], SHAPE)
        rounded = tl.load(high.to(tl.pointer_type(tl.bfloat16)), has_state, 0.0, cache_modifier=".cg")
    else:
        rounded = load_state(address, values * SHAPE.size + within[None, :], has_state, SHAPE)
    u, result = updates_and_outputs(rounded, q, k, v, g, beta, tl.trans(inverse), tl.trans(scores))
    tl.store(new_out + tokens[None, :] * width + values, result, is_new[None, :])

    if TOKENS == CHUNK and length == CHUNK:
        last = tl.sum(tl.where(tokens == CHUNK - 1, g, 0.0))
        kept = (u * tl.exp(last - g)[None, :]).to(dtype)
        block: tl.constexpr = min(_KEY_BLOCK, SHAPE.size)
        for first in range(0, SHAPE.size, block):
            some = (first + tl.arange(0, block))[None, :]
            offsets = values * SHAPE.size + some
            state = load_state(address, offsets, has_state, SHAPE) * tl.exp(last)
            store_state(address, offsets, tl.dot(kept, tl.load(keys + some), state), SHAPE)


@triton.jit
def _norm(projected: tl.tensor, scales: tl.tensor, out: tl.tensor, chunk: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Replaces this head's new rows of O by their gated norm."""
    within = tl.arange(0, SHAPE.size)[None, :]
    columns = tl.program_id(0) * SHAPE.size + within
    end = chunk_length(chunk).to(tl.int32)
    for first in range(chunk_first_new(chunk).to(tl.int32), end, _ROWS):
        tokens = first + tl.arange(0, _ROWS)[:, None]
        rows = chunk_row(chunk) + tokens
        pointers = out + rows * (SHAPE.value_heads * SHAPE.size) + columns
        x = tl.load(pointers, tokens < end, 0.0).to(tl.float32)
        z = tl.load(projected + rows * SHAPE.width + SHAPE.ring_width + columns, tokens < end, 0.0).to(tl.float32)
        gated = gated_norm_of(x, z, scales.to(tl.float32), SHAPE)
        tl.store(pointers, gated, tokens < end)
