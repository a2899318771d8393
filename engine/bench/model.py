"""Prepares the model under measurement for the server, and loads the same model in plain transformers."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from engine.base_model.info import read_model_info
from engine.bench.children import in_child
from engine.bench.presets import Preset
from engine.bench.shapes import text_config
from engine.config import Config
from engine.worker.model.loading import random_model

_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"}
_MLP = {"gate_proj", "up_proj", "down_proj"}
_PER_LAYER_GATE = {"per_layer_input_gate", "per_layer_projection"}


@dataclass(frozen=True)
class BenchModel:
    source: str
    vocab_size: int
    # With random weights, each process makes up its own.
    random_weights: bool

    def load(self, device: str, dtype: str, attention: str | None = None) -> Any:
        """Loads the model in transformers. On a GPU that uses fla's delta rule, and grouped matmuls for experts."""
        options = {"dtype": getattr(torch, dtype), "attn_implementation": attention}
        if not self.random_weights:
            return AutoModelForCausalLM.from_pretrained(self.source, use_kernels=False, **options).to(device)
        return random_model(AutoConfig.from_pretrained(self.source), torch.device(device), **options)


def skeleton(source: str) -> Any:
    """Returns a model in transformers whose weights have shapes but no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))


def adapted_names(model: Any) -> list[str]:
    """Returns the last parts of the adapted layers' names, as PEFT's `target_modules` takes them."""
    return sorted({path.rpartition(".")[2] for path in adapted_linears(model)})


def is_hybrid(model: Any) -> bool:
    return any(hasattr(layer, "linear_attn") for layer in model.get_decoder().layers)


def expert_modules(model: Any) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if path.endswith(".experts")}


def adapted_linears(model: Any) -> dict[str, nn.Linear]:
    """Returns the linear layers that the server adapts, so that baselines adapt the same."""
    linears = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    names = _ATTENTION | _MLP | _PER_LAYER_GATE
    return {path: linear for path, linear in linears.items() if path.rpartition(".")[2] in names}


def prepare_model(preset: Preset, folder: Path, *, shared_weights: bool, timeout_s: float) -> BenchModel:
    """Returns the preset's model.

    With `shared_weights`, random weights are saved for the server and an oracle to load.
    """
    if isinstance(preset.source, str):
        info = read_model_info(Config(base_model=preset.source))
        return BenchModel(info.source, info.vocab_size, random_weights=False)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(preset.source))
    model = partial(BenchModel, str(folder), text_config(preset.source)["vocab_size"])
    if shared_weights:
        in_child(partial(save_random_weights, model(random_weights=True), preset, folder), timeout_s, preset.device)
    return model(random_weights=not shared_weights)


def save_random_weights(model: BenchModel, preset: Preset, folder: Path) -> None:
    model.load(preset.device, preset.dtype).save_pretrained(folder)
