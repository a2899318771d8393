"""Stages the folder that a command writes its result to, so that it appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.records.errors import ServerError, UserError


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` if the block succeeds."""
    try:
        if destination.exists() and (destination.is_file() or any(destination.iterdir())):
            raise UserError(f"{destination} already exists: name a new or empty folder")
        # A mount point, such as a container's volume, cannot be replaced, and its parent is on another disk.
        if destination.is_mount():
            raise UserError(f"{destination} is a mount point: name a new folder inside it")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".warmloop-") as scratch:
            folder = Path(scratch, "folder")
            folder.mkdir()
            if destination.exists():  # Whoever made it may have closed it to others.
                shutil.copymode(destination, folder)
            yield folder
            folder.rename(destination)
    except OSError as error:
        raise ServerError(f"{destination} could not be written: {error.strerror or error}") from error
