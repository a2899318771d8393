"""The reserve is disk space that is set aside for deleting. A delete is a write too, so a full disk would refuse it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from engine.store.permissions import open_private

# SQLite logs about 2.5 MB for each GB of rows that it deletes.
RESERVE_BYTES = 16 << 20
_STEP_BYTES = 1 << 18


class Reserve:
    """A file that only takes up room. None of its methods raises, since a delete is no worse off without it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserve"

    @property
    def size_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    @property
    def free_bytes(self) -> int:
        """The free room on the disk, not counting the reserve."""
        try:
            return shutil.disk_usage(self._path.parent).free
        except OSError:
            return 0

    def release(self, size_bytes: int = RESERVE_BYTES) -> None:
        with suppress(OSError):
            os.truncate(self._path, max(self.size_bytes - size_bytes, 0))

    def fill(self) -> None:
        """Grows the reserve to its full size, as far as the disk allows."""
        if (size_bytes := self.size_bytes) < RESERVE_BYTES:
            # A file system that compresses would set nothing aside for zeros.
            block = os.urandom(_STEP_BYTES)
            with suppress(OSError), open(self._path, "ab", buffering=0, opener=open_private) as file:
                while size_bytes < RESERVE_BYTES:
                    size_bytes += file.write(block[: RESERVE_BYTES - size_bytes])
