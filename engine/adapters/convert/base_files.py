"""Reads the base model's files as they are published, one shard or one tensor at a time."""

import json
import pickle
import re
import sys
import zipfile
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import errors, hf_hub_download, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from engine.base_model.files import CONFIG_FILE, reachable_source, weight_files
from engine.base_model.quantization import QUANTIZATION_FILES, Quantization, read_quantization
from engine.records.errors import ServerError
from engine.worker.model.stored import StoredTensors

# These are copies of the weights for other runtimes, which a merge would leave stale.
_OTHER_WEIGHTS = ["*.onnx", "*.onnx_data", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.pt", "*.pth"]
_OTHER_WEIGHTS += ["consolidated*", "params.json", "original/*", "metal/*"]
# These are the files that loaders read beside the weights, and the licence under which those may be passed on.
_COMPANIONS = ["*_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
_COMPANIONS += ["*.model", "*.tiktoken", "tekken.json", "chat_template.*", "*.jinja", "*.py", "LICENSE*", "NOTICE*"]
_ANY_WEIGHTS = re.compile(r".*\.(safetensors|bin)(\.index\.json)?")


class BaseFiles:
    """The files of a base model, in a folder or on the Hub. Nothing is fetched or read until it is needed."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source = source
        self._revision = revision
        self._is_on_hub = not Path(source).is_dir()

    @cached_property
    def folder(self) -> Path:
        """The model's own folder, or its snapshot in the Hub's cache, which holds only what has been fetched."""
        if not self._is_on_hub:
            return Path(self.source)
        if not (config := self._fetch(CONFIG_FILE, self._revision)):
            raise ServerError(f"the {CONFIG_FILE} of {self.source} is not cached, and could not be fetched")
        return config.parent

    @cached_property
    def shards(self) -> list[Path]:
        try:
            files = sorted(weight_files(self.folder, self._has))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"the index.json of the weights in {self.folder} is damaged: {error!r}") from error
        way_out = ", and the Hub is out of reach or does not offer that" if self._is_on_hub else ""
        if not files:
            raise ServerError(f"{self.folder} holds no weights{way_out}")
        if missing := next((file for file in files if not self._has(file)), None):
            raise ServerError(f"{missing} is missing{way_out}")
        return files

    def other_files(self) -> list[Path]:
        """Returns all but hidden files, the weights and those on their quantization, relative to `folder`.

        Without the Hub, the cached ones must do.
        """
        if self._is_on_hub:
            try:
                snapshot_download(
                    self.source, revision=self.folder.name, allow_patterns=_COMPANIONS, ignore_patterns=_OTHER_WEIGHTS
                )
            except Exception as error:  # Releases of the Hub's client raise the errors of different HTTP libraries.
                print(f"note: only the cached files of {self.source} are copied: {error}", file=sys.stderr)
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        return [
            path
            for path in paths
            if not any(part.startswith(".") for part in path.parts)
            and not _ANY_WEIGHTS.fullmatch(path.name)
            and not any(map(path.match, [*_OTHER_WEIGHTS, *QUANTIZATION_FILES]))
        ]

    def names_in(self, shard: Path) -> list[str]:
        """Returns the names of a shard's weights, as they are called once dequantized."""
        if self._quantized:
            return [name for name, file in self._quantized.files.items() if file == shard]
        return list(_map(shard))

    def read(self, name: str) -> Tensor:
        """Returns a weight. One that is stored quantized is dequantized to float32."""
        return self._quantized.read(name) if self._quantized else self._mapped[name]

    def quantized_weights(self, name: str) -> int:
        """Returns the number of weights in a tensor that is stored quantized, and 0 for any other."""
        matrix = self._quantized.matrices.get(name) if self._quantized else None
        return matrix.shape.numel() if matrix else 0

    def is_filler_bias(self, name: str) -> bool:
        return self._quantized is not None and self._quantized.is_filler_bias(name)

    @cached_property
    def quantization(self) -> Quantization | None:
        revision = self.folder.name if self._is_on_hub else None
        return read_quantization(self.source, revision, json.loads((self.folder / CONFIG_FILE).read_bytes()))

    @cached_property
    def _quantized(self) -> StoredTensors | None:
        if not self.quantization:
            return None
        stored = StoredTensors(self.shards, self.quantization)
        stored.check_codes(lambda name: True)
        return stored

    @cached_property
    def _mapped(self) -> dict[str, Tensor]:
        return {name: tensor for shard in self.shards for name, tensor in _map(shard).items()}

    def _has(self, file: Path) -> bool:
        """Returns whether a file of `folder` is there, after fetching it if need be."""
        if self._is_on_hub and not file.is_file():
            # A snapshot's folder is named after its commit.
            self._fetch(file.relative_to(self.folder).as_posix(), self.folder.name)
        return file.is_file()

    def _fetch(self, name: str, revision: str | None) -> Path | None:
        """Returns None if the Hub has no such file, or if it is out of reach and the cache has none."""
        is_offline = reachable_source(self.source, revision) != self.source
        try:
            return Path(hf_hub_download(self.source, name, revision=revision, local_files_only=is_offline))
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise ServerError(f"{name} of {self.source} could not be fetched: {error}") from error


def _map(shard: Path) -> dict[str, Tensor]:
    try:
        if shard.suffix == ".safetensors":
            return load_file(shard)
        # Only torch's zip format can be mapped. Models from before torch 1.6 are read whole.
        tensors: dict[str, Tensor] = torch.load(shard, "cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ServerError(f"{shard} cannot be read: {error}") from error
    return tensors
