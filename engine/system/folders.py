"""Writes and verifies folders of weights. A folder exists whole under its name, or not at all."""

import ctypes
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterator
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
# This sets all three flags of `sync_file_range`: wait before, write, and wait after.
_WRITE_AND_WAIT = 7


def checksum(folder: Path, only: Collection[str] | None = None) -> str:
    """Returns a folder's checksum, or the one that it would have with only the named files."""
    digest = xxhash.xxh3_128()
    for block in _blocks(folder, only):
        digest.update(block)
    return digest.hexdigest()


def verify(folder: Path, expected: str) -> None:
    """Raises `ServerError` unless the folder's files have the expected checksum."""
    for _ in verifying(folder, expected):
        pass


def verifying(folder: Path, expected: str) -> Iterator[int]:
    """Verifies a folder a block at a time, and yields each block's size so that the caller can pause."""
    digest = xxhash.xxh3_128()
    try:
        for block in _blocks(folder):
            digest.update(block)
            yield len(block)
    except OSError as error:
        raise ServerError(f"the checkpoint is damaged: its files cannot be read ({error.strerror})") from error
    if digest.hexdigest() != expected:
        raise ServerError("the checkpoint is damaged: its files no longer match their checksum")


def _blocks(folder: Path, only: Collection[str] | None = None) -> Iterator[bytes]:
    for path in sorted(each for each in folder.iterdir() if only is None or each.name in only):
        yield f"{path.name}\0{path.stat().st_size}\0".encode()
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                yield block


def write_folder(folder: Path, fill: Callable[[Path], None]) -> Stored:
    """Writes a folder atomically and durably, and returns its checksum and size.

    `fill` writes files into the temporary folder that it is given, which is renamed to `folder` once they are on disk.
    """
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
    """Makes a file durable. On macOS, `fsync` alone would leave the data in the drive's own cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        # Network file systems support only `fsync`.
        with suppress(OSError):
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
    """Writes a large file to the disk a piece at a time.

    Written all at once, it would fill the disk's queue, and every user's journal would wait behind it.
    """
    write_back = ctypes.CDLL(None).sync_file_range
    # Linux reports a failed write once to each descriptor. A second one here leaves the error for the flush.
    with path.open("rb") as file:
        for start in range(0, path.stat().st_size, _FLUSH_BYTES):
            write_back(file.fileno(), ctypes.c_int64(start), ctypes.c_int64(_FLUSH_BYTES), _WRITE_AND_WAIT)
