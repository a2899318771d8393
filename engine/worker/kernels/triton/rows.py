"""Kernels that treat each row by itself. torch's reductions choose their order by the number of rows; these do not."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels import base_weight
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.specs import Norm
from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early, launched_early_without
from engine.worker.kernels.triton.sizes import cdiv, next_power_of_2

FP8_MAX = tl.constexpr(base_weight.FP8_MAX)
TINY = tl.constexpr(base_weight.TINY)
_RELU_BLOCK = 2048
_BIAS_BLOCK = 1024
# A wider row needs all the warps that a program can have, to keep the memory busy while it is rounded.
_WIDE_ROW = 1 << 15


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns a block of float32 zeros. `tl.zeros` itself takes no field of a named tuple as a size."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _row_from_end() -> tl.tensor:
    """Returns a program's row, counting backward.

    The kernels on either side go forward. So this one starts with the rows that the last left in the L2 cache, and ends
    with those that the next reads first.
    """
    return (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)


@triton.jit
def _inverse_rms(values: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)


@launched_early_without("dy")
@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    d_residual: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalizes one row. Given `dy`, it writes the gradient of `x` instead."""
    launch_next()
    columns = tl.arange(0, BLOCK)
    offsets = _row_from_end() * WIDTH + columns
    inside = columns < WIDTH
    scales = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    await_inputs()
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if dy is not None:
        scales *= tl.load(dy + offsets, inside, 0.0).to(tl.float32)
    added = 0.0 if d_residual is None else tl.load(d_residual + offsets, inside, 0.0).to(tl.float32)
    inverse = _inverse_rms(values, EPS, WIDTH)
    unit = values * inverse
    if dy is None:
        tl.store(out + offsets, unit * scales, inside)
    else:
        tl.store(out + offsets, (scales - unit * (tl.sum(scales * unit) / WIDTH)) * inverse + added, inside)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        ctx.norm = norm
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return rms_norm(x, norm), x

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_residual: Tensor | None) -> tuple[Tensor, None]:
        d_residual = None if d_residual is None else d_residual.contiguous()
        return rms_norm(ctx.saved_tensors[0], ctx.norm, dy.contiguous(), d_residual), None


def rms_norm(x: Tensor, norm: Norm, dy: Tensor | None = None, d_residual: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x)
    block = next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](
        x,
        norm.weight,
        dy,
        d_residual,
        out,
        norm.eps,
        norm.offset,
        x.shape[1],
        block,
        num_warps=_warps(block),
    )
    return out


@launched_early
@triton.jit
def _add_normed(
    residual: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds one normalized row to its residual. The row is rounded first, as if `_rms_norm` had written it."""
    launch_next()
    columns = tl.arange(0, BLOCK)
    offsets = _row_from_end() * WIDTH + columns
    inside = columns < WIDTH
    scales = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    await_inputs()
    values = tl.load(y + offsets, inside, 0.0).to(tl.float32)
    added = tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    normed = (values * _inverse_rms(values, EPS, WIDTH) * scales).to(out.dtype.element_ty)
    total = added + normed.to(tl.float32)
    if scale is not None:
        total *= tl.load(scale).to(tl.float32)
    tl.store(out + offsets, total, inside)


class AddNormed(Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, y: Tensor, norm: Norm, scale: Tensor | None) -> Tensor:
        ctx.norm, ctx.scale = norm, scale
        ctx.save_for_backward(y)
        return add_normed(residual, y, norm, scale)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_total = d_out if ctx.scale is None else d_out * ctx.scale.view(())
        return d_total, rms_norm(ctx.saved_tensors[0], ctx.norm, d_total.contiguous()), None, None


def add_normed(residual: Tensor, y: Tensor, norm: Norm, scale: Tensor | None) -> Tensor:
    out = torch.empty_like(y)
    block = next_power_of_2(y.shape[1])
    _add_normed[(len(y),)](
        residual,
        y,
        norm.weight,
        scale,
        out,
        norm.eps,
        norm.offset,
        y.shape[1],
        block,
        num_warps=_warps(block),
    )
    return out


@launched_early
@triton.jit
def _add_bias(y: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = y + tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    launch_next()
    added = tl.load(bias + columns, inside).to(tl.float32)
    await_inputs()
    tl.store(pointers, tl.load(pointers, inside).to(tl.float32) + added, inside)


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    """Adds the bias to `y` in place. Autograd need not know of it, since it changes no gradient."""
    _add_bias[len(y), cdiv(len(bias), _BIAS_BLOCK)](y, bias, len(bias), _BIAS_BLOCK)
    return y


@launched_early
@triton.jit
def _squared_relu(
    x: tl.tensor,
    row_scales: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    d_row_scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Activates and scales one row. Given `dy`, it writes the gradients of `x` and of the row's scale instead."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    scale = 1.0 if row_scales is None else tl.load(row_scales + row)
    for at in range(0, WIDTH, BLOCK):
        columns = at + tl.arange(0, BLOCK)
        offsets = row * WIDTH + columns
        inside = columns < WIDTH
        values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        # `maximum` would hide a NaN here.
        values = tl.where(values < 0, 0.0, values)
        if dy is None:
            tl.store(out + offsets, values * values * scale, inside)
        else:
            half = tl.load(dy + offsets, inside, 0.0).to(tl.float32) * values
            tl.store(out + offsets, 2 * half * scale, inside)
            total += half * values
    if d_row_scales is not None:
        tl.store(d_row_scales + row, tl.sum(total))


class SquaredRelu(Function):
    """The square of ReLU, times a scale for each row if there are any."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, row_scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, row_scales)
        out = torch.empty_like(x)
        _squared_relu[(len(x),)](
            x,
            row_scales,
            None,
            out,
            None,
            x.shape[1],
            _RELU_BLOCK,
            num_warps=8,
        )
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, row_scales = ctx.saved_tensors
        dx = torch.empty_like(x)
        d_row_scales = None if row_scales is None else torch.empty_like(row_scales)
        _squared_relu[(len(x),)](
            x,
            row_scales,
            dy.contiguous(),
            dx,
            d_row_scales,
            x.shape[1],
            _RELU_BLOCK,
            num_warps=8,
        )
        return dx, d_row_scales


@triton.jit
def _load_scaled(x: tl.tensor, factors: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    # The row bypasses the L1 cache, which then keeps the factors.
    values = tl.load(x + columns, columns < WIDTH, 0.0, cache_modifier=".cg")
    if factors is not None:
        values *= tl.load(factors + columns, columns < WIDTH, 0.0)
    return values


@launched_early_without("factors")
@triton.jit
def _quantize(
    x: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
) -> None:
    """Rounds one row. It is held as two blocks, because one could need nearly twice as many registers."""
    launch_next()
    await_inputs()
    row = _row_from_end()
    left_columns = tl.arange(0, LEFT)
    right_columns = LEFT + tl.arange(0, RIGHT)
    left = _load_scaled(x + row * WIDTH, factors, left_columns, WIDTH)
    right = _load_scaled(x + row * WIDTH, factors, right_columns, WIDTH)
    largest = tl.maximum(tl.max(tl.abs(left)), tl.max(tl.abs(right))).to(tl.float32)
    least = tl.maximum(largest, TINY) / FP8_MAX
    # The scale is rounded up to a power of two.
    scale = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    tl.store(out + row * OUT_WIDTH + left_columns, left.to(tl.float32) * (1 / scale))
    tl.store(out + row * OUT_WIDTH + right_columns, right.to(tl.float32) * (1 / scale), right_columns < OUT_WIDTH)


def quantize(x: Tensor, factors: Tensor | None = None, width: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns what `quantize_rows` gives for `x` times a factor for each column, with zeros up to `width` columns."""
    width = width or x.shape[1]
    out = x.new_empty(len(x), width, dtype=base_weight.FP8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    block = next_power_of_2(width)
    _quantize[(len(x),)](
        x,
        factors,
        out,
        scales,
        x.shape[1],
        width,
        block // 2,
        next_power_of_2(width - block // 2),
        num_warps=32 if width > _WIDE_ROW else _warps(block),
    )
    return out, scales


@triton.jit(do_not_specialize=["count"])
def _row_sums(x: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for column in range(WIDTH):
        total += tl.load(x + rows * WIDTH + column, rows < count, 0.0)
    tl.store(out + rows, total, rows < count)


def row_sums(x: Tensor) -> Tensor:
    out = x.new_empty(len(x))
    _row_sums[(cdiv(len(x), 128),)](x, out, len(x), x.shape[1], 128)
    return out


@triton.jit
def _interleave(x: tl.tensor, out: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * 2 * HALF
    columns = tl.arange(0, BLOCK)
    both = tl.arange(0, 2 * BLOCK)
    first = tl.load(x + start + columns, columns < HALF)
    second = tl.load(x + start + HALF + columns, columns < HALF)
    tl.store(out + start + both, tl.interleave(first, second), both < 2 * HALF)


def interleave(x: Tensor) -> Tensor:
    """Alternates the columns of the two halves."""
    out = torch.empty_like(x)
    half = x.shape[1] // 2
    _interleave[(len(x),)](x, out, half, next_power_of_2(half))
    return out


def _warps(block: int) -> int:
    return max(1, min(block // 512, 16))
