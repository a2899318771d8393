"""Matmuls with frozen weights, of one matrix or of one for each expert. No sum is split, so each has one order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.base_weight import DenseWeight, Fp8Weight
from engine.worker.kernels.triton.launch import await_inputs, await_matmuls, launched_early, prefetch
from engine.worker.kernels.triton.rows import quantize
from engine.worker.kernels.triton.sizes import MULTIPROCESSORS, SHARED_MEMORY_BYTES, cdiv

# A row of the experts' table of tiles is (start, end, expert).
EXPERT_TILE_FIELDS = 3

# This stands for any larger number of rows, so that a new length compiles no new kernel.
_MANY_TILES = 32
# This many tiles of rows run together, and so share each block of the weights in the L2 cache.
_BAND = tl.constexpr(8)
# Any more would leave the L2 cache before it is read.
_MOST_PREFETCHED_BYTES = 1 << 24
# cuBLAS multiplies FP8 matrices about 15% faster if each row starts on a cache line.
_LINE_BYTES = 128
# This PTX moves the bits of two FP8 values to their places in bfloat16, and multiplies by 2^120 to make up for the
# exponents' bias.
_WIDEN_TWO = tl.constexpr("""{
    .reg .b32 sign, size, factor;
    mov.b32 sign, {$1, $1};
    prmt.b32 sign, sign, 0, 0x1404;
    shr.b32 size, sign, 4;
    lop3.b32 size, size, sign, 0x80008000, 0xD8;
    and.b32 size, size, 0x87F087F0;
    mov.b32 sign, 0x80008000;
    mov.b32 factor, 0x7B807B80;
    fma.rn.bf16x2 $0, size, factor, sign;
}""")


class Blocks(NamedTuple):
    """The block sizes along M, N and K, and the launch options, of one matmul."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int


@triton.jit
def widen(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts FP8 values to `dtype`. Triton's own way to bfloat16 takes a slow instruction for each value."""
    if dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(_WIDEN_TWO, "=r,h", [values], tl.bfloat16, True, 2)
    else:
        wide = values.to(dtype)
    return wide


@launched_early
@triton.jit(do_not_specialize=["count"])
def _matmul(
    x: tl.tensor,
    sources: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCHED: tl.constexpr,
) -> None:
    """Multiplies one tile of rows by one block of its matrix's columns.

    `tiles` is a counted table of (start, end, expert). Without it there are `count` rows and one matrix. `sources` has
    the row of `x` for each row of `out`, and `scales` lie along the weights' first axis. The weights of the first
    PREFETCHED inputs are fetched while the small kernels before this one leave the memory idle.
    """
    blocks: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    total_tiles = tl.cdiv(count, ROWS) if tiles is None else tl.load(tiles).to(tl.int32)
    first = tl.program_id(0) // (_BAND * blocks) * _BAND
    height = tl.maximum(tl.minimum(total_tiles - first, _BAND), 1)
    within = tl.program_id(0) % (_BAND * blocks)
    tile = first + within % height
    block = within // height
    if (tile < total_tiles) & (block < blocks):
        if PREFETCHED and tile == 0:
            own = weights + block.to(tl.int64) * COLUMNS * INPUTS
            prefetch(own, INPUTS, tl.minimum(COLUMNS, OUTPUTS - block * COLUMNS), PREFETCHED)
        # This must come before the next kernel is launched, because `shrink_overlapped` counts on it.
        await_inputs()
        if tiles is None:
            start = tile.to(tl.int64) * ROWS
            end = count
            expert = 0
        else:
            start = tl.load(tiles + 1 + 3 * tile)
            end = tl.load(tiles + 2 + 3 * tile)
            expert = tl.load(tiles + 3 + 3 * tile)
        rows = start + tl.arange(0, ROWS)
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        steps = tl.arange(0, STEP)
        real = rows < end
        inside = columns < OUTPUTS
        inputs = x + (rows if sources is None else tl.load(sources + rows, real, 0))[:, None] * INPUTS + steps[None, :]
        matrix = weights + expert * INPUTS * OUTPUTS
        if INPUTS_LAST:
            matrix += columns.to(tl.int64)[None, :] * INPUTS + steps[:, None]
        else:
            matrix += columns[None, :] + steps[:, None] * OUTPUTS
        # Only the left operand can go from registers, where FP8 is widened, to the tensor cores.
        FLIPPED: tl.constexpr = INPUTS_LAST and weights.dtype != x.dtype
        total = tl.zeros((COLUMNS, ROWS) if FLIPPED else (ROWS, COLUMNS), tl.float32)
        for at in range(0, INPUTS, STEP):
            if INPUTS % STEP == 0:
                left = tl.load(inputs, real[:, None], 0.0)
                right = tl.load(matrix, inside[None, :], 0.0)
            else:
                left = tl.load(inputs, real[:, None] & (steps[None, :] < INPUTS - at), 0.0)
                right = tl.load(matrix, inside[None, :] & (steps[:, None] < INPUTS - at), 0.0)
            if scales is not None and not INPUTS_LAST:
                by_input = tl.load(scales + expert * INPUTS + at + steps, steps < INPUTS - at, 0.0)
                left = (left * by_input[None, :]).to(left.dtype)
            if FLIPPED:
                total = tl.dot(widen(right.T, left.dtype), left.T, total)
                await_matmuls()
            else:
                total = tl.dot(left, right.to(left.dtype), total)
            inputs += STEP
            matrix += STEP if INPUTS_LAST else STEP * OUTPUTS
        if FLIPPED:
            total = total.T
        if scales is not None and INPUTS_LAST:
            total *= tl.load(scales + expert * OUTPUTS + columns, inside, 0.0)[None, :]
        if row_scales is not None:
            total *= tl.load(row_scales + rows, real, 0.0)[:, None]
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + columns, inside, 0.0).to(tl.float32)[None, :]
        tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], total, real[:, None] & inside[None, :])
    await_inputs()


def matmul(
    x: Tensor, weight: Tensor, dtype: torch.dtype | None = None, scales: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Returns `x @ weight.T`, where `weight` or its transpose is contiguous. FP8 `scales` are by row and by column."""
    outputs, inputs = weight.shape
    count = len(x)
    by_row, by_column = scales or (None, None)
    # The best blocks are the narrowest that all run at once. But each block reads all of `x`, which counts for more in
    # a short sum.
    widths: tuple[int, ...] = (64,) if outputs >= 4096 >= inputs else (16, 32, 64)
    if 2048 <= outputs < inputs < 4096:
        # Narrower blocks would leave no room for the `shrink_overlapped` that is to run beside them.
        widths = (32, 64)
    tiles = cdiv(count, 64) if count <= 128 else _MANY_TILES
    columns = next((wide for wide in widths if tiles * cdiv(outputs, wide) <= MULTIPROCESSORS), 128)
    blocks = Blocks(64, columns, 256 if scales else 128, 4, {128: 4, 64: 5}.get(columns, 6))
    if columns == 16 and not scales:
        blocks = blocks._replace(step=256, stages=4)
    if tiles == 1 and inputs < 4096 and MULTIPROCESSORS < cdiv(outputs, 128) <= 2 * MULTIPROCESSORS and not scales:
        # With half the shared memory, two blocks share a multiprocessor, and none is left for a second wave.
        blocks = blocks._replace(step=64)
    ahead = min(inputs // 3, _MOST_PREFETCHED_BYTES // weight.itemsize // outputs) // 128 * 128
    out = x.new_empty(count, outputs, dtype=dtype or x.dtype)
    _launch(
        x,
        weight,
        out,
        blocks,
        cdiv(count, blocks.rows),
        count=count,
        row_scales=by_row,
        scales=by_column,
        prefetched=ahead if weight.stride(1) == 1 else 0,
    )
    return out


def grouped_matmul(
    x: Tensor,
    sources: Tensor | None,
    weights: Tensor,
    epilogue: tuple[Tensor | None, Tensor | None],
    tiles: Tensor,
    tile_rows: int,
    out: Tensor | None = None,
) -> Tensor:
    """Returns each tile's rows times `weights[expert].T`. `epilogue` is the FP8 scales and the bias.

    Given `out`, it writes the tiles' rows there and leaves the others as they are.
    """
    if out is None:
        out = x.new_empty(len(x if sources is None else sources), weights.shape[1])
    blocks = Blocks(128, 256, 64, 8, 4) if tile_rows == 128 else Blocks(64, 64, 128, 4, 3)
    if tile_rows == 64 and weights.stride(-1) > 1:
        blocks = Blocks(64, 128, 64, 4, 4)
    if blocks.columns == 256 and -out.shape[1] % 256 > out.shape[1] // 8:
        blocks = Blocks(128, 128, 64, 4, 3)
    if weights.dtype != x.dtype and weights.stride(-1) == 1:
        blocks = Blocks(tile_rows, 128, 128 if tile_rows == 64 else 64, 8, 3)
    scales, bias = epilogue
    tile_count = len(tiles) // EXPERT_TILE_FIELDS
    _launch(x, weights, out, blocks, tile_count, tiles=tiles, sources=sources, scales=scales, bias=bias)
    return out


def _launch(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    blocks: Blocks,
    tile_count: int,
    *,
    count: int = 0,
    tiles: Tensor | None = None,
    sources: Tensor | None = None,
    row_scales: Tensor | None = None,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    prefetched: int = 0,
) -> None:
    outputs, inputs = weights.shape[-2:]
    stage_bytes = (blocks.rows + blocks.columns) * blocks.step * x.itemsize
    # Before Hopper, the last stage needs no buffer.
    most_stages = 1 + SHARED_MEMORY_BYTES // stage_bytes
    _matmul[(tile_count * cdiv(outputs, blocks.columns),)](
        x,
        sources,
        row_scales,
        weights,
        scales,
        bias,
        out,
        tiles,
        count,
        inputs,
        outputs,
        weights.stride(-1) == 1,
        blocks.rows,
        blocks.columns,
        blocks.step,
        prefetched,
        num_warps=blocks.warps,
        num_stages=min(blocks.stages, most_stages),
        enable_fp_fusion=False,
    )


class UnsplitWeight(DenseWeight):
    """A weight that uses Triton for up to `most_rows` rows, and cuBLAS for more.

    cuBLAS would split the sum (split-K) of a narrow matmul, or of one with few rows, and so change its order.
    """

    def __init__(self, values: Tensor, most_rows: float, dtype: torch.dtype | None = None) -> None:
        super().__init__(values)
        self.most_rows, self._dtype = most_rows, dtype

    def matmul(self, x: Tensor) -> Tensor:
        return matmul(x, self._values, self._dtype) if len(x) <= self.most_rows else x @ self._values.T

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        dy = dy.to(self._values.dtype)
        return matmul(dy, self._values.T) if len(dy) <= self.most_rows else dy @ self._values


class ScaledWeight(Fp8Weight):
    """A weight for the FP8 tensor cores, which need both operands to be contiguous along the sum."""

    def __init__(self, values: Tensor, most_rows: float) -> None:
        super().__init__(values)
        self.most_rows = most_rows
        self.kept_transpose: Tensor | None = None
        # The backward matmul's scales lie along its sum, so they go into `dy`, and its outputs have none.
        # They are powers of two, so they are exact in the model's dtype, in which each row reads half as many bytes.
        self._factors = self._scales.to(values.dtype)
        self._ones = self._scales.new_ones(1, values.shape[1])
        # Both of its operands are padded with zeros, to sums of this length.
        self._padded_outputs = cdiv(len(values), _LINE_BYTES) * _LINE_BYTES

    @property
    def transpose_bytes(self) -> int:
        return self._values.shape[1] * self._padded_outputs

    def transpose(self) -> Tensor:
        return transposed(self._values, self._padded_outputs)

    def matmul(self, x: Tensor) -> Tensor:
        rows, scales = quantize(x)
        if len(x) <= self.most_rows:
            return matmul(rows, self._values, x.dtype, (scales, self._scales))
        return torch._scaled_mm(rows, self._values.T, scales, self._scales, out_dtype=x.dtype, use_fast_accum=True)

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        rows, scales = quantize(dy, self._factors, self._padded_outputs)
        flipped = self.kept_transpose
        # A CUDA graph cannot count on the kept copy, which may be freed at any time.
        if flipped is None or torch.cuda.is_current_stream_capturing():
            flipped = self.transpose()
        return torch._scaled_mm(rows, flipped.T, scales, self._ones, out_dtype=dy.dtype, use_fast_accum=True)


def transposed(values: Tensor, width: int) -> Tensor:
    """Returns the contiguous transpose of a matrix in FP8, with zeros up to `width` columns."""
    out = values.new_empty(values.shape[1], width)
    grid = cdiv(width, 128), cdiv(len(out), 128)
    _transpose[grid](values.view(torch.uint8), out.view(torch.uint8), *values.shape, width, 128)
    return out


@triton.jit
def _transpose(
    x: tl.tensor, out: tl.tensor, height: tl.tensor, width: tl.tensor, out_width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    values = tl.load(x + rows * width + columns, (rows < height) & (columns < width), 0)
    tl.store(out + columns * out_width + rows, values, (rows < out_width) & (columns < width))
