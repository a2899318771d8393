"""The tensors in a base model's files, for what transformers does not read or does not check."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.base_model.files import CONFIG_FILE, read_side_file, weight_files
from engine.base_model.quantization import Quantization, read_quantization
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.model.formats import PLAIN_DTYPES, StoredMatrix, stored_matrices

# These were calibrated for rounding activations and the KV cache, neither of which a checkpoint decides here.
_CALIBRATION = re.compile(
    r".*[._]((input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)|qscale_act|[kv]_proj\.[kv]_bias)"
)
_HEAD = re.compile(r"(language_model\.)?lm_head\.weight")
_EMBEDDINGS = re.compile(r"(model\.|language_model\.|backbone\.)*(embed_tokens|embeddings?)\.weight")
# One in so many rows of the output layer is compared with the embeddings.
_COMPARED_ROW_STEP = 101
_CPU = torch.device("cpu")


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


def quantization_of(settings: WorkerSettings) -> Quantization | None:
    """Returns how the base model is quantized. Random weights never are."""
    if settings.random_weights:
        return None
    config = read_side_file(settings.base_model, settings.revision, CONFIG_FILE)
    return read_quantization(settings.base_model, settings.revision, config) if config else None


def fetch_quantized_weights(settings: WorkerSettings) -> None:
    """Downloads a Hub model's weights if it is quantized, because only the files tell how much memory it takes."""
    if not (Path(settings.base_model).is_dir() or local_weight_files(settings)) and quantization_of(settings):
        fetch_weights(settings)


def fetch_weights(settings: WorkerSettings) -> None:
    """Downloads a Hub model's weights, unless they are here already."""
    if Path(settings.base_model).is_dir() or local_weight_files(settings):
        return
    folder = Path(hf_hub_download(settings.base_model, CONFIG_FILE, revision=settings.revision)).parent

    def fetch(file: Path) -> bool:
        try:
            # A snapshot's folder is named after its commit.
            return bool(hf_hub_download(settings.base_model, str(file.relative_to(folder)), revision=folder.name))
        except EntryNotFoundError:
            return False

    if not (files := weight_files(folder, fetch)) or not all(map(fetch, sorted(files))):
        raise StartupError(f"the weights of {settings.base_model} are not cached, and could not be downloaded")


class StoredTensors:
    """The tensors of some safetensors files. They are mapped, and read only on demand."""

    def __init__(self, files: Iterable[Path], quantization: Quantization | None) -> None:
        self.quantization = quantization
        self._slices: dict[str, Any] = {}
        self._files: dict[str, Path] = {}
        for file in sorted(files):
            if file.suffix != ".safetensors":
                if quantization:
                    raise StartupError(f"{file} is quantized, which is supported only in safetensors files")
                continue
            try:
                opened = safe_open(file, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{file} is missing or damaged ({error}): copy or download it again") from None
            names = opened.keys()
            self._slices |= {name: opened.get_slice(name) for name in names}
            self._files |= dict.fromkeys(names, file)

    @classmethod
    def of(cls, settings: WorkerSettings) -> "StoredTensors":
        """Returns the tensors of the base model's files that are on this machine. Random weights have none."""
        return cls(() if settings.random_weights else local_weight_files(settings), quantization_of(settings))

    @cached_property
    def matrices(self) -> dict[str, StoredMatrix]:
        """The quantized matrices, by the names that they would have unquantized."""
        found = stored_matrices(self._slices, self.quantization) if self.quantization else ()
        return {matrix.name: matrix for matrix in found}

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file of each tensor that the checkpoint would have unquantized."""
        if not self.quantization:
            return self._files
        parts = {name for matrix in self.matrices.values() for name in matrix.parts.values()}
        plain = {
            name: file for name, file in self._files.items() if not (name in parts or _CALIBRATION.fullmatch(name))
        }
        return plain | {name: self._files[matrix.parts["codes"]] for name, matrix in self.matrices.items()}

    def read(self, name: str, where: torch.device = _CPU, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns one of the tensors of `files`. A quantized one is dequantized on that device, to that dtype."""
        if name in self.matrices:
            return self.matrices[name].dequantized(where, dtype)
        values: Tensor = self._slices[name][...]
        return values

    def check_codes(self, is_needed: Callable[[str], bool]) -> None:
        """Refuses a needed matrix of codes that no format explains, which would otherwise be read as other numbers."""
        for name in filter(is_needed, self.files.keys() - self.matrices.keys()):
            dtype = self._slices[name].get_dtype()
            if dtype not in PLAIN_DTYPES and name.endswith((".weight", "_proj", ".qweight", "_packed", "_blocks")):
                raise StartupError(f"{self.files[name]} holds {name} in {dtype}, without scales in a supported format")

    def is_filler_bias(self, name: str) -> bool:
        """Returns whether a tensor may be one of the biases of zeros that AutoGPTQ gives to layers that have none."""
        is_bias = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in self._slices
        return is_bias and not self.read(name).any()

    def has_own_head(self) -> bool:
        """Returns whether some rows of a stored output layer differ from the embeddings.

        transformers compares all rows as it loads. This lets the memory plan know before that, at little cost.
        """
        head, embeddings = (next(filter(each.fullmatch, self.files), None) for each in (_HEAD, _EMBEDDINGS))
        if not (head and embeddings):
            return False
        if head in self.matrices or embeddings in self.matrices:
            return True
        first, second = (self._slices[name][:][::_COMPARED_ROW_STEP].float() for name in (head, embeddings))
        return not torch.equal(first, second)
