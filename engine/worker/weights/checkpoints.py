"""Reads and writes weights as files: a PEFT folder for an adapter, and a transformers folder for a whole model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.records.errors import ServerError, UserError
from engine.records.weights import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    FULL_WEIGHTS,
    LORA_ALPHA,
    OPTIMIZER_STATE,
    AdapterSpec,
    Stored,
)
from engine.system.folders import write_folder
from engine.worker.layout import Layout

_STEP = "step"


class Base(Protocol):
    """The parts of the base model that reading and writing a checkpoint need."""

    name: str
    module: Any
    layout: Layout


def write(model: Base, folder: Path, spec: AdapterSpec, weights: Tensor, state: Mapping[str, Tensor] = {}) -> Stored:
    """Writes a checkpoint, whole or not at all. `state` has the optimizer's flat buffers by name, and its step.

    The buffers are those of an unsplit model.
    """

    def fill(partial: Path) -> None:
        tensors = model.layout.whole.named(spec, weights) | _buffers(model, spec)
        save_file(tensors, partial / _weights_file(spec), {"format": "pt"})
        if spec.rank:
            (partial / ADAPTER_CONFIG).write_text(json.dumps(_peft_config(model, spec), indent=2), encoding="utf-8")
        else:
            (partial / "config.json").write_text(model.module.config.to_json_string(), encoding="utf-8")
        if state:
            tensors = {
                f"{kind}/{name}": tensor
                for kind, flat in state.items()
                if kind != _STEP
                for name, tensor in model.layout.whole.named(spec, flat).items()
            }
            save_file(tensors | {_STEP: state[_STEP]}, partial / OPTIMIZER_STATE)

    try:
        return write_folder(folder, fill)
    except SafetensorError as error:
        raise ServerError(f"the checkpoint could not be written: {error}") from error


def read_weights(model: Base, folder: Path, spec: AdapterSpec, into: Tensor, layout: Layout) -> None:
    """Fills a buffer of that layout, which is the model's own or the unsplit one."""
    if not (folder / _weights_file(spec)).exists():
        raise UserError(f"the checkpoint does not hold {'a LoRA adapter' if spec.rank else 'a whole model'}")
    tensors = _read(folder / _weights_file(spec))
    untrained = _buffers(model, spec)
    layout.fill(spec, into, {name: tensor for name, tensor in tensors.items() if name not in untrained})


def read_state(model: Base, folder: Path, spec: AdapterSpec, into: Mapping[str, Tensor]) -> int | None:
    """Fills the buffers that the folder has. Returns the step count, or None if it holds no optimizer."""
    if not (folder / OPTIMIZER_STATE).exists():
        return None
    tensors = _read(folder / OPTIMIZER_STATE)
    for kind, flat in into.items():
        own = {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{kind}/")}
        model.layout.fill(spec, flat, own)
    return int(tensors[_STEP])


def _buffers(model: Base, spec: AdapterSpec) -> dict[str, Tensor]:
    """Returns what a whole model's files hold beside its parameters, such as a router's balancing bias."""
    if spec.rank:
        return {}
    stored = model.module.state_dict()
    return {name: buffer for name, buffer in model.module.named_buffers() if name in stored}


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ServerError(f"the checkpoint is damaged: {error}") from error


def _weights_file(spec: AdapterSpec) -> str:
    return ADAPTER_WEIGHTS if spec.rank else FULL_WEIGHTS


def _peft_config(model: Base, spec: AdapterSpec) -> dict[str, object]:
    targets = model.layout.whole.targets_of(spec)
    modules = {target.name for target in targets if not target.parameter}
    leaves = {name.rpartition(".")[2] for name in modules}
    # Short names are what tools expect, but would also match a vision tower's layers.
    matched = {name for name, _ in model.module.named_modules() if name.rpartition(".")[2] in leaves}
    parameters = sorted({target.parameter for target in targets if target.parameter})
    # Beside experts, PEFT would take a bare `gate_proj` for theirs, and double their rank.
    is_short = matched == modules and not (parameters and "gate_proj" in leaves)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "r": spec.rank,
        "lora_alpha": LORA_ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(leaves if is_short else modules),
        "target_parameters": parameters or None,
    }
