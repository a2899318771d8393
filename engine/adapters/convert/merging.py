"""Writes a checkpoint as a whole model: the base model's files, with other values in its tensors.

Tensors keep their names, layout and shards, so whatever read the base model reads the result. One shard is in memory
at a time, and a quantized one, which grows several times over, is written in parts. The one exception is experts
that a quantizer has taken apart, which are stacked again if transformers reads them in no other way.
"""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.adapters.convert.base_files import BaseFiles
from engine.adapters.convert.names import Names, bare
from engine.adapters.convert.rounding import round_stochastically
from engine.adapters.convert.skeleton import Skeleton
from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import stored_pairs
from engine.adapters.serve.pairs import DOWN, GATE, PROJECTIONS, UP, gate_and_up_rows
from engine.base_model.files import CHOSEN_WEIGHTS, CONFIG_FILE
from engine.base_model.quantization import QUANTIZATION_KEYS
from engine.records.errors import ServerError
from engine.records.weights import FULL_WEIGHTS, LORA_ALPHA, AdapterSpec
from engine.worker.model.formats import INKLING_STACKS, gate_then_up

_PARTS = "|".join([*PROJECTIONS, *PROJECTIONS.values()])
_PART_WEIGHTS = 1 << 31
_ONE_EXPERT = re.compile(rf"(?P<holder>.+\.experts)\.(?P<expert>\d+)\.(?P<part>{_PARTS})\.weight")


class _AdapterUpdate:
    """Adds an adapter's update to the base model's weights, which are given by their bare names."""

    def __init__(self, folder: Path, rank: int, family: Family) -> None:
        self._pairs = {bare(module): pair for module, pair in stored_pairs(folder, family).items()}
        self._scale = LORA_ALPHA / rank
        self._family = family
        self.unused = set(self._pairs)

    def change(self, name: str, weight: Tensor) -> Tensor:
        holder, _, leaf = name.rpartition(".")
        if match := _ONE_EXPERT.fullmatch(name):
            module = f"{match['holder']}.{self._family.part(match['part'])}"
            return weight + self._delta(module, int(match["expert"])) if module in self._pairs else weight
        if leaf == "weight" and holder in self._pairs:
            return weight + self._delta(holder, 0)
        if leaf not in ("gate_up_proj", "up_proj", "down_proj") or f"{holder}.{DOWN}" not in self._pairs:
            return weight
        interleaved = self._family.interleaves_experts
        weight = weight.to(torch.float32, copy=True)
        for expert, matrix in enumerate(weight.mT if interleaved else weight):
            rows = dict(zip((GATE, UP), gate_and_up_rows(len(matrix), interleaved), strict=True))
            for part, own in rows.items() if leaf == "gate_up_proj" else [(self._family.part(leaf), slice(None))]:
                matrix[own] += self._delta(f"{holder}.{part}", expert)
        return weight

    def _delta(self, module: str, expert: int) -> Tensor:
        self.unused.discard(module)
        a, b = (torch.tensor(side[expert % len(side)]) for side in self._pairs[module])
        return b @ a * self._scale


class _WholeModel:
    """Replaces the base model's weights by a full fine-tune's, which has transformers' names and stacked experts."""

    def __init__(self, folder: Path, family: Family) -> None:
        self._family = family
        self._weights = {bare(name): weight for name, weight in load_file(folder / FULL_WEIGHTS).items()}
        self.unused = set(self._weights)

    def change(self, name: str, weight: Tensor) -> Tensor:
        index: Any = ...
        if name not in self._weights and (match := _ONE_EXPERT.fullmatch(name)):
            part = self._family.part(match["part"])
            first = "gate_up_proj" if self._family.has_gates else "up_proj"
            name = f"{match['holder']}.{'down_proj' if part == DOWN else first}"
            index = int(match["expert"]), slice(len(weight), None) if part == UP else slice(len(weight))
        self.unused.discard(name)
        return self._weights[name][index] if name in self._weights else weight


def trained_weights(folder: Path, spec: AdapterSpec, family: Family) -> _AdapterUpdate | _WholeModel:
    """Returns an object whose `change` turns each of the base model's weights into the checkpoint's."""
    return _AdapterUpdate(folder, spec.rank, family) if spec.rank else _WholeModel(folder, family)


def write_model(
    folder: Path | None,
    spec: AdapterSpec,
    source: str,
    revision: str | None,
    dtype: str,
    into: Path,
    report: Callable[[int, int], None] = lambda _done, _total: None,
) -> None:
    """Writes the merged model or, without a checkpoint's `folder`, the base model untied as `spec` needs it.

    With a `dtype` of `auto`, each tensor keeps its own, and a quantized one gets bfloat16. `report` is told how many
    bytes of the base model's shards are done, and their total.
    """
    base = BaseFiles(source, revision)
    family = Family.of(source, revision)
    model = Skeleton(source, revision).module
    names = Names(model)
    trained = trained_weights(folder, spec, family) if folder else None
    shapes = {bare(name): parameter.shape for name, parameter in model.named_parameters()}
    # transformers never narrows these weights, such as a router's bias.
    in_float32 = model._keep_in_fp32_modules_strict or ()

    def merged(name: str, origin: str) -> Tensor:
        if name in stacks:
            return torch.stack([torch.cat([merged(part, part) for part in expert]) for expert in stacks[name]])
        weight = base.read(origin)
        if not weight.is_floating_point():
            return weight
        own = torch.bfloat16 if base.quantized_weights(origin) else weight.dtype
        wanted = own if dtype == "auto" or any(part in name for part in in_float32) else getattr(torch, dtype)
        # The base is rounded as a loader would round it, so that only the update is left to chance.
        weight, current = weight.to(wanted), names.current(name)
        if not trained:
            return weight.clone()  # Untied weights must not share their memory.
        changed = _changed_as_stored(trained.change, current, weight, shapes.get(current, weight.shape))
        return round_stochastically(changed, wanted, seed=current)

    def is_written(name: str) -> bool:
        return not base.is_filler_bias(name) or names.current(name) in shapes

    shards = [{name: name for name in base.names_in(shard) if is_written(name)} for shard in base.shards]
    stacks = {} if names.reads_single_experts else _stack_experts(shards, lambda name: shapes.get(names.current(name)))

    def quantized_weights(name: str, origin: str) -> int:
        return sum(base.quantized_weights(part) for expert in stacks.get(name, [[origin]]) for part in expert)

    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    untie = is_tied and _place_tied_weights(base, shards, names, head_is_adapted=bool(spec.rank and spec.train_unembed))
    _write_shards(base, shards, merged, quantized_weights, into, report)
    if trained and trained.unused:
        raise ServerError(f"{min(trained.unused)} cannot be merged: the files of {base.source} have no such weight")
    for path in base.other_files():
        (into / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(base.folder / path, into / path)
    _amend_config(into / CONFIG_FILE, dtype, untie)


def _changed_as_stored(change: Callable[[str, Tensor], Tensor], name: str, weight: Tensor, shape: torch.Size) -> Tensor:
    """Applies `change` to a weight whose files may lay it out in another way than the model, where it has `shape`."""
    holder, _, leaf = name.rpartition(".")
    if stack := INKLING_STACKS.get(leaf):
        if stack == "down_proj":
            return change(f"{holder}.{stack}", weight)
        return torch.stack(change(f"{holder}.{stack}", gate_then_up(weight)).chunk(2, 1), 2).flatten(1, 2)
    if shape == weight.shape:
        return change(name, weight)
    if weight.dim() == 3:
        # Qwen3-VL is published with its experts' matrices transposed, which transformers tells by their shape.
        return change(name, weight.mT).mT
    # Inkling's output layer is published with rows of padding.
    return torch.cat([change(name, weight[: shape[0]]), weight[shape[0] :]])


def _stack_experts(
    shards: list[dict[str, str]], shape_of: Callable[[str], torch.Size | None]
) -> dict[str, list[list[str]]]:
    """Replaces single experts in the shards by the model's stacks, and returns each stack's matrices by expert."""
    stacks = {}
    for shard in shards:
        for match in list(filter(None, map(_ONE_EXPERT.fullmatch, shard))):
            holder, is_down = match["holder"], match["part"] == "down_proj"
            stack = f"{holder}.{'down_proj' if is_down else 'gate_up_proj'}"
            if shape := shape_of(stack):
                del shard[match[0]]
                if stack not in stacks:
                    parts = ["down_proj"] if is_down else ["gate_proj", "up_proj"]
                    stacks[stack] = [[f"{holder}.{at}.{part}.weight" for part in parts] for at in range(shape[0])]
                    shard[stack] = stack
    return stacks


def _place_tied_weights(base: BaseFiles, shards: list[dict[str, str]], names: Names, head_is_adapted: bool) -> bool:
    """Decides which of two tied weights are written, and returns whether the merged model must be untied.

    Each shard maps a tensor to the one that it starts from. The files may hold the embeddings, the output layer or
    both. Like transformers, this takes either for the other, and does not tie two that differ.
    """
    found = {names.current(name): (shard, name) for shard in shards for name in shard}
    stored_embeddings, stored_head = found.get(bare(names.embeddings)), found.get(bare(names.head))
    if not (either := stored_embeddings or stored_head):
        raise ServerError(f"the files of {base.source} have no {names.embeddings}")
    shard, origin = either
    if not stored_embeddings:
        # They go beside the layers, whose prefix in the files depends on whether the model has a vision tower.
        prefixes = (name.partition("layers.")[0] for now, (_, name) in found.items() if now.startswith("layers."))
        shard[next((prefix + bare(names.embeddings) for prefix in prefixes), names.embeddings)] = origin
    if not stored_head:
        # An adapter changes the output layer alone. Merged into a tied weight, it would change the inputs too.
        if head_is_adapted:
            prefix = "language_model." if origin.startswith("language_model.") else ""
            shard[prefix + names.head] = origin
        return head_is_adapted
    shard, head = stored_head
    if head_is_adapted or not torch.equal(base.read(head), base.read(origin)):
        return True
    del shard[head]  # After a full fine-tune it would be stale, and keep transformers from tying them.
    return False


def _write_shards(
    base: BaseFiles,
    shards: list[dict[str, str]],
    merged: Callable[[str, str], Tensor],
    quantized_weights: Callable[[str, str], int],
    into: Path,
    report: Callable[[int, int], None],
) -> None:
    weight_map: dict[str, str] = {}
    total_size = done = 0
    to_read = sum(path.stat().st_size for path in base.shards)
    for path, sources in zip(base.shards, shards, strict=True):
        shard_bytes, written = path.stat().st_size, 0
        for file, names in _parts(path, sources, quantized_weights).items():
            tensors = {}
            for name in names:
                tensors[name] = merged(name, sources[name])
                written += 1
                report(done + shard_bytes * written // len(sources), to_read)
            try:
                _save(tensors, into / file)
            except SafetensorError as error:
                raise ServerError(f"the model could not be written: {error}") from error
            weight_map |= dict.fromkeys(tensors, file)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
        done += shard_bytes
    if set(weight_map.values()) != {FULL_WEIGHTS}:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (into / f"{FULL_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _parts(shard: Path, sources: dict[str, str], quantized_weights: Callable[[str, str], int]) -> dict[str, list[str]]:
    """Returns the files that a shard is written to, each with the names of its tensors."""
    parts: list[list[str]] = [[]]
    weights = 0
    for name, source in sources.items():
        if weights >= _PART_WEIGHTS:
            parts.append([])
            weights = 0
        parts[-1].append(name)
        weights += quantized_weights(name, source)
    stem = shard.stem.removeprefix("pytorch_")
    if len(parts) == 1:
        return {f"{stem}.safetensors": parts[0]}
    return {f"{stem}-part-{number}.safetensors": names for number, names in enumerate(parts, 1)}


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """Writes a shard with the mode of any new file. The library's own is for the owner alone, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def _amend_config(path: Path, dtype: str, untie: bool) -> None:
    """Changes only what is no longer true of the weights. Saving through transformers would rewrite the rest too."""
    config = json.loads(path.read_bytes())
    for part in filter(None, (config, config.get("text_config"))):
        for key in (*QUANTIZATION_KEYS, CHOSEN_WEIGHTS):
            part.pop(key, None)
        if untie:
            part["tie_word_embeddings"] = False
        if dtype != "auto":
            part |= dict.fromkeys({"dtype", "torch_dtype"} & part.keys(), dtype)
    if config != json.loads(path.read_bytes()):
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
