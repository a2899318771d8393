"""The causal convolution that opens a recurrent layer, forward and backward.

After it, tokens lie in whole chunks, padded with zeros. A chunk is (the row of its first position, the first
index that this pass brings, its length, its position, where earlier inputs are, the range of its successors).
Earlier inputs are in a sequence's ring, given by address; without a cache they end at a row of the parent span.
"""

import triton
import triton.language as tl

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels import specs
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.rows import zeros

CHUNK = tl.constexpr(CHUNK_TOKENS)
CHUNK_FIELDS = tl.constexpr(7)
L2_EPS = tl.constexpr(specs.L2_EPS)


@triton.jit
def input_rows(
    projected: tl.tensor, chunk: tl.tensor, index: tl.tensor, ring_offset: tl.tensor, SHAPE: tl.constexpr
) -> tuple:
    """Pointers to the inputs at indices of a chunk, or just before it, and which exist. No ring has offset -1."""
    position, earlier = tl.load(chunk + 3), tl.load(chunk + 4)
    is_new = index >= tl.load(chunk + 1)
    rows = tl.where(is_new, tl.load(chunk), earlier) + index
    ring_rows = ((position.to(tl.int32) + index + SHAPE.ring_rows) % SHAPE.ring_rows).to(tl.int64)
    size: tl.constexpr = projected.dtype.element_ty.primitive_bitwidth // 8
    in_ring = earlier + ring_offset + ring_rows * (SHAPE.ring_width * size)
    addresses = tl.where(is_new | (ring_offset < 0), projected.to(tl.int64) + rows * (SHAPE.width * size), in_ring)
    pointers = addresses.to(projected.dtype)
    if SHAPE.ring_width % 8 == 0:
        pointers = tl.multiple_of(pointers, 16)
    return pointers, (position + index >= 0) & (index < tl.load(chunk + 2))


@triton.jit
def open_chunk(chunk: tl.tensor, ring_offset: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Where a sequence's state keeps this chunk's rows of `mixed`."""
    return tl.multiple_of((tl.load(chunk + 4) + ring_offset + SHAPE.ring_bytes).to(tl.pointer_type(dtype)), 16)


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
    """Grid: (chunks, conv width / size). Writes `mixed`, with the q and k of SHAPE.key_heads normalized.

    Without `mixed` it decodes: a program takes the one new token of many chunks. With BACKWARD, `mixed` holds its own
    gradient, but for that of q and k in `d_qk` [tokens, 2, value heads, size], and gets that of the sums over taps.
    """
    await_inputs()
    index, head = tl.program_id(0) * (CHUNK if mixed is None else 1), tl.program_id(1)
    if index < tl.load(chunks):
        own_rows, within = tl.arange(0, CHUNK), tl.arange(0, SHAPE.size)
        if mixed is None:
            chunk = chunks + 1 + tl.minimum(index + own_rows, tl.load(chunks) - 1) * CHUNK_FIELDS
            own_rows = tl.load(chunk + 1).to(tl.int32)
        else:
            chunk = chunks + 1 + index * CHUNK_FIELDS
        columns, total = head * SHAPE.size + within, zeros(CHUNK, SHAPE.size)
        for tap in tl.static_range(tl.constexpr(SHAPE.taps)):
            rows, exists = input_rows(projected, chunk, own_rows - (SHAPE.taps - 1 - tap), ring_offset, SHAPE)
            inputs = tl.load(rows[:, None] + columns[None, :], exists[:, None], 0.0).to(tl.float32)
            total = tl.fma(inputs, tl.load(weight + columns * SHAPE.taps + tap).to(tl.float32)[None, :], total)
        if bias is not None:
            total += tl.load(bias + columns).to(tl.float32)[None, :]
        share, real = tl.sigmoid(total), (own_rows < tl.load(chunk + 2))[:, None]
        values, tokens = total * share, (index.to(tl.int64) * CHUNK + own_rows)[:, None]
        if mixed is not None:
            cells = mixed + tokens * SHAPE.conv_width + columns[None, :]
        scale = tl.where(head < SHAPE.key_heads, SHAPE.size**-0.5, 1.0)
        if not BACKWARD:
            if head < 2 * SHAPE.key_heads:
                values *= (tl.rsqrt(tl.sum(values * values, 1) + L2_EPS) * scale)[:, None]
            if mixed is not None:
                tl.store(cells, values, real)
            if ring_offset >= 0:
                kept = open_chunk(chunk, ring_offset, projected.dtype.element_ty, SHAPE) + own_rows * SHAPE.conv_width
                is_open = True if mixed is None else tl.load(chunk + 2) < CHUNK
                tl.store(kept[:, None] + columns[None, :], values, real & is_open)
        else:
            if d_qk is None:
                gradient = tl.load(cells, real, 0.0).to(tl.float32)
            elif head < 2 * SHAPE.key_heads:
                gradient = zeros(CHUNK, SHAPE.size)
                for member in tl.static_range(tl.constexpr(SHAPE.group)):
                    own = (tokens * 2 * SHAPE.value_heads + head * SHAPE.group + member) * SHAPE.size
                    gradient += tl.load(d_qk + own + within[None, :], real, 0.0).to(tl.float32)
                inverse = tl.rsqrt(tl.sum(values * values, 1) + L2_EPS)[:, None]
                unit = values * inverse
                gradient = (gradient - unit * tl.sum(gradient * unit, 1)[:, None]) * (inverse * scale)
            else:
                gradient = tl.load(cells, real, 0.0).to(tl.float32)
            tl.store(cells, tl.where(real, gradient * (share + values * (1 - share)), 0.0))


@triton.jit
def convolve_backward(
    d_convolved: tl.tensor,
    weight: tl.tensor,
    d_projected: tl.tensor,
    chunks: tl.tensor,
    successors: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: as `convolve`. A chunk's last inputs also reach the first outputs of each chunk that continues it."""
    index = tl.program_id(0)
    if index < tl.load(chunks):
        chunk, tokens = chunks + 1 + index * CHUNK_FIELDS, tl.arange(0, CHUNK)[:, None]
        columns = (tl.program_id(1) * SHAPE.size + tl.arange(0, SHAPE.size))[None, :]
        total = zeros(CHUNK, SHAPE.size)
        for shift in tl.static_range(tl.constexpr(SHAPE.taps)):
            rows = index.to(tl.int64) * CHUNK + tokens + shift
            later = tl.load(d_convolved + rows * SHAPE.conv_width + columns, tokens + shift < CHUNK, 0.0).to(tl.float32)
            if shift > 0:
                for entry in range(tl.load(chunk + 5).to(tl.int32), tl.load(chunk + 6).to(tl.int32)):
                    theirs = (tl.load(successors + entry) - 1) * CHUNK + tokens + shift
                    later += tl.load(d_convolved + theirs * SHAPE.conv_width + columns, tokens + shift >= CHUNK, 0.0)
            total += later * tl.load(weight + columns * SHAPE.taps + SHAPE.taps - 1 - shift).to(tl.float32)
        tl.store(d_projected + (tl.load(chunk) + tokens) * SHAPE.width + columns, total, tokens < tl.load(chunk + 2))


@launched_early
@triton.jit(do_not_specialize=["ring_offset"])
def remember(
    projected: tl.tensor, latest: tl.tensor, ring_offset: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Grid: (ring width / BLOCK, any number). `latest` is counted, of (row, its state's address, its position)."""
    await_inputs()
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in range(tl.program_id(1), tl.load(latest).to(tl.int32), tl.num_programs(1)):
        entry, inside = latest + 1 + 3 * index, columns < SHAPE.ring_width
        ring = tl.multiple_of((tl.load(entry + 1) + ring_offset).to(projected.dtype), 16)
        inputs = tl.load(projected + tl.load(entry) * SHAPE.width + columns, inside)
        tl.store(ring + tl.load(entry + 2) % SHAPE.ring_rows * SHAPE.ring_width + columns, inputs, inside)
