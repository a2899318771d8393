"""How a folder of weights is written and checked: it exists whole under its name, or not at all."""

import fcntl
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from engine.records.errors import ServerError
from engine.records.weights import Stored

PARTIAL = ".partial"
_BLOCK_BYTES = 1 << 22


def checksum(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(folder.iterdir()):
        digest.update(f"{path.name}\0{path.stat().st_size}\0".encode())
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def verify(folder: Path, expected: str) -> None:
    try:
        found = checksum(folder)
    except OSError as error:
        raise ServerError(f"the checkpoint is damaged: its files cannot be read ({error.strerror})") from error
    if found != expected:
        raise ServerError("the checkpoint is damaged: its files no longer match their checksum")


def write_folder(folder: Path, fill: Callable[[Path], None]) -> Stored:
    """`fill` writes files into the folder that it is given, which takes the name `folder` once they are on disk."""
    partial = folder.with_name(folder.name + PARTIAL)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        fill(partial)
        files = list(partial.iterdir())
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
        flush_to_drive(descriptor)
    finally:
        os.close(descriptor)
