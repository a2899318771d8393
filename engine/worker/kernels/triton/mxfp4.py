"""Matmuls with experts in MXFP4. A forward pass of any size reads the 4-bit codes themselves."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.expert_weights import (
    MOST_EXPONENT,
    MXFP4_GROUP,
    SIGN_SHIFTS,
    SIZE_SHIFTS,
    STEP_GROUPS,
    Mxfp4Experts,
)
from engine.worker.kernels.triton.launch import await_inputs, await_matmuls, launched_early
from engine.worker.kernels.triton.matmul import EXPERT_TILE_FIELDS
from engine.worker.kernels.triton.sizes import cdiv

GROUP = tl.constexpr(MXFP4_GROUP)
STEP = tl.constexpr(STEP_GROUPS * MXFP4_GROUP)
# In a bfloat16's sign and lowest bits of exponent, a code is its number times 2^-126. One factor could undo that only
# for small weights, so they are left too small by HEADROOM, which is made up for at the end.
HEADROOM = tl.constexpr(2.0**MOST_EXPONENT)
RAISED = tl.constexpr(126 - MOST_EXPONENT)
_SHIFTS = tl.constexpr(tuple(zip(SIZE_SHIFTS, SIGN_SHIFTS, strict=True)))

# Each of these tile heights is used if it is at least twice an expert's even share of the rows.
_FEW_ROWS = (16, 32)
# The key is the number of rows in a tile.
_BLOCKS = {
    16: {"COLUMNS": 128, "num_warps": 4, "num_stages": 4},
    32: {"COLUMNS": 128, "num_warps": 4, "num_stages": 4},
    64: {"COLUMNS": 128, "num_warps": 8, "num_stages": 3},
    128: {"COLUMNS": 256, "num_warps": 16, "num_stages": 3},
}
_UNPACKED_COLUMNS = 64


@triton.jit
def _find_step(codes: tl.tensor, exponents: tl.tensor, offsets: tl.tensor) -> tuple:
    """Returns pointers to the codes and the exponents at `offsets`, which count through experts, steps and outputs."""
    return codes + offsets[:, None] * GROUP + tl.arange(0, GROUP)[None, :], exponents + offsets


@triton.constexpr_function
def _unpack_two(size_shift: int, sign_shift: int) -> str:
    """Returns PTX that unpacks two weights at once, where Triton would take one. `lop3` takes the signs from `sign`."""
    return f"""{{
        .reg .b32 size, sign;
        {"shl" if size_shift >= 0 else "shr"}.b32 size, $1, {abs(size_shift)};
        shl.b32 sign, $1, {sign_shift};
        {"" if size_shift == sign_shift else "lop3.b32 size, size, sign, 0x80008000, 0xD8;"}
        and.b32 size, size, 0x81C081C0;
        mov.b32 sign, 0x80008000;
        fma.rn.bf16x2 $0, size, $2, sign;
    }}"""


@triton.jit
def _unpack_group(step: tl.tuple, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Returns one group's weights, as [outputs, GROUP] and too small by HEADROOM."""
    words, exponents = step
    size_shift: tl.constexpr = _SHIFTS[INDEX][0]
    sign_shift: tl.constexpr = _SHIFTS[INDEX][1]
    scales = ((exponents >> 8 * INDEX & 255) + RAISED)[:, None]
    if dtype == tl.bfloat16:
        code: tl.constexpr = _unpack_two(size_shift, sign_shift)
        # This repeats the scale as two bfloat16s.
        twice = scales * 0x800080
        values = tl.inline_asm_elementwise(code, "=r,r,r,r", [words, twice], tl.bfloat16, True, 2)
    # This branch does the same in float32.
    else:
        bits = words.to(tl.int32) << 16 + size_shift & 0x1C00000 | words.to(tl.int32) >> 15 - sign_shift << 31
        values = bits.to(dtype, bitcast=True) * (scales << 23).to(dtype, bitcast=True)
    return values


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _unpack_step(step: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return _side_by_side(
        _side_by_side(_unpack_group(step, 0, dtype), _unpack_group(step, 1, dtype)),
        _side_by_side(_unpack_group(step, 2, dtype), _unpack_group(step, 3, dtype)),
    )


@launched_early
@triton.jit
def _matmul(
    x: tl.tensor,
    sources: tl.tensor,
    codes: tl.tensor,
    exponents: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEPS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies ROWS rows of a tile, which has PARTS of them, by one block of its expert's columns.

    The grid is (tiles * outputs / COLUMNS * PARTS,), and `tiles` and `sources` are as in `matmul`. The kernel computes
    the transpose, because only the left operand can go from registers, where it is unpacked, to the tensor cores.
    """
    await_inputs()
    blocks: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    block = tl.program_id(0) % blocks
    piece = tl.program_id(0) // blocks
    index = piece // PARTS
    part = piece % PARTS
    tile = tiles + 1 + 3 * index
    start = tl.load(tile) + part * ROWS
    end = tl.load(tile + 1)
    expert = tl.load(tile + 2)
    if (index < tl.load(tiles)) & (start < end):
        rows = start + tl.arange(0, ROWS)
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        steps = tl.arange(0, STEP)
        real = rows < end
        readable = tl.minimum(columns, OUTPUTS - 1)
        inputs = x + (rows if sources is None else tl.load(sources + rows, real, 0))[None, :] * INPUTS + steps[:, None]
        words, scales = _find_step(codes, exponents, expert * STEPS * OUTPUTS + readable)
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for at in range(0, INPUTS, STEP):
            step = tl.load(words), tl.load(scales)
            right = tl.load(inputs, real[None, :] & (steps[:, None] < INPUTS - at), 0.0)
            total = tl.dot(_unpack_step(step, right.dtype), right, total)
            await_matmuls()
            inputs = inputs + STEP
            words = words + OUTPUTS * GROUP
            scales = scales + OUTPUTS
        total *= HEADROOM
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + readable).to(tl.float32)[:, None]
        tl.store(out + rows[None, :] * OUTPUTS + columns[:, None], total, real[None, :] & (columns < OUTPUTS)[:, None])


def grouped_matmul(x: Tensor, sources: Tensor | None, weights: Mxfp4Experts, tiles: Tensor, tile_rows: int) -> Tensor:
    """Returns what `matmul.grouped_matmul` does, for weights in MXFP4 and with their bias."""
    experts, outputs, inputs = weights.shape
    out = x.new_empty(len(x if sources is None else sources), outputs)
    rows = next((few for few in _FEW_ROWS if 2 * len(out) <= few * experts), tile_rows)
    parts = tile_rows // rows
    blocks = _BLOCKS[rows]
    _matmul[(len(tiles) // EXPERT_TILE_FIELDS * cdiv(outputs, blocks["COLUMNS"]) * parts,)](
        x,
        sources,
        weights.codes,
        _exponent_words(weights),
        weights.bias,
        out,
        tiles,
        inputs,
        outputs,
        weights.codes.shape[1],
        parts,
        rows,
        **blocks,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _unpack(
    codes: tl.tensor,
    exponents: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the dequantized weights to `out`. The grid is (steps, outputs / COLUMNS, experts)."""
    at = tl.program_id(0)
    expert = tl.program_id(2).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = (expert * tl.num_programs(0) + at) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
    words, scales = _find_step(codes, exponents, offsets)
    values = _unpack_step((tl.load(words), tl.load(scales)), out.dtype.element_ty).to(tl.float32) * HEADROOM
    within = (at * STEP + tl.arange(0, STEP))[None, :]
    inside = (columns < OUTPUTS)[:, None] & (within < INPUTS)
    tl.store(out + (expert * OUTPUTS + columns[:, None]) * INPUTS + within, values, inside)


def unpacked(weights: Mxfp4Experts, dtype: torch.dtype) -> Tensor:
    """Returns the dequantized weights for a backward pass, whose sums run across the groups."""
    experts, outputs, inputs = weights.shape
    out = weights.codes.new_empty(weights.shape, dtype=dtype)
    _unpack[weights.codes.shape[1], cdiv(outputs, _UNPACKED_COLUMNS), experts](
        weights.codes,
        _exponent_words(weights),
        out,
        inputs,
        outputs,
        _UNPACKED_COLUMNS,
    )
    return out


def _exponent_words(weights: Mxfp4Experts) -> Tensor:
    """Returns the four exponents of each step and output as one int32."""
    return weights.exponents.view(torch.int32)
