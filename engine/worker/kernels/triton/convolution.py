"""The causal convolution that opens a recurrent layer, forward and backward.

Its output is called `mixed`, as in transformers. There, tokens lie in whole chunks that are padded with zeros.
`chunk_tables` describes the table of chunks.
"""

import math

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

CHUNK = tl.constexpr(CHUNK_TOKENS)
L2_EPS = tl.constexpr(specs.L2_EPS)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def chunk_and_head(HEADS: tl.constexpr) -> tl.tuple:
    """Returns a program's place in a flat grid. A chunk's heads run together, so that whole rows are read at once."""
    return tl.program_id(0) // HEADS, tl.program_id(0) % HEADS


@triton.jit
def input_fields(chunk: tl.tensor) -> tl.tuple:
    """Returns the fields of a chunk that `input_rows` needs, so that a loop can read them once."""
    return (
        chunk_row(chunk),
        chunk_first_new(chunk).to(tl.int32),
        chunk_length(chunk).to(tl.int32),
        chunk_position(chunk).to(tl.int32),
        chunk_earlier(chunk),
    )


@triton.jit
def ring_rows(
    fields: tl.tuple, index: tl.tensor, ring_offset: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Returns pointers to where a sequence's ring buffer keeps the inputs at these indices of a chunk."""
    _row, _first_new, _length, position, earlier = fields
    ring = (earlier + ring_offset).to(tl.pointer_type(dtype))
    pointers = ring + (position + index + SHAPE.ring_rows) % SHAPE.ring_rows * SHAPE.ring_width
    if SHAPE.ring_width % 8 == 0:
        pointers = tl.multiple_of(pointers, 16)
    return pointers


@triton.jit
def input_rows(
    projected: tl.tensor, fields: tl.tuple, index: tl.tensor, ring_offset: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Returns pointers to the inputs at these indices of a chunk, or just before it, and which of them exist.

    `ring_offset` is -1 if there is no ring buffer.
    """
    row, first_new, length, position, earlier = fields
    is_new = index >= first_new
    in_batch = projected + (tl.where(is_new, row, earlier) + index) * SHAPE.width
    in_ring = ring_rows(fields, index, ring_offset, projected.dtype.element_ty, SHAPE)
    pointers = tl.where(is_new | (ring_offset < 0), in_batch.to(tl.int64), in_ring.to(tl.int64)).to(projected.dtype)
    if SHAPE.ring_width % 8 == 0:
        pointers = tl.multiple_of(pointers, 16)
    return pointers, (position + index >= 0) & (index < length)


@triton.jit
def open_chunk(chunk: tl.tensor, ring_offset: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns where a sequence's state keeps this chunk's rows of `mixed`."""
    return tl.multiple_of((chunk_earlier(chunk) + ring_offset + SHAPE.ring_bytes).to(tl.pointer_type(dtype)), 16)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Returns the sigmoid in half the instructions of `tl.sigmoid`, which guards against denormals twice."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def sums_of_squares(x: tl.tensor) -> tl.tensor:
    """Returns each row's sum of squares, as a column.

    It adds neighbours in pairs, because the order of a longer `tl.sum` depends on how a tile lies in the threads.
    """
    sums = x * x
    for _ in tl.static_range(tl.constexpr(x.shape[1].value.bit_length() - 1)):
        sums = tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)), 2)
    return sums


@triton.jit
def _scales(heads: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.where(heads < SHAPE.key_heads, SHAPE.size**-0.5, 1.0)


@triton.jit
def normalized(values: tl.tensor, heads: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns rows of q or k with their final lengths. `heads` count those of q, and then those of k."""
    return values * (tl.rsqrt(sums_of_squares(values) + L2_EPS) * _scales(heads, SHAPE))


@triton.jit
def load_filters(weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Returns these columns' weights for each tap, followed by their bias."""
    filters: tl.tuple = ()
    for tap in tl.static_range(tl.constexpr(SHAPE.taps)):
        filters += (tl.load(weight + columns * SHAPE.taps + tap).to(tl.float32),)
    filters += (tl.zeros_like(filters[0]) if bias is None else tl.load(bias + columns).to(tl.float32),)
    return filters


@triton.jit
def load_inputs(
    projected: tl.tensor,
    fields: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    ring_offset: tl.tensor,
    SHAPE: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """Returns these columns' inputs at each of COUNT indices of a chunk, or zeros where there are none."""
    inputs: tl.tuple = ()
    for ahead in tl.static_range(COUNT):
        row, exists = input_rows(projected, fields, first + ahead, ring_offset, SHAPE)
        inputs += (tl.load(row + columns, exists, 0.0),)
    return inputs


@triton.jit
def sum_over_taps(inputs: tl.tuple, filters: tl.tuple, FIRST: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the convolution of the inputs that start at FIRST."""
    total = filters[SHAPE.taps]
    for tap in tl.static_range(tl.constexpr(SHAPE.taps)):
        total = tl.fma(inputs[FIRST + tap].to(tl.float32), filters[tap], total)
    return total


@triton.jit
def _own_columns(SHAPE: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """Returns a program's chunk, whether its heads are normalized, those heads, and their columns [HEADS, size]."""
    index, block = chunk_and_head(SHAPE.conv_width // SHAPE.size // HEADS)
    heads = block * HEADS + tl.arange(0, HEADS)[:, None]
    columns = heads * SHAPE.size + tl.arange(0, SHAPE.size)[None, :]
    return index.to(tl.int64), block * HEADS < 2 * SHAPE.key_heads, heads, columns


@launched_early
@triton.jit(do_not_specialize=["ring_offset"])
def convolve(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    chunks: tl.tensor,
    ring_offset: tl.tensor,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Writes `mixed`, with the q and k of SHAPE.key_heads normalized, and the open chunk of each sequence's state.

    Without `mixed` it decodes, and takes only the new tokens. A program walks along a chunk, TOKENS at a time, so that
    it loads each input once. The grid is (chunks * conv width / size / HEADS,).
    """
    await_inputs()
    index, is_normalized, heads, columns = _own_columns(SHAPE, HEADS)
    if index < tl.load(chunks):
        chunk = chunks + 1 + index * CHUNK_FIELDS
        fields = input_fields(chunk)
        _row, first_new, length, _position, _earlier = fields
        start = first_new if mixed is None else 0
        kept = open_chunk(chunk, ring_offset, projected.dtype.element_ty, SHAPE)
        is_kept = True if mixed is None else (ring_offset >= 0) & (length < CHUNK)
        filters = load_filters(weight, bias, columns, SHAPE)
        window = load_inputs(projected, fields, start + 1 - SHAPE.taps, columns, ring_offset, SHAPE, SHAPE.taps - 1)
        for first in range(start, length, TOKENS):
            inputs = window + load_inputs(projected, fields, first, columns, ring_offset, SHAPE, TOKENS)
            for ahead in tl.static_range(TOKENS):
                token = first + ahead
                total = sum_over_taps(inputs, filters, ahead, SHAPE)
                values = total * sigmoid(total)
                if is_normalized:
                    values = normalized(values, heads, SHAPE)
                if mixed is not None:
                    tl.store(mixed + (index * CHUNK + token) * SHAPE.conv_width + columns, values, token < length)
                tl.store(kept + token * SHAPE.conv_width + columns, values, is_kept & (token < length))
            window = inputs[TOKENS:]


@triton.jit
def _sum_gradients(
    inputs: tl.tuple,
    filters: tl.tuple,
    d_mixed: tl.tensor,
    d_qk: tl.tensor,
    first: tl.tensor,
    remaining: tl.tensor,
    heads: tl.tensor,
    SHAPE: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """Returns the gradients of the sums over taps in COUNT rows of `mixed` from `first`, of which `remaining` exist.

    `d_qk` is None unless these heads are normalized.
    """
    within = tl.arange(0, SHAPE.size)[None, :]
    d_sums: tl.tuple = ()
    for ahead in tl.static_range(COUNT):
        if d_qk is None:
            own = d_mixed + (first + ahead) * SHAPE.conv_width + heads * SHAPE.size + within
            gradient = tl.load(own, ahead < remaining, 0.0).to(tl.float32)
        else:
            own = (
                d_qk + (first + ahead) * 2 * SHAPE.value_heads * SHAPE.size + heads * SHAPE.group * SHAPE.size + within
            )
            gradient = tl.load(own, ahead < remaining, 0.0).to(tl.float32)
            for member in tl.static_range(1, tl.constexpr(SHAPE.group)):
                gradient += tl.load(own + member * SHAPE.size, ahead < remaining, 0.0).to(tl.float32)
        total = sum_over_taps(inputs, filters, ahead, SHAPE)
        gate = sigmoid(total)
        values = total * gate
        if d_qk is not None:
            inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + L2_EPS)
            along = tl.sum(gradient * values, 1, keep_dims=True) * inverse * inverse
            gradient = (gradient - values * along) * (inverse * _scales(heads, SHAPE))
        d_sums += (gradient * (gate + values * (1 - gate)),)
    return d_sums


@triton.jit
def _store_input_gradients(
    rows: tl.tensor,
    d_sums: tl.tuple,
    filters: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    columns: tl.tensor,
    SHAPE: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Writes the gradients of COUNT inputs of a chunk from index `first`, at which `d_sums` also start."""
    for ahead in tl.static_range(COUNT):
        total = d_sums[ahead] * filters[SHAPE.taps - 1]
        for shift in tl.static_range(1, tl.constexpr(SHAPE.taps)):
            total += d_sums[ahead + shift] * filters[SHAPE.taps - 1 - shift]
        token = first + ahead
        tl.store(rows + token * SHAPE.width + columns, total, (token >= 0) & (token < length))


@triton.jit
def _walk_backward(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    d_mixed: tl.tensor,
    d_qk: tl.tensor,
    d_projected: tl.tensor,
    chunks: tl.tensor,
    successors: tl.tensor,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Does the work of one program of `convolve_backward`. `d_qk` is None unless its heads are normalized."""
    REACH: tl.constexpr = SHAPE.taps - 1
    index, _is_normalized, heads, columns = _own_columns(SHAPE, HEADS)
    chunk = chunks + 1 + index * CHUNK_FIELDS
    fields = input_fields(chunk)
    row, _first_new, length, _position, _earlier = fields
    rows = d_projected + row * SHAPE.width
    filters = load_filters(weight, bias, columns, SHAPE)
    window = load_inputs(projected, fields, -REACH, columns, -1, SHAPE, REACH)
    zeros: tl.tuple = ()
    for _ in tl.static_range(REACH):
        zeros += (tl.zeros_like(filters[0]),)
    d_window = zeros
    for first in range(0, length, TOKENS):
        inputs = window + load_inputs(projected, fields, first, columns, -1, SHAPE, TOKENS)
        d_sums = d_window + _sum_gradients(
            inputs, filters, d_mixed, d_qk, index * CHUNK + first, length - first, heads, SHAPE, TOKENS
        )
        _store_input_gradients(rows, d_sums, filters, first - REACH, length, columns, SHAPE, TOKENS)
        window, d_window = inputs[TOKENS:], d_sums[TOKENS:]
    # A chunk's last inputs also reach the first outputs of each chunk that continues it.
    d_later = zeros
    for entry in range(chunk_first_successor(chunk).to(tl.int32), chunk_successors_end(chunk).to(tl.int32)):
        successor = tl.load(successors + entry)
        theirs = chunks + 1 + successor * CHUNK_FIELDS
        joined = window + load_inputs(projected, input_fields(theirs), 0, columns, -1, SHAPE, REACH)
        d_theirs = _sum_gradients(
            joined, filters, d_mixed, d_qk, successor * CHUNK, chunk_length(theirs), heads, SHAPE, REACH
        )
        added: tl.tuple = ()
        for ahead in tl.static_range(REACH):
            added += (d_later[ahead] + d_theirs[ahead],)
        d_later = added
    walked = tl.cdiv(length, TOKENS) * TOKENS
    _store_input_gradients(rows, d_window + d_later, filters, walked - REACH, length, columns, SHAPE, REACH)


@triton.jit
def convolve_backward(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    d_mixed: tl.tensor,
    d_qk: tl.tensor,
    d_projected: tl.tensor,
    chunks: tl.tensor,
    successors: tl.tensor,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Writes the gradient of the convolution's inputs, on the grid of `convolve`, whose sums it computes again.

    The gradients of normalized heads come from `d_qk`, which is [tokens, 2, value heads, size].
    """
    index, is_normalized, _heads, _columns = _own_columns(SHAPE, HEADS)
    if index < tl.load(chunks):
        if d_qk is not None and is_normalized:
            _walk_backward(
                projected, weight, bias, d_mixed, d_qk, d_projected, chunks, successors, SHAPE, HEADS, TOKENS
            )
        else:
            _walk_backward(
                projected, weight, bias, d_mixed, None, d_projected, chunks, successors, SHAPE, HEADS, TOKENS
            )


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
