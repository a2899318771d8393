"""The memory layout in which the kernels read quantized weights. It has the same codes and scales, in another order.

Inputs are cut into steps of four chunks of 32. For each step and output, a 16-bit word for each place in a chunk holds
the four chunks' codes. FP8 needs two planes of such words. A tensor core takes a chunk from four threads, of which
thread `t` has the places `8 * i + 2 * t` and the ones after. Each thread's eight words lie together, so it reads a step
with one load, and unpacks two weights at a time without any exchange.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.base_weight import FP8
from engine.worker.kernels.quantized import STEP, Number, Quantized
from engine.worker.kernels.triton.sizes import cdiv

CHUNK = 32
# For each chunk, these are the bits of a word that hold an e2m1 code, from its lowest bit to its sign. The first
# chunk's are where a bfloat16 needs them, and one shift takes those of the next two there. The last has what is left.
_E2M1_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
# An FP8 scale has no use for its sign, so it is held with five bits of exponent and this bias, and is never subnormal.
FP8_SCALE_BIAS = 10
_SCALE_NAMES = {FP8: "fp8", torch.uint8: "e8m0", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for."""

    number: Number
    scale: str
    scale_bytes: int
    group: int
    has_zeros: bool
    planes: int
    # A chunk has two groups if they are of 16. The scales of each half of the chunks then have words of their own.
    halves: int
    scale_words: int
    # Output scales that are all powers of two change no rounding, so they can multiply the sums and not each weight.
    scales_sums: bool


@dataclass(frozen=True)
class Tiled:
    """Quantized weights in the kernels' layout. A single matrix is a stack of one."""

    format: Format
    inputs: int
    codes: Tensor  # int16 [experts, steps, planes, outputs, CHUNK]
    # The words of a step and an output have its groups' scales, and then a byte for each of their zero points.
    scales: Tensor  # int32 [experts, steps, scale words, outputs, halves]
    output_scales: Tensor | None  # float32 [experts, outputs]

    @classmethod
    def of(cls, values: Quantized) -> "Tiled":
        stack = values if len(values.shape) == 3 else values.map(lambda each: each[None])
        experts, outputs, inputs = stack.shape
        steps = cdiv(inputs, STEP)
        assert (stack.output_scales is None) == (stack.scales.dtype != FP8)
        halves = cdiv(CHUNK, stack.step_group)
        form = Format(
            number=stack.number,
            scale=_SCALE_NAMES[stack.scales.dtype],
            scale_bytes=stack.scales.itemsize,
            group=stack.step_group,
            has_zeros=stack.zeros is not None,
            planes=2 if stack.number == "e4m3" else 1,
            halves=halves,
            scale_words=stack.scale_words // halves,
            scales_sums=_are_powers_of_two(stack.output_scales),
        )
        codes = stack.codes.new_empty(experts, steps, form.planes, outputs, CHUNK, dtype=torch.int16)
        scales = codes.new_empty(experts, steps, form.scale_words, outputs, halves, dtype=torch.int32)
        for where in () if codes.is_meta else stack.piece_places():
            piece = stack[where]
            codes.movedim(3, 1)[where] = _code_words(piece, form)
            scales.movedim(3, 1)[where] = _scale_words(piece, form)
        output_scales = None if stack.output_scales is None else stack.output_scales.contiguous()
        return cls(form, inputs, codes, scales, output_scales)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.codes.shape[3], self.inputs])

    def __getitem__(self, experts: slice) -> "Tiled":
        output_scales = None if self.output_scales is None else self.output_scales[experts]
        return replace(self, codes=self.codes[experts], scales=self.scales[experts], output_scales=output_scales)


def _are_powers_of_two(values: Tensor | None) -> bool:
    return values is not None and not values.is_meta and bool((values.frexp().mantissa == 0.5).all())


def _code_words(values: Quantized, form: Format) -> Tensor:
    """Returns int16 [experts, outputs, steps, planes, CHUNK]."""
    codes = values.unpacked_codes()
    if form.scale == "fp8":
        signs = values.scales.float().sign().repeat_interleave(values.group, 2)[..., : codes.shape[2]]
        codes = (codes ^ (signs < 0).to(torch.uint8) << 3) * (signs != 0)
    # The axes after the outputs' are the step, the chunk, the thread, its pair of places, and the place in the pair.
    codes = functional.pad(codes, (0, -codes.shape[2] % STEP)).view(*codes.shape[:2], -1, 4, 4, 4, 2).transpose(4, 5)
    chunks = codes.to(torch.int16).unbind(3)
    if form.number == "e4m3":
        planes = [chunks[0] | chunks[1] << 8, chunks[2] | chunks[3] << 8]
    elif form.number == "int4":
        planes = [chunks[0] | chunks[1] << 4 | chunks[2] << 8 | chunks[3] << 12]
    else:
        planes = [torch.zeros_like(chunks[0])]
        for chunk, places in zip(chunks, _E2M1_BITS, strict=True):
            words = [sum((code >> bit & 1) << place for bit, place in enumerate(places)) for code in range(16)]
            planes[0] |= torch.tensor(words, device=codes.device).to(torch.int16)[chunk.int()]
    return torch.stack(planes, 3).flatten(4)


def _scale_words(values: Quantized, form: Format) -> Tensor:
    """Returns int32 [experts, outputs, steps, scale words, halves]."""
    scales = values.scales
    if form.scale == "fp8":
        # float32 has the same leading bits of mantissa, under an exponent whose bias is 127.
        bits = scales.float().abs().view(torch.int32) >> 20
        scales = (bits - (127 - FP8_SCALE_BIAS << 3)).clamp(min=0).to(torch.uint8)
    inputs = values.shape[2]
    firsts = torch.arange(0, cdiv(inputs, STEP) * STEP, form.group, device=scales.device)
    groups = (firsts.clamp(max=inputs - 1) // values.group).view(-1, STEP // form.group // form.halves, form.halves).mT
    fields = [
        each[..., groups].flatten().view(torch.uint8).view(*each.shape[:2], *groups.shape[:2], -1)
        for each in (scales, values.zeros)
        if each is not None
    ]
    record = torch.cat(fields, 4)
    return functional.pad(record, (0, -record.shape[4] % 4)).view(torch.int32).mT
