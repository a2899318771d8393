"""This module stores training runs. A closed run cannot train, but keeps its checkpoints."""

import time

import msgspec

from engine.records.accumulation import Accumulation
from engine.records.errors import NotFoundError
from engine.records.training import Optimizer
from engine.records.weights import AdapterSpec, Stored
from engine.store.database import Database, Page, as_json
from engine.store.folders import Folders


class Run(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    # This is None if the run only holds imported or copied checkpoints.
    session_id: str | None
    owner: str
    base_model: str
    spec: AdapterSpec
    # This never changes. The run's snapshot and checkpoints hold this optimizer's state.
    optimizer: Optimizer = "adamw"
    user_metadata: dict[str, str] | None = None
    project_id: str | None = None
    created_at: float = msgspec.field(default_factory=time.time)
    last_request_at: float = msgspec.field(default_factory=time.time)
    # This is the highest request number that the run has taken.
    last_seq: int = 0
    closed: bool = False
    # The run's client is told this, if someone stopped the run.
    close_reason: str | None = None
    snapshot: str | None = None
    inflight_version: str | None = None
    # This is the state as of `last_seq`. It is None before the run's first request in format 3.
    accumulation: Accumulation | None = None

    @property
    def ending(self) -> str:
        """The message for the client of a run that is closed."""
        return f"run {self.id} is closed" + (f" ({self.close_reason})" if self.close_reason else "")


class Runs:
    def __init__(self, database: Database, folders: Folders) -> None:
        self._database = database
        self._folders = folders

    def add(self, run: Run) -> None:
        self._database.insert("runs", **msgspec.structs.asdict(run))

    def find(self, run_id: str) -> Run | None:
        return self._database.row(Run, "SELECT * FROM runs WHERE id = ?", run_id)

    def get(self, run_id: str) -> Run:
        run = self.find(run_id)
        if run is None:
            raise NotFoundError(f"there is no training run {run_id!r}")
        return run

    def page(
        self,
        *,
        owner: str | None = None,
        session_id: str | None = None,
        project_id: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> Page[Run]:
        filters: dict[str, object] = {"owner": owner, "session_id": session_id, "project_id": project_id}
        return self._database.page(Run, "SELECT * FROM runs", filters, limit, offset)

    def unclosed(self) -> list[Run]:
        return self._database.rows(Run, "SELECT * FROM runs WHERE NOT closed")

    def mark_request(self, run_id: str, seq: int, accumulation: Accumulation) -> None:
        """Stores the number and the time of a request that the run has accepted, and its gradient's state after it."""
        sql = "UPDATE runs SET last_seq = max(last_seq, ?), last_request_at = ?, accumulation = ? WHERE id = ?"
        self._database.write(sql, seq, time.time(), as_json(accumulation), run_id)

    def mark_failure(self, run_id: str, seq: int, accumulation: Accumulation) -> None:
        """Stores what `mark_request` does, but not the time: a request that fails does not count as use of the run."""
        sql = "UPDATE runs SET last_seq = max(last_seq, ?), accumulation = ? WHERE id = ?"
        self._database.write(sql, seq, as_json(accumulation), run_id)

    def set_snapshot(self, run: Run, snapshot: Stored) -> None:
        with self._database.transaction():
            self._database.write(
                "UPDATE runs SET snapshot = ? WHERE id = ?",
                self._folders.add(snapshot, run.owner, is_snapshot=True),
                run.id,
            )

    def set_spec(self, run_id: str, spec: AdapterSpec) -> None:
        """Changes the run's spec.

        Nothing may be stored of the run yet, because its checkpoints have no spec but this.
        """
        self._database.write("UPDATE runs SET spec = ? WHERE id = ?", as_json(spec), run_id)

    def set_inflight_version(self, run_id: str, version: str) -> None:
        self._database.write("UPDATE runs SET inflight_version = ? WHERE id = ?", version, run_id)

    def close(self, run_id: str, reason: str | None = None) -> None:
        changes = "closed = true, snapshot = NULL, close_reason = ifnull(close_reason, ?)"
        self._database.write(f"UPDATE runs SET {changes} WHERE id = ?", reason, run_id)
