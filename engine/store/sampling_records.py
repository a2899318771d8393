"""This module stores what samplers recorded for `stable_reinforce`. Only the session that sampled a record finds it.
A rollout has no session, so any session of its owner finds its records.

A long run leaves gigabytes of them, so they are deleted a batch at a time and no transaction holds the server up.
"""

import time
from collections.abc import Collection, Iterable

import msgspec

from engine.records.base import decode, encode
from engine.records.sampling import SamplingRecord
from engine.store.database import Database, as_json
from engine.store.sessions import direct_session

# A record expires this long after its last use.
LIFETIME_S = 86400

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
        # Orphans are the records of finished sessions.
        self._may_have_orphans = True

    def add(self, session_id: str, request_id: str, records: Iterable[SamplingRecord]) -> None:
        now = time.time()
        rows = ((sequence_id(request_id, index), session_id, now, encode(each)) for index, each in enumerate(records))
        self._database.write_many("REPLACE INTO sampling_records VALUES (?, ?, ?, ?)", rows)

    def use(self, session_id: str, sequence_ids: Collection[str]) -> dict[str, SamplingRecord]:
        """Returns those of the records that the session has, and starts their lifetime again. Raises `ServerError`."""
        # The + keeps SQLite from walking through all of the session's records.
        named = "sequence_id IN (SELECT value FROM json_each(?)) AND +session_id IN (?, ?)"
        owner = self._database.value("SELECT owner FROM sessions WHERE id = ?", session_id) or ""
        keys = as_json(list(sequence_ids)), session_id, direct_session(owner)
        self._database.write(f"UPDATE sampling_records SET used_at = ? WHERE {named}", time.time(), *keys)
        rows = self._database.rows(_Row, f"SELECT sequence_id, record FROM sampling_records WHERE {named}", *keys)
        return {row.sequence_id: decode(row.record, SamplingRecord) for row in rows}

    def drop_session(self, session_id: str) -> None:
        """Deletes one batch of a finished session's records, and leaves the rest to `delete_expired`.

        The records of rollouts stay. They are filed under a direct session, but their owner's others may use them.
        """
        self._may_have_orphans |= self._delete_batch("session_id = (SELECT id FROM sessions WHERE id = ?)", session_id)

    def delete_expired(self) -> None:
        self._delete_batch("used_at < ?", time.time() - LIFETIME_S)
        if self._may_have_orphans:
            finished = "SELECT id FROM sessions WHERE finish_reason NOT NULL"
            self._may_have_orphans = self._delete_batch(f"session_id IN ({finished})")

    def delete_unused(self, owner: str, unused_s: float) -> None:
        """Deletes one batch of the owner's records that have been unused that long, least recently used first."""
        own = "+session_id IN (SELECT id FROM sessions WHERE owner = ? UNION ALL SELECT ?)"
        self._delete_batch(
            f"used_at < ? AND {own} ORDER BY used_at", time.time() - unused_s, owner, direct_session(owner)
        )

    def _delete_batch(self, condition: str, *values: object) -> bool:
        """Deletes one batch of the records that meet the condition, and returns whether there were any."""
        select = f"SELECT rowid, length(record) FROM sampling_records WHERE {condition}"
        rowids = self._database.batch(select, *values, max_rows=_BATCH_RECORDS, max_bytes=_BATCH_BYTES)
        if rowids:
            self._database.delete_rows("sampling_records", rowids)
        return bool(rowids)
