"""Matmuls of many rows with experts in FP8, on Hopper. They give the same bits as `matmul.grouped_matmul`.

The weights are widened in registers, from where the tensor cores take only their left operand. So a program computes
the transpose of its tile. That has a second use: a tile's rows may then be fewer than 64, and an expert's last tile,
which is seldom full, costs about what it holds. Everything but gathered rows moves by the tensor memory accelerator
(TMA).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from engine.worker.kernels.triton.launch import await_inputs, await_matmuls, launched_early
from engine.worker.kernels.triton.matmul import EXPERT_TILE_FIELDS, widen
from engine.worker.kernels.triton.sizes import cdiv

# A program takes the smallest of these that holds its tile. Two programs fit on a multiprocessor, so one multiplies
# while the other widens.
TILE_ROWS = (128, 64, 32)
COLUMNS = tl.constexpr(128)
STEP = tl.constexpr(64)
# This PTX shifts one FP8 value of each of two 16-bit words to its place in a bfloat16, and multiplies it by a factor.
_WIDEN_BYTE = """{{
    .reg .b32 word, size, zero;
    shl.b32 word, $1, {shift};
    shr.b32 size, word, 4;
    lop3.b32 size, size, word, 0x80008000, 0xD8;
    and.b32 size, size, 0x87F087F0;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, size, $2, zero;
}}"""
_WIDEN_LOW = tl.constexpr(_WIDEN_BYTE.format(shift=8))
_WIDEN_HIGH = tl.constexpr(_WIDEN_BYTE.format(shift=0))
# This makes up for the difference between the two exponents' biases.
_REBIAS = tl.constexpr(2.0**120)


@triton.jit
def _widen_words(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the scaled FP8 values of the words' low bytes, above those of their high bytes.

    Shared memory can be read transposed only in units of 16 bits, so the backward matmul reads two outputs at once.
    The scales are powers of two, and lose nothing in `dtype`.
    """
    if dtype == tl.bfloat16:
        factors = (scales * _REBIAS).to(dtype)
        low = tl.inline_asm_elementwise(_WIDEN_LOW, "=r,r,r", [words, factors], tl.bfloat16, True, 2)
        high = tl.inline_asm_elementwise(_WIDEN_HIGH, "=r,r,r", [words, factors], tl.bfloat16, True, 2)
    else:
        low = words.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(dtype) * scales
        high = (words >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(dtype) * scales
    # This moves no data between threads. With a `dot` for each half, ptxas would await every instruction by itself.
    return tl.reshape(tl.permute(tl.join(low, high), (2, 0, 1)), (2 * words.shape[0], words.shape[1]))


@triton.jit
def _multiply_tile(
    x: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    tile: tl.tuple,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Multiplies a tile by one block of its matrix. `x` is a pointer if there are `sources`, and else a descriptor."""
    start, end, expert, block = tile
    steps = tl.arange(0, STEP)
    # Rows beyond the tile's end are read without a mask. They reach only results that are not stored.
    if sources is not None:
        inputs = x + tl.load(sources + tl.minimum(start + tl.arange(0, ROWS), end - 1))[:, None] * INPUTS
        inputs = inputs + steps[None, :]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for at in range(0, INPUTS, STEP):
        right = x.load([start, at]) if sources is None else tl.load(inputs + at)
        if INPUTS_LAST:
            left = widen(weights.load([expert * OUTPUTS + block * COLUMNS, at]), out.dtype)
        else:
            words = weights.load([expert * INPUTS + at, block * (COLUMNS // 2)])
            left = _widen_words(words.T, tl.load(scales + expert * INPUTS + at + steps)[None, :], out.dtype)
        total = tl.dot(left, right.T, total)
        await_matmuls()
    if INPUTS_LAST:
        # TMA clips the columns beyond the last.
        own = expert * OUTPUTS + tl.minimum(block * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS - 1)
        total = total.T * tl.load(scales + own)[None, :]
        if bias is not None:
            total += tl.load(bias + own).to(tl.float32)[None, :]
        result = total.to(out.dtype)
    else:
        result = tl.permute(tl.reshape(total.to(out.dtype), (2, COLUMNS // 2, ROWS)), (2, 1, 0))
    outer, inner, row = to_ragged_indices(start, end - start, 0)
    out.store([outer, inner, row, block * COLUMNS], tl.reshape(result, (1, 1, ROWS, COLUMNS)))


@launched_early
@triton.jit
def _fp8_matmul(
    x_whole: tl.tensor,
    x_half: tl.tensor,
    x_quarter: tl.tensor,
    out_whole: tl.tensor,
    out_half: tl.tensor,
    out_quarter: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    tiles: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """The grid is (tiles * BLOCKS,). A descriptor has one shape of block, so there is one for each of `TILE_ROWS`."""
    count = tl.load(tiles).to(tl.int32)
    await_inputs()
    if tl.program_id(0) < count * BLOCKS:
        entry = tiles + 1 + 3 * (tl.program_id(0) // BLOCKS)
        start = tl.load(entry).to(tl.int32)
        end = tl.load(entry + 1).to(tl.int32)
        expert = tl.load(entry + 2).to(tl.int32)
        tile = start, end, expert, tl.program_id(0) % BLOCKS
        if end - start > ROWS // 2:
            _multiply_tile(x_whole, out_whole, sources, weights, scales, bias, tile, INPUTS, OUTPUTS, INPUTS_LAST, ROWS)
        elif end - start > ROWS // 4:
            _multiply_tile(
                x_half, out_half, sources, weights, scales, bias, tile, INPUTS, OUTPUTS, INPUTS_LAST, ROWS // 2
            )
        else:
            _multiply_tile(
                x_quarter, out_quarter, sources, weights, scales, bias, tile, INPUTS, OUTPUTS, INPUTS_LAST, ROWS // 4
            )


def suits(weights: Tensor, tile_rows: int) -> bool:
    """Returns whether `grouped_matmul` takes these weights and tiles. TMA needs rows that are multiples of 16 bytes."""
    _, outputs, inputs = weights.shape
    return weights.itemsize == 1 and tile_rows == TILE_ROWS[0] and inputs % STEP.value == 0 and outputs % 16 == 0


def grouped_matmul(
    x: Tensor, sources: Tensor | None, weights: Tensor, epilogue: tuple[Tensor | None, Tensor | None], tiles: Tensor
) -> Tensor:
    """Returns what `matmul.grouped_matmul` does."""
    _, outputs, inputs = weights.shape
    columns, step = COLUMNS.value, STEP.value
    out = x.new_empty(len(x if sources is None else sources), outputs)
    inputs_last = weights.stride(2) == 1
    if inputs_last:
        matrices = TensorDescriptor.from_tensor(weights.flatten(0, 1), [columns, step])
    else:
        matrices = TensorDescriptor.from_tensor(weights.mT.flatten(0, 1).view(torch.int16), [step, columns // 2])
    xs: list[Any] = [TensorDescriptor.from_tensor(x, [rows, step]) if sources is None else x for rows in TILE_ROWS]
    outs = [create_ragged_descriptor(out, [rows, columns]) for rows in TILE_ROWS]
    scales, bias = epilogue
    blocks = cdiv(outputs, columns)
    _fp8_matmul[(len(tiles) // EXPERT_TILE_FIELDS * blocks,)](
        *xs,
        *outs,
        sources,
        matrices,
        scales,
        bias,
        tiles,
        INPUTS=inputs,
        OUTPUTS=outputs,
        INPUTS_LAST=inputs_last,
        ROWS=TILE_ROWS[0],
        BLOCKS=blocks,
        num_warps=4,
        num_stages=4,
        enable_fp_fusion=False,
    )
    return out
