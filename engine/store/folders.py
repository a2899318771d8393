"""The folders of weights. Each has a random name, never changes, and lives as long as a row refers to it."""

import re
import shutil
import threading
import uuid
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import msgspec

from engine.records.folders import PARTIAL
from engine.records.weights import Stored, versions_folder
from engine.store.database import Database
from engine.store.locks import ALONE, lock

_OUR_NAME = re.compile(f"[0-9a-f]{{32}}({re.escape(PARTIAL)})?")
_UNREFERENCED = """
    SELECT name FROM folders
    EXCEPT SELECT folder FROM checkpoints
    EXCEPT SELECT snapshot FROM runs WHERE snapshot IS NOT NULL
    EXCEPT SELECT folder FROM samplers WHERE folder IS NOT NULL
    EXCEPT SELECT folder FROM journal WHERE folder IS NOT NULL
"""


class _Folder(msgspec.Struct):
    checksum: str
    size_bytes: int


class Folders:
    def __init__(self, database: Database, weights_dir: Path, versions_dir: Path, backup_lock: Path) -> None:
        self._database = database
        self._weights_dir = weights_dir
        self._versions_dir = versions_dir
        self._backup_lock = backup_lock
        self._released = False
        self._abandoned: list[Path] = []
        self._probing = threading.Lock()  # around the backup lock, or one removal would take another for a backup

    def new(self) -> Path:
        """Where to write one. It is removed at the next start unless it has been added."""
        return self._weights_dir / uuid.uuid4().hex

    def add(self, stored: Stored, owner: str) -> str:
        """Returns its name, which a row must refer to by the end of the same transaction."""
        name = Path(stored.folder).name
        self._database.insert("folders", name=name, checksum=stored.checksum, size_bytes=stored.size_bytes, owner=owner)
        return name

    def get(self, name: str) -> Stored:
        [folder] = self._database.rows(_Folder, "SELECT * FROM folders WHERE name = ?", name)
        return Stored(str(self._weights_dir / name), folder.checksum, folder.size_bytes)

    def used_bytes(self, owner: str) -> int:
        """With those that are still being uploaded."""
        sums = (f"SELECT sum(size_bytes) FROM {table} WHERE owner = ?" for table in ("folders", "uploads"))
        return sum(self._database.value(sql, owner) or 0 for sql in sums)

    def in_use(self, ignored_sessions: Collection[str]) -> set[str]:
        """Those that a sampler answers from, or that a request loads or samples."""
        holders = "SELECT folder, session_id FROM samplers UNION SELECT folder, session_id FROM journal"
        return set(
            self._database.column(
                f"""SELECT folder FROM ({holders})
                    WHERE folder NOT NULL AND session_id NOT IN (SELECT value FROM json_each(?))""",
                msgspec.json.encode(list(ignored_sessions)).decode(),
            )
        )

    def versions_of(self, run_id: str) -> Path:
        """Where the worker keeps a run's unnamed versions."""
        return self._versions_dir / versions_folder(run_id)

    def release(self) -> None:
        """Note that a reference went, so that the next `collect` looks."""
        self._released = True

    def abandon(self, folder: Path) -> None:
        """Its writer is done with it, or dead. Unless it has been added, the next `collect` removes it."""
        if not self._database.value("SELECT 1 FROM folders WHERE name = ?", folder.name):
            self._abandoned += [folder, folder.with_name(folder.name + PARTIAL)]

    async def collect(self) -> None:
        """Remove the folders that nothing refers to."""
        if self._abandoned:
            abandoned, self._abandoned = self._abandoned, []
            await self.remove(abandoned)
        if not self._released:
            return
        deletion = f"DELETE FROM folders WHERE name IN ({_UNREFERENCED}) RETURNING name"
        names = self._database.freeing(lambda: self._database.column(deletion))
        self._released = False
        await self.remove(self._weights_dir / name for name in names)

    async def remove(self, folders: Iterable[Path]) -> None:
        """While a backup is being made, that is left to a later `collect`."""
        folders, removed = list(folders), False
        try:
            await self._database.durable()  # a power cut must not bring back a row whose files are gone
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
        """Remove what a crash left: half-written folders, whole ones without a row, and closed runs' versions."""
        self.release()
        kept = {self._weights_dir / name for name in self._database.column("SELECT name FROM folders")}
        kept |= {self.versions_of(run_id) for run_id in self._database.column("SELECT id FROM runs WHERE NOT closed")}
        # Only names of our own making: a user may have pointed --data-dir at a folder that holds other things.
        found = [*self._weights_dir.iterdir(), *self._versions_dir.iterdir()]
        _remove(folder for folder in found if folder not in kept and _OUR_NAME.fullmatch(folder.name))


def _remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
