"""Copies a checkpoint out of the data folder. The destination appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.records.errors import NotFoundError, ServerError, UserError
from engine.records.folders import verify
from engine.store import Checkpoint, Store
from engine.store.store import DATABASE


def find_checkpoint(data_dir: Path, path: str) -> tuple[Checkpoint, Path]:
    """Returns it with its folder, whose checksum has been verified."""
    if not (data_dir / DATABASE).exists():
        raise NotFoundError(f"no server has used {data_dir}: pass the server's --data-dir")
    with Store.open(data_dir, server=False) as store:
        checkpoint = store.checkpoints.get(path)
        stored = store.folders.get(checkpoint.folder)
    verify(Path(stored.folder), stored.checksum)
    return checkpoint, Path(stored.folder)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` if the block succeeds."""
    try:
        if destination.exists() and (destination.is_file() or any(destination.iterdir())):
            raise UserError(f"{destination} already exists: name a new or empty folder")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".export-") as scratch:
            folder = Path(scratch, "folder")
            folder.mkdir()
            yield folder
            folder.rename(destination)
    except OSError as error:
        raise ServerError(f"{destination} could not be written: {error.strerror or error}") from error
