"""Lays a stored adapter out as other tools read it. Values are only moved and repeated, so nothing is rounded.

`peft_form` is for PEFT on the published class. `vllm_form` is the same wherever vLLM reads that rightly. `tinker_form`
is for the cookbook's builders, which expect hosted Tinker's names. On most dense models all are the stored files.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from engine.adapters.serve.family import Family
from engine.adapters.serve.lazy_files import LazyFile, LazyTensor, map_tensors, safetensors_file
from engine.adapters.serve.pairs import (
    DOWN,
    GATE,
    INNER_WRAPPER,
    PREFIX,
    PROJECTIONS,
    UP,
    Pair,
    fuse,
    gate_and_up_rows,
    key,
    split_gate_up,
)
from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_TEXT_ONLY, _PUBLISHED = "model.layers.", "model.language_model.layers."
_EXPERTS = re.compile(rf"{re.escape(PREFIX)}(.+\.experts)(\.w[123]|\.base_layer)?\.lora_[AB]\.weight")


class _StoredAdapter:
    """A checkpoint's adapter, memory-mapped. A holder is the module that holds one layer's experts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        self.tensors = map_tensors(folder / ADAPTER_WEIGHTS)
        self.plain = {name: LazyTensor.of(array) for name, array in self.tensors.items() if not _EXPERTS.match(name)}
        self.holders = sorted({match[1] for match in map(_EXPERTS.match, self.tensors) if match})
        self.shares_factors = any(key(f"{holder}.{GATE}", "A") in self.tensors for holder in self.holders)

    def experts(self, holder: str, family: Family) -> dict[str, Pair]:
        if self.shares_factors:
            return {part: Pair(*self.sides(f"{holder}.{part}")) for part in family.projections}
        count = len(self.tensors[key(holder, "A")]) // self.config["r"]
        gate_up, down = (Pair.unpacked(*self.sides(module), count) for module in (holder + INNER_WRAPPER, holder))
        gate, up = split_gate_up(gate_up, family.interleaves_experts)
        return {GATE: gate, UP: up, DOWN: down}

    def linear_targets(self) -> list[str]:
        return [name for name in self.config["target_modules"] if name.rpartition(".")[2] not in PROJECTIONS]

    def files(self, config: dict[str, Any], tensors: dict[str, LazyTensor]) -> dict[str, LazyFile]:
        files = {name: LazyFile.of_file(self.folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        if config != self.config:
            files[ADAPTER_CONFIG] = LazyFile.of_bytes(json.dumps(config, indent=2).encode())
        # Every conversion renames some tensor, so equal names mean that the stored file will do.
        if tensors.keys() != self.tensors.keys():
            files[ADAPTER_WEIGHTS] = safetensors_file(tensors)
        return files

    def sides(self, module: str) -> tuple[Array, Array]:
        return self.tensors[key(module, "A")], self.tensors[key(module, "B")]


def peft_form(folder: Path, family: Family | None) -> dict[str, LazyFile]:
    """Returns the files for PEFT. Without a `family`, that works only for an adapter stored in PEFT's layout."""
    adapter = _StoredAdapter(folder)
    config = dict(adapter.config)
    tensors = {name: LazyTensor.of(array) for name, array in adapter.tensors.items()}
    if family is None:
        if adapter.shares_factors:
            raise UserError(
                "an adapter on experts is converted as it leaves, which needs the base model that it is for"
            )
        return adapter.files(config, tensors)
    if adapter.holders and family.spec.exports_pair_for_each_expert:
        return _files_with_a_pair_for_each_expert(adapter, family)
    if adapter.shares_factors:
        tensors = adapter.plain | dict(_parameter_pairs(adapter, family))
        config["target_modules"] = adapter.linear_targets()
        first = "experts.gate_up_proj" if family.has_gates else "experts.up_proj"
        config["target_parameters"] = [first, "experts.down_proj"]
        if family.has_gates:
            config["rank_pattern"] = {"gate_up_proj": 2 * config["r"]}
            config["alpha_pattern"] = {"gate_up_proj": 2 * config["lora_alpha"]}
    if family.has_vision_tower and family.spec.nests_language_model:
        tensors = _renamed(tensors, lambda name: name.replace(PREFIX + _TEXT_ONLY, PREFIX + _PUBLISHED))
        # PEFT matches the end of a name, so these serve the class without the vision tower too.
        for field in ("target_modules", "target_parameters"):
            if config.get(field) and family.spec.exports_short_targets:
                config[field] = [re.sub(r"^model\.(language_model\.)?", "", name) for name in config[field]]
    return adapter.files(config, tensors)


def vllm_form(folder: Path, family: Family) -> dict[str, LazyFile]:
    """Returns the files for vLLM, which would cut a stacked `up_proj` into gate and up where experts have no gate.

    Those experts get a pair each, which PEFT does not read for their family.
    """
    if not family.has_gates and (adapter := _StoredAdapter(folder)).holders:
        return _files_with_a_pair_for_each_expert(adapter, family)
    return peft_form(folder, family)


def tinker_form(folder: Path, family: Family) -> dict[str, LazyFile]:
    """Returns the files with hosted Tinker's names and layout.

    The output layer stays `lm_head`. The cookbook would take hosted Tinker's `unembed_tokens` for the input embeddings
    of a tied model.
    """
    adapter = _StoredAdapter(folder)
    tensors = adapter.plain | {
        key(f"{holder}.{part}", side): LazyTensor.of(array)
        for holder in adapter.holders
        for part, pair in adapter.experts(holder, family).items()
        for side, array in zip("AB", pair, strict=True)
    }
    # The cookbook looks names up in the base model's files, after adding `language_model` where Qwen's have it.
    body = family.cookbook_prefix
    tensors = _renamed(tensors, lambda name: name.replace("model.language_model.", body))
    if tensors.keys() == adapter.tensors.keys() and not adapter.holders:
        return adapter.files(adapter.config, tensors)
    return adapter.files(adapter.config | {"target_modules": "all-linear", "target_parameters": None}, tensors)


def stored_pairs(folder: Path, family: Family) -> dict[str, Pair]:
    """Returns the pairs by module, with experts under `w1`, `w3` and `w2` whichever layout they are stored in."""
    adapter = _StoredAdapter(folder)
    modules = {name.removeprefix(PREFIX).rpartition(".lora_")[0] for name in adapter.plain}
    pairs = {module: Pair.unpacked(*adapter.sides(module)) for module in modules}
    for holder in adapter.holders:
        pairs |= {f"{holder}.{part}": pair for part, pair in adapter.experts(holder, family).items()}
    return pairs


def _renamed(tensors: dict[str, LazyTensor], rename: Callable[[str], str]) -> dict[str, LazyTensor]:
    return {rename(name): tensor for name, tensor in tensors.items()}


def _files_with_a_pair_for_each_expert(adapter: _StoredAdapter, family: Family) -> dict[str, LazyFile]:
    modules = sorted({*adapter.linear_targets(), *family.projections.values()})
    config = adapter.config | {"target_modules": modules, "target_parameters": None}
    return adapter.files(config, adapter.plain | dict(_pairs_for_each_expert(adapter, family)))


def _pairs_for_each_expert(adapter: _StoredAdapter, family: Family) -> Iterator[tuple[str, LazyTensor]]:
    for holder in adapter.holders:
        for part, pair in adapter.experts(holder, family).items():
            for side, stack in zip("AB", pair.expanded(pair.experts), strict=True):
                for expert, matrix in enumerate(stack):
                    yield key(f"{holder}.{expert}.{family.projections[part]}", side), LazyTensor.of(matrix)


def _parameter_pairs(adapter: _StoredAdapter, family: Family) -> Iterator[tuple[str, LazyTensor]]:
    for holder in adapter.holders:
        *first, down = adapter.experts(holder, family).values()
        # Experts without a gate have only one part, which takes the first of these ranges.
        rows = gate_and_up_rows(2 * first[0].b.shape[1], family.interleaves_experts)
        yield from _packed(holder + INNER_WRAPPER, list(zip(first, rows, strict=False)))
        yield from _packed(holder, [(down, slice(None))])


def _packed(module: str, parts: list[tuple[Pair, slice]]) -> Iterator[tuple[str, LazyTensor]]:
    first = parts[0][0]
    width, outputs = first.experts * first.rank * len(parts), first.b.shape[1] * len(parts)
    dtype = first.a.dtype
    yield key(module, "A"), LazyTensor((width, first.a.shape[2]), dtype, lambda: fuse(parts, outputs).a)
    yield key(module, "B"), LazyTensor((outputs, width), dtype, lambda: fuse(parts, outputs).b.transpose(1, 2, 0))
