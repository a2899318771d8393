"""How a folder of weights is written and checked: it exists whole under its name, or not at all."""

import ctypes
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from engine.records.errors import ServerError
from engine.records.weights import Stored

PARTIAL = ".partial"
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
_BLOCK_BYTES = 1 << 22
_FLUSH_BYTES = 1 << 24
_WRITE_AND_WAIT = 7  # all three flags of `sync_file_range`


def checksum(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for block in _blocks(folder):
        digest.update(block)
    return digest.hexdigest()


def verify(folder: Path, expected: str) -> None:
    for _ in verifying(folder, expected):
        pass


def verifying(folder: Path, expected: str) -> Iterator[int]:
    """Pauses after each block, and gives its size."""
    digest = xxhash.xxh3_128()
    try:
        for block in _blocks(folder):
            digest.update(block)
            yield len(block)
    except OSError as error:
        raise ServerError(f"the checkpoint is damaged: its files cannot be read ({error.strerror})") from error
    if digest.hexdigest() != expected:
        raise ServerError("the checkpoint is damaged: its files no longer match their checksum")


def _blocks(folder: Path) -> Iterator[bytes]:
    for path in sorted(folder.iterdir()):
        yield f"{path.name}\0{path.stat().st_size}\0".encode()
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                yield block


def write_folder(folder: Path, fill: Callable[[Path], None]) -> Stored:
    """`fill` writes files into the folder that it is given, which takes the name `folder` once they are on disk."""
    partial = folder.with_name(folder.name + PARTIAL)
    try:
        partial.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        partial.mkdir(PRIVATE_FOLDER, exist_ok=True)
        fill(partial)
        files = list(partial.iterdir())
        for path in files:
            restrict(path)
        for path in [*files, partial]:
            flush(path)
        stored = Stored(str(folder), checksum(partial), sum(path.stat().st_size for path in files))
        partial.rename(folder)
        flush(folder.parent)
    except OSError as error:
        raise ServerError(f"the checkpoint could not be written: {error.strerror or error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return stored


def restrict(path: Path) -> None:
    """Takes all access to a file or folder from everyone but its owner.

    It leaves alone one that belongs to another account, such as a mounted volume, and a shared folder such as /tmp.
    """
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o077 and not mode & stat.S_ISVTX:
        with suppress(PermissionError):
            path.chmod(mode & ~0o077)


def flush_to_drive(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's own cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # network file systems have only `fsync`
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "linux" and path.stat().st_size > _FLUSH_BYTES and path.is_file():
            _write_back_in_pieces(path)
        flush_to_drive(descriptor)
    finally:
        os.close(descriptor)


def _write_back_in_pieces(path: Path) -> None:
    """All at once, a large file fills the disk's queue, and every user's journal waits behind it."""
    write_back = ctypes.CDLL(None).sync_file_range
    # Linux reports a failed write once to each descriptor. So this has its own, and leaves that to the flush.
    with path.open("rb") as file:
        for start in range(0, path.stat().st_size, _FLUSH_BYTES):
            write_back(file.fileno(), ctypes.c_int64(start), ctypes.c_int64(_FLUSH_BYTES), _WRITE_AND_WAIT)
