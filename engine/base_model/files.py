"""Finds, reads the headers of, and fingerprints a base model's weight files, without torch."""

import json
import math
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from safetensors import SafetensorError, safe_open

CONFIG_FILE = "config.json"
# Under this key, a config may name another weight file than the usual ones.
CHOSEN_WEIGHTS = "transformers_weights"

# transformers looks for these files in this order. Each may be split into shards, which an index lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# Stored fingerprints depend on these three.
_SAMPLED_BYTES = 256 << 20
_WINDOW_BYTES = 16 << 10
_BLOCK_BYTES = 1 << 20

_HUB_TIMEOUT_S = 5


class StoredTensor(NamedTuple):
    """A tensor's entry in a safetensors file, with the positions of its bytes in that file."""

    name: str
    # The type is spelt as safetensors spells it, such as BF16.
    dtype: str
    shape: list[int]
    start: int
    end: int


class _Tensor(NamedTuple):
    # The label holds the tensor's name, type and shape.
    label: str
    file: Path
    start: int
    end: int


def cached_snapshot(repository: str, commit: str | None) -> Path | None:
    """Returns the folder in the Hub's cache that holds this commit's downloaded files, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, CONFIG_FILE, revision=commit)
    return Path(cached).parent if isinstance(cached, str) else None


def downloaded_snapshot(source: str, revision: str | None) -> Path | None:
    """Returns a Hub model's folder in the cache, if that holds weights."""
    snapshot = None if Path(source).is_dir() else cached_snapshot(source, revision)
    return snapshot if snapshot and any(snapshot.glob("*.safetensors")) else None


@cache
def reachable_source(source: str, revision: str | None) -> str:
    """Returns `source`, or the cached folder of a downloaded Hub model if the Hub fails to answer a single request.

    Given the name, the libraries would retry for half a minute on each file that the model lacks, and some then fail.
    """
    if not (snapshot := downloaded_snapshot(source, revision)):
        return source
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(source, CONFIG_FILE, revision=revision), timeout=_HUB_TIMEOUT_S)
    except Exception:  # Releases of the Hub's client raise the errors of different HTTP libraries.
        return str(snapshot)
    return source


def read_side_file(source: str, revision: str | None, name: str) -> dict[str, Any]:
    """Returns one of a model's JSON files, from a folder or the Hub. It is empty if there is no such file."""
    try:
        file = Path(source, name) if Path(source).is_dir() else _fetch(source, revision, name)
        return dict(json.loads(file.read_bytes())) if file else {}
    except FileNotFoundError:
        return {}


def fingerprint(folder: Path, *, whole: bool = False) -> str | None:
    """Returns a hash of the weights, which does not depend on how safetensors files are sharded.

    A small model is read in full. Of a large one, only windows spread over each tensor are read, unless `whole` is set.
    The result is None if the weights are missing or damaged, which loading them will explain.
    """
    try:
        tensors = sorted(tensor for file in weight_files(folder) for tensor in _tensors_in(file))
        stride = _WINDOW_BYTES * math.ceil(sum(tensor.end - tensor.start for tensor in tensors) / _SAMPLED_BYTES)
        window, stride = (_BLOCK_BYTES, _BLOCK_BYTES) if whole else (_WINDOW_BYTES, stride)
        # A cold disk is faster when it gets many small reads at once.
        with ThreadPoolExecutor(16) as readers:
            digests = b"".join(readers.map(partial(_digest, window=window, stride=stride), tensors))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return xxhash.xxh3_128_hexdigest(digests) if digests else None


def file_stats(folder: Path) -> str:
    """Returns a hash that changes whenever a file of weights is written or replaced."""
    stats = {file: file.stat() for file in sorted(weight_files(folder))}
    facts = [(str(file), each.st_size, each.st_mtime_ns, each.st_ctime_ns) for file, each in stats.items()]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def weight_files(folder: Path, exists: Callable[[Path], bool] = Path.is_file) -> set[Path]:
    """Returns the files that transformers reads the weights from, or none if the folder has no weights.

    `exists` may download the file that it is asked about.
    """
    config = json.loads((folder / CONFIG_FILE).read_bytes()) if exists(folder / CONFIG_FILE) else {}
    chosen = config.get(CHOSEN_WEIGHTS)
    for name in [chosen.removesuffix(".index.json")] if chosen else _WEIGHT_FILES:
        if exists(folder / name):
            return {folder / name}
        if exists(index := folder / f"{name}.index.json"):
            return {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
    return set()


def read_header(file: Path) -> list[StoredTensor]:
    """Returns a safetensors file's tensors in the order of their bytes. Raises `ValueError` if it is damaged."""
    try:
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, each.get_dtype(), each.get_shape()) for name, each in slices.items()]
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from error
    # The library tells no positions, but it has checked that the tensors fill the end of the file without gaps.
    sizes = [math.prod(shape) * _bits(dtype) // 8 for _, dtype, shape in entries]
    starts = accumulate(sizes, initial=file.stat().st_size - sum(sizes))
    return [StoredTensor(*entry, at, at + size) for entry, size, at in zip(entries, sizes, starts, strict=False)]


def _fetch(repository: str, revision: str | None, name: str) -> Path | None:
    # The import is here because it is slow, and a folder does not need it.
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(repository, name, revision=revision)) is not None:
        # The cache also remembers which files do not exist.
        return Path(cached) if isinstance(cached, str) else None
    if reachable_source(repository, revision) != repository:
        return None
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError):
        return None


def _bits(dtype: str) -> int:
    """Returns the width of a type, which every name but BOOL states first, as F8_E4M3 does."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8


def _tensors_in(file: Path) -> list[_Tensor]:
    if file.suffix != ".safetensors":
        return [_Tensor(file.name, file, 0, file.stat().st_size)]
    return [_Tensor(f"{each.name} {each.dtype} {each.shape}", file, each.start, each.end) for each in read_header(file)]


def _digest(tensor: _Tensor, window: int, stride: int) -> bytes:
    digest = xxhash.xxh3_128(tensor.label.encode())
    # The last window is always read, because added tokens lie at the end of an embedding.
    last = max(tensor.start, tensor.end - window)
    with tensor.file.open("rb", buffering=0) as opened:
        for start in (*range(tensor.start, last, stride), last):
            digest.update(os.pread(opened.fileno(), min(window, tensor.end - start), start))
    return digest.digest()
