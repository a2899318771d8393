"""Turns the tensors in which each library stores a quantized matrix into a `Quantized`, with the same codes and scales.

| Stored by          | Codes                                 | Beside them                                            |
| FP8, any library   | `weight`                              | `weight_scale_inv` or `weight_scale`, both multipliers |
| gpt-oss            | `_blocks`                             | `_scales`                                              |
| ModelOpt           | `weight`, as uint8                    | `weight_scale`, and the multiplier `weight_scale_2`    |
| compressed-tensors | `weight_packed`, as uint8             | `weight_scale`, and the divisor `weight_global_scale`  |
| compressed-tensors | `weight_packed`, as int32             | `weight_scale`, `weight_zero_point`, `weight_g_idx`    |
| Inkling 2          | `w13_weight` and `w2_weight`          | `_scale`, `_amax` and `_outer_scale_denominator`       |
| GPTQ               | `qweight`, packed along the inputs    | `scales`, `qzeros`, `g_idx`                            |
| AWQ                | `qweight`, packed along the outputs   | `scales`, `qzeros`                                     |

A matrix's format is told by these names and types, so a checkpoint may mix formats in any way.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.base_model.quantization import Quantization
from engine.records.errors import StartupError
from engine.worker.kernels.quantized import Quantized, packed_codes

# These are the types of unquantized weights, as safetensors spells them.
PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
# These are Inkling's names for its stacks of experts, with transformers'. Its rows of gate and up alternate.
INKLING_STACKS = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}

# The names of a matrix's tensors, by their role. `{weight}` is its name in an unquantized checkpoint. `{module}` is
# that name without `.weight`, which stacked experts do not have.
_SPELLINGS = {
    "codes": ("{weight}", "{weight}_packed", "{weight}_blocks", "{module}.qweight"),
    "scales": (
        "{weight}_scale_inv",
        "{weight}_scale",
        "{weight}_scales",
        "{weight}_weight_scale",
        "{module}.scales",
        "{module}.scale",
        "{module}.qscale_weight",
    ),
    "multiplier": ("{weight}_scale_2", "{weight}_weight_scale_2", "{weight}_amax"),
    "divisor": ("{weight}_global_scale", "{weight}_outer_scale_denominator"),
    "zeros": ("{weight}_zero_point", "{module}.qzeros"),
    "groups": ("{weight}_g_idx", "{module}.g_idx"),
    "shape": ("{weight}_shape",),
}
# AWQ's word holds eight outputs, and these are the places of the first to the last of them.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_NIBBLE = 0x11111111
_META = torch.device("meta")


@dataclass(frozen=True)
class StoredMatrix:
    """A quantized matrix, or a stack of them, in a checkpoint's files. Its values are read only on demand."""

    # This is the name that it would have unquantized.
    name: str
    # These are the names of its tensors, by their role.
    parts: Mapping[str, str]
    # These are safetensors' slices of all the checkpoint's tensors.
    slices: Mapping[str, Any]
    quantization: Quantization

    @cached_property
    def shape(self) -> torch.Size:
        """The shape that it would have unquantized."""
        *outer, rows, columns = self._shape("codes")
        if self._is_blocks:
            return torch.Size([*outer[:-1], 2 * rows * columns, outer[-1]])
        if self.parts["codes"].endswith(".qweight"):
            return torch.Size([8 * columns, rows] if self.quantization.method == "awq" else [columns, 8 * rows])
        codes_per_element = {"I32": 8, "U8": 2}.get(self._dtype("codes"), 1)
        if self.has_inputs_first:
            return torch.Size([*outer, codes_per_element * rows, columns])
        return torch.Size([*outer, rows, codes_per_element * columns])

    @property
    def has_inputs_first(self) -> bool | None:
        """Whether a stack is [experts, inputs, outputs]. It is None in FP8, whose tensors do not tell."""
        if self._dtype("codes") == "F8_E4M3":
            return None
        codes, scales = self._shape("codes"), self._shape("scales")
        return self._is_blocks or (len(codes) == len(scales) == 3 and codes[1] != scales[1])

    @cached_property
    def layout(self) -> tuple[object, ...]:
        """A key that is equal for matrices of one format and shape."""
        parts = tuple((role, self._dtype(role), *self._shape(role)) for role in self.parts)
        groups = self._groups
        group_sizes = None if groups is None else groups.sort().values.numpy().tobytes()
        return self._is_blocks, self._is_reordered, hash(group_sizes), *parts

    def read(self, where: torch.device, has_inputs_first: bool = False) -> Quantized:
        """Returns it as [..., outputs, inputs]. `has_inputs_first` counts only if the tensors do not tell."""
        tensors = {role: self._tensor(role, where) for role in self.parts.keys() - {"groups", "shape"}}
        try:
            if self._dtype("codes") == "F8_E4M3":
                matrix = self._fp8(tensors, has_inputs_first)
            elif self._dtype("codes") == "U8":
                matrix = self._fp4(tensors)
            else:
                matrix = self._int4(tensors, where)
            by_group = (*matrix.shape[:-1], math.ceil(matrix.shape[-1] / matrix.group))
            if any(each is not None and each.shape != by_group for each in (matrix.scales, matrix.zeros)):
                raise ValueError("its scales or zero points do not fit its codes")
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError, LookupError, ZeroDivisionError) as error:
            found = ", ".join(f"{name} {self._dtype(role)} {self._shape(role)}" for role, name in self.parts.items())
            raise StartupError(f"{self.name} is not stored as its config says: {error} ({found})") from None
        return matrix.map(Tensor.contiguous)

    def dequantized(self, where: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns the tensor that an unquantized checkpoint would have."""
        if where == _META:
            self.read(where)
            return torch.empty(self.shape, dtype=dtype, device=where)
        values = self.read(where).dequantized(dtype)
        return values.mT.contiguous() if self.has_inputs_first else values

    def _fp8(self, tensors: dict[str, Tensor], has_inputs_first: bool) -> Quantized:
        codes = tensors["codes"]
        scales = _as_grid(tensors["scales"], codes.shape)
        block = [self._block_side(codes.shape[axis], scales.shape[axis], axis) for axis in (-2, -1)]
        if has_inputs_first:
            codes, scales, block = codes.mT.contiguous(), scales.mT, block[::-1]
        return Quantized.from_fp8_blocks(codes, scales, block)

    def _fp4(self, tensors: dict[str, Tensor]) -> Quantized:
        codes, scales = tensors["codes"], tensors["scales"]
        if self._is_blocks:
            codes = codes.flatten(-2)
        elif self.has_inputs_first:
            codes, scales = codes.mT, scales.mT
        if scales.dtype == torch.uint8:
            return Quantized("e2m1", codes, scales, 32)
        if "divisor" in tensors:
            whole = tensors.get("multiplier", torch.ones(())).float() / tensors["divisor"].float()
        else:
            whole = tensors["multiplier"].float()
        # There is one global scale for all, one for each expert, or one for each half of a fused gate and up.
        whole = whole.reshape(len(codes) if codes.dim() == 3 and whole.numel() > 1 else 1, -1)
        if whole.shape[1] > 1 and self.has_inputs_first:
            raise ValueError("an expert has several global scales")
        by_output = whole.repeat_interleave(codes.shape[-2] // whole.shape[1], 1)
        return Quantized("e2m1", codes, scales, 16, output_scales=by_output.squeeze(0).expand(codes.shape[:-1]))

    def _int4(self, tensors: dict[str, Tensor], where: torch.device) -> Quantized:
        codes, scales, zeros = tensors["codes"], tensors["scales"], tensors.get("zeros")
        if not self.parts["codes"].endswith(".qweight"):
            codes, scales = codes.view(torch.uint8), _as_grid(scales, codes.shape)
            if zeros is not None:
                # Earlier releases of compressed-tensors store zero points signed, and one to a byte.
                is_packed = zeros.dtype == torch.int32
                zeros = _nibbles(zeros.mT).mT if is_packed else (_as_grid(zeros, codes.shape) + 8).to(torch.uint8)
                zeros = zeros[..., : codes.shape[-2], :]
            if scales.shape[-2] == 1:
                scales = scales.expand(*codes.shape[:-1], -1)
                zeros = None if zeros is None else zeros.expand(scales.shape)
        elif self.quantization.method == "awq":
            codes, scales, zeros = packed_codes(_awq_nibbles(codes).T), scales.T, _awq_nibbles(tensors["zeros"]).T
        else:
            # GPTQModel subtracts from whole words, so adding to whole words undoes that even for a zero point of 0.
            zeros = tensors["zeros"] + _ONE_IN_EACH_NIBBLE * self.quantization.has_lowered_zeros
            codes, scales, zeros = codes.T.contiguous().view(torch.uint8), scales.T, _nibbles(zeros).T[: codes.shape[1]]
        if not scales.is_floating_point():
            raise ValueError("its scales are integers")
        inputs = 2 * codes.shape[-1]
        matrix = Quantized("int4", codes, scales, self._block_side(inputs, scales.shape[-1], -1), zeros)
        if (groups := self._groups) is None:
            return matrix
        groups, order = groups.sort(stable=True)
        if not torch.equal(groups, torch.arange(inputs) // matrix.group):
            raise ValueError(f"its g_idx does not make groups of {matrix.group}")
        if not self._is_reordered:
            return matrix
        order = order.to(where)
        return replace(matrix, codes=packed_codes(matrix.unpacked_codes().index_select(-1, order)), order=order)

    def _block_side(self, size: int, scales: int, axis: int) -> int:
        """Returns how many of `size` weights share each of so many scales. Only the config tells of a partial block."""
        declared = {scheme.block[axis] for scheme in self.quantization.schemes} - {0}
        fitting = [side for side in declared if scales > 1 and math.ceil(size / side) == scales]
        side = min(fitting, key=lambda side: (size % side > 0, side), default=size // scales)
        if math.ceil(size / side) != scales:
            raise ValueError(f"{scales} scales do not fit {size} weights")
        return side

    @property
    def _is_blocks(self) -> bool:
        return self.parts["codes"].endswith("_blocks")

    @property
    def _groups(self) -> Tensor | None:
        """The group of each input, if the checkpoint lists them. compressed-tensors writes -1 where it has no order."""
        groups = self.slices[self.parts["groups"]][...].long() if "groups" in self.parts else None
        return None if groups is None or (groups < 0).all() else groups

    @cached_property
    def _is_reordered(self) -> bool:
        return (groups := self._groups) is not None and bool((groups.diff() < 0).any())

    def _shape(self, role: str) -> list[int]:
        return list(self.slices[self.parts[role]].get_shape())

    def _dtype(self, role: str) -> str:
        return str(self.slices[self.parts[role]].get_dtype())

    def _tensor(self, role: str, where: torch.device) -> Tensor:
        # A copy does not keep the file mapped, even on a CPU.
        values: Tensor = self.slices[self.parts[role]][...].to(where, copy=True)
        return values.view(torch.uint8) if values.dtype == torch.float8_e8m0fnu else values


def stored_matrices(slices: Mapping[str, Any], quantization: Quantization) -> Iterator[StoredMatrix]:
    """Yields the quantized matrices among a checkpoint's tensors, which are given as safetensors' slices."""
    for name, codes in slices.items():
        dtype = codes.get_dtype()
        if dtype in PLAIN_DTYPES or len(codes.get_shape()) < 2:
            continue
        if name.endswith(".qweight"):
            weight = f"{name.removesuffix('qweight')}weight"
        else:
            weight = name.removesuffix("_packed").removesuffix("_blocks")
        if not weight.endswith((".weight", "_proj", *INKLING_STACKS)):
            continue
        names = {"weight": weight, "module": weight.removesuffix(".weight")}
        spelt = ((role, each.format_map(names)) for role, spellings in _SPELLINGS.items() for each in spellings)
        parts = {role: name for role, name in spelt if name in slices}
        if "scales" in parts and dtype in ("F8_E4M3", "U8", "I32"):
            yield StoredMatrix(weight, parts, slices, quantization)


def gate_then_up(stack: Tensor) -> Tensor:
    """Returns a stack whose outputs alternate between gate and up, with the gate's outputs first."""
    return torch.cat([stack[:, 0::2], stack[:, 1::2]], 1)


def _as_grid(scales: Tensor, shape: torch.Size) -> Tensor:
    """Returns scales with as many axes as the matrix or stack of that shape, whichever the library has left out."""
    *experts, rows, columns = shape
    if scales.numel() == math.prod(experts) or scales.numel() == 1:
        return scales.reshape(-1, 1, 1).expand(*experts, 1, 1) if experts else scales.reshape(1, 1)
    if scales.dim() == 4 and not experts:
        # ModelOpt's blocks are [rows, 1, columns, 1].
        return scales.squeeze((1, 3))
    if scales.dim() == len(shape) - 1:
        if experts and rows == columns:
            raise ValueError("its scales may be for either side of its square experts")
        return scales[..., None] if scales.shape[-1] == rows else scales[..., None, :]
    return scales


def _nibbles(words: Tensor) -> Tensor:
    """Returns the eight codes of each int32 along the last axis, from the lowest bits up."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _awq_nibbles(words: Tensor) -> Tensor:
    by_word: Tensor = _nibbles(words).unflatten(-1, (-1, 8))
    return by_word[..., _AWQ_PLACES].flatten(-2)
