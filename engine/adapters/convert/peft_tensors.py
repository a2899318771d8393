"""Reads an adapter's tensors as LoRA matrices. It reads only safetensors, so a server never opens a user's pickle."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from engine.adapters.convert.base_files import BaseFiles
from engine.adapters.convert.names import Names, bare
from engine.adapters.serve.pairs import INNER_WRAPPER, PREFIX
from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.weights import ADAPTER_WEIGHTS

# A state dict that was saved by hand also has the adapter's name in it.
_LORA_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
_LOADED_AS = (torch.float32, torch.bfloat16, torch.float16)


def read_matrices(folder: Path, base: BaseFiles, names: Names) -> dict[str, tuple[Array, Array]]:
    """Returns each module's A and B in float32, by the name that the file gives the module."""
    sides: defaultdict[str, dict[str, Array]] = defaultdict(dict)
    for name, tensor in _read(folder / ADAPTER_WEIGHTS).items():
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise UserError(f"{name} must hold finite floating-point numbers")
        match = _LORA_MATRIX.fullmatch(name.removeprefix(PREFIX))
        if not match:
            _check_copy_of_base(name, tensor, base, names)
        elif match["side"] in sides[match["module"]]:
            raise UserError(f"{ADAPTER_WEIGHTS} holds several adapters for {match['module']}: save one of them alone")
        else:
            sides[match["module"]][match["side"]] = tensor.float().numpy()
    for module, pair in sides.items():
        if len(pair) != 2:
            raise UserError(f"{module} has only one of lora_A and lora_B")
    # Hosted Tinker writes empty matrices for a projection that the model lacks.
    matrices = {module: (pair["A"], pair["B"]) for module, pair in sides.items() if pair["A"].size or pair["B"].size}
    if not matrices:
        raise UserError(f"{ADAPTER_WEIGHTS} holds no LoRA matrices")
    return matrices


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path.name} cannot be read: {error}") from None


def _check_copy_of_base(name: str, tensor: Tensor, base: BaseFiles, names: Names) -> None:
    """Refuses a tensor that is no LoRA matrix, unless it is an unchanged copy of a base weight.

    PEFT saves the embeddings beside an adapter on the output layer, whether or not they were trained.
    """
    if ".lora_embedding_" in name:
        raise UserError(f"{name} is LoRA on the input embeddings, which runs do not train: merge the adapter with PEFT")
    wanted = names.current(name.removeprefix(PREFIX).replace(INNER_WRAPPER, ""))
    stored = {names.current(each): each for shard in base.shards for each in base.names_in(shard)}
    tied = {bare(names.head), bare(names.embeddings)}
    if wanted in tied and wanted not in stored:
        [wanted] = tied - {wanted}
    if wanted not in stored:
        raise UserError(f"{name} cannot be represented: only lora_A and lora_B of linear layers can")
    original = base.read(stored[wanted])
    # Any tolerance would take a small update for rounding, and drop it.
    if not any(torch.equal(tensor, original.to(dtype).to(tensor.dtype)) for dtype in _LOADED_AS):
        raise UserError(
            f"{name} differs from the base model's, which plain LoRA cannot represent: "
            "merge the adapter with PEFT and serve that model"
        )
