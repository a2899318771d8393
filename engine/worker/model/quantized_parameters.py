"""Finds the parameters that stay quantized in memory, and the stored matrices that make up each of them.

Those are the projections and the experts of the native backend's layers, and Inkling's experts. Whatever else a
checkpoint has quantized, such as a router or the output layer, is dequantized as it is read.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from engine.base_model.quantization import Quantization
from engine.worker.kernels.quantized import LEAST_GROUP, Quantized, fuse, stack
from engine.worker.model.formats import INKLING_STACKS, StoredMatrix, gate_then_up
from engine.worker.model.stored import StoredTensors

_PROJECTION = re.compile(r"(^|\.)layers\.\d+\.(?!ple\.|self_attn\.indexer\.).*_proj(_\w+)?(\.weight)?$")
_ONE_EXPERT = re.compile(r"(?P<holder>.+\.experts)\.(?P<expert>\d+)\.(?P<part>(gate|up|down)_proj)\.weight")
_META = torch.device("meta")


@dataclass(frozen=True)
class QuantizedParameter:
    """A parameter that is read with the codes and scales that its checkpoint has."""

    # This is its name in the checkpoint's spelling, with any experts stacked.
    stored_name: str
    shape: torch.Size
    # Each expert has a row of matrices, such as its gate and up, whose outputs are joined. Otherwise there is just one.
    matrices: list[list[StoredMatrix]]
    # Whether a stack that is stored whole is [experts, inputs, outputs].
    has_inputs_first: bool
    # This has the format and the size of what `read` returns, on the meta device.
    like: Quantized

    def read(self, where: torch.device) -> Quantized:
        """Returns the weights as [..., outputs, inputs]."""
        if where == _META:
            return self.like
        rows = [fuse([matrix.read(where, self.has_inputs_first) for matrix in row]) for row in self.matrices]
        if self.matrices[0][0].name.endswith(".w13_weight"):
            return rows[0].map(gate_then_up)
        return rows[0] if len(rows[0].shape) == len(self.shape) else stack(rows)


def placeholder(shape: torch.Size, where: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns a tensor that has this shape but takes no memory. It is NaN, so that any use of its values shows."""
    return torch.full((), torch.nan, dtype=dtype, device=where).expand(shape)


def quantized_parameters(
    model: nn.Module, stored: StoredTensors, rename: Callable[[str], str] | None = None
) -> dict[str, QuantizedParameter]:
    """Returns them by their names in `model`, which may be on the meta device. No weight is read.

    `rename` turns a stored name into the model's, and defaults to transformers' own rules.
    """
    if not stored.matrices:
        return {}
    parameters, rename = dict(model.named_parameters()), rename or renaming(model)
    # Meta operations are slow, and a model has thousands of matrices but only a few layouts.
    examples: dict[object, Quantized] = {}

    def example(matrix: StoredMatrix, has_inputs_first: bool) -> Quantized:
        key = matrix.layout, has_inputs_first
        if key not in examples:
            examples[key] = matrix.read(_META, has_inputs_first)
        return examples[key]

    found = {}
    for stored_name, rows in _by_parameter(stored.matrices, lambda name: parameters.get(rename(name))):
        name = rename(stored_name)
        shape, first = parameters[name].shape, rows[0][0]
        is_transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
        # Qwen3-VL is published with its stacks transposed, which transformers too tells by their shape.
        has_inputs_first = len(first.shape) == 3 and (first.shape == shape) == is_transposed
        if not _PROJECTION.search(name) or len({matrix.layout for row in rows for matrix in row}) > 1:
            continue
        like = example(first, has_inputs_first)
        if len(first.shape) < len(shape):
            like = _stacked_like(like, len(rows), len(rows[0]))
        if like.shape == (parameters[name].mT.shape if is_transposed else shape) and _suits_kernels(like):
            found[name] = QuantizedParameter(stored_name, shape, rows, has_inputs_first, like)
    return found


def estimated_bits(name: str, quantization: Quantization) -> float | None:
    """Returns what each weight of a parameter takes if the config says that it stays quantized, or else None."""
    if not _PROJECTION.search(name):
        return None
    module = name.removesuffix(".weight")
    # A config speaks of modules as its checkpoint names them, which may be with a tower, or with single experts.
    modules = {module, re.sub(r"experts\.(gate_)?(up|down)", r"experts.0.\2", module)}
    prefixes = ("model.layers.", "model.language_model.layers.", "language_model.model.layers.", "backbone.layers.")
    scheme = quantization.scheme_of([prefix + each.partition("layers.")[2] for prefix in prefixes for each in modules])
    return scheme.bits if scheme else None


def parameters_under(parameters: Mapping[str, QuantizedParameter], layer: int) -> dict[str, QuantizedParameter]:
    """Returns the parameters of one decoder layer, by their names within it."""
    path = f"layers.{layer}."
    return {name.partition(path)[2]: parameter for name, parameter in parameters.items() if path in name}


def renaming(model: Any) -> Callable[[str], str]:
    """Returns the function from a name in a checkpoint to the name in transformers' `model`."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    known = model.state_dict()

    def rename(name: str) -> str:
        renamed: str = rename_source_key(name, renamings, [], model.base_model_prefix, known)[0]
        return name if renamed not in known and name in known else renamed

    return rename


def _by_parameter(
    matrices: Mapping[str, StoredMatrix], parameter_of: Callable[[str], Tensor | None]
) -> Iterator[tuple[str, list[list[StoredMatrix]]]]:
    """Yields the stored name of each parameter that is made up of quantized matrices alone, with those."""
    holders = set()
    for name, matrix in matrices.items():
        if match := _ONE_EXPERT.fullmatch(name):
            holders.add(match["holder"])
            continue
        # Under transformers' own name, a placeholder escapes the conversion that would give it memory.
        holder, dot, leaf = name.rpartition(".")
        if parameter_of(own := holder + dot + INKLING_STACKS.get(leaf, leaf)) is not None:
            yield own, [[matrix]]
    stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
    for holder in sorted(holders):
        for leaf, parts in stacks.items():
            parameter = parameter_of(f"{holder}.{leaf}")
            experts = range(0 if parameter is None else len(parameter))
            rows = [[f"{holder}.{expert}.{part}.weight" for part in parts] for expert in experts]
            if rows and all(name in matrices for row in rows for name in row):
                yield f"{holder}.{leaf}", [[matrices[name] for name in row] for row in rows]


def _stacked_like(matrix: Quantized, experts: int, parts: int) -> Quantized:
    return matrix.map(lambda each: each.new_empty(experts, parts * len(each), *each.shape[1:]))


def _suits_kernels(weights: Quantized) -> bool:
    """Returns whether matmuls can use the weights as they are. Each expert in act-order would need its own inputs."""
    has_whole_groups = weights.scales.shape[-1] == 1 or weights.group % LEAST_GROUP == 0
    return has_whole_groups and (weights.order is None or len(weights.shape) == 2)
