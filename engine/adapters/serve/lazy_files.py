"""Makes files while they are being read, so that a converted download needs no disk and little memory."""

import json
import math
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.base_model.files import read_header
from engine.records.base import Array

_BLOCK_BYTES = 1 << 20
# numpy has no bfloat16, and these values are only ever moved.
_DTYPES: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class LazyFile(NamedTuple):
    """A file's size, and a function that yields its contents in blocks."""

    size: int
    blocks: Callable[[], Iterator[bytes]]
    # This is set if a file on the disk already has these bytes.
    path: Path | None = None

    @classmethod
    def of_bytes(cls, content: bytes) -> "LazyFile":
        return cls(len(content), lambda: iter([content]))

    @classmethod
    def of_file(cls, path: Path) -> "LazyFile":
        def blocks() -> Iterator[bytes]:
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    yield block

        return cls(path.stat().st_size, blocks, path)

    def write(self, path: Path, advance: Callable[[int], None] = lambda _: None) -> None:
        """Writes the file, and calls `advance` with the size of each block."""
        with path.open("wb") as file:
            for block in self.blocks():
                advance(file.write(block))


class LazyTensor(NamedTuple):
    """A tensor whose values are made only when its turn comes to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype
    # The array may have any shape that holds the values in the same order.
    values: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "LazyTensor":
        return cls(array.shape, array.dtype, lambda: array)


def map_tensors(path: Path) -> dict[str, Array]:
    """Returns views of the tensors in one of our own safetensors files. They stay valid if the file is deleted."""
    content = np.asarray(np.memmap(path, mode="r"))
    return {
        each.name: content[each.start : each.end].view(_DTYPES[each.dtype]).reshape(each.shape)
        for each in read_header(path)
    }


def safetensors_file(tensors: Mapping[str, LazyTensor]) -> LazyFile:
    """Returns a safetensors file that is made as it is read. The library's writer needs all tensors in memory."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, dtype, _) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def blocks() -> Iterator[bytes]:
        yield len(text).to_bytes(8, "little") + text
        for tensor in tensors.values():
            content = np.ascontiguousarray(tensor.values()).reshape(-1).view(np.uint8)
            for start in range(0, len(content), _BLOCK_BYTES):
                yield content[start : start + _BLOCK_BYTES].tobytes()

    return LazyFile(8 + len(text) + end, blocks)


def tar_blocks(files: Iterable[tuple[str, LazyFile]], modified_at: float) -> Iterator[bytes]:
    """Yields a tar archive of the files in blocks. `TarFile` would need somewhere to put all of it first."""
    for name, file in files:
        member = tarfile.TarInfo(name)
        member.size = file.size
        member.mtime = int(modified_at)
        yield member.tobuf()
        yield from file.blocks()
        yield bytes(-file.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
