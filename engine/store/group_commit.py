"""Group commit lets many small transactions share one SQLite commit, while each survives a crash by itself.

SQLite writes every page that a commit touches in full, which comes to 30 kB for a request of 100 bytes. So a *group*
of transactions runs inside one SQLite transaction, which stays open for about a second, and each is appended to the
redo log as it ends. Whoever opens the database after a crash runs those statements again. For that reason a statement's
effect must follow from its values and the stored tables alone: no `random()`, and no `'now'`.
"""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from engine.store.redo_log import RedoLog, RedoRecord, Statement, read_records, read_stamp, replay

# Above this size, a second copy in the redo log costs more than a commit does.
_LARGEST_RECORD_BYTES = 256 << 10
_LARGEST_GROUP_BYTES = 2 << 20


class GroupCommit:
    """Runs one connection's transactions, in groups while that is enabled.

    Its methods raise `sqlite3.Error` or `OSError`, and no error loses a transaction that has ended.
    """

    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        # While this is off, each transaction is committed as it ends.
        self.is_enabled = False
        self.commits = 0
        # This many of the commits are known to be on the disk.
        self.flushed_commits = 0
        self._connection = connection
        self._folder = folder
        self._redo_log: RedoLog | None = None
        # This many commits cover all that is in the redo log's other file.
        self._commits_at_switch = 0
        # This is the size of the open group, and 0 if there is none.
        self._group_bytes = 0
        self._stamp = 0
        # This caches `_is_replayable` by SQL.
        self._replayable: dict[str, bool] = {}
        # These are the statements of the transaction under way.
        self._statements: list[Statement] | None = None

    @property
    def in_transaction(self) -> bool:
        return self._statements is not None

    @property
    def is_rolled_back(self) -> bool:
        """Whether the group is only in the redo log, as after a commit that a full disk refused."""
        return bool(self._group_bytes) and not self._connection.in_transaction

    @property
    def redo_descriptor(self) -> int | None:
        """The file that holds the open group, if there is one."""
        return self._redo_log.descriptor if self._redo_log and self._group_bytes else None

    def catch_up(self) -> None:
        """Waits until a running server commits its group, or commits the group that a killed one left."""
        self._begin_from_redo_log()
        self.commit()

    def open_redo_log(self) -> None:
        self._redo_log = RedoLog(self._folder)

    def close(self) -> None:
        if self._redo_log:
            self._redo_log.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.resume()
        joins_group = bool(self._group_bytes)
        self._connection.execute("SAVEPOINT member" if joins_group else "BEGIN IMMEDIATE")
        statements: list[Statement] = []
        self._statements = statements
        try:
            yield
            if statements and not self._append(statements):
                self._commit(restamp=self._redo_log is not None)
            elif joins_group:
                self._connection.execute("RELEASE member")
            elif not statements:
                self._connection.commit()
        except BaseException:
            if joins_group and self._connection.in_transaction:
                self._connection.execute("ROLLBACK TO member")
                self._connection.execute("RELEASE member")
            else:
                self._connection.rollback()
            raise
        finally:
            self._statements = None

    def note(self, sql: str, rows: list[Sequence[object]]) -> None:
        """Adds a statement that has changed rows to the transaction's record for the redo log."""
        if self._statements is not None:
            self._statements.append((sql, rows))

    def resume(self) -> None:
        """Runs the group again if it was rolled back. This must precede every statement."""
        if self.is_rolled_back:
            self._begin_from_redo_log()

    def commit(self) -> None:
        """Commits the open group, if there is one."""
        self.resume()
        if self._group_bytes:
            self._commit(restamp=True)

    def _begin_from_redo_log(self) -> None:
        self._connection.execute("BEGIN IMMEDIATE")
        try:
            self._group_bytes = replay(self._connection, read_records(self._folder))
        except BaseException:
            self._connection.rollback()
            raise
        # There was no group, or another process has committed it.
        if not self._group_bytes:
            self._commit(restamp=False)

    def _append(self, statements: list[Statement]) -> bool:
        """Adds a transaction to the group. Returns False if it is to be committed instead."""
        if not (self.is_enabled and self._redo_log) or self._group_bytes > _LARGEST_GROUP_BYTES:
            return False
        if not all(self._is_replayable(sql) for sql, _ in statements):
            return False
        # SQLite takes NumPy's float64 for the float that it is, and so must this.
        encoded = msgspec.msgpack.encode(statements, enc_hook=float)
        if len(encoded) > _LARGEST_RECORD_BYTES:
            return False
        if not self._group_bytes:
            self._stamp = read_stamp(self._connection)
            if self.flushed_commits >= self._commits_at_switch:
                self._redo_log.switch_files()
                self._commits_at_switch = self.commits
        self._redo_log.append(RedoRecord(self._stamp, encoded))
        self._group_bytes += len(encoded)
        return True

    def _is_replayable(self, sql: str) -> bool:
        """Returns whether the statement names no temporary table, which would be gone after a crash."""
        if sql not in self._replayable:
            tables = self._connection.execute("SELECT name FROM sqlite_temp_master WHERE type = 'table'")
            self._replayable[sql] = {name for (name,) in tables}.isdisjoint(re.findall(r"\w+", sql))
        return self._replayable[sql]

    def _commit(self, *, restamp: bool) -> None:
        try:
            if restamp:
                self._connection.execute("UPDATE redo_stamp SET stamp = random()")
            self._connection.commit()
        except BaseException:
            self._connection.rollback()
            raise
        self._group_bytes = 0
        self.commits += 1
