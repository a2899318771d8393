"""A data folder is closed to the machine's other accounts, since it holds every user's requests and the signing key."""

import os
from contextlib import suppress
from pathlib import Path

from engine.system.folders import PRIVATE_FILE, restrict

_OUR_ENTRIES = (
    "warmloop.sqlite3*",
    "warmloop.redo?",
    "warmloop.scratch",
    "weights",
    "versions",
    "uploads",
    "reserve",
    "opening.lock",
    "server.lock",
    "guest.lock",
    "backup.lock",
)
# A dedicated folder may also hold the server's settings and keys, and what a volume of its own comes with.
_BESIDE_OURS = ("*.toml", "lost+found")


def make_private(root: Path) -> None:
    """Closes our entries to all but their owner, and `root` too unless it has other uses, as a home folder does."""
    entries = list(root.iterdir())
    ours = [entry for entry in entries if any(map(entry.match, _OUR_ENTRIES))]
    is_dedicated = all(entry in ours or any(map(entry.match, _BESIDE_OURS)) for entry in entries)
    for path in [root, *ours] if is_dedicated else ours:
        # Another process may remove an entry meanwhile.
        with suppress(FileNotFoundError):
            restrict(path)


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, under which a new file is its owner's alone."""
    return os.open(path, flags, PRIVATE_FILE)
