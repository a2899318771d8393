"""What samplers recorded for `stable_reinforce`. A record is found only within the session that sampled it.

A long run leaves gigabytes of them, so they are deleted a batch at a time and no transaction holds the server up.
"""

import time
from collections.abc import Collection, Iterable

import msgspec

from engine.records.base import decode, encode
from engine.records.sampling import SamplingRecord
from engine.store.database import Database

LIFETIME_S = 86400  # since its last use

_BATCH_BYTES = 64 << 20
_BATCH_RECORDS = 4096


def sequence_id(request_id: str, index: int) -> str:
    return f"{request_id}:{index}"


class _Row(msgspec.Struct, frozen=True):
    sequence_id: str
    record: bytes


class SamplingRecords:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._may_have_orphans = True  # records of finished sessions

    def add(self, session_id: str, request_id: str, records: Iterable[SamplingRecord]) -> None:
        now = time.time()
        rows = ((sequence_id(request_id, index), session_id, now, encode(each)) for index, each in enumerate(records))
        self._database.write_many("REPLACE INTO sampling_records VALUES (?, ?, ?, ?)", rows)

    def use(self, session_id: str, sequence_ids: Collection[str]) -> dict[str, SamplingRecord]:
        """Those that the session has, whose lifetime starts again. Raises `ServerError`."""
        # The + keeps SQLite from walking through all of the session's records.
        named = "sequence_id IN (SELECT value FROM json_each(?)) AND +session_id = ?"
        keys = msgspec.json.encode(list(sequence_ids)).decode(), session_id
        self._database.write(f"UPDATE sampling_records SET used_at = ? WHERE {named}", time.time(), *keys)
        rows = self._database.rows(_Row, f"SELECT sequence_id, record FROM sampling_records WHERE {named}", *keys)
        return {row.sequence_id: decode(row.record, SamplingRecord) for row in rows}

    def drop_session(self, session_id: str) -> None:
        """`delete_expired` takes what is left after one batch."""
        self._may_have_orphans |= self._delete_batch("session_id = ?", session_id)

    def delete_expired(self) -> None:
        self._delete_batch("used_at < ?", time.time() - LIFETIME_S)
        if self._may_have_orphans:
            finished = "SELECT id FROM sessions WHERE finish_reason NOT NULL"
            self._may_have_orphans = self._delete_batch(f"session_id IN ({finished})")

    def delete_unused(self, owner: str, unused_s: float) -> None:
        """A batch of the owner's, least recently used first."""
        own = "+session_id IN (SELECT id FROM sessions WHERE owner = ?)"
        self._delete_batch(f"used_at < ? AND {own} ORDER BY used_at", time.time() - unused_s, owner)

    def _delete_batch(self, condition: str, *values: object) -> bool:
        """Returns whether there were any."""
        select = f"SELECT rowid, length(record) FROM sampling_records WHERE {condition}"
        rowids = self._database.batch(select, *values, max_rows=_BATCH_RECORDS, max_bytes=_BATCH_BYTES)
        if rowids:
            self._database.delete_rows("sampling_records", rowids)
        return bool(rowids)
