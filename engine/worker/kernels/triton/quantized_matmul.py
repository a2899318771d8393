"""Matmuls that read quantized weights themselves, of one matrix or of one for each expert.

No sum is split, and the weights are those that `unpack_into` writes. So a row has the bits that it has in a matmul with
the unpacked matrix.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.triton.launch import await_inputs, await_matmuls, launched_early, launched_early_if
from engine.worker.kernels.triton.matmul import EXPERT_TILE_FIELDS
from engine.worker.kernels.triton.sizes import IS_HOPPER, MULTIPROCESSORS, SHARED_MEMORY_BYTES, cdiv
from engine.worker.kernels.triton.tiled import Tiled
from engine.worker.kernels.triton.unpacking import CHUNK, STEP, load_step, locate, remaining_scale, unpack

# With the few registers that `ptxas` would choose, each instruction waits for the one before it.
_REGISTERS = 128
_TAIL_COLUMNS = tl.constexpr(16)
# Each of these tile heights is used if it is at least twice an expert's even share of the rows.
_FEW_ROWS = (16, 32)


class MatmulTiling(NamedTuple):
    """The size of one program's work, and its launch options."""

    rows: int
    columns: int
    # One turn of the loop takes so many steps.
    steps: int
    warps: int
    stages: int
    # Only the left operand can go from registers to a Hopper's larger tensor core instructions.
    weights_left: bool = True


# The key is the number of rows in a tile.
_EXPERT_TILINGS = {
    16: MatmulTiling(16, 128, 1, 4, 4),
    32: MatmulTiling(32, 128, 1, 4, 4),
    64: MatmulTiling(64, 128, 1, 8, 3),
    128: MatmulTiling(128, 256, 1, 16, 3),
}


@triton.jit
def _load_inputs(
    first: tl.tensor, real: tl.tensor, at: tl.tensor, INPUTS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns `WIDTH` inputs from `at` on, of the rows that start at `first`."""
    inputs = at + tl.arange(0, WIDTH)[None, :]
    wanted = real[:, None] & (inputs < INPUTS) if tl.constexpr(INPUTS) % STEP else real[:, None]
    return tl.load(first[:, None] + inputs, wanted, 0.0)


@triton.jit
def _quantized_sums(
    first: tl.tensor,
    real: tl.tensor,
    located: tl.tuple,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEPS: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Returns the rows that start at `first` times the located outputs' weights, as [rows, outputs]."""
    dtype: tl.constexpr = first.dtype.element_ty
    ROWS: tl.constexpr = first.shape[0]
    COLUMNS: tl.constexpr = located[0].shape[0]
    total = tl.zeros((COLUMNS, ROWS) if WEIGHTS_LEFT else (ROWS, COLUMNS), tl.float32)
    for before in range(0, (INPUTS + STEP - 1) // STEP, STEPS):
        for own in tl.static_range(STEPS):
            step = load_step(located, before + own, OUTPUTS, FORMAT)
            for chunk in tl.static_range(STEP // CHUNK):
                weights = unpack(step, chunk, FORMAT, dtype)
                inputs = _load_inputs(first, real, before * STEP + (own * STEP + chunk * CHUNK), INPUTS, CHUNK)
                total = tl.dot(weights, inputs.T, total) if WEIGHTS_LEFT else tl.dot(inputs, weights.T, total)
        if WEIGHTS_LEFT:
            await_matmuls()
    return ((total if WEIGHTS_LEFT else total.T) * remaining_scale(located, FORMAT, dtype)).T


@triton.jit(do_not_specialize=["count"])
def _dense(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    tail: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Multiplies one tile of rows by one block of columns. The grid is (tiles, blocks).

    The first blocks are those of `tail`, which has TAIL more outputs that are not quantized.
    """
    await_inputs()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = rows < count
    first = x + rows * INPUTS
    out += rows[:, None] * (OUTPUTS + TAIL)
    block = tl.program_id(1) - (TAIL + _TAIL_COLUMNS - 1) // _TAIL_COLUMNS
    if TAIL == 0 or block >= 0:
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        located = locate((codes, scales, output_scales), 0, columns, INPUTS, OUTPUTS, FORMAT)
        total = _quantized_sums(first, real, located, INPUTS, OUTPUTS, STEPS, WEIGHTS_LEFT, FORMAT)
        tl.store(out + columns[None, :], total, real[:, None] & (columns < OUTPUTS)[None, :])
    else:
        own = tl.program_id(1) * _TAIL_COLUMNS + tl.arange(0, _TAIL_COLUMNS)
        sums = tl.zeros((ROWS, _TAIL_COLUMNS), tl.float32)
        for at in range(0, INPUTS, STEP):
            weights = _load_inputs(tail + own * INPUTS, own < TAIL, at, INPUTS, STEP)
            sums = tl.dot(_load_inputs(first, real, at, INPUTS, STEP), weights.T, sums)
        tl.store(out + OUTPUTS + own[None, :], sums, real[:, None] & (own < TAIL)[None, :])


def matmul(x: Tensor, weights: Tiled, tail: Tensor | None = None) -> Tensor:
    """Returns `x @ weights.T`. `tail` has more outputs, which are not quantized."""
    _, outputs, inputs = weights.shape
    tail_outputs = 0 if tail is None else len(tail)
    tiling = _fitted(_dense_tiling(len(x), outputs), weights, x)
    out = x.new_empty(len(x), outputs + tail_outputs)
    blocks = cdiv(outputs, tiling.columns) + cdiv(tail_outputs, _TAIL_COLUMNS.value)
    # Launched early, programs crowd onto the multiprocessors that happen to have room, and the busiest one decides the
    # time. That cannot happen if a multiprocessor's shared memory holds no more than its even share of them.
    most_at_once = SHARED_MEMORY_BYTES // ((tiling.stages - 1) * _stage_bytes(tiling, weights, x))
    _dense[cdiv(len(x), tiling.rows), blocks](
        x,
        weights.codes,
        weights.scales,
        weights.output_scales,
        tail,
        out,
        len(x),
        inputs,
        outputs,
        tail_outputs,
        tiling.rows,
        tiling.columns,
        tiling.steps,
        tiling.weights_left,
        weights.format,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=_REGISTERS if tiling.rows <= 32 else None,
        enable_fp_fusion=False,
        **launched_early_if(most_at_once <= cdiv(blocks, MULTIPROCESSORS)),
    )
    return out


def _dense_tiling(count: int, outputs: int) -> MatmulTiling:
    """Returns the tiling that was fastest on a Hopper, by the rows and by each multiprocessor's share of the outputs.

    A narrow matrix has fewer warps than the GPU has schedulers, so its time is that of one warp's walk over the inputs.
    Longer turns of the loop shorten that, and so does the right operand, of which a warp unpacks 8 outputs instead of
    16. A wider matrix is bound by the memory, and gets fewer stages, so that LoRA's shrink has room beside it.
    """
    share = cdiv(outputs, MULTIPROCESSORS)
    is_narrow = share <= 64
    if count <= 16 and share <= 32:
        return MatmulTiling(16, 32, 4, 4, 7, weights_left=False)
    if count <= 8 and share <= 48:
        return MatmulTiling(8, 32, 4, 2, 7)
    if count <= 8:
        return MatmulTiling(8, 32, 2, 2, 6 if share <= 96 else 4) if share <= 128 else MatmulTiling(8, 32, 4, 2, 3)
    if count <= 16:
        return MatmulTiling(16, 32, 2, 2, 6 if is_narrow else 4) if share <= 128 else MatmulTiling(16, 64, 1, 4, 4)
    if count <= 32:
        return MatmulTiling(16 if share <= 32 else 32, 64, 2, 4, 4) if is_narrow else MatmulTiling(32, 64, 1, 4, 4)
    if count <= 64:
        return MatmulTiling(32, 64, 2, 4, 4) if is_narrow else MatmulTiling(64, 128, 1, 8, 4)
    # Beside the unpacked weights, 128 rows of sums do not fit in a Blackwell's tensor memory.
    return MatmulTiling(64, 64, 1, 4, 4) if is_narrow else MatmulTiling(128 if IS_HOPPER else 64, 128, 1, 8, 4)


@launched_early
@triton.jit
def _grouped(
    x: tl.tensor,
    sources: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Multiplies ROWS rows of a tile, which has PARTS of them, by one block of its expert's columns.

    The grid is (tiles * PARTS * outputs / COLUMNS,). `tiles` is a counted table of (start, end, expert), and `sources`
    has the row of `x` for each row of `out`.
    """
    await_inputs()
    blocks: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    piece = tl.program_id(0) // blocks
    tile = tiles + 1 + 3 * (piece // PARTS)
    start = tl.load(tile) + piece % PARTS * ROWS
    end = tl.load(tile + 1)
    expert = tl.load(tile + 2)
    if (piece // PARTS < tl.load(tiles)) & (start < end):
        rows = start + tl.arange(0, ROWS)
        real = rows < end
        first = x + (rows if sources is None else tl.load(sources + rows, real, 0)) * INPUTS
        columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
        inside = columns < OUTPUTS
        located = locate((codes, scales, output_scales), expert, columns, INPUTS, OUTPUTS, FORMAT)
        total = _quantized_sums(first, real, located, INPUTS, OUTPUTS, STEPS, True, FORMAT)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + columns, inside, 0.0).to(tl.float32)[None, :]
        tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], total, real[:, None] & inside[None, :])


def grouped_matmul(
    x: Tensor, sources: Tensor | None, weights: Tiled, bias: Tensor | None, tiles: Tensor, tile_rows: int
) -> Tensor:
    """Returns each tile's rows times `weights[expert].T`, plus that expert's bias."""
    experts, outputs, inputs = weights.shape
    out = x.new_empty(len(x if sources is None else sources), outputs)
    rows = next((few for few in _FEW_ROWS if 2 * len(out) <= few * experts), tile_rows)
    tiling = _fitted(_EXPERT_TILINGS[rows], weights, x)
    parts = tile_rows // tiling.rows
    _grouped[(len(tiles) // EXPERT_TILE_FIELDS * parts * cdiv(outputs, tiling.columns),)](
        x,
        sources,
        weights.codes,
        weights.scales,
        weights.output_scales,
        bias,
        out,
        tiles,
        inputs,
        outputs,
        parts,
        tiling.rows,
        tiling.columns,
        tiling.steps,
        weights.format,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=False,
    )
    return out


def _fitted(tiling: MatmulTiling, weights: Tiled, x: Tensor) -> MatmulTiling:
    """Returns the tiling with steps that divide the weights', and with no more stages than shared memory holds."""
    tiling = tiling._replace(steps=math.gcd(tiling.steps, weights.codes.shape[1]))
    return tiling._replace(stages=max(2, min(tiling.stages, SHARED_MEMORY_BYTES // _stage_bytes(tiling, weights, x))))


def _stage_bytes(tiling: MatmulTiling, weights: Tiled, x: Tensor) -> int:
    """Returns the shared memory that holds the inputs and the weights of one turn of the loop."""
    form = weights.format
    column_bytes: int = 2 * form.planes * CHUNK.value + 4 * form.scale_words * form.halves
    row_bytes: int = STEP.value * x.itemsize
    return tiling.steps * (tiling.rows * row_bytes + tiling.columns * column_bytes)
