"""The inside of a gated MLP, with the LoRA matmuls on either side of it fused in.

`lora_tiles` describes the tiles and slices. There are three slices: gate's B, up's B and the down projection's A. A
program takes `program_width` columns. Given `partials`, it also does `shrink`'s work on what it writes, for the first
block of ranks and with the same bits.

`Gate` is the activation alone, for a block whose `up` comes from no matmul.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.autograd import Function
from engine.worker.kernels.specs import Activation
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early
from engine.worker.kernels.triton.lora_tiles import (
    RANK_BLOCK,
    find_matrix,
    find_term,
    prefetch_columns,
    read_term,
    read_tile,
    scale_of,
    slice_at,
    update,
)
from engine.worker.kernels.triton.sizes import next_power_of_2


@triton.jit
def _activation(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """Returns the activation, and its derivatives by `gate` and by `up`."""
    KIND: tl.constexpr = ACTIVATION.kind
    ALPHA: tl.constexpr = ACTIVATION.alpha
    LIMIT: tl.constexpr = ACTIVATION.limit
    # Each activation is `gate * cdf(gate) * up`, where cdf is that of the normal or of a logistic distribution.
    if KIND == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        d_cdf = tl.exp(-0.5 * gate * gate) * 0.3989422804014327
    elif KIND == "gelu_tanh":
        cdf = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
        d_cdf = cdf * (1 - cdf) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        if KIND == "clamped_swiglu":
            gate_is_free = gate <= LIMIT
            up_is_free = tl.abs(up) <= LIMIT
            # `minimum` would hide a NaN here.
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        cdf = tl.sigmoid(gate * ALPHA)
        d_cdf = cdf * (1 - cdf) * ALPHA
    by_gate = (cdf + gate * d_cdf) * up
    by_up = gate * cdf
    if KIND == "clamped_swiglu":
        by_gate = tl.where(gate_is_free, by_gate, 0.0)
        by_up = tl.where(up_is_free, by_up, 0.0)
    return gate * cdf * up, by_gate, by_up


@triton.jit
def _activate_tile(
    gate_up: tl.tensor,
    inner: tl.tensor,
    d_inner: tl.tensor,
    d_gate_up: tl.tensor,
    partials: tl.tensor,
    terms: tl.tuple,
    tile: tl.tuple,
    row_scale: tl.tensor,
    width: tl.tensor,
    program_width: tl.tensor,
    IS_WIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple:
    """Returns the shrunk `inner`; or the shrunk gradients of gate and up, and the gradient of the row's scale."""
    dtype: tl.constexpr = gate_up.dtype.element_ty
    rows, real, rank, _address, _expert = tile
    shrunk = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
    shrunk_up = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
    d_row_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
    scale = scale_of(rank, True)
    begin = tl.program_id(0) * program_width
    for at in tl.range(begin, tl.minimum(begin + program_width, width), COLUMNS, num_stages=STAGES):
        columns = at + tl.arange(0, COLUMNS)[None, :]
        inside = columns < width
        offsets = rows * 2 * width + columns
        if ACTIVATION.interleaved:
            both = 2 * at + tl.arange(0, 2 * COLUMNS)[None, :]
            pairs = tl.load(gate_up + rows * 2 * width + both, real & (both < 2 * width), 0.0)
            base_gate, base_up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS, 2)))
        else:
            base_gate = tl.load(gate_up + offsets, real & inside, 0.0)
            base_up = tl.load(gate_up + offsets + width, real & inside, 0.0)
        if d_gate_up is not None:
            base_d_inner = tl.load(d_inner + rows * width + columns, real & inside, 0.0)
        gate, gate_b = update(terms[0], columns, inside, IS_WIDE)
        up, up_b = update(terms[1], columns, inside, IS_WIDE)
        gate = tl.fma(gate, scale, base_gate.to(tl.float32))
        up = tl.fma(up, scale, base_up.to(tl.float32))
        value, by_gate, by_up = _activation(gate, up, ACTIVATION)
        if inner is not None:
            result = (value if row_scale is None else value * row_scale).to(dtype)
            tl.store(inner + rows * width + columns, result, real & inside)
        if d_gate_up is None:
            if partials is not None:
                down_a, is_ranked = terms[2]
                shrunk = tl.dot(result, tl.trans(tl.load(down_a + columns, is_ranked & inside, 0.0)), shrunk)
        else:
            d_value = update(terms[2], columns, inside, IS_WIDE)[0] + base_d_inner.to(tl.float32)
            if row_scale is not None:
                d_row_scale = tl.fma(d_value, value, d_row_scale)
                d_value *= row_scale
            d_gate = (d_value * by_gate).to(dtype)
            d_up = (d_value * by_up).to(dtype)
            tl.store(d_gate_up + offsets, d_gate, real & inside)
            tl.store(d_gate_up + offsets + width, d_up, real & inside)
            shrunk = tl.dot(d_gate, tl.trans(gate_b), shrunk)
            shrunk_up = tl.dot(d_up, tl.trans(up_b), shrunk_up)
    return shrunk, shrunk_up, tl.sum(d_row_scale, 1)[:, None]


@launched_early
@triton.jit(do_not_specialize=["field"])
def activate(
    gate_up: tl.tensor,
    hidden: tl.tensor,
    row_scales: tl.tensor,
    inner: tl.tensor,
    partials: tl.tensor,
    d_inner: tl.tensor,
    d_down_hidden: tl.tensor,
    d_gate_up: tl.tensor,
    d_row_scales: tl.tensor,
    width: tl.tensor,
    program_width: tl.tensor,
    ranks_stride: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    slices: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes the activation to `inner`. Given the gradients, it runs backward, and `inner` may be None.

    The grid is (width / program_width, any number). `d_gate_up` has gate and up side by side, and `d_row_scales` has a
    term for each program along the grid's first axis.
    """
    launch_next()
    programs = tl.num_programs(0)
    ranks = tl.arange(0, RANK_BLOCK)
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        tile = read_tile(tiles, index, adapters, field, ROWS)
        rows, real, rank, address, expert = tile
        gate_found = find_term(hidden + rows * 2 * ranks_stride, ranks_stride, slices, tile, ALIGN, 1)
        up_found = find_term(hidden + (rows * 2 + 1) * ranks_stride, ranks_stride, slice_at(slices, 1), tile, ALIGN, 1)
        if STAGES == 1:
            prefetch_columns(
                slices, tile, tl.program_id(0) * program_width, program_width, gate_up.dtype.element_ty, ALIGN
            )
            prefetch_columns(
                slice_at(slices, 1),
                tile,
                tl.program_id(0) * program_width,
                program_width,
                gate_up.dtype.element_ty,
                ALIGN,
            )
        await_inputs()
        if d_gate_up is None:
            matrix, stride = find_matrix(slice_at(slices, 2), address, rank, expert, gate_up.dtype.element_ty, ALIGN)
            down_term = matrix + ranks[:, None] * stride, ranks[:, None] < rank
        else:
            own_hidden = d_down_hidden + rows * ranks_stride
            down_term = read_term(find_term(own_hidden, ranks_stride, slice_at(slices, 2), tile, ALIGN, 1))
        terms = read_term(gate_found), read_term(up_found), down_term
        row_scale = None if row_scales is None else tl.load(row_scales + rows, real, 0.0)
        if rank > RANK_BLOCK:
            sums = _activate_tile(
                gate_up,
                inner,
                d_inner,
                d_gate_up,
                partials,
                terms,
                tile,
                row_scale,
                width,
                program_width,
                True,
                ACTIVATION,
                ROWS,
                COLUMNS,
                1,
            )
        else:
            sums = _activate_tile(
                gate_up,
                inner,
                d_inner,
                d_gate_up,
                partials,
                terms,
                tile,
                row_scale,
                width,
                program_width,
                False,
                ACTIVATION,
                ROWS,
                COLUMNS,
                STAGES,
            )
        if d_gate_up is not None:
            own = partials + (rows * 2 * programs + tl.program_id(0)) * ranks_stride + ranks[None, :]
            tl.store(own, sums[0] * scale_of(rank, True), real)
            tl.store(own + programs * ranks_stride, sums[1] * scale_of(rank, True), real)
            if row_scales is not None:
                tl.store(d_row_scales + rows * programs + tl.program_id(0), sums[2], real)
        elif partials is not None:
            tl.store(partials + (rows * programs + tl.program_id(0)) * ranks_stride + ranks[None, :], sums[0], real)
    await_inputs()


@launched_early
@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Activates one row. Given `dy`, it writes the gradient of `gate` instead."""
    launch_next()
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = row * WIDTH + columns
    gates = tl.load(gate + offsets, inside, 0.0).to(tl.float32)
    ups = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    result, by_gate, _ = _activation(gates, ups, ACTIVATION)
    if dy is not None:
        result = by_gate * tl.load(dy + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, result, inside)


class Gate(Function):
    """The activation of `gate` times `up`, which gets no gradient."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _launch_gate(gate, up, activation, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        gate, up = ctx.saved_tensors
        return _launch_gate(gate, up, ctx.activation, dy.contiguous()), None, None


def _launch_gate(gate: Tensor, up: Tensor, activation: Activation, dy: Tensor | None) -> Tensor:
    rows, width = gate.shape
    out = torch.empty_like(gate)
    _gate[(rows,)](gate, up, up.stride(0), dy, out, activation, width, next_power_of_2(width))
    return out
