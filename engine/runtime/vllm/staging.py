"""Makes the folders that vLLM reads adapters from."""

import json
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from engine.adapters.serve.family import Family
from engine.adapters.serve.forms import vllm_form
from engine.adapters.serve.lazy_files import map_tensors
from engine.adapters.serve.pairs import key
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Version
from engine.runtime.vllm.completions import DeclinedError
from engine.system.folders import verify

# Trained weights stay far below this, and activations cannot overflow until well above it.
_LARGEST_WEIGHT = 100


def stage(version: Version, family: Family, folder: Path) -> bool:
    """Writes a version for vLLM, and returns whether its experts' factors are stacked instead of one pair each.

    vLLM reads an evicted adapter again, and by then the version's folder may be pruned. So a file that needs no
    converting is hard-linked.
    """
    source = Path(version.folder)
    if version.checksum:
        verify(source, version.checksum)
    try:
        # A NaN in vLLM's cache outlives its request, and spreads to the samples of every other tenant.
        if not all(_largest(tensor) <= _LARGEST_WEIGHT for tensor in map_tensors(source / ADAPTER_WEIGHTS).values()):
            raise DeclinedError("weights that have diverged")
        folder.mkdir()
        for name, file in vllm_form(source, family).items():
            if file.path:
                os.link(file.path, folder / name)
            else:
                file.write(folder / name)
        return any(".experts.lora_" in name for name in map_tensors(folder / ADAPTER_WEIGHTS))
    except (OSError, ValueError, KeyError) as error:
        # A worker may still have the version in memory, and otherwise says what is wrong.
        raise DeclinedError(f"the version's files cannot be used: {error}") from error


def write_adapter(folder: Path, value: float) -> None:
    """Writes a tiny adapter with one weight in each factor, which vLLM pads with zeros.

    It names many layers, because a hybrid model has attention in only some of them.
    """
    folder.mkdir(exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": 1, "lora_alpha": 1, "target_modules": ["o_proj"]}), "utf-8")
    # vLLM ignores the layers that a model lacks. Nemotron calls attention a mixer, and may have its first one late.
    modules = [f"{layer}.self_attn" for layer in range(8)] + [f"{layer}.mixer" for layer in range(32)]
    names = (key(f"model.layers.{module}.o_proj", side) for module in modules for side in "AB")
    tensors = {name: np.full((1, 1), value, np.float32) for name in names}
    (folder / ADAPTER_WEIGHTS).write_bytes(safetensors.numpy.save(tensors))


def _largest(tensor: np.ndarray) -> float:
    # numpy holds bfloat16 as uint16, which is the upper half of a float32.
    if tensor.dtype == np.uint16:
        tensor = (tensor.astype(np.uint32) << 16).view(np.float32)
    return float(np.abs(tensor).max())
