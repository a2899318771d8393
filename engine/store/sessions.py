"""This module stores client sessions. Each belongs to one `ServiceClient`."""

import time
import uuid
from collections.abc import AsyncIterator
from functools import partial

import anyio
import msgspec

from engine.records.errors import NotFoundError
from engine.store.database import Database, Page, as_json

# A session that `warmloop stop` or `prune` finished has this reason, and its detail says who did it.
STOPPED = "stopped"

_DIRECT = "direct:"
_FORGOTTEN_AT_ONCE = 100
_LISTED = "(SELECT value FROM json_each(?))"
_HOLDS_NO_WEIGHTS = """
    NOT EXISTS (SELECT 1 FROM checkpoints WHERE run_id = runs.id)
    AND id NOT IN (SELECT run_id FROM samplers WHERE folder IS NOT NULL)
    AND id NOT IN (SELECT run_id FROM journal WHERE folder IS NOT NULL)
"""
_HAS_NO_STEPS = "NOT EXISTS (SELECT 1 FROM histories JOIN steps ON history = histories.id WHERE run_id = runs.id)"


def direct_session(owner: str) -> str:
    """Returns the id under which a user's requests to the chat routes run. It has no row among the sessions."""
    return _DIRECT + owner


def owner_of_session(session_id: str) -> str:
    """Returns SQL for the owner of a session, direct or not. `session_id` is SQL too."""
    return f"ifnull((SELECT owner FROM sessions WHERE id = {session_id}), substr({session_id}, {len(_DIRECT) + 1}))"


class Session(msgspec.Struct, frozen=True):
    id: str
    owner: str
    created_at: float
    # This may be up to a minute behind.
    heard_at: float
    tags: list[str]
    user_metadata: dict[str, str] | None
    project_id: str | None
    display_name: str | None
    # This is None while the session is open.
    finish_reason: str | None = None
    finish_detail: str | None = None

    @property
    def ending(self) -> str:
        """The message for the client of a session that has finished."""
        why = self.finish_detail if self.finish_reason == STOPPED else self.finish_reason
        return f"session {self.id} has finished ({why})"


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self,
        owner: str,
        tags: list[str],
        user_metadata: dict[str, str] | None,
        project_id: str | None,
        display_name: str | None,
    ) -> Session:
        now = time.time()
        session = Session(str(uuid.uuid4()), owner, now, now, tags, user_metadata, project_id, display_name)
        self._database.insert("sessions", **msgspec.structs.asdict(session))
        return session

    def get(self, session_id: str) -> Session:
        session = self._database.row(Session, "SELECT * FROM sessions WHERE id = ?", session_id)
        if session is None:
            raise NotFoundError(f"there is no session {session_id!r}")
        return session

    def starting_with(self, prefix: str, owner: str | None) -> list[Session]:
        """Returns the sessions whose ids start with `prefix`. Without an `owner`, they may be anyone's."""
        sql = "SELECT * FROM sessions WHERE id >= ?1 AND id < ?1 || char(0x10FFFF) AND owner = ifnull(?2, owner)"
        return self._database.rows(Session, sql, prefix, owner)

    def models(self, session_id: str) -> list[str]:
        """Returns the base models that the session has trained or sampled."""
        selects = (f"SELECT base_model FROM {table} WHERE session_id = ?1" for table in ("runs", "samplers"))
        return self._database.column(" UNION ".join(selects), session_id)

    def page(
        self, *, owner: str | None = None, project_id: str | None = None, limit: int | None = None, offset: int = 0
    ) -> Page[Session]:
        filters: dict[str, object] = {"owner": owner, "project_id": project_id}
        return self._database.page(Session, "SELECT * FROM sessions", filters, limit, offset)

    def unfinished(self) -> list[Session]:
        return self._database.rows(Session, "SELECT * FROM sessions WHERE finish_reason IS NULL")

    async def set_project(self, session_id: str, project_id: str | None) -> None:
        """Moves a session and its runs to another project."""
        with self._database.transaction():
            self._database.write("UPDATE sessions SET project_id = ? WHERE id = ?", project_id, session_id)
            self._database.write("UPDATE runs SET project_id = ? WHERE session_id = ?", project_id, session_id)
        await self._database.durable()

    def mark_heard(self, session_id: str, at: float) -> None:
        self._database.write("UPDATE sessions SET heard_at = ? WHERE id = ?", at, session_id)

    def finish(self, session_id: str, reason: str, detail: str | None) -> None:
        self._database.write(
            "UPDATE sessions SET finish_reason = ?, finish_detail = ? WHERE id = ? AND finish_reason IS NULL",
            reason,
            detail,
            session_id,
        )

    async def prune(self, heard_before: float) -> None:
        """Forgets old finished sessions, with their samplers and runs. A run with checkpoints or steps stays."""
        old = "SELECT id FROM sessions WHERE finish_reason IS NOT NULL AND heard_at < ?"
        async for ids in self._batches(old, heard_before):
            with self._database.transaction():
                self._database.write(f"DELETE FROM samplers WHERE session_id IN {_LISTED}", ids)
                self._database.write(
                    f"DELETE FROM runs WHERE session_id IN {_LISTED} AND {_HAS_NO_STEPS} AND {_HOLDS_NO_WEIGHTS}", ids
                )
                self._database.write(
                    f"""DELETE FROM sessions WHERE id IN {_LISTED}
                        AND NOT EXISTS (SELECT 1 FROM runs WHERE session_id = sessions.id)
                        AND NOT EXISTS (SELECT 1 FROM journal WHERE session_id = sessions.id)
                        AND NOT EXISTS (SELECT 1 FROM futures WHERE session_id = sessions.id)
                        AND NOT EXISTS (SELECT 1 FROM sampling_records WHERE session_id = sessions.id)""",
                    ids,
                )
        async for ids in self._batches(f"SELECT id FROM runs WHERE session_id IS NULL AND {_HOLDS_NO_WEIGHTS}"):
            self._database.write(f"DELETE FROM runs WHERE id IN {_LISTED} AND {_HOLDS_NO_WEIGHTS}", ids)

    async def forget_runs(self, run_ids: list[str]) -> set[str]:
        """Forgets those of the runs whose session has finished and that hold no weights, and returns their ids."""
        has_finished = "(SELECT finish_reason FROM sessions WHERE id = session_id) IS NOT NULL"
        delete = f"DELETE FROM runs WHERE id IN {_LISTED} AND {has_finished} AND {_HOLDS_NO_WEIGHTS} RETURNING id"
        forgotten: set[str] = set()
        async for ids in self._batches("SELECT value FROM json_each(?)", as_json(run_ids)):
            forgotten.update(self._database.freeing(partial(self._database.column, delete, ids)))
        return forgotten

    async def _batches(self, select: str, *values: object) -> AsyncIterator[str]:
        """Yields the selected ids as JSON lists, and lets other requests run between two of them."""
        ids = await self._database.in_thread(lambda: self._database.column(select, *values))
        for start in range(0, len(ids), _FORGOTTEN_AT_ONCE):
            yield as_json(ids[start : start + _FORGOTTEN_AT_ONCE])
            await anyio.lowlevel.checkpoint()
