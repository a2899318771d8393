"""Encrypts a download to `age` recipients, while it is sent."""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyrage

SUFFIX = ".age"
_BLOCK_BYTES = 1 << 20


def checked_recipient(text: str) -> str:
    """Returns a recipient, which is an `age1…` key or an SSH public key.

    Anything else raises a `ValueError` that does not quote it, since it may be a secret.
    """
    try:
        _parse(text.strip())
    except pyrage.RecipientError:
        raise ValueError("it is not an age1… key, nor an ssh-ed25519 or ssh-rsa public key") from None
    return text.strip()


def _parse(recipient: str) -> Any:
    return (pyrage.x25519 if recipient.startswith("age1") else pyrage.ssh).Recipient.from_str(recipient)


def encrypted(blocks: Iterator[bytes], recipients: Sequence[str]) -> Iterator[bytes]:
    """Yields the blocks encrypted.

    pyrage can only write to a file, so it runs in a thread and writes to a pipe. A reader that stops breaks the pipe,
    which ends the thread.
    """
    read_end, write_end = os.pipe()

    def encrypt() -> None:
        with open(write_end, "wb", buffering=0) as pipe:
            pyrage.encrypt_io(io.BufferedReader(_BlockFile(blocks)), pipe, list(map(_parse, recipients)))

    with ThreadPoolExecutor(1) as thread, open(read_end, "rb") as pipe:
        done = thread.submit(encrypt)
        while block := pipe.read(_BLOCK_BYTES):
            yield block
        done.result()


class _BlockFile(io.RawIOBase):
    """A readable file whose contents come from an iterator of blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
