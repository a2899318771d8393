"""The tensors in a base model's files, for the few things that transformers does not read or does not check."""

import math
import re
from operator import mod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from engine.base_model.files import CONFIG_FILE, weight_files
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings

# transformers has no rule for the scales of FP8 experts that are stored stacked. It skips them under this name.
STACKED_SCALES = "_stacked_scales"
HIDE_STACKED_SCALES = {r"(\.experts\.\w+_proj)_scale_inv$": rf"\1{STACKED_SCALES}"}

_STACKED_SCALE = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.(.*experts\.\w+_proj)_scale_inv")
_HEAD = re.compile(r"(language_model\.)?lm_head\.weight")
_EMBEDDINGS = re.compile(r"(model\.|language_model\.|backbone\.)*(embed_tokens|embeddings?)\.weight")
_COMPARED_ROW_STEP = 101


def local_weight_files(settings: WorkerSettings) -> set[Path]:
    """Returns the files that hold the weights. A Hub model has none until all of them have been downloaded."""
    folder = Path(settings.base_model)
    is_on_hub = not folder.is_dir()
    if is_on_hub:
        cached = try_to_load_from_cache(settings.base_model, CONFIG_FILE, revision=settings.revision)
        if not isinstance(cached, str):
            return set()
        folder = Path(cached).parent
    try:
        files = weight_files(folder)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"the index.json in {folder} is damaged ({error!r}): copy it again") from None
    return set() if is_on_hub and not all(file.exists() for file in files) else files


class StoredTensors:
    """The tensors of the safetensors files that are on this machine. They are mapped, and read only on demand."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._slices: dict[str, Any] = {}
        self._files: dict[str, Path] = {}
        for file in sorted(file for file in local_weight_files(settings) if file.suffix == ".safetensors"):
            try:
                opened = safe_open(file, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{file} is missing or damaged ({error}): copy or download it again") from None
            names = opened.keys()
            self._slices |= {name: opened.get_slice(name) for name in names}
            self._files |= dict.fromkeys(names, file)
        self._stacked_scales = list(filter(None, map(_STACKED_SCALE.fullmatch, self._slices)))

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    @property
    def names(self) -> list[str]:
        return list(self._slices)

    def read(self, name: str) -> Tensor:
        values: Tensor = self._slices[name][...]
        return values

    def has_own_head(self) -> bool:
        """Returns whether some rows of a stored output layer differ from the embeddings.

        transformers compares all rows as it loads. This lets the memory plan know before that, at little cost.
        """
        head, embeddings = (next(filter(each.fullmatch, self._slices), None) for each in (_HEAD, _EMBEDDINGS))
        if not (head and embeddings):
            return False
        first, second = (self._slices[name][:][::_COMPARED_ROW_STEP].float() for name in (head, embeddings))
        return not torch.equal(first, second)

    def check_fp8(self, block: list[int] | None) -> None:
        """Refuses the FP8 weights that transformers would silently read as other numbers."""
        for name, codes in self._slices.items():
            shape = codes.get_shape()[-2:]
            if codes.get_dtype() != "F8_E4M3" or len(shape) < 2:
                continue
            module = name.removesuffix(".weight")
            spellings = (f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
            scales = next((self._slices[each] for each in spellings if each in self._slices), None)
            if scales is None:
                raise StartupError(f"{self._files[name]} holds {name} in FP8, but {name}_scale_inv is missing")
            # transformers infers a block's size from the number of scales, which is wrong if the last one is partial.
            for size, side, count in zip(shape, block or (), scales.get_shape()[-2:], strict=False):
                if size % side and 1 < count == math.ceil(size / side):
                    raise StartupError(
                        f"{self._files[name]} holds {name} with the shape {shape}, which its FP8 blocks of {block} "
                        "do not divide: give --base-model the unquantized model"
                    )

    def scale_stacked_experts(self, index: int, layer: nn.Module) -> None:
        """Multiplies in the scales of a layer's stacked experts. Every dtype holds their FP8 codes exactly."""
        for match in (each for each in self._stacked_scales if int(each[1]) == index):
            name, weights = match[0], layer.get_parameter(match[2]).data
            if self._slices[name.removesuffix("_scale_inv")].get_shape() != list(weights.shape):
                # transformers has transposed these weights while reading them.
                weights = weights.mT
            if not self.scale_blocks(weights, name):
                raise StartupError(f"{self._files[name]} holds {name}, whose shape does not fit its experts")

    def scale_blocks(self, weights: Tensor, name: str) -> bool:
        """Multiplies the blocks of a matrix, or of a stack, by the scales of this name. Returns whether they fit."""
        scales = self.read(name).to(weights.device, torch.float32)
        if scales.numel() == 1:
            scales = scales.view([1] * weights.dim())
        if scales.dim() != weights.dim() or not scales.numel() or any(map(mod, weights.shape, scales.shape)):
            return False
        stack = weights if weights.dim() == 3 else weights[None]
        for matrix, grid in zip(stack, scales.expand(len(stack), -1, -1), strict=True):
            blocks = matrix.unflatten(1, (grid.shape[1], -1)).unflatten(0, (len(grid), -1))
            blocks.copy_(blocks.float() * grid[:, None, :, None])
        return True
