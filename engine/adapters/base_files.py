"""The base model's files as they are published, read a shard or a tensor at a time."""

import json
import re
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import errors, snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.checkpoint_files import CONFIG_FILE, weight_files
from engine.records.errors import ServerError

# Copies of the weights for other runtimes, which a merge would leave stale.
_OTHER_WEIGHTS = ["*.onnx", "*.onnx_data", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.pt", "*.pth"]
_OTHER_WEIGHTS += ["consolidated*", "original/*", "metal/*"]
_ANY_WEIGHTS = re.compile(r".*\.(safetensors|bin)(\.index\.json)?")
_SCALES = ("_scale_inv", "_scales")


class BaseFiles:
    """Nothing is fetched or read until it is needed."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source = source
        self._revision = revision

    @cached_property
    def folder(self) -> Path:
        if Path(self.source).is_dir():
            return Path(self.source)
        folder = self._fetch([*_OTHER_WEIGHTS, "*.bin"])
        return folder if any(folder.glob("*.safetensors")) else self._fetch(_OTHER_WEIGHTS)

    @cached_property
    def shards(self) -> list[Path]:
        if not (files := weight_files(self.folder)):
            raise ServerError(f"{self.source} holds no weights")
        return sorted(files)

    def other_files(self) -> list[Path]:
        """All but weights and hidden files, relative to `folder`."""
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        return [
            path
            for path in paths
            if not any(part.startswith(".") for part in path.parts)
            and not _ANY_WEIGHTS.fullmatch(path.name)
            and not any(map(path.match, _OTHER_WEIGHTS))
        ]

    def names_in(self, shard: Path) -> list[str]:
        """Those of its weights, as they are called once dequantized."""
        return [name.removesuffix("_blocks") for name in _map(shard) if not name.endswith(_SCALES)]

    def read(self, name: str) -> Tensor:
        """Dequantized to float32, if it is in FP8 or MXFP4."""
        stored = self._mapped
        if f"{name}_blocks" in stored:
            weight: Tensor = convert_moe_packed_tensors(
                stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32
            )
            return weight
        if (scales := stored.get(f"{name}_scale_inv")) is None:
            return stored[name]
        weight = stored[name].float()
        block = self.quantization().get("weight_block_size") or weight.shape[-2:]
        for axis in (-2, -1) if scales.ndim > 1 else ():
            scales = scales.repeat_interleave(block[axis], axis).narrow(axis, 0, weight.shape[axis])
        return weight * scales

    def is_quantized(self, name: str) -> bool:
        return any(name + suffix in self._mapped for suffix in _SCALES)

    def quantization(self) -> dict[str, list[int]]:
        config = json.loads((self.folder / CONFIG_FILE).read_bytes())
        return config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or {}

    @cached_property
    def _mapped(self) -> dict[str, Tensor]:
        """Of all shards, since a weight and its scales may lie in different ones."""
        return {name: tensor for shard in self.shards for name, tensor in _map(shard).items()}

    def _fetch(self, ignored: list[str]) -> Path:
        try:
            return Path(snapshot_download(self.source, revision=self._revision, ignore_patterns=ignored))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            raise ServerError(f"the files of {self.source} could not be fetched: {error}") from error


def _map(shard: Path) -> dict[str, Tensor]:
    if shard.suffix == ".safetensors":
        return load_file(shard)
    tensors: dict[str, Tensor] = torch.load(shard, map_location="cpu", weights_only=True, mmap=True)
    return tensors
