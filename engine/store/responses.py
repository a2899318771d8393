"""This module stores the replies of the Responses API, on which later requests can build.

Clients have them stored unless they opt out, and mostly never read them. So they have a budget of their own, in which
the oldest make room for the newest, and can never take the room of a checkpoint.
"""

import time

import anyio
import zstandard

from engine.store.database import Database

LIFETIME_S = 30 * 86400

_BATCH_BYTES = 64 << 20
_BATCH_ROWS = 1024
_ONE = "id = ? AND owner = ? AND rollout_id IS ?"
# A user's rollouts share a second budget, so that training never pushes out the responses to plain requests.
_BUDGET = "owner = ? AND (rollout_id IS NULL) = ?"
# A shorter record takes less time to compress than to hand to a thread.
_THREAD_BYTES = 1 << 16


class Responses:
    """Each method takes the response's owner, and its rollout or None. With any other, the response is not found."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(
        self, *, owner: str, rollout_id: str | None, response_id: str, record: bytes, budget_bytes: int
    ) -> None:
        """Stores a response, and deletes those that have been followed by `budget_bytes` of newer ones."""
        if len(record) < _THREAD_BYTES:
            packed = zstandard.compress(record, 1)
        else:
            packed = await anyio.to_thread.run_sync(zstandard.compress, record, 1)
        budget = owner, rollout_id is None
        with self._database.transaction():
            start = self._database.value(f"SELECT max(end_offset) FROM responses WHERE {_BUDGET}", *budget) or 0
            end = start + len(packed)
            self._database.write(
                f"DELETE FROM responses WHERE {_BUDGET} AND end_offset <= ?", *budget, end - budget_bytes
            )
            self._database.insert(
                "responses",
                id=response_id,
                owner=owner,
                rollout_id=rollout_id,
                expires_at=time.time() + LIFETIME_S,
                end_offset=end,
                record=packed,
            )
        await self._database.durable()

    async def get(self, owner: str, rollout_id: str | None, response_id: str) -> bytes | None:
        packed = self._database.value(f"SELECT record FROM responses WHERE {_ONE}", response_id, owner, rollout_id)
        return None if packed is None else await anyio.to_thread.run_sync(zstandard.decompress, packed)

    async def delete(self, owner: str, rollout_id: str | None, response_id: str) -> bool:
        """Deletes a response, even on a full disk, and returns whether there was one."""
        rowids = self._database.column(f"SELECT rowid FROM responses WHERE {_ONE}", response_id, owner, rollout_id)
        if rowids:
            self._database.delete_rows("responses", rowids)
            await self._database.durable()
        return bool(rowids)

    def delete_expired(self) -> None:
        """Deletes one batch of the expired responses."""
        select = "SELECT rowid, length(record) FROM responses WHERE expires_at <= ?"
        if rowids := self._database.batch(select, time.time(), max_rows=_BATCH_ROWS, max_bytes=_BATCH_BYTES):
            self._database.delete_rows("responses", rowids)
