"""A matrix, or a stack of experts' matrices, whose inputs are quantized in groups that each have a scale.

Every published format is a case of it, and is held with the codes and scales that its checkpoint has:

| Format    | `number` | `scales`                      | `group`              | Other fields              |
| NVFP4     | e2m1     | FP8                           | 16                   | `output_scales`           |
| MXFP4     | e2m1     | uint8 exponents               | 32                   |                           |
| INT4      | int4     | float16, bfloat16 or float32  | 16 up to a whole row | perhaps `zeros`, `order`  |
| Block FP8 | e4m3     | bfloat16 or float32           | a block's width      |                           |
| MXFP8     | e4m3     | uint8 exponents               | 32                   |                           |
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from engine.records.errors import StartupError

Number: TypeAlias = Literal["e2m1", "int4", "e4m3"]

# The low three bits of an e2m1 code index these magnitudes, and its fourth bit is the sign.
E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
EXPONENT_BIAS = 127
SYMMETRIC_ZERO = 8
# The kernels hold inputs in steps of this many, which are cut into groups of at least `LEAST_GROUP`.
STEP = 128
LEAST_GROUP = 16
# Work on a large matrix is done in pieces of about so many weights, so that its temporaries stay small.
_PIECE = 1 << 24
_MOST_UNPACKED_EXPERT_WEIGHTS = 1 << 28


@dataclass(frozen=True, eq=False)
class Quantized:
    """Weights of shape [outputs, inputs] or [experts, outputs, inputs].

    A weight is `(number - zero) * (scale * output_scale)`, computed in float32.
    """

    number: Number
    # Codes of four bits lie two to a byte, with the earlier input in the low bits.
    codes: Tensor  # uint8 [..., outputs, inputs or inputs / 2]
    # A uint8 is a biased exponent of two (E8M0). The last group of a row may be short.
    scales: Tensor  # [..., outputs, groups]
    group: int
    # These are the zero points of int4 codes, which are unsigned. Without them, the zero is `SYMMETRIC_ZERO`.
    zeros: Tensor | None = None  # uint8 [..., outputs, groups]
    # NVFP4's global scale is repeated for each output, so that linear layers with different ones can be fused.
    output_scales: Tensor | None = None  # float32 [..., outputs]
    # GPTQ's activation order: column `j` of the codes belongs to input `order[j]`. Stacks of experts have none.
    order: Tensor | None = None  # int64 [inputs]

    @classmethod
    def from_fp8_blocks(cls, values: Tensor, scales: Tensor, block: Sequence[int]) -> "Quantized":
        """Returns FP8 `values` that have a scale for each block of (outputs, inputs), which may be a row or all."""
        by_output = scales.repeat_interleave(block[0], -2)[..., : values.shape[-2], :]
        return cls("e4m3", values.view(torch.uint8), by_output, block[1])

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * self._codes_per_byte])

    @property
    def step_group(self) -> int:
        """The largest group that divides both a step and the real groups, whose scales the kernels repeat to suit."""
        return STEP if self.scales.shape[-1] == 1 else math.gcd(self.group, STEP)

    @property
    def scale_words(self) -> int:
        """How many 32-bit words hold the scales and the zero points of one output's step."""
        return math.ceil(STEP // self.step_group * (self.scales.itemsize + (self.zeros is not None)) / 4)

    @property
    def nbytes(self) -> int:
        """The memory that the weights take with the kernels' padding. It is known on the meta device too."""
        steps = math.ceil(self.shape[-1] / STEP)
        output_bytes = steps * (STEP // self._codes_per_byte + 4 * self.scale_words)
        return self.shape[:-1].numel() * (output_bytes + 4 * (self.output_scales is not None))

    def dequantized(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weights, with their inputs in the model's order."""
        if self.order is None and self.shape.numel() <= _PIECE:
            return self._values().to(dtype).contiguous()
        out = self.codes.new_empty(self.shape, dtype=dtype)
        for where in self.piece_places():
            out[where][..., slice(None) if self.order is None else self.order] = self[where]._values().to(dtype)
        return out

    def piece_places(self) -> list[tuple[slice, ...]]:
        """Returns the indices of pieces that are small enough to work on in float32."""
        if len(self.shape) == 2:
            return [(rows,) for rows in row_pieces(self.shape)]
        experts, outputs, inputs = self.shape
        return list(product(row_pieces((experts, outputs * inputs)), row_pieces((outputs, inputs))))

    def __getitem__(self, index: int | slice | tuple[slice, ...]) -> "Quantized":
        """Returns a view of some experts or outputs."""
        return self.map(lambda each: each[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Returns the weights with `change` applied to every tensor that has the axes of the experts and outputs."""
        return _combined([self], lambda tensors: change(tensors[0]))

    def take(self, ranges: Sequence[range]) -> "Quantized":
        """Returns some ranges of the first axis, joined together in memory of their own."""
        if sum(map(len, ranges)) == self.shape[0]:
            return self
        return _combined([self[each.start : each.stop] for each in ranges], torch.cat)

    def take_inputs(self, inputs: range) -> "Quantized":
        """Returns a tensor-parallel rank's share of the inputs. A group that it cuts becomes several smaller ones."""
        if len(inputs) == self.shape[-1]:
            return self
        group = math.gcd(self.group, inputs.start)
        if self.order is not None or group % LEAST_GROUP:
            why = "its inputs are reordered (act-order)" if self.order is not None else "that would cut its groups"
            raise StartupError(f"--tensor-parallel-size cannot split a quantized weight, since {why}: lower it")
        own = torch.arange(inputs.start, inputs.stop, group, device=self.codes.device) // self.group
        codes = self.codes[..., inputs.start // self._codes_per_byte : inputs.stop // self._codes_per_byte].clone()
        zeros = None if self.zeros is None else self.zeros[..., own]
        return replace(self, codes=codes, scales=self.scales[..., own], zeros=zeros, group=group)

    def is_like(self, other: "Quantized") -> bool:
        """Returns whether the two have the same format, so that they can be fused or stacked."""
        if self._format != other._format:
            return False
        return self.order is None or other.order is None or self.order.is_meta or torch.equal(self.order, other.order)

    def unpacked_codes(self) -> Tensor:
        """Returns a uint8 code for each weight."""
        return self.codes if self.number == "e4m3" else torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2)

    @property
    def _codes_per_byte(self) -> int:
        return 1 if self.number == "e4m3" else 2

    @property
    def _format(self) -> tuple[object, ...]:
        absent = self.zeros is None, self.output_scales is None, self.order is None
        return self.number, self.group, self.scales.dtype, absent

    def _values(self) -> Tensor:
        numbers = _numbers_of_bytes(self.number, self.zeros is None, self.codes.device)
        values = numbers.index_select(0, self.codes.flatten().int()).view(torch.float32).view(self.shape)
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:
            scales = (scales - EXPONENT_BIAS).exp2()
        if self.output_scales is not None:
            scales = scales * self.output_scales[..., None]
        if short := -self.shape[-1] % self.group:
            values = functional.pad(values, (0, short))
        by_group = values.view(*scales.shape, self.group)
        if self.zeros is not None:
            by_group -= self.zeros[..., None].float()
        by_group *= scales[..., None]
        return values[..., : self.shape[-1]]


def packed_codes(codes: Tensor) -> Tensor:
    """Returns codes of four bits, which are given one for each input, as `Quantized` holds them."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def fuse(parts: Sequence[Quantized]) -> Quantized:
    """Joins the outputs of matrices, or of stacks, that are alike."""
    return parts[0] if len(parts) == 1 else _combined(parts, lambda each: torch.cat(each, len(parts[0].shape) - 2))


def stack(experts: Sequence[Quantized]) -> Quantized:
    """Stacks matrices that are alike."""
    return _combined(experts, torch.stack)


def scratch_shape(shape: torch.Size) -> torch.Size:
    """Returns how much of a weight a GPU unpacks at a time: a whole matrix, or an even share of a stack's experts."""
    if len(shape) == 2:
        return shape
    turns = math.ceil(shape[0] / max(1, _MOST_UNPACKED_EXPERT_WEIGHTS // shape[1:].numel()))
    return torch.Size([math.ceil(shape[0] / turns), *shape[1:]])


def row_pieces(shape: Sequence[int]) -> list[slice]:
    """Cuts the rows of a matrix into pieces that are small enough to work on in float32."""
    rows = max(1, _PIECE // shape[1])
    return [slice(start, start + rows) for start in range(0, shape[0], rows)]


@cache
def _numbers_of_bytes(number: Number, is_symmetric: bool, where: torch.device) -> Tensor:
    """Returns the number of each byte in float32. Two numbers come as one int64, so that one look-up finds both."""
    codes = torch.arange(256, device=where)
    if number == "e4m3":
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=where)
    numbers = torch.cat([magnitudes, -magnitudes]) if number == "e2m1" else codes[:16] - SYMMETRIC_ZERO * is_symmetric
    return torch.stack([numbers[codes & 15], numbers[codes >> 4]], 1).float().view(torch.int64).flatten()


def _combined(parts: Sequence[Quantized], combine: Callable[[list[Tensor]], Tensor]) -> Quantized:
    first = parts[0]
    assert all(map(first.is_like, parts[1:]))

    def optional(name: str) -> Tensor | None:
        return None if getattr(first, name) is None else combine([getattr(part, name) for part in parts])

    return replace(
        first,
        codes=combine([part.codes for part in parts]),
        scales=combine([part.scales for part in parts]),
        zeros=optional("zeros"),
        output_scales=optional("output_scales"),
    )
