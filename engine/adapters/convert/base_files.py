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
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.base_model.files import CONFIG_FILE, weight_files
from engine.records.errors import ServerError

# These are copies of the weights for other runtimes, which a merge would leave stale.
_OTHER_WEIGHTS = ["*.onnx", "*.onnx_data", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.pt", "*.pth"]
_OTHER_WEIGHTS += ["consolidated*", "original/*", "metal/*"]
# These are the files that loaders read beside the weights, and the licence under which those may be passed on.
_COMPANIONS = ["*_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
_COMPANIONS += ["*.model", "*.tiktoken", "chat_template.*", "*.jinja", "*.py", "LICENSE*", "NOTICE*"]
_ANY_WEIGHTS = re.compile(r".*\.(safetensors|bin)(\.index\.json)?")
# These replace `weight` in the names of an FP8 weight's scales, and of its inputs' scales.
_WEIGHT_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
_INPUT_SCALES = ("activation_scale", "input_scale", "qscale_act")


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
        """Returns all but weights and hidden files, relative to `folder`. Without the Hub, the cached ones must do."""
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
            and not any(map(path.match, _OTHER_WEIGHTS))
        ]

    def names_in(self, shard: Path) -> list[str]:
        """Returns the names of a shard's weights, as they are called once dequantized."""
        return [name.removesuffix("_blocks") for name in _map(shard) if name not in self._all_scales]

    def read(self, name: str) -> Tensor:
        """Returns a weight. One that is stored in FP8 or MXFP4 is dequantized to float32."""
        stored = self._mapped
        if f"{name}_blocks" in stored:
            weight: Tensor = convert_moe_packed_tensors(
                stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32
            )
            return weight
        if not self.is_quantized(name):
            return stored[name]
        scales = next((stored[each] for each in _scale_names(name, _WEIGHT_SCALES) if each in stored), None)
        if scales is None:
            raise ServerError(f"{self.folder} holds {name} in FP8, but {name}_scale_inv is missing")
        weight, scales = stored[name].float(), scales.float()
        for axis in (-2, -1) if scales.ndim > 1 else ():
            # As in transformers, the number of scales tells a block's size. Only the config tells a partial one's.
            size = weight.shape[axis]
            count = scales.shape[axis]
            block = self.quantization()["weight_block_size"][axis] if size % count else size // count
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
        return weight * scales

    def is_quantized(self, name: str) -> bool:
        return f"{name}_blocks" in self._mapped or self._mapped[name].dtype == torch.float8_e4m3fn

    def quantization(self) -> dict[str, list[int]]:
        config = json.loads((self.folder / CONFIG_FILE).read_bytes())
        return config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or {}

    @cached_property
    def _all_scales(self) -> set[str]:
        """The names of the tensors that have no use once the weights are dequantized."""
        weights = filter(self.is_quantized, (name.removesuffix("_blocks") for name in self._mapped))
        return {scales for name in weights for scales in _scale_names(name, _WEIGHT_SCALES + _INPUT_SCALES)}

    @cached_property
    def _mapped(self) -> dict[str, Tensor]:
        """The memory-mapped tensors of all shards, since a weight and its scales may lie in different ones."""
        return {name: tensor for shard in self.shards for name, tensor in _map(shard).items()}

    def _has(self, file: Path) -> bool:
        """Returns whether a file of `folder` is there, after fetching it if need be."""
        if self._is_on_hub and not file.is_file():
            # A snapshot's folder is named after its commit.
            self._fetch(file.relative_to(self.folder).as_posix(), self.folder.name)
        return file.is_file()

    def _fetch(self, name: str, revision: str | None) -> Path | None:
        """Returns None if the Hub has no such file, or if it is out of reach and the cache has none."""
        try:
            return Path(hf_hub_download(self.source, name, revision=revision))
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise ServerError(f"{name} of {self.source} could not be fetched: {error}") from error


def _scale_names(weight: str, leaves: tuple[str, ...]) -> list[str]:
    """Returns the names that a weight's scales may have. Those of stacked experts only add a suffix."""
    if weight.endswith(".weight"):
        return [weight.removesuffix("weight") + leaf for leaf in leaves]
    return [weight + suffix for suffix in ("_scale_inv", "_scales", "_activation_scale")]


def _map(shard: Path) -> dict[str, Tensor]:
    try:
        if shard.suffix == ".safetensors":
            return load_file(shard)
        # Only torch's zip format can be mapped. Models from before torch 1.6 are read whole.
        tensors: dict[str, Tensor] = torch.load(shard, "cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ServerError(f"{shard} cannot be read: {error}") from error
    return tensors
