"""The causal convolution that opens a recurrent layer, forward and backward.

Its output is called `mixed`, as in transformers. There, tokens lie in whole chunks that are padded with zeros.
`chunk_tables` describes the table of chunks.
"""

import triton
import triton.language as tl

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels import specs
from engine.worker.kernels.triton.chunk_tables import (
    CHUNK_FIELDS,
    chunk_earlier,
    chunk_first_new,
    chunk_first_successor,
    chunk_length,
    chunk_position,
    chunk_row,
    chunk_successors_end,
)
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.rows import zeros

CHUNK = tl.constexpr(CHUNK_TOKENS)
L2_EPS = tl.constexpr(specs.L2_EPS)


@triton.jit
def input_rows(
    projected: tl.tensor, chunk: tl.tensor, index: tl.tensor, ring_offset: tl.tensor, SHAPE: tl.constexpr
) -> tuple:
    """Returns pointers to the inputs at these indices of a chunk, or just before it, and which of them exist.

    `ring_offset` is -1 if there is no ring buffer.
    """
    position = chunk_position(chunk)
    earlier = chunk_earlier(chunk)
    is_new = index >= chunk_first_new(chunk)
    rows = tl.where(is_new, chunk_row(chunk), earlier) + index
    ring_rows = ((position.to(tl.int32) + index + SHAPE.ring_rows) % SHAPE.ring_rows).to(tl.int64)
    size: tl.constexpr = projected.dtype.element_ty.primitive_bitwidth // 8
    in_ring = earlier + ring_offset + ring_rows * (SHAPE.ring_width * size)
    addresses = tl.where(is_new | (ring_offset < 0), projected.to(tl.int64) + rows * (SHAPE.width * size), in_ring)
    pointers = addresses.to(projected.dtype)
    if SHAPE.ring_width % 8 == 0:
        pointers = tl.multiple_of(pointers, 16)
    return pointers, (position + index >= 0) & (index < chunk_length(chunk))


@triton.jit
def open_chunk(chunk: tl.tensor, ring_offset: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns where a sequence's state keeps this chunk's rows of `mixed`."""
    return tl.multiple_of((chunk_earlier(chunk) + ring_offset + SHAPE.ring_bytes).to(tl.pointer_type(dtype)), 16)


@launched_early
@triton.jit(do_not_specialize=["ring_offset"])
def convolve(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    d_qk: tl.tensor,
    chunks: tl.tensor,
    ring_offset: tl.tensor,
    SHAPE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Writes `mixed`, with the q and k of SHAPE.key_heads normalized. The grid is (chunks, conv width / size).

    Without `mixed` it decodes, and a program takes the last token of each of many chunks. With BACKWARD, `mixed`
    holds its own gradient and is overwritten with the gradient of the sums over taps. The gradients of q and k then
    come from `d_qk`, which is [tokens, 2, value heads, size].
    """
    await_inputs()
    index = tl.program_id(0) * (CHUNK if mixed is None else 1)
    head = tl.program_id(1)
    if index < tl.load(chunks):
        own_rows = tl.arange(0, CHUNK)
        within = tl.arange(0, SHAPE.size)
        if mixed is None:
            chunk = chunks + 1 + tl.minimum(index + own_rows, tl.load(chunks) - 1) * CHUNK_FIELDS
            own_rows = chunk_length(chunk).to(tl.int32) - 1
        else:
            chunk = chunks + 1 + index * CHUNK_FIELDS
        columns = head * SHAPE.size + within
        total = zeros(CHUNK, SHAPE.size)
        for tap in tl.static_range(tl.constexpr(SHAPE.taps)):
            rows, exists = input_rows(projected, chunk, own_rows - (SHAPE.taps - 1 - tap), ring_offset, SHAPE)
            inputs = tl.load(rows[:, None] + columns[None, :], exists[:, None], 0.0).to(tl.float32)
            total = tl.fma(inputs, tl.load(weight + columns * SHAPE.taps + tap).to(tl.float32)[None, :], total)
        if bias is not None:
            total += tl.load(bias + columns).to(tl.float32)[None, :]
        sigmoid = tl.sigmoid(total)
        real = (own_rows < chunk_length(chunk))[:, None]
        values = total * sigmoid
        tokens = (index.to(tl.int64) * CHUNK + own_rows)[:, None]
        if mixed is not None:
            pointers = mixed + tokens * SHAPE.conv_width + columns[None, :]
        scale = tl.where(head < SHAPE.key_heads, SHAPE.size**-0.5, 1.0)
        if not BACKWARD:
            if head < 2 * SHAPE.key_heads:
                values *= (tl.rsqrt(tl.sum(values * values, 1) + L2_EPS) * scale)[:, None]
            if mixed is not None:
                tl.store(pointers, values, real)
            if ring_offset >= 0:
                kept = open_chunk(chunk, ring_offset, projected.dtype.element_ty, SHAPE) + own_rows * SHAPE.conv_width
                is_open = True if mixed is None else chunk_length(chunk) < CHUNK
                tl.store(kept[:, None] + columns[None, :], values, real & is_open)
        else:
            if d_qk is None:
                gradient = tl.load(pointers, real, 0.0).to(tl.float32)
            elif head < 2 * SHAPE.key_heads:
                gradient = zeros(CHUNK, SHAPE.size)
                for member in tl.static_range(tl.constexpr(SHAPE.group)):
                    own = (tokens * 2 * SHAPE.value_heads + head * SHAPE.group + member) * SHAPE.size
                    gradient += tl.load(d_qk + own + within[None, :], real, 0.0).to(tl.float32)
                inverse = tl.rsqrt(tl.sum(values * values, 1) + L2_EPS)[:, None]
                unit = values * inverse
                gradient = (gradient - unit * tl.sum(gradient * unit, 1)[:, None]) * (inverse * scale)
            else:
                gradient = tl.load(pointers, real, 0.0).to(tl.float32)
            tl.store(pointers, tl.where(real, gradient * (sigmoid + values * (1 - sigmoid)), 0.0))


@triton.jit
def convolve_backward(
    d_convolved: tl.tensor,
    weight: tl.tensor,
    d_projected: tl.tensor,
    chunks: tl.tensor,
    successors: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes the gradient of the convolution's inputs, on the grid of `convolve`.

    A chunk's last inputs also reach the first outputs of each chunk that continues it.
    """
    index = tl.program_id(0)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        tokens = tl.arange(0, CHUNK)[:, None]
        columns = (tl.program_id(1) * SHAPE.size + tl.arange(0, SHAPE.size))[None, :]
        total = zeros(CHUNK, SHAPE.size)
        for shift in tl.static_range(tl.constexpr(SHAPE.taps)):
            rows = index.to(tl.int64) * CHUNK + tokens + shift
            later = tl.load(d_convolved + rows * SHAPE.conv_width + columns, tokens + shift < CHUNK, 0.0).to(tl.float32)
            if shift > 0:
                for entry in range(chunk_first_successor(chunk).to(tl.int32), chunk_successors_end(chunk).to(tl.int32)):
                    theirs = (tl.load(successors + entry) - 1) * CHUNK + tokens + shift
                    later += tl.load(d_convolved + theirs * SHAPE.conv_width + columns, tokens + shift >= CHUNK, 0.0)
            total += later * tl.load(weight + columns * SHAPE.taps + SHAPE.taps - 1 - shift).to(tl.float32)
        tl.store(d_projected + (chunk_row(chunk) + tokens) * SHAPE.width + columns, total, tokens < chunk_length(chunk))


@launched_early
@triton.jit(do_not_specialize=["ring_offset"])
def remember(
    projected: tl.tensor, latest: tl.tensor, ring_offset: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copies inputs to their sequences' ring buffers. The grid is (ring width / BLOCK, any number).

    `latest` is a counted table of (row, the address of its sequence's state, its position).
    """
    await_inputs()
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in range(tl.program_id(1), tl.load(latest).to(tl.int32), tl.num_programs(1)):
        entry = latest + 1 + 3 * index
        inside = columns < SHAPE.ring_width
        ring = tl.multiple_of((tl.load(entry + 1) + ring_offset).to(projected.dtype), 16)
        inputs = tl.load(projected + tl.load(entry) * SHAPE.width + columns, inside)
        tl.store(ring + tl.load(entry + 2) % SHAPE.ring_rows * SHAPE.ring_width + columns, inputs, inside)
