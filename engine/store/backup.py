"""A backup copies a data folder as of one moment, while a server may be using it.

The database is copied in one transaction. The folders that it names never change, and until the copy is done the
server removes none. The source is only read, so one of an older format stays in it.
"""

import fcntl
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine.records.errors import ServerError
from engine.store.locks import BACKUP_LOCK, GUEST_LOCK, lock
from engine.store.redo_log import read_records, replay
from engine.store.store import DATABASE, check_used
from engine.system.folders import PARTIAL, flush, restrict, verify

_USERS_OF_FOLDER = """
    SELECT 'a checkpoint of ' || run_id FROM checkpoints WHERE folder = ?1
    UNION SELECT 'the snapshot of ' || id FROM runs WHERE snapshot = ?1
"""


@dataclass(frozen=True)
class Backup:
    folders: int
    size_bytes: int
    # These name the checkpoints and snapshots that could not be read from the source as they were written.
    damaged: list[str]


def back_up(root: Path, into: Path) -> Backup:
    """Copies the data folder `root` into the empty folder `into`. Raises `OSError` if that cannot be written."""
    check_used(root)
    restrict(into)
    try:
        with _nothing_removed(root), closing(sqlite3.connect(into / DATABASE)) as copy:
            # The redo log is read first, so that any group which this read misses is in the database by then.
            records = read_records(root)
            with closing(sqlite3.connect(f"{(root / DATABASE).as_uri()}?mode=ro", uri=True)) as source:
                source.backup(copy)
            with copy:
                replay(copy, records)
            checksums = copy.execute("SELECT name, checksum FROM folders").fetchall()
            damaged = [
                user
                for name, checksum in checksums
                if not _copy_checked(root / "weights" / name, into / "weights" / name, checksum)
                for (user,) in copy.execute(_USERS_OF_FOLDER, [name])
            ]
            for folder in [*root.glob("versions/*/*"), *root.glob("uploads/*")]:
                if not folder.name.endswith(PARTIAL):
                    _copy_if_there(folder, into / folder.relative_to(root))
    except sqlite3.Error as error:
        raise ServerError(f"the database of {root} could not be copied: {error}") from error
    written = list(into.rglob("*"))
    for path in [*written, into]:
        restrict(path)
        flush(path)
    return Backup(len(checksums), sum(path.stat().st_size for path in written if path.is_file()), damaged)


@contextmanager
def _nothing_removed(root: Path) -> Iterator[None]:
    """Keeps servers from removing folders: the guest lock stops one that starts meanwhile, and the backup lock one that
    is running.
    """
    with ExitStack() as stack:
        for name in (GUEST_LOCK, BACKUP_LOCK):
            # No lock file is created, since one that root made for a nightly backup would shut the server out.
            if (root / name).exists():
                lock(stack, root / name, fcntl.LOCK_SH)
        yield


def _copy_checked(source: Path, target: Path, checksum: str) -> bool:
    _copy_if_there(source, target)
    try:
        verify(target, checksum)
    except ServerError:
        return False
    return True


def _copy_if_there(source: Path, target: Path) -> None:
    """Copies a folder whole or not at all, since a worker may evict an unnamed version at any time."""
    try:
        files = [file for file in source.iterdir() if not file.name.endswith(PARTIAL)]
        target.mkdir(parents=True)
        for file in files:
            shutil.copyfile(file, target / file.name)
        # A folder is renamed before its files go. So if it is still there, the list of files was complete.
        source.stat()
    except (FileNotFoundError, NotADirectoryError):
        shutil.rmtree(target, ignore_errors=True)
