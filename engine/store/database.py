"""This module owns the SQLite connection.

Transactions run on the event loop and never wait for the disk: each goes to the operating system as it ends, which is
enough to survive `kill -9`. `durable` then flushes in a thread, once for all transactions so far, against a power cut.
A busy server commits in groups, as `group_commit.py` explains.
"""

import asyncio
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from engine.records.errors import ServerError, StartupError
from engine.store.group_commit import GroupCommit
from engine.store.locks import ALONE, GUEST_LOCK, lock
from engine.store.migrations import FORMAT_VERSION, migrate
from engine.store.reserve import RESERVE_BYTES, Reserve
from engine.system.folders import PRIVATE_FILE, flush_to_drive

_PAGE_BYTES = 4096
_LOG_BYTES = 32 << 20
# The write-ahead log grows this far only if `tidy` has failed to fold it into the database, and then a commit folds it.
_LARGEST_LOG_BYTES = 1 << 30
_FOLDS_AT_ONCE = 4
# The cache holds a whole group, so that the group can be run again on a full disk.
_CACHE_KIB = 16 << 10
# Groups are used from this many transactions between two calls of `tidy`. Fewer write too little for groups to matter.
_BUSY_TRANSACTIONS = 20
_LOCK_TIMEOUT_S = 30
_ROOMY_BYTES = 1 << 30
_VACUUM_PAGES = 256
_VACUUMS_AT_ONCE = 8
_JSON_TYPES = (list, dict, msgspec.Struct)

Row = TypeVar("Row", bound=msgspec.Struct)
Result = TypeVar("Result")

# This is set only inside `in_thread`.
_THREADS_CONNECTION = ContextVar[sqlite3.Connection]("connection")

sqlite3.register_converter("JSON", json.loads)


def as_json(value: object) -> str:
    """Returns a record or a list as JSON text, for a JSON column or for a statement that reads it with `json_each`."""
    return msgspec.json.encode(value).decode()


@dataclass(frozen=True)
class Page(Generic[Row]):
    """One page of a listing, with the number of rows in the whole listing."""

    items: list[Row]
    total: int


class Database:
    def __init__(self, path: Path, *, flush: bool = True) -> None:
        # This is the total time spent in transactions.
        self.busy_s = 0.0
        self._path = path
        self._flush = flush
        self.reserve = Reserve(path.parent)
        # This counts the transactions that have ended, whether alone or in a group.
        self._commits = 0
        self._commits_at_tidy = 0
        self._flushed = 0
        # This event is set when the flush that is under way ends.
        self._flushing: asyncio.Event | None = None
        # The database has threads of its own, so that a flush never queues behind other work.
        self._threads = anyio.CapacityLimiter(2)
        self._readers = anyio.CapacityLimiter(2)
        with suppress(FileExistsError):
            # SQLite gives its log the same mode as this file.
            path.touch(PRIVATE_FILE, exist_ok=False)
        self._connection = sqlite3.connect(
            path, timeout=_LOCK_TIMEOUT_S, isolation_level=None, detect_types=sqlite3.PARSE_DECLTYPES
        )
        self._group = GroupCommit(self._connection, path.parent)
        self._connection.row_factory = sqlite3.Row
        try:
            self._prepare()
        except BaseException:
            self._connection.close()
            raise
        self._log = os.open(f"{path}-wal", os.O_RDONLY)

    @property
    def format(self) -> int:
        """The number of the stored format, which is 0 while the database is empty."""
        return int(self.value("PRAGMA user_version"))

    def _prepare(self) -> None:
        if (found := self.format) > FORMAT_VERSION:
            raise StartupError(
                f"{self._path.parent} has format {found}, but this warmloop reads up to {FORMAT_VERSION}: "
                "upgrade warmloop, or pass another --data-dir"
            )
        # Only a new database gets this setting: it takes the write lock, which a running server may hold.
        if not found:
            self._connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._connection.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA checkpoint_fullfsync = ON;
            PRAGMA secure_delete = OFF;
            PRAGMA cache_size = -{_CACHE_KIB};
            PRAGMA wal_autocheckpoint = {_LARGEST_LOG_BYTES // _PAGE_BYTES};
            PRAGMA journal_size_limit = {_LOG_BYTES};
        """)
        # The first read creates the write-ahead log.
        self.value("PRAGMA schema_version")

    def upgrade(self) -> None:
        """Migrates the database to the current format. The caller makes sure that no other process is using it."""
        # The redo log goes first, because its statements are written for the old format.
        self._group.catch_up()
        migrate(self._connection, self.format)

    def catch_up(self, *, server: bool) -> None:
        """Takes in what is only in the redo log, which a server then takes over. A guest must hold its lock first."""
        self._using_reserve(self._group.catch_up)
        if server:
            flush_to_drive(self._log)
            self._group.open_redo_log()

    def close(self) -> None:
        # If the commit fails, the group is left in the redo log.
        with suppress(ServerError):
            self._commit_group()
        self._group.close()
        os.close(self._log)
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Runs the block's statements all or not at all, and raises `ServerError` if they cannot be written.

        An inner transaction is part of the outer one. The block must never await.
        """
        if self._group.in_transaction:
            yield
            return
        started = time.perf_counter()
        with self._reporting_failure(), self._group.transaction():
            yield
        self._commits += 1
        self.busy_s += time.perf_counter() - started

    def _commit_group(self) -> None:
        self._using_reserve(self._group.commit)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            # A group must not grow while it cannot be committed.
            self._group.is_enabled = False
            reason = error.strerror if isinstance(error, OSError) else error
            raise ServerError(f"the server could not write to its data folder: {reason}") from error

    def freeing(self, change: Callable[[], Result]) -> Result:
        """Runs `change` in a transaction that makes room, and so may use the disk's reserve. `change` may run twice."""

        def transact() -> Result:
            with self.transaction():
                return change()

        return change() if self._group.in_transaction else self._using_reserve(transact)

    def _using_reserve(self, write: Callable[[], Result]) -> Result:
        """Tries `write` a second time, with the reserve's room, if it fails."""
        try:
            with self._reporting_failure():
                return write()
        except ServerError:
            if not self.reserve.size_bytes:
                raise
        self.reserve.release()
        try:
            with self._reporting_failure():
                return write()
        finally:
            # The reserve is refilled at once, before another writer takes the room that is left.
            self.reserve.fill()

    async def durable(self) -> None:
        """Waits until every transaction so far is on the disk."""
        wanted = self._commits
        while self._flush and self._flushed < wanted:
            # A lock would let only one waiter go in each turn of the event loop, so this is an event.
            if self._flushing:
                await self._flushing.wait()
                continue
            reached, self._flushing = self._commits, asyncio.Event()
            try:
                await self._flush_logs()
                self._flushed = reached
            except OSError as error:
                raise ServerError(f"the server could not write to its data folder: {error.strerror}") from error
            finally:
                self._flushing.set()
                self._flushing = None

    async def _flush_logs(self) -> None:
        """Flushes SQLite's write-ahead log if it has new commits, and the redo log if a group is open."""
        group, commits = self._group, self._group.commits
        unflushed = [self._log] if commits > group.flushed_commits else []
        if (redo_log := group.redo_descriptor) is not None:
            unflushed.append(redo_log)
        for descriptor in unflushed:
            await anyio.to_thread.run_sync(flush_to_drive, descriptor, limiter=self._threads)
        group.flushed_commits = commits

    async def tidy(self) -> None:
        """Commits the open group, gives free pages back and folds a long log. A server calls it every second."""
        free_bytes = self.reserve.free_bytes
        is_roomy = free_bytes > _ROOMY_BYTES
        is_busy = self._commits - self._commits_at_tidy >= _BUSY_TRANSACTIONS
        self._commits_at_tidy = self._commits
        self._group.is_enabled = is_busy and is_roomy and not self._has_guest()
        # On a full disk, the next round tries again.
        with suppress(ServerError):
            self._commit_group()
        # While the disk has room, some free pages are kept for later rows.
        spare_bytes = 2 * _LOG_BYTES if is_roomy else 0
        has_vacuumed = await self._vacuum(spare_bytes, is_short=free_bytes < RESERVE_BYTES)
        if has_vacuumed or not is_roomy or os.fstat(self._log).st_size > _LOG_BYTES:
            await self._fold_log()
        self.reserve.fill()

    def _has_guest(self) -> bool:
        """Returns whether another process uses the database, which an open group would lock out."""
        with ExitStack() as stack, suppress(OSError):
            return not lock(stack, self._path.with_name(GUEST_LOCK), ALONE)
        return True

    async def _vacuum(self, spare_bytes: int, *, is_short: bool) -> bool:
        """Gives some free pages back to the file system, and returns whether there were any."""
        for done in range(_VACUUMS_AT_ONCE):
            if self.value("PRAGMA freelist_count") * _PAGE_BYTES <= spare_bytes:
                return done > 0
            if is_short and self.reserve.size_bytes > RESERVE_BYTES // 2:
                # Moving pages takes room, because they go through the write-ahead log.
                self.reserve.release(2 * _VACUUM_PAGES * _PAGE_BYTES)
            # On a full disk, the next round tries again.
            with suppress(sqlite3.OperationalError, ServerError):
                self.script(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
            if is_short:
                await self._fold_log()
                self.reserve.fill()
        return True

    async def _fold_log(self) -> None:
        """Copies SQLite's log into the database in a thread, since that flushes both.

        SQLite reuses its log only in a transaction that begins once all of it is copied. So a copy that a commit has
        overtaken is repeated, and a group that began meanwhile begins again. The next commit then flushes the log's new
        header, which is the one flush that SQLite gives no way to move off the event loop.
        """
        for _ in range(_FOLDS_AT_ONCE):
            commits = self._group.commits
            await anyio.to_thread.run_sync(_checkpoint, self._path, limiter=self._threads)
            if self._group.commits == commits:
                # The next statement resumes the group from the redo log.
                self._connection.rollback()
                return

    def script(self, sql: str) -> None:
        """Runs SQL statements outside any transaction."""
        self._commit_group()
        self._connection.executescript(sql)

    def write(self, sql: str, *values: object) -> int:
        """Runs one statement, and returns how many rows it changed."""
        return self._write(sql, values).rowcount

    def _write(self, sql: str, values: Sequence[object]) -> sqlite3.Cursor:
        # Entering a transaction that is open already would cost as much as the statement.
        if not self._group.in_transaction:
            with self.transaction():
                return self._write(sql, values)
        cursor = self._connection.execute(sql, values)
        if cursor.rowcount:
            self._group.note(sql, [values])
        return cursor

    def write_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        rows = list(rows)
        with self.transaction():
            if self._connection.executemany(sql, rows).rowcount:
                self._group.note(sql, rows)

    def insert(self, table: str, **columns: object) -> int:
        """Adds or replaces a row, and returns its rowid. Lists, dicts and records become JSON."""
        values = [json.dumps(msgspec.to_builtins(v)) if isinstance(v, _JSON_TYPES) else v for v in columns.values()]
        sql = f"REPLACE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        return self._write(sql, values).lastrowid or 0

    def batch(self, select: str, *values: object, max_rows: int, max_bytes: int) -> list[int]:
        """Returns the first rowids of a query for rowids and sizes, ending with the row that reaches either limit."""
        rowids, total_bytes = [], 0
        for rowid, size_bytes in self._run(f"{select} LIMIT ?", (*values, max_rows)):
            rowids.append(rowid)
            total_bytes += size_bytes or 0
            if total_bytes >= max_bytes:
                break
        return rowids

    def delete_rows(self, table: str, rowids: list[int]) -> None:
        """Deletes those rows, even on a full disk."""
        delete = f"DELETE FROM {table} WHERE rowid IN (SELECT value FROM json_each(?))"
        self.freeing(lambda: self.write(delete, as_json(rowids)))

    async def in_thread(self, read: Callable[[], Result]) -> Result:
        """Runs `read`, whose work grows with a table, off the event loop.

        Its queries see the database as of one moment. It cannot write, and has no temporary tables.
        """

        def run() -> Result:
            uri = f"{self._path.as_uri()}?mode=ro"
            with closing(sqlite3.connect(uri, uri=True, detect_types=sqlite3.PARSE_DECLTYPES)) as connection:
                connection.row_factory = sqlite3.Row
                connection.execute("BEGIN")
                _THREADS_CONNECTION.set(connection)
                return read()

        # The thread's connection would not see an open group.
        self._commit_group()
        return await anyio.to_thread.run_sync(run, limiter=self._readers)

    def _run(self, sql: str, values: Sequence[object]) -> list[sqlite3.Row]:
        """Returns a statement's rows. It may be one that writes too, as `DELETE … RETURNING` does."""
        if reader := _THREADS_CONNECTION.get(None):
            return reader.execute(sql, values).fetchall()
        if self._group.is_rolled_back:
            with self._reporting_failure():
                self._group.resume()
        changes = self._connection.total_changes
        rows = self._connection.execute(sql, values).fetchall()
        if self._connection.total_changes != changes:
            self._group.note(sql, [values])
        return rows

    def raw_rows(self, sql: str, *values: object) -> list[sqlite3.Row]:
        return self._run(sql, values)

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self._run(sql, values)]

    def value(self, sql: str, *values: object) -> Any:
        return next(iter(self.column(sql, *values)), None)

    def rows(self, kind: type[Row], sql: str, *values: object) -> list[Row]:
        return [msgspec.convert(dict(row), kind, strict=False) for row in self._run(sql, values)]

    def row(self, kind: type[Row], sql: str, *values: object) -> Row | None:
        return next(iter(self.rows(kind, sql, *values)), None)

    def page(
        self, kind: type[Row], select: str, filters: dict[str, object], limit: int | None, offset: int
    ) -> Page[Row]:
        """Returns a page of rows, newest first, among those whose columns equal the `filters` that are not None."""
        given = {column: value for column, value in filters.items() if value is not None}
        sql = f"SELECT * FROM ({select}) WHERE {' AND '.join(f'{column} = ?' for column in given) or 'true'}"
        window = (-1 if limit is None else limit, offset)
        items = self.rows(kind, f"{sql} ORDER BY created_at DESC LIMIT ? OFFSET ?", *given.values(), *window)
        return Page(items, self.value(f"SELECT count(*) FROM ({sql})", *given.values()))


def _checkpoint(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection, suppress(sqlite3.OperationalError):
        connection.executescript("PRAGMA checkpoint_fullfsync = ON; PRAGMA wal_checkpoint(PASSIVE)")
