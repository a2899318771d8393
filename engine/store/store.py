"""Opens a data folder. One server holds it; other commands may use it meanwhile."""

import fcntl
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from engine.records.errors import ServerError, StartupError
from engine.store.base_models import BaseModels
from engine.store.checkpoints import Checkpoints
from engine.store.database import Database
from engine.store.folders import Folders
from engine.store.journal import Journal
from engine.store.migrations import FORMAT_VERSION
from engine.store.proxy import Proxy
from engine.store.runs import Runs
from engine.store.samplers import Samplers
from engine.store.sessions import Sessions
from engine.store.uploads import Uploads

DATABASE = "warmloop.sqlite3"

_ALONE = fcntl.LOCK_EX | fcntl.LOCK_NB


class Store:
    """Plain methods commit at once, and `database.durable()` flushes them. Async methods do both."""

    def __init__(self, root: Path, database: Database) -> None:
        self.root = root
        self.weights_dir = root / "weights"
        self.versions_dir = root / "versions"
        self.scratch_dir = root / "warmloop.scratch"
        for folder in (self.weights_dir, self.versions_dir, self.scratch_dir):
            folder.mkdir(exist_ok=True)
        self.database = database
        self.folders = Folders(database, self.weights_dir, self.versions_dir)
        self.base_models = BaseModels(database)
        self.sessions = Sessions(database)
        self.runs = Runs(database, self.folders)
        self.checkpoints = Checkpoints(database, self.folders, self.runs)
        self.samplers = Samplers(database, self.folders)
        self.uploads = Uploads(database, self.folders, root / "uploads")
        self.journal = Journal(database, self.folders)
        self.proxy = Proxy(database)

    @property
    def signing_key(self) -> bytes:
        """This folder's own secret, so that signed links outlive a restart."""
        return bytes(self.database.value("SELECT signing_key FROM secrets"))

    @classmethod
    @contextmanager
    def open(cls, root: Path, *, server: bool = True, flush: bool = True) -> Iterator["Store"]:
        """A server has the folder's lock, and clears up after the last one. An older format is upgraded.

        Raises `StartupError`.
        """
        root = root.expanduser().absolute()
        with ExitStack() as stack:
            try:
                root.mkdir(parents=True, exist_ok=True, mode=0o700)
                with ExitStack() as opening:
                    # One process at a time, so that each finds the last one's upgrade finished.
                    _lock(opening, root / "opening.lock", fcntl.LOCK_EX)
                    if server and not _lock(stack, root / "server.lock", _ALONE):
                        raise StartupError(f"another server is using {root}: stop it, or pass another --data-dir")
                    database = stack.enter_context(closing(Database(root / DATABASE, flush=flush)))
                    if database.format < FORMAT_VERSION:
                        _upgrade(root, database, server)
                store = cls(root, database)
                if server:
                    store._clear_up()
                else:
                    _lock(stack, root / "guest.lock", fcntl.LOCK_SH)
            except (OSError, sqlite3.DatabaseError, ServerError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                raise StartupError(f"cannot use the data folder {root} ({reason}): pass another --data-dir") from error
            yield store

    def clear_session(self, session_id: str) -> None:
        """Drop all that a finished session kept, but for its checkpoints and the record of its runs."""
        with self.database.transaction():
            self.journal.drop_session(session_id)
            self.samplers.release(session_id)
            for run in self.runs.page(session_id=session_id).items:
                self.runs.close(run.id)

    def _clear_up(self) -> None:
        with ExitStack() as stack:
            # An import may be writing a folder that has no row yet.
            if _lock(stack, self.root / "guest.lock", _ALONE):
                self.folders.sweep()
        shutil.rmtree(self.scratch_dir, ignore_errors=True)
        self.scratch_dir.mkdir(exist_ok=True)
        self.proxy.retract()


def _upgrade(root: Path, database: Database, server: bool) -> None:
    """Never under a running process of an older release, whose tables would change beneath it."""
    found = database.format
    with ExitStack() as stack:
        others = ["guest.lock"] if server else ["guest.lock", "server.lock"]
        if not all(_lock(stack, root / name, _ALONE) for name in others):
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


def _lock(stack: ExitStack, path: Path, mode: int) -> bool:
    """The system drops the lock with the process, however that ends."""
    try:
        fcntl.flock(stack.enter_context(path.open("a")), mode)
    except BlockingIOError:
        return False
    return True
