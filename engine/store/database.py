"""The SQLite connection.

Transactions run on the event loop and never wait for the disk: a commit goes to the operating system, which is enough
to survive `kill -9`. `durable` then flushes the log in a thread, once for all commits so far, to survive a power cut.
"""

import asyncio
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from engine.records.errors import ServerError, StartupError
from engine.records.folders import flush_to_drive
from engine.store.migrations import FORMAT_VERSION, migrate
from engine.store.reserve import RESERVE_BYTES, Reserve

_PAGE_BYTES = 4096
_LOG_BYTES = 32 << 20
_ROOMY_BYTES = 1 << 30
_VACUUM_PAGES = 256
_VACUUMS_AT_ONCE = 8
_JSON_TYPES = (list, dict, msgspec.Struct)

Row = TypeVar("Row", bound=msgspec.Struct)
Result = TypeVar("Result")

_THREADS_CONNECTION = ContextVar[sqlite3.Connection]("connection")  # set only inside `in_thread`

sqlite3.register_converter("JSON", json.loads)


@dataclass(frozen=True)
class Page(Generic[Row]):
    items: list[Row]
    total: int


class Database:
    def __init__(self, path: Path, *, flush: bool = True) -> None:
        self.busy_s = 0.0  # spent in transactions
        self._path = path
        self._flush = flush
        self.reserve = Reserve(path.parent)
        self._commits = 0
        self._flushed = 0
        self._flushing: asyncio.Event | None = None  # set when the flush under way ends
        # Its own threads, so that a flush never queues behind other work.
        self._threads = anyio.CapacityLimiter(2)
        self._readers = anyio.CapacityLimiter(2)
        self._connection = sqlite3.connect(path, isolation_level=None, detect_types=sqlite3.PARSE_DECLTYPES)
        self._connection.row_factory = sqlite3.Row
        try:
            self._prepare()
        except BaseException:
            self._connection.close()
            raise
        self._log = os.open(f"{path}-wal", os.O_RDONLY)

    @property
    def format(self) -> int:
        """0 while it is empty."""
        return int(self.value("PRAGMA user_version"))

    def _prepare(self) -> None:
        if (found := self.format) > FORMAT_VERSION:
            raise StartupError(
                f"{self._path.parent} has format {found}, but this warmloop reads up to {FORMAT_VERSION}: "
                "upgrade warmloop, or pass another --data-dir"
            )
        self._connection.executescript(f"""
            PRAGMA auto_vacuum = INCREMENTAL;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA checkpoint_fullfsync = ON;
            PRAGMA secure_delete = OFF;
            PRAGMA wal_autocheckpoint = {_LOG_BYTES // _PAGE_BYTES};
            PRAGMA journal_size_limit = {_LOG_BYTES};
        """)
        self.value("PRAGMA schema_version")  # the first read makes the log

    def upgrade(self) -> None:
        """To the current format. The caller sees to it that no other process is using the database."""
        migrate(self._connection, self.format)

    def close(self) -> None:
        os.close(self._log)
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing; an inner one is part of the outer. Never await inside. Raises `ServerError`."""
        if self._connection.in_transaction:
            yield
            return
        started = time.perf_counter()
        try:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.OperationalError as error:
            raise ServerError(f"the server could not write to its data folder: {error}") from error
        self._commits += 1
        self.busy_s += time.perf_counter() - started

    def freeing(self, change: Callable[[], Result]) -> Result:
        """A transaction that makes room, and so may use the reserve when the disk is full. `change` may run twice."""
        is_inner = self._connection.in_transaction
        try:
            with self.transaction():
                return change()
        except ServerError:
            if is_inner or not self.reserve.size_bytes:
                raise
        self.reserve.release()
        try:
            with self.transaction():
                return change()
        finally:
            self.reserve.fill()  # at once, before another writer takes the rest

    async def durable(self) -> None:
        """Wait until every commit so far is on the disk."""
        wanted = self._commits
        while self._flush and self._flushed < wanted:
            if self._flushing:  # not a lock, which would let only one waiter go in each turn of the event loop
                await self._flushing.wait()
                continue
            reached, self._flushing = self._commits, asyncio.Event()
            try:
                await anyio.to_thread.run_sync(flush_to_drive, self._log, limiter=self._threads)
                self._flushed = reached
            except OSError as error:
                raise ServerError(f"the server could not write to its data folder: {error.strerror}") from error
            finally:
                self._flushing.set()
                self._flushing = None

    async def tidy(self) -> None:
        """Give free pages back, and fold the log into the database so that no commit has much of that to do."""
        free_bytes = self.reserve.free_bytes
        is_short = free_bytes < RESERVE_BYTES
        spare_bytes = 2 * _LOG_BYTES if free_bytes > _ROOMY_BYTES else 0  # later rows use them again
        for _ in range(_VACUUMS_AT_ONCE):
            if self.value("PRAGMA freelist_count") * _PAGE_BYTES <= spare_bytes:
                break
            if is_short and self.reserve.size_bytes > RESERVE_BYTES // 2:
                self.reserve.release(2 * _VACUUM_PAGES * _PAGE_BYTES)  # pages move by way of the log
            with suppress(sqlite3.OperationalError):  # a full disk; the next round tries again
                self.script(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
            if is_short:
                await anyio.to_thread.run_sync(self._fold_log, limiter=self._threads)
                self.reserve.fill()
        await anyio.to_thread.run_sync(self._fold_log, limiter=self._threads)
        self.reserve.fill()

    def _fold_log(self) -> None:
        connection = sqlite3.connect(self._path)
        with suppress(sqlite3.OperationalError):
            connection.executescript("PRAGMA checkpoint_fullfsync = ON; PRAGMA wal_checkpoint(PASSIVE)")
        connection.close()

    def script(self, sql: str) -> None:
        """Statements outside any transaction."""
        self._connection.executescript(sql)

    def write(self, sql: str, *values: object) -> int:
        """Returns how many rows changed."""
        return self._write(sql, values).rowcount

    def _write(self, sql: str, values: Sequence[object]) -> sqlite3.Cursor:
        if self._connection.in_transaction:  # entering again would cost as much as the statement
            return self._connection.execute(sql, values)
        with self.transaction():
            return self._connection.execute(sql, values)

    def write_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction():
            self._connection.executemany(sql, rows)

    def insert(self, table: str, **columns: object) -> int:
        """Adds or replaces a row, and returns its rowid. Lists, dicts and records become JSON."""
        values = [json.dumps(msgspec.to_builtins(v)) if isinstance(v, _JSON_TYPES) else v for v in columns.values()]
        sql = f"REPLACE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        return self._write(sql, values).lastrowid or 0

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

        return await anyio.to_thread.run_sync(run, limiter=self._readers)

    def _read(self, sql: str, values: Sequence[object]) -> sqlite3.Cursor:
        return _THREADS_CONNECTION.get(self._connection).execute(sql, values)

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self._read(sql, values)]

    def value(self, sql: str, *values: object) -> Any:
        return next(iter(self.column(sql, *values)), None)

    def rows(self, kind: type[Row], sql: str, *values: object) -> list[Row]:
        return [msgspec.convert(dict(row), kind, strict=False) for row in self._read(sql, values)]

    def row(self, kind: type[Row], sql: str, *values: object) -> Row | None:
        found = self._read(sql, values).fetchone()
        return None if found is None else msgspec.convert(dict(found), kind, strict=False)

    def page(
        self, kind: type[Row], select: str, filters: dict[str, object], limit: int | None, offset: int
    ) -> Page[Row]:
        """The newest first, among rows whose columns equal those `filters` that are not None."""
        given = {column: value for column, value in filters.items() if value is not None}
        sql = f"SELECT * FROM ({select}) WHERE {' AND '.join(f'{column} = ?' for column in given) or 'true'}"
        window = (-1 if limit is None else limit, offset)
        items = self.rows(kind, f"{sql} ORDER BY created_at DESC LIMIT ? OFFSET ?", *given.values(), *window)
        return Page(items, self.value(f"SELECT count(*) FROM ({sql})", *given.values()))
