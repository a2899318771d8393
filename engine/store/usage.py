"""The usage log records what each user has used, by the hour. It outlives the sessions and runs that it names.

Usage is added up in memory and written once a second, so that counting costs a request no write of its own.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec

from engine.store.database import Database

HOUR_S = 3600
DAY_S = 24 * HOUR_S

Grouping: TypeAlias = Literal["session_id", "run_id"]


class DeviceUsage(msgspec.Struct, frozen=True, kw_only=True):
    """What one owner had the devices do in the hour or day that begins at `start`."""

    start: int
    owner: str
    base_model: str
    session_id: str = ""
    run_id: str = ""
    trained_tokens: int
    prefilled_tokens: int
    cached_tokens: int
    sampled_tokens: int
    saved_checkpoints: int
    device_s: float


class DiskUsage(msgspec.Struct, frozen=True):
    """The most that one owner had stored in the hour or day that begins at `start`."""

    start: int
    owner: str
    size_bytes: int


AMOUNTS = DeviceUsage.__struct_fields__[5:]
_WITHIN = "hour >= ?1 AND hour < ?2 AND owner = ifnull(?3, owner)"


class UsageLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: defaultdict[tuple[int, str, str, str, str], Counter[str]] = defaultdict(Counter)
        # These are the sizes that have been written for this hour, by hour and owner.
        self._peaks: dict[tuple[int, str], int] = {}

    def add(self, owner: str, base_model: str, session_id: str, run_id: str, **amounts: float) -> None:
        """Adds `amounts`, which are named as in `AMOUNTS`, to this hour. An id is '' where there is none."""
        self._unwritten[_this_hour(), owner, base_model, session_id, run_id].update(amounts)

    def write(self) -> None:
        """Writes what has been added. If that fails, the next call writes it."""
        if self._unwritten:
            self._database.write_many(
                f"""INSERT INTO usage (hour, owner, base_model, session_id, run_id, {", ".join(AMOUNTS)})
                    VALUES (?, ?, ?, ?, ?{", ?" * len(AMOUNTS)}) ON CONFLICT DO UPDATE
                    SET {", ".join(f"{name} = {name} + excluded.{name}" for name in AMOUNTS)}""",
                ((*key, *(amounts[name] for name in AMOUNTS)) for key, amounts in self._unwritten.items()),
            )
            self._unwritten.clear()

    def write_disk(self, bytes_by_owner: Mapping[str, int]) -> None:
        hour = _this_hour()
        peaks = {key: size for key, size in self._peaks.items() if key[0] == hour}
        higher = {(hour, owner): size for owner, size in bytes_by_owner.items() if size > peaks.get((hour, owner), 0)}
        if higher:
            self._database.write_many(
                """INSERT INTO disk_usage VALUES (?, ?, ?)
                   ON CONFLICT DO UPDATE SET size_bytes = max(size_bytes, excluded.size_bytes)""",
                ((*key, size) for key, size in higher.items()),
            )
        self._peaks = peaks | higher

    def work(self, start: float, end: float, owner: str | None, period_s: int, *by: Grouping) -> list[DeviceUsage]:
        """Returns usage summed by period, owner, model and the columns in `by`.

        Without an `owner`, it is everyone's.
        """
        groups = ", ".join(["owner", "base_model", *by])
        sums = ", ".join(f"sum({name}) AS {name}" for name in AMOUNTS)
        sql = f"SELECT hour - hour % ?4 AS start, {groups}, {sums} FROM usage WHERE {_WITHIN} GROUP BY start, {groups}"
        return self._database.rows(DeviceUsage, f"{sql} ORDER BY start, {groups}", start, end, owner, period_s)

    def disk(self, start: float, end: float, owner: str | None, period_s: int) -> list[DiskUsage]:
        sql = f"SELECT hour - hour % ?4 AS start, owner, max(size_bytes) AS size_bytes FROM disk_usage WHERE {_WITHIN}"
        return self._database.rows(DiskUsage, f"{sql} GROUP BY 1, 2 ORDER BY 1, 2", start, end, owner, period_s)


def _this_hour() -> int:
    return int(time.time()) // HOUR_S * HOUR_S
