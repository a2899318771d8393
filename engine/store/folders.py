"""This module keeps the folders of weights.

Each has a random name, never changes, and lives as long as a row refers to it.
"""

import re
import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec

from engine.records.weights import Stored, versions_folder
from engine.store.database import Database, as_json
from engine.store.locks import ALONE, lock
from engine.system.folders import PARTIAL

_OUR_NAME = re.compile(f"[0-9a-f]{{32}}({re.escape(PARTIAL)})?")
_REFERENCES = {"checkpoints": "folder", "runs": "snapshot", "samplers": "folder", "journal": "folder"}
_IS_UNREFERENCED = " AND ".join(
    f"NOT EXISTS (SELECT 1 FROM {table} WHERE {column} = folders.name)" for table, column in _REFERENCES.items()
)
_COLLECTED_AT_ONCE = 250


class _Folder(msgspec.Struct):
    checksum: str
    size_bytes: int


class Folders:
    def __init__(self, database: Database, weights_dir: Path, versions_dir: Path, backup_lock: Path) -> None:
        self._database = database
        self._weights_dir = weights_dir
        self._versions_dir = versions_dir
        self._backup_lock = backup_lock
        self._abandoned: list[Path] = []
        # Removals probe the backup lock one at a time, or else one would take another for a backup.
        self._probing = threading.Lock()
        # This counts the requests without a session, by the folder that they are reading.
        self._serving: Counter[str] = Counter()
        self._served_at: dict[str, float] = {}
        self._watch_references()

    def _watch_references(self) -> None:
        """Adds triggers that note each folder which loses a reference, so that `collect` need look at no other."""
        self._database.script("CREATE TEMP TABLE released (name TEXT PRIMARY KEY) WITHOUT ROWID")
        for table, column in _REFERENCES.items():
            note = f"WHEN OLD.{column} NOT NULL BEGIN REPLACE INTO released VALUES (OLD.{column}); END"
            self._database.script(f"""
                CREATE TEMP TRIGGER {table}_released AFTER DELETE ON {table} {note};
                CREATE TEMP TRIGGER {table}_moved AFTER UPDATE OF {column} ON {table} {note};
            """)

    def new(self) -> Path:
        """Returns a path at which to write a folder.

        The folder is removed at the next start unless it has been added.
        """
        return self._weights_dir / uuid.uuid4().hex

    def add(self, stored: Stored, owner: str, *, is_snapshot: bool = False) -> str:
        """Registers a finished folder and returns its name, which a row must refer to by the end of the same
        transaction.
        """
        name = Path(stored.folder).name
        sql = "INSERT INTO folders VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET owner = excluded.owner"
        self._database.write(sql, name, stored.checksum, stored.size_bytes, owner, is_snapshot)
        return name

    def get(self, name: str) -> Stored:
        [folder] = self._database.rows(_Folder, "SELECT * FROM folders WHERE name = ?", name)
        return Stored(str(self._weights_dir / name), folder.checksum, folder.size_bytes)

    def used_bytes(self, owner: str) -> int:
        """Returns the size of the owner's checkpoints, with those that are still being uploaded."""
        uploading = self._database.value("SELECT sum(size_bytes) FROM uploads WHERE owner = ?", owner)
        return self._total_bytes(owner, is_snapshot=False) + int(uploading or 0)

    def snapshot_bytes(self, owner: str) -> int:
        return self._total_bytes(owner, is_snapshot=True)

    def _total_bytes(self, owner: str, *, is_snapshot: bool) -> int:
        sql = "SELECT size_bytes FROM folder_totals WHERE owner = ? AND is_snapshot = ?"
        return int(self._database.value(sql, owner, is_snapshot) or 0)

    @contextmanager
    def serving(self, name: str) -> Iterator[None]:
        """Keeps a folder for a request that has no session, and so no row that would refer to the folder."""
        self._serving[name] += 1
        try:
            yield
        finally:
            self._serving -= Counter([name])
            self._served_at[name] = time.time()

    def is_served(self, name: str, since: float) -> bool:
        """Returns whether a request without a session is reading the folder, or has done so since that time."""
        return name in self._serving or self._served_at.get(name, since) > since

    def sessions_using(self, name: str) -> set[str]:
        """Returns the sessions with a sampler that answers from the folder, or a request that loads or samples it."""
        selects = (f"SELECT session_id FROM {table} WHERE folder = ?1" for table in ("samplers", "journal"))
        return set(self._database.column(" UNION ".join(selects), name))

    def versions_of(self, run_id: str) -> Path:
        """Returns the folder in which the worker keeps a run's unnamed versions."""
        return self._versions_dir / versions_folder(run_id)

    def abandon(self, folder: Path) -> None:
        """Notes that a folder's writer is done or dead.

        Unless the folder has been added, the next `collect` removes it.
        """
        if not self._database.value("SELECT 1 FROM folders WHERE name = ?", folder.name):
            self._abandoned += [folder, folder.with_name(folder.name + PARTIAL)]

    async def collect(self) -> None:
        """Removes the folders that nothing refers to."""
        if self._abandoned:
            abandoned, self._abandoned = self._abandoned, []
            await self.remove(abandoned)
        due = "SELECT name FROM released WHERE name NOT IN (SELECT value FROM json_each(?)) LIMIT ?"
        while names := self._database.column(due, as_json(list(self._serving)), _COLLECTED_AT_ONCE):
            unreferenced = self._database.freeing(partial(self._delete_unreferenced, names))
            for name in unreferenced:
                self._served_at.pop(name, None)
            await self.remove(self._weights_dir / name for name in unreferenced)

    def _delete_unreferenced(self, names: list[str]) -> list[str]:
        is_named = "name IN (SELECT value FROM json_each(?))"
        self._database.write(f"DELETE FROM released WHERE {is_named}", as_json(names))
        deletion = f"DELETE FROM folders WHERE {is_named} AND {_IS_UNREFERENCED} RETURNING name"
        return self._database.column(deletion, as_json(names))

    async def remove(self, folders: Iterable[Path]) -> None:
        """Removes the folders from the disk. While a backup is being made, that is left to a later `collect`."""
        folders = list(folders)
        removed = False
        try:
            # The deletes are flushed first, so that a power cut cannot bring back a row whose files are gone.
            await self._database.durable()
            removed = await anyio.to_thread.run_sync(self._remove_unless_backing_up, folders)
        finally:
            if not removed:
                self._abandoned += folders

    def _remove_unless_backing_up(self, folders: list[Path]) -> bool:
        # A backup that starts after this look finds no row that names them.
        with self._probing, ExitStack() as stack, suppress(OSError):
            if not lock(stack, self._backup_lock, ALONE):
                return False
        _remove(folders)
        return True

    def sweep(self) -> None:
        """Removes what a crash left: half-written folders, whole ones without a row, and closed runs' versions."""
        self._database.script("REPLACE INTO released SELECT name FROM folders")
        kept = {self._weights_dir / name for name in self._database.column("SELECT name FROM folders")}
        kept |= {self.versions_of(run_id) for run_id in self._database.column("SELECT id FROM runs WHERE NOT closed")}
        # Only names of our own making go, since a user may have pointed --data-dir at a folder that holds other things.
        found = [*self._weights_dir.iterdir(), *self._versions_dir.iterdir()]
        _remove(folder for folder in found if folder not in kept and _OUR_NAME.fullmatch(folder.name))


def _remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
