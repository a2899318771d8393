"""Products with experts in MXFP4. A forward pass reads the 4 bits themselves, whatever its size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.expert_weights import MOST_EXPONENT, MXFP4_GROUP, STEP_GROUPS, Mxfp4Experts
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.sizes import cdiv

GROUP = tl.constexpr(MXFP4_GROUP)
GROUPS = tl.constexpr(STEP_GROUPS)
# In a bfloat16's sign and lowest bits of exponent, a code is its number times 2^-126. One factor could undo that only
# for small weights, so they are left too small by HEADROOM, which is made up for at the end.
HEADROOM = tl.constexpr(2.0**MOST_EXPONENT)
RAISED = tl.constexpr(126 - MOST_EXPONENT)

_COLUMNS = 128
_FEW_ROWS = 32
_LAUNCH = {
    _FEW_ROWS: {"num_warps": 4, "num_stages": 3},
    64: {"num_warps": 4, "num_stages": 3},
    128: {"num_warps": 8, "num_stages": 3},
}


@triton.jit
def _read_step(codes: tl.tensor, exponents: tl.tensor, cells: tl.tensor) -> tuple:
    """As 32-bit words. `cells` count through experts, steps and outputs."""
    words = tl.load(codes + cells[:, None] * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :])
    return words.to(tl.uint32, bitcast=True), tl.load(exponents + cells)


@triton.jit
def _from_bfloat16_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint32) << 16 if dtype == tl.float32 else bits.to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def _unpack_group(step: tl.tuple, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[outputs, GROUP], too small by HEADROOM. Each operation on a word serves two weights."""
    words, exponents = step
    own = words >> 4 * INDEX
    pairs = (own & 0x70007) << 6 | (own & 0x80008) << 12
    numbers = _from_bfloat16_bits(tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)), dtype)
    return numbers * _from_bfloat16_bits((exponents >> 8 * INDEX & 255) + RAISED << 7, dtype)[:, None]


@launched_early
@triton.jit
def _product(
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: (tiles * outputs / COLUMNS,). `tiles` and `sources` are as in `matmul`.

    It computes the transpose: only the left operand can go from registers, where it is unpacked, to the tensor cores.
    """
    await_inputs()
    blocks: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    index, columns = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    if index < tl.load(tiles):
        tile, readable = tiles + 1 + 3 * index, tl.minimum(columns, OUTPUTS - 1)
        end, expert = tl.load(tile + 1), tl.load(tile + 2)
        for start in range(tl.load(tile), end, ROWS):
            rows = start + tl.arange(0, ROWS)
            real = rows < end
            inputs = x + (rows if sources is None else tl.load(sources + rows, real, 0))[None, :] * INPUTS
            total = tl.zeros((COLUMNS, ROWS), tl.float32)
            for at in range(STEPS):
                step = _read_step(codes, exponents, (expert * STEPS + at) * OUTPUTS + readable)
                for group in tl.static_range(GROUPS):
                    within = (tl.arange(0, GROUP) + (at * GROUPS + group) * GROUP)[:, None]
                    right = tl.load(inputs + within, real[None, :] & (within < INPUTS), 0.0)
                    total = tl.dot(_unpack_group(step, group, right.dtype), right, total)
            total *= HEADROOM
            if bias is not None:
                total += tl.load(bias + expert * OUTPUTS + readable).to(tl.float32)[:, None]
            tl.store(
                out + rows[None, :] * OUTPUTS + columns[:, None], total, real[None, :] & (columns < OUTPUTS)[:, None]
            )


def grouped_product(x: Tensor, sources: Tensor | None, weights: Mxfp4Experts, tiles: Tensor, tile_rows: int) -> Tensor:
    """`grouped_matmul`, with the bias."""
    experts, outputs, inputs = weights.shape
    out = x.new_empty(len(x if sources is None else sources), outputs)
    rows = _FEW_ROWS if 2 * len(out) <= _FEW_ROWS * experts else tile_rows
    _product[(len(tiles) // 3 * cdiv(outputs, _COLUMNS),)](
        *(x, sources, *_words(weights), weights.bias, out, tiles),
        *(inputs, outputs, weights.codes.shape[1], rows, _COLUMNS),
        **_LAUNCH[rows],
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
    """Grid: (steps, outputs / COLUMNS, experts)."""
    at, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    step = _read_step(codes, exponents, (expert * tl.num_programs(0) + at) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1))
    for group in tl.static_range(GROUPS):
        within = (tl.arange(0, GROUP) + (at * GROUPS + group) * GROUP)[None, :]
        values = _unpack_group(step, group, out.dtype.element_ty).to(tl.float32) * HEADROOM
        inside = (columns < OUTPUTS)[:, None] & (within < INPUTS)
        tl.store(out + (expert * OUTPUTS + columns[:, None]) * INPUTS + within, values, inside)


def unpacked(weights: Mxfp4Experts, dtype: torch.dtype) -> Tensor:
    """For a backward pass, whose sums run across the groups."""
    (experts, outputs, inputs), out = weights.shape, weights.codes.new_empty(weights.shape, dtype=dtype)
    _unpack[weights.codes.shape[1], cdiv(outputs, _COLUMNS), experts](*_words(weights), out, inputs, outputs, _COLUMNS)
    return out


def _words(weights: Mxfp4Experts) -> tuple[Tensor, Tensor]:
    return weights.codes.view(torch.int32), weights.exponents.view(torch.int32)
