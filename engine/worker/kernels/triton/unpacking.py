"""Unpacks `Tiled` weights in registers. All kernels do it with this code, so they multiply by the same values.

In bfloat16 it works on two weights at once, in PTX that needs no instruction newer than Ampere's. A scale that
bfloat16 cannot hold is split into a high and a low part, so that a weight is rounded only at the end. NVFP4 needs
no low part if its output scales are powers of two: a code times an FP8 scale is exact, and the sums are scaled last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels import quantized
from engine.worker.kernels.triton import tiled
from engine.worker.kernels.triton.sizes import cdiv
from engine.worker.kernels.triton.tiled import Format, Tiled

STEP = tl.constexpr(quantized.STEP)
CHUNK = tl.constexpr(tiled.CHUNK)
_SYMMETRIC_ZERO = tl.constexpr(quantized.SYMMETRIC_ZERO)
_FP8_SCALE_BIAS = tl.constexpr(tiled.FP8_SCALE_BIAS)
# A float code that is moved into a bfloat16's lowest bits of exponent is too small by two to this power.
_SHORTFALLS = {"e2m1": 126, "e4m3": 120, "int4": 0}
# A scale could make up for all of that only if it were small, so weights are left too small by this power of two.
_HEADROOM_BITS = 32
_UNPACKED_COLUMNS = 64

# This PTX takes two of the four FP8 scales in a word, and multiplies them by the output's scale. $0 and $1 are the high
# parts of the products, and $2 and $3 the low parts. With the top bit of its exponent set, a scale is 2^11 too large.
_TWO_FP8_SCALES = tl.constexpr("""{
    .reg .b32 scale, high, low, factor, negated;
    lop3.b32 scale, $4, 0x0FF00FF0, 0x40004000, 0xEA;
    mov.b32 factor, {$5, $5};
    mov.b32 low, 0x80008000;
    fma.rn.bf16x2 high, scale, factor, low;
    neg.bf16x2 negated, high;
    fma.rn.bf16x2 low, scale, factor, negated;
    mov.b32 factor, {$6, $6};
    fma.rn.bf16x2 low, scale, factor, low;
    mov.b32 {$0, $1}, high;
    mov.b32 {$2, $3}, low;
}""")
# This PTX takes two scales alone. With the top three bits of its exponent set, a scale is 2^107 too large.
_TWO_BARE_SCALES = tl.constexpr("""{
    .reg .b32 scale;
    lop3.b32 scale, $2, 0x0FF00FF0, 0x70007000, 0xEA;
    mov.b32 {$0, $1}, scale;
}""")
_BARE_SCALE_EXCESS = tl.constexpr(2.0**107)
# The last chunk's e2m1 code lies in these bits of its word's high byte. Multiplying them by this factor makes three
# copies that do not overlap, and which between them put each bit where a bfloat16 needs it.
_SCATTERED_BITS = tl.constexpr(0b1101100)
_GATHERING_FACTOR = tl.constexpr(1 + 2**5 + 2**10)


@triton.constexpr_function
def _headroom(form: Format, dtype: tl.dtype) -> float:
    return 2.0**_HEADROOM_BITS if dtype == tl.bfloat16 and form.number != "int4" else 1.0


@triton.jit
def remaining_scale(located: tl.tuple, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Returns the power of two by which `unpack` leaves its weights too small, as a number or as [outputs, 1]."""
    if FORMAT.scales_sums and dtype == tl.bfloat16:
        scale = located[2] * (_shortfall(FORMAT) / _BARE_SCALE_EXCESS)
    else:
        scale = _headroom(FORMAT, dtype)
    return scale


@triton.constexpr_function
def _shortfall(form: Format) -> float:
    return 2.0 ** _SHORTFALLS[form.number]


@triton.constexpr_function
def _shifts(form: Format, chunk: int) -> tuple[int, int, int]:
    """Returns how far left a chunk's magnitudes and signs move into a bfloat16, and which bits they then fill."""
    if form.number == "e2m1":
        # `_GATHERING_FACTOR` has already moved the last chunk's bits.
        shift = (0, 3, 6, 0)[chunk]
        return shift, shift, 0x81C0
    return (-4, 0, 0x87F0) if chunk % 2 else (4, 8, 0x87F0)


@triton.constexpr_function
def _unpack_two(form: Format, chunk: int) -> str:
    """Returns PTX that unpacks two weights. $1 has their words, $2 and $3 their scales' parts, and $4 -(128 + zero)."""
    if form.number == "int4":
        # In the low bits of the bfloat16 128, a code is added to it.
        numbers = f"""
            shr.b32 number, $1, {4 * chunk};
            lop3.b32 number, number, 0x000F000F, 0x43004300, 0xEA;
            mov.b32 term, 0x3F803F80;
            fma.rn.bf16x2 number, number, term, $4;"""
    else:
        magnitude_shift, sign_shift, mask = _shifts(form, chunk)
        if form.number == "e2m1" and chunk == 3:
            numbers = f"""
                shr.b32 number, $1, 8;
                and.b32 number, number, {_SCATTERED_BITS.value * 0x10001:#x};
                mul.lo.u32 number, number, {_GATHERING_FACTOR.value};"""
        else:
            numbers = f"""
                {"shl" if magnitude_shift >= 0 else "shr"}.b32 number, $1, {abs(magnitude_shift)};
                shl.b32 term, $1, {sign_shift};
                {"" if magnitude_shift == sign_shift else "lop3.b32 number, number, term, 0x80008000, 0xD8;"}"""
        numbers += f"and.b32 number, number, {mask * 0x10001:#x};"
    has_low_part = form.scale not in ("bf16", "e8m0") and not form.scales_sums
    return f"""{{
        .reg .b32 number, term;
        {numbers}
        mov.b32 term, 0x80008000;
        {"fma.rn.bf16x2 term, number, $3, term;" if has_low_part else ""}
        fma.rn.bf16x2 $0, number, $2, term;
    }}"""


@triton.jit
def _field(words: tl.tuple, BYTE: tl.constexpr) -> tl.tensor:
    """Returns a word whose low bits are the field that starts at this byte."""
    return words[BYTE // 4] >> BYTE % 4 * 8


@triton.jit
def _scale(words: tl.tuple, output_scales: tl.tensor, GROUP: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns a group's whole scale in float32."""
    bits = _field(words, GROUP * FORMAT.scale_bytes)
    if FORMAT.scale == "fp16":
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        if FORMAT.scale == "fp8":
            bits = ((bits & 255) << 20) + (127 - _FP8_SCALE_BIAS << 23)
        elif FORMAT.scale == "e8m0":
            bits = (bits & 255) << 23
        elif FORMAT.scale == "bf16":
            bits = bits << 16
        scale = bits.to(tl.float32, bitcast=True)
    return scale * output_scales


@triton.jit
def _zero(words: tl.tuple, GROUP: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.has_zeros:
        zero = _field(words, STEP // FORMAT.group // FORMAT.halves * FORMAT.scale_bytes + GROUP) & 255
    else:
        zero = tl.full(words[0].shape, _SYMMETRIC_ZERO, tl.int32)
    return zero


@triton.jit
def _split(value: tl.tensor) -> tuple:
    high = value.to(tl.bfloat16)
    return high, (value - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _scale_parts(words: tl.tuple, output_scales: tl.tensor, GROUP: tl.constexpr, FORMAT: tl.constexpr) -> tuple:
    """Returns the high and the low part of the factor that takes a group's codes to its weights."""
    raised: tl.constexpr = _shortfall(FORMAT) / _headroom(FORMAT, tl.bfloat16)
    if FORMAT.scale == "fp8":
        word = words[GROUP // 4] >> 4 if GROUP % 2 else words[GROUP // 4] << 4
        if FORMAT.scales_sums:
            scales = tl.inline_asm_elementwise(_TWO_BARE_SCALES, "=h,=h,r", [word], (tl.bfloat16, tl.bfloat16), True, 1)
            high = scales[GROUP // 2 % 2]
            low = high
        else:
            by_high, by_low = _split(output_scales * (raised / 2**11))
            types: tl.constexpr = (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16)
            operands = [word, by_high, by_low]
            parts = tl.inline_asm_elementwise(_TWO_FP8_SCALES, "=h,=h,=h,=h,r,h,h", operands, types, True, 1)
            high = parts[GROUP // 2 % 2]
            low = parts[2 + GROUP // 2 % 2]
    elif FORMAT.scale == "bf16" and FORMAT.number == "int4":
        high = _field(words, 2 * GROUP).to(tl.int16).to(tl.bfloat16, bitcast=True)
        low = high
    elif FORMAT.scale == "e8m0":
        bits = (_scale(words, raised, GROUP, FORMAT)).to(tl.int32, bitcast=True)
        high = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
        low = high
    else:
        high, low = _split(_scale(words, output_scales, GROUP, FORMAT) * raised)
    return high, low


@triton.jit
def _by_place(by_half: tl.tensor) -> tl.tensor:
    """Repeats [outputs, halves] for each place in a chunk."""
    outputs: tl.constexpr = by_half.shape[0]
    halves: tl.constexpr = by_half.shape[1]
    return by_half[:, :, None].broadcast_to(outputs, halves, CHUNK // halves).reshape(outputs, CHUNK)


@triton.jit
def locate(
    weights: tl.tuple,
    expert: tl.tensor,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple:
    """Returns pointers to the codes and the scales of some outputs' first step, and those outputs' own scales."""
    codes, scales, output_scales = weights
    if tl.constexpr(OUTPUTS) % columns.shape[0]:
        columns = tl.minimum(columns, OUTPUTS - 1)
    columns = columns[:, None]
    before = expert * ((INPUTS + STEP - 1) // STEP) * OUTPUTS
    codes += before * FORMAT.planes * CHUNK + (columns * CHUNK + tl.arange(0, CHUNK))
    scales += (before * FORMAT.scale_words + columns) * FORMAT.halves + tl.arange(0, FORMAT.halves)
    return codes, scales, 1.0 if output_scales is None else tl.load(output_scales + expert * OUTPUTS + columns)


@triton.jit
def load_step(located: tl.tuple, step: tl.tensor, OUTPUTS: tl.constexpr, FORMAT: tl.constexpr) -> tuple:
    """Returns the planes of codes, the words of scales and the outputs' scales, for `unpack`."""
    codes, scales, output_scales = located
    COLUMNS: tl.constexpr = codes.shape[0]
    planes: tl.tuple = ()
    for plane in tl.static_range(tl.constexpr(FORMAT.planes)):
        by_thread = tl.load(codes + (step * FORMAT.planes + plane) * (OUTPUTS * CHUNK))
        planes += (by_thread.reshape(COLUMNS, 4, 4, 2).permute(0, 2, 1, 3).reshape(COLUMNS, CHUNK),)
    words: tl.tuple = ()
    for word in tl.static_range(tl.constexpr(FORMAT.scale_words)):
        words += (tl.load(scales + (step * FORMAT.scale_words + word) * (OUTPUTS * FORMAT.halves)),)
    return planes, words, output_scales


@triton.jit
def unpack(step: tl.tuple, INDEX: tl.constexpr, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Returns one chunk of a step's weights, as [outputs, CHUNK] and too small by `remaining_scale`.

    Chunks are best multiplied one by one. After a `tl.join`, Triton deals the inputs to the threads in another order.
    """
    planes, words, output_scales = step
    GROUP: tl.constexpr = CHUNK * INDEX // (FORMAT.group * FORMAT.halves)
    codes = planes[INDEX * FORMAT.planes // 4]
    zero = _zero(words, GROUP, FORMAT)
    if dtype == tl.bfloat16:
        high, low = _scale_parts(words, output_scales, GROUP, FORMAT)
        operands = [codes, _by_place(high), _by_place(low), _by_place((zero | 0xC300).to(tl.int16))]
        weights = tl.inline_asm_elementwise(_unpack_two(FORMAT, INDEX), "=r,r,r,r,r", operands, tl.bfloat16, True, 2)
    else:
        wide = codes.to(tl.int32)
        if FORMAT.number == "int4":
            numbers = ((wide >> 4 * INDEX & 15) - _by_place(zero)).to(tl.float32)
        else:
            if FORMAT.number == "e2m1" and INDEX == 3:
                wide = (wide >> 8 & _SCATTERED_BITS) * _GATHERING_FACTOR
            shifts: tl.constexpr = _shifts(FORMAT, INDEX)
            bits = wide << 16 + shifts[0] & (shifts[2] & 0x7FFF) << 16 | wide >> 15 - shifts[1] << 31
            numbers = bits.to(tl.float32, bitcast=True) * _shortfall(FORMAT)
        weights = (numbers * _by_place(_scale(words, output_scales, GROUP, FORMAT))).to(dtype)
    return weights


@triton.jit
def _write_unpacked(
    codes: tl.tensor,
    scales: tl.tensor,
    output_scales: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Writes one step of some outputs. The grid is (steps, outputs / COLUMNS, experts)."""
    dtype: tl.constexpr = out.dtype.element_ty
    expert = tl.program_id(2).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    located = locate((codes, scales, output_scales), expert, columns, INPUTS, OUTPUTS, FORMAT)
    step = load_step(located, tl.program_id(0), OUTPUTS, FORMAT)
    for chunk in tl.static_range(STEP // CHUNK):
        inputs = (tl.program_id(0) * STEP + chunk * CHUNK + tl.arange(0, CHUNK))[None, :]
        values = unpack(step, chunk, FORMAT, dtype) * remaining_scale(located, FORMAT, dtype)
        inside = (columns < OUTPUTS)[:, None] & (inputs < INPUTS)
        tl.store(out + (expert * OUTPUTS + columns[:, None]) * INPUTS + inputs, values, inside)


def unpack_into(out: Tensor, weights: Tiled) -> Tensor:
    """Writes the weights to the start of `out`, which is flat, and returns them as [experts, outputs, inputs]."""
    experts, outputs, inputs = weights.shape
    _write_unpacked[weights.codes.shape[1], cdiv(outputs, _UNPACKED_COLUMNS), experts](
        weights.codes,
        weights.scales,
        weights.output_scales,
        out,
        inputs,
        outputs,
        _UNPACKED_COLUMNS,
        weights.format,
        enable_fp_fusion=False,
    )
    return out[: weights.shape.numel()].view(weights.shape)


def unpacked(weights: Tiled, dtype: torch.dtype) -> Tensor:
    """Returns the weights in memory of their own."""
    return unpack_into(weights.codes.new_empty(weights.shape.numel(), dtype=dtype), weights)
