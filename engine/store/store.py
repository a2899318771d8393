"""This module opens a data folder. Only one server holds it at a time, but other commands may use it meanwhile."""

import fcntl
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from engine.records.errors import NotFoundError, ServerError, StartupError
from engine.store.base_models import BaseModels
from engine.store.checkpoints import Checkpoints
from engine.store.database import Database
from engine.store.folders import Folders
from engine.store.history import Histories
from engine.store.holdings import Holdings
from engine.store.journal import Journal
from engine.store.keyless import hand_over
from engine.store.locks import ALONE, BACKUP_LOCK, GUEST_LOCK, OPENING_LOCK, SERVER_LOCK, lock
from engine.store.migrations import FORMAT_VERSION
from engine.store.permissions import make_private
from engine.store.proxy import Proxy
from engine.store.reserve import Reserve
from engine.store.responses import Responses
from engine.store.rollouts import Rollouts
from engine.store.runs import Run, Runs
from engine.store.samplers import Samplers
from engine.store.sessions import Sessions
from engine.store.uploads import Uploads
from engine.store.usage import UsageLog
from engine.system.folders import PRIVATE_FOLDER

DATABASE = "warmloop.sqlite3"

# A start needs this much room for SQLite's log, the log's index, and its own few writes.
_OPENING_BYTES = 1 << 20


class Store:
    """An open data folder, with one attribute for each kind of thing that it holds.

    Plain methods write at once, and `database.durable()` flushes what they wrote. Async methods do both.
    """

    def __init__(self, root: Path, database: Database) -> None:
        self.root = root
        self.weights_dir = root / "weights"
        self.versions_dir = root / "versions"
        self.scratch_dir = root / "warmloop.scratch"
        for folder in (self.weights_dir, self.versions_dir, self.scratch_dir, root / "uploads"):
            folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        (root / BACKUP_LOCK).touch()
        self.database = database
        database.script("""
            PRAGMA temp_store = MEMORY;
            -- Without this, triggers would miss the row that a REPLACE deletes.
            PRAGMA recursive_triggers = ON;
        """)
        self.folders = Folders(database, self.weights_dir, self.versions_dir, root / BACKUP_LOCK)
        self.base_models = BaseModels(database)
        self.sessions = Sessions(database)
        self.runs = Runs(database, self.folders)
        self.history = Histories(database)
        self.checkpoints = Checkpoints(database, self.folders, self.runs)
        self.samplers = Samplers(database)
        self.rollouts = Rollouts(database, self.samplers)
        self.uploads = Uploads(database, self.folders, root / "uploads")
        self.journal = Journal(database)
        self.responses = Responses(database)
        self.proxy = Proxy(database)
        # Only a server can use this, because only a server starts its counting.
        self.holdings = Holdings(database, self.folders, self.runs)
        self.usage = UsageLog(database)

    @property
    def signing_key(self) -> bytes:
        """This folder's own secret, so that signed links outlive a restart."""
        return bytes(self.database.value("SELECT signing_key FROM secrets"))

    @classmethod
    @contextmanager
    def open(cls, root: Path, *, server: bool = True, flush: bool = True, heir: str | None = None) -> Iterator["Store"]:
        """Opens the data folder, and upgrades it if its format is older.

        A server takes the folder's lock, and clears up after the last server. The `heir` becomes the owner of what was
        stored without keys. Raises `StartupError`.
        """
        root = root.expanduser().absolute()
        with ExitStack() as stack:
            try:
                root.mkdir(parents=True, exist_ok=True, mode=PRIVATE_FOLDER)
                with ExitStack() as opening:
                    # Processes open the folder one at a time, so that none meets another's upgrade or clearing up.
                    lock(opening, root / OPENING_LOCK, fcntl.LOCK_EX)
                    if server and not lock(stack, root / SERVER_LOCK, ALONE):
                        raise StartupError(f"another server is using {root}: stop it, or pass another --data-dir")
                    if server and shutil.disk_usage(root).free < _OPENING_BYTES:
                        Reserve(root).release(_OPENING_BYTES)
                    database = stack.enter_context(closing(Database(root / DATABASE, flush=flush)))
                    if database.format < FORMAT_VERSION:
                        _upgrade(root, database, server)
                    if not server:
                        lock(stack, root / GUEST_LOCK, fcntl.LOCK_SH)
                    database.catch_up(server=server)
                    store = cls(root, database)
                    if server:
                        store._clear_up()
                        if heir:
                            hand_over(database, heir)
                        store.holdings.start_counting()
                    make_private(root)
            except (OSError, sqlite3.DatabaseError, ServerError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                raise StartupError(f"cannot use the data folder {root} ({reason}): pass another --data-dir") from error
            yield store

    def clear_session(self, session_id: str, reason: str | None = None) -> None:
        """Releases all that a finished session kept, except for its checkpoints and the record of its runs.

        `journal.purge` then deletes its requests and results.
        """

        def clear() -> None:
            self.journal.discard_session(session_id)
            self.samplers.release(session_id)
            for run in self.runs.page(session_id=session_id).items:
                self.close_run(run, reason)

        self.database.freeing(clear)

    def close_run(self, run: Run, reason: str | None = None) -> None:
        """Closes a run, releases its snapshot and marks its journal for `journal.purge`.

        Its client is told the `reason`.
        """

        def close() -> None:
            self.journal.cut(run)
            self.runs.close(run.id, reason)

        self.database.freeing(close)
        self.holdings.forget_versions(run.owner, run.id)

    def state_bytes(self, run: Run) -> int:
        """Returns the size of the run's snapshot and unnamed versions, which go when it closes."""
        snapshot_bytes = self.folders.get(run.snapshot).size_bytes if run.snapshot else 0
        return snapshot_bytes + self.holdings.version_bytes(run.owner, run.id)

    async def refresh_usage(self) -> None:
        """Brings the tables of usage up to date. On a full disk they stay behind, and can still be read."""
        await self.holdings.measure()
        with suppress(ServerError):
            self.usage.write()
            self.usage.write_disk({owner: self.holdings.of(owner).total_bytes for owner in self.holdings.owners()})

    def _clear_up(self) -> None:
        with ExitStack() as stack:
            # An import may be writing a folder that has no row yet.
            if lock(stack, self.root / GUEST_LOCK, ALONE):
                self.folders.sweep()
        shutil.rmtree(self.scratch_dir, ignore_errors=True)
        self.scratch_dir.mkdir(PRIVATE_FOLDER, exist_ok=True)
        self.proxy.retract_all()


def check_used(root: Path) -> None:
    """Raises `NotFoundError` unless `root` is a data folder.

    A command that only reads calls this first, because opening a misspelt path would create it.
    """
    if not (root / DATABASE).exists():
        raise NotFoundError(f"no server has used {root}: pass the server's --data-dir")


def _upgrade(root: Path, database: Database, server: bool) -> None:
    """Upgrades the database, unless a process of an older release is using it, whose tables would change beneath it."""
    found = database.format
    with ExitStack() as stack:
        others = [GUEST_LOCK] if server else [GUEST_LOCK, SERVER_LOCK]
        if not all(lock(stack, root / name, ALONE) for name in others):
            raise StartupError(
                f"an older warmloop is using {root}, which this one would upgrade from format {found} to "
                f"{FORMAT_VERSION}: stop it first, or run this command with that release"
            )
        try:
            database.upgrade()
        except sqlite3.OperationalError as error:
            if not found:
                raise
            raise StartupError(
                f"{root} could not be upgraded from format {found} to {FORMAT_VERSION} ({error}), and is as it was: "
                "check that its disk has room, and try again"
            ) from error
