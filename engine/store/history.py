"""This module stores each run's steps, and reads them back whole, thinned or as one line for each run.

A step is one small row, which is written in the transaction that stores its request's outcome. Deleting a run only
detaches its history, and `purge` then deletes the rows in batches.
"""

from collections.abc import Iterator

import anyio
import msgspec
from msgspec.structs import astuple

from engine.records.base import decode, encode
from engine.records.history import BatchTotals, Step
from engine.store.database import Database, Page, as_json

LAST_STEP = 2**62
# A step's row takes about this much of the database.
STEP_BYTES = 70

_COLUMNS = ", ".join(Step.__struct_fields__)
_ID = "(SELECT id FROM histories WHERE run_id = ?1)"
_INSERT = f"INSERT INTO steps VALUES (?, ?{', ?' * len(Step.__struct_fields__)})"
_IN_RANGE = f"FROM steps WHERE history = {_ID} AND step BETWEEN ?2 AND ?3"
# Neither reading nor deleting this many rows keeps the event loop from its work for more than a few milliseconds.
_ROWS_AT_ONCE = 2000
_HISTORIES_AT_ONCE = 100
_SUMMARIES = """
    SELECT runs.id, runs.session_id, runs.owner, runs.base_model, json_extract(runs.spec, '$.rank') AS rank,
           runs.user_metadata, runs.created_at, runs.last_request_at, runs.closed, runs.close_reason,
           sessions.display_name, sessions.user_metadata AS session_metadata, sessions.finish_reason, started_from,
           ifnull(step, 0) AS step, loss, learning_rate, ifnull(diverged, false) AS diverged
    FROM runs JOIN sessions ON sessions.id = runs.session_id
    LEFT JOIN histories ON histories.run_id = runs.id
    LEFT JOIN steps ON history = histories.id AND step = (SELECT max(step) FROM steps WHERE history = histories.id)
"""


class RunSummary(msgspec.Struct, frozen=True):
    """A run with its session's labels and its last step."""

    id: str
    session_id: str
    owner: str
    base_model: str
    rank: int
    user_metadata: dict[str, str] | None
    created_at: float
    last_request_at: float
    closed: bool
    close_reason: str | None
    display_name: str | None
    session_metadata: dict[str, str] | None
    finish_reason: str | None
    started_from: str | None
    step: int
    loss: float | None
    learning_rate: float | None
    diverged: bool


class RunProgress(msgspec.Struct, frozen=True):
    """What a run's next steps are worked out from, beside its latest ones. `schema.sql` explains the columns."""

    first_loss: float | None = None
    snapshot_position: int = 0
    snapshot_totals: bytes | None = None

    @property
    def totals(self) -> BatchTotals:
        return decode(self.snapshot_totals, BatchTotals) if self.snapshot_totals else BatchTotals()


class Histories:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, run_id: str, step: Step, position: int = 0) -> None:
        """Adds a step, whose request had that position in the journal."""
        with self._database.transaction():
            self._database.write(_INSERT, self._id(run_id), position, *astuple(step))

    def set_started_from(self, run_id: str, path: str) -> None:
        self._database.write("UPDATE histories SET started_from = ? WHERE id = ?", path, self._id(run_id))

    def set_first_loss(self, run_id: str, loss: float) -> None:
        self._database.write("UPDATE histories SET first_loss = ? WHERE id = ?", loss, self._id(run_id))

    def set_snapshot_totals(self, run_id: str, position: int, totals: BatchTotals) -> None:
        sql = "UPDATE histories SET snapshot_position = ?, snapshot_totals = ? WHERE id = ?"
        self._database.write(sql, position, encode(totals), self._id(run_id))

    def progress(self, run_id: str) -> RunProgress:
        return self._database.row(RunProgress, "SELECT * FROM histories WHERE run_id = ?", run_id) or RunProgress()

    def latest(self, run_id: str, count: int) -> list[Step]:
        """Returns the run's last steps, oldest first."""
        return self._steps(f"FROM steps WHERE history = {_ID} ORDER BY step DESC LIMIT ?2", run_id, count)[::-1]

    def step_before(self, run_id: str, position: int) -> int | None:
        """Returns the number of the run's last step ahead of that position in the journal."""
        sql = f"SELECT step FROM steps WHERE history = {_ID} AND position < ?2 ORDER BY step DESC LIMIT 1"
        step: int | None = self._database.value(sql, run_id, position)
        return step

    def count(self, run_id: str, first: int = 0, last: int = LAST_STEP) -> int:
        return int(self._database.value(f"SELECT count(*) {_IN_RANGE}", run_id, first, last))

    def read(self, run_id: str, first: int = 0, last: int = LAST_STEP) -> Iterator[list[Step]]:
        """Yields the steps from `first` through `last`, in pieces."""
        while piece := self._steps(f"{_IN_RANGE} ORDER BY step LIMIT {_ROWS_AT_ONCE}", run_id, first, last):
            yield piece
            first = piece[-1].step + 1

    def thinned(self, run_id: str, first: int, last: int, points: int) -> Iterator[list[Step]]:
        """Yields at most `points` steps: the first, the last, and those with each stretch's lowest and highest loss.

        A step whose loss is not finite, or that was skipped, counts as the highest.
        """
        if self.count(run_id, first, last) <= points:
            yield from self.read(run_id, first, last)
            return
        ends = [self._database.value(f"SELECT {end}(step) {_IN_RANGE}", run_id, first, last) for end in ("min", "max")]
        chosen = set(ends[max(2 - points, 0) :])
        if (stretches := points // 2 - 1) > 0:
            width = (ends[1] - ends[0]) // stretches + 1
            for extreme in ("min(loss)", "max(iif(skipped OR (diverged AND loss IS NULL), 9e999, loss))"):
                # Beside a single min or max, SQLite takes the other columns from the row that has it.
                sql = f"SELECT step, {extreme} {_IN_RANGE} GROUP BY (step - ?2) / ?4"
                chosen.update(self._database.column(sql, run_id, *ends, width))
        numbers = sorted(chosen)
        listed = f"FROM steps WHERE history = {_ID} AND step IN (SELECT value FROM json_each(?2)) ORDER BY step"
        for start in range(0, len(numbers), _ROWS_AT_ONCE):
            yield self._steps(listed, run_id, as_json(numbers[start : start + _ROWS_AT_ONCE]))

    def summary(self, run_id: str) -> RunSummary | None:
        return self._database.row(RunSummary, f"{_SUMMARIES} WHERE runs.id = ?", run_id)

    def summaries(
        self, *, owner: str | None = None, session_id: str | None = None, limit: int | None = None
    ) -> Page[RunSummary]:
        return self._database.page(RunSummary, _SUMMARIES, {"owner": owner, "session_id": session_id}, limit, 0)

    async def purge(self) -> None:
        """Deletes the histories of deleted runs, one batch in each turn of the event loop. Raises `ServerError`."""
        while self._database.value("SELECT 1 FROM histories WHERE run_id IS NULL"):
            self._database.freeing(self._purge_batch)
            await anyio.lowlevel.checkpoint()

    def _purge_batch(self) -> None:
        detached = f"SELECT id FROM histories WHERE run_id IS NULL ORDER BY id LIMIT {_HISTORIES_AT_ONCE}"
        batch = f"SELECT history, step FROM steps WHERE history IN ({detached}) ORDER BY 1, 2 LIMIT {_ROWS_AT_ONCE}"
        self._database.write(f"DELETE FROM steps WHERE (history, step) IN ({batch})")
        is_empty = "NOT EXISTS (SELECT 1 FROM steps WHERE history = id)"
        self._database.write(f"DELETE FROM histories WHERE id IN ({detached}) AND {is_empty}")

    def _id(self, run_id: str) -> int:
        """Returns the id of the run's history, which it starts if there is none."""
        found: int | None = self._database.value("SELECT id FROM histories WHERE run_id = ?", run_id)
        return found or self._database.insert("histories", run_id=run_id)

    def _steps(self, source: str, *values: object) -> list[Step]:
        # Converting each row by its columns' names would take most of a long history's time.
        rows = self._database.raw_rows(f"SELECT {_COLUMNS} {source}", *values)
        return [Step(*row[:-2], skipped=bool(row[-2]), diverged=bool(row[-1])) for row in rows]  # type: ignore[misc]
