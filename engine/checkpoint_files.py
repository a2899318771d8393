"""What can be told from a base model's files without torch: which weights they hold, and whether those can be read."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from engine.records.errors import StartupError

CONFIG_FILE = "config.json"

_QUANTIZATIONS = ("fp8", "mxfp4")
# In the order in which transformers looks for them. Each may be split into shards, which an index lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

# Stored fingerprints depend on these two.
_SAMPLED_BYTES = 256 << 20
_WINDOW_BYTES = 16 << 10


class _Tensor(NamedTuple):
    label: str  # its name, type and shape
    file: Path
    start: int
    end: int


def check_quantization(model: str, quantization_config: dict[str, Any]) -> None:
    # bitsandbytes wrote no method at first.
    method = quantization_config.get("quant_method", "bitsandbytes")
    if method not in _QUANTIZATIONS:
        raise StartupError(
            f"{model} is quantized with {method}, which is not supported: "
            f"give --base-model the unquantized model, or one in {' or '.join(_QUANTIZATIONS)}"
        )


def fingerprint(folder: Path) -> str | None:
    """A hash of a small model's tensors, or of windows spread over each tensor of a large one.

    It does not depend on how safetensors are sharded. None if the weights are missing or damaged, which loading them
    will explain.
    """
    try:
        tensors = sorted(tensor for file in weight_files(folder) for tensor in _tensors_in(file))
        stride = _WINDOW_BYTES * math.ceil(sum(tensor.end - tensor.start for tensor in tensors) / _SAMPLED_BYTES)
        with ThreadPoolExecutor(16) as readers:  # a cold disk answers many small reads at once
            digests = b"".join(readers.map(partial(_digest, stride=stride), tensors))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return xxhash.xxh3_128_hexdigest(digests) if digests else None


def weight_files(folder: Path) -> set[Path]:
    """Empty if the folder has no weights."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return {folder / name}
        if (index := folder / f"{name}.index.json").is_file():
            return {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
    return set()


def _tensors_in(file: Path) -> list[_Tensor]:
    size = file.stat().st_size
    if file.suffix != ".safetensors":
        return [_Tensor(file.name, file, 0, size)]
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(min(length, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    tensors = [
        _Tensor(f"{name} {entry['dtype']} {entry['shape']}", file, *(8 + length + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    ]
    if any(tensor.end > size for tensor in tensors):
        raise ValueError(f"{file} is cut off")
    return tensors


def _digest(tensor: _Tensor, stride: int) -> bytes:
    digest = xxhash.xxh3_128(tensor.label.encode())
    last = max(tensor.start, tensor.end - _WINDOW_BYTES)  # added tokens lie at the end of an embedding
    with tensor.file.open("rb", buffering=0) as opened:
        for start in (*range(tensor.start, last, stride), last):
            digest.update(os.pread(opened.fileno(), min(_WINDOW_BYTES, tensor.end - start), start))
    return digest.digest()
