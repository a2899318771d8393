"""The redo log holds the SQL statements of transactions that SQLite has not committed yet.

A record is one transaction. It carries the stamp that the database had when its group began, and each of the server's
commits gives the database a new random stamp. So a record is replayed on exactly the state that it was written on, and
is dead from the moment that its group is committed. Two files take turns, and each is overwritten from its start.
"""

import os
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import xxhash

from engine.system.folders import PRIVATE_FILE, flush

REDO_FILES = ("warmloop.redo0", "warmloop.redo1")

# A statement is its SQL, with its values for each time that it ran.
Statement: TypeAlias = tuple[str, list[Sequence[Any]]]

# A record starts with its stamp and the size of its statements. The statements follow, and then a checksum of it all.
_HEADER = struct.Struct("<qI")
_CHECKSUM_BYTES = 8


class RedoRecord(NamedTuple):
    stamp: int
    # This is a list of `Statement`, encoded in msgpack.
    statements: bytes


class RedoLog:
    """The log's writer, which only a server has.

    It empties both files, so earlier records must have been committed and flushed.
    """

    def __init__(self, folder: Path) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        self.descriptor, self._other = (os.open(folder / name, flags, PRIVATE_FILE) for name in REDO_FILES)
        self._offset = 0
        for path in (*(folder / name for name in REDO_FILES), folder):
            flush(path)

    def append(self, record: RedoRecord) -> None:
        """Writes a record. If that raises `OSError`, the next record takes its place."""
        framed = _HEADER.pack(record.stamp, len(record.statements)) + record.statements
        framed += xxhash.xxh3_64_digest(framed)
        written = 0
        while written < len(framed):
            written += os.pwrite(self.descriptor, framed[written:], self._offset + written)
        self._offset += written

    def switch_files(self) -> None:
        self.descriptor, self._other, self._offset = self._other, self.descriptor, 0

    def close(self) -> None:
        os.close(self.descriptor)
        os.close(self._other)


def read_records(folder: Path) -> list[RedoRecord]:
    """Returns the records of both files, dead ones included."""
    records: list[RedoRecord] = []
    for name in REDO_FILES:
        with suppress(FileNotFoundError):
            records += _parse((folder / name).read_bytes())
    return records


def replay(connection: sqlite3.Connection, records: Iterable[RedoRecord]) -> int:
    """Runs the records that the database lacks, in the caller's transaction, and returns their size in bytes."""
    size_bytes = 0
    stamp = None
    for record in records:
        # The stamp is read late, because a database from before format 3 has none, and no records either.
        if stamp is None:
            stamp = read_stamp(connection)
        if record.stamp == stamp:
            for sql, rows in msgspec.msgpack.decode(record.statements):
                for values in rows:
                    connection.execute(sql, values).fetchall()
            size_bytes += len(record.statements)
    return size_bytes


def read_stamp(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT stamp FROM redo_stamp").fetchone()[0])


def _parse(content: bytes) -> Iterator[RedoRecord]:
    """Yields a file's records, up to the first one that is torn or partly overwritten."""
    start = 0
    while start + _HEADER.size <= len(content):
        stamp, size_bytes = _HEADER.unpack_from(content, start)
        end = start + _HEADER.size + size_bytes
        if content[end : end + _CHECKSUM_BYTES] != xxhash.xxh3_64_digest(memoryview(content)[start:end]):
            return
        yield RedoRecord(stamp, content[start + _HEADER.size : end])
        start = end + _CHECKSUM_BYTES
