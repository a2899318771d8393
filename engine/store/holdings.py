"""Holdings say how much each user stores now, of every kind.

Rows are counted by triggers, so that no way of writing or deleting one can be missed and a rollback takes its count
along. The counts live in the server's memory, and are made afresh at each start.
"""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import anyio
import msgspec

from engine.records.errors import ServerError
from engine.store.database import Database
from engine.store.folders import Folders
from engine.store.runs import Runs
from engine.store.sessions import owner_of_session
from engine.system.folders import PARTIAL

# The sizes of unnamed versions are kept by their run's folder and then by their name.
_Sizes: TypeAlias = dict[Path, dict[str, int]]


class _Counted(NamedTuple):
    """The columns of a table that count against a quota, and SQL for whose they are, in which `{row}` is a row."""

    columns: tuple[str, ...]
    owner: str = "(SELECT owner FROM sessions WHERE id = {row}.session_id)"
    # The end of this session frees the row. It is '' if the row outlives sessions.
    session: str = "{row}.session_id"


_COUNTED = {
    "journal": _Counted(("request",)),
    "futures": _Counted(("note", "outcome")),
    "sampling_records": _Counted(("record",), owner_of_session("{row}.session_id")),
    "rollouts": _Counted(("sampling_params", "metadata"), "{row}.owner", "''"),
    "rollout_calls": _Counted(("tokens", "record"), "{row}.owner", "''"),
    "rollout_images": _Counted(("content",), "{row}.owner", "''"),
    "images": _Counted(("content",), "{row}.owner", "''"),
    "sessions": _Counted(("tags", "user_metadata", "finish_detail"), "{row}.owner", "''"),
    "runs": _Counted(("user_metadata",), "{row}.owner", "''"),
    "checkpoints": _Counted(("user_metadata",), "(SELECT owner FROM runs WHERE id = {row}.run_id)", "''"),
}


@dataclass(frozen=True)
class Holding:
    """The bytes that one user stores."""

    # Checkpoints, uploads and metadata stay until their owner deletes them.
    kept_bytes: int
    snapshot_bytes: int
    version_bytes: int
    # Requests and results are counted by session.
    bytes_by_session: dict[str, int]

    @property
    def total_bytes(self) -> int:
        return self.kept_bytes + self.snapshot_bytes + self.version_bytes + sum(self.bytes_by_session.values())


class Holdings:
    def __init__(self, database: Database, folders: Folders, runs: Runs) -> None:
        self._database = database
        self._folders = folders
        self._runs = runs
        # A version never changes, so it is measured once.
        self._version_sizes: _Sizes = {}
        # These totals are kept by owner and then by run.
        self._version_bytes: dict[str, Counter[str]] = {}

    def start_counting(self) -> None:
        self._database.script(
            "CREATE TEMP TABLE held (owner, session_id, size_bytes, PRIMARY KEY (owner, session_id)) WITHOUT ROWID"
        )
        for table, counted in _COUNTED.items():
            new, old = _size(counted, "NEW"), _size(counted, "OLD")
            self._database.script(f"""
                {_add(counted, table, _size(counted, table), f"FROM {table}")}
                CREATE TEMP TRIGGER {table}_inserted AFTER INSERT ON {table} BEGIN {_add(counted, "NEW", new)} END;
                CREATE TEMP TRIGGER {table}_deleted AFTER DELETE ON {table} BEGIN {_add(counted, "OLD", f"-{old}")} END;
                CREATE TEMP TRIGGER {table}_updated AFTER UPDATE OF {", ".join(counted.columns)} ON {table}
                BEGIN {_add(counted, "NEW", f"{new} - {old}")} END;
            """)

    def of(self, owner: str) -> Holding:
        counts = "SELECT json_group_object(session_id, size_bytes) FROM held WHERE owner = ? AND size_bytes"
        by_session = msgspec.json.decode(self._database.value(counts, owner))
        versions = sum(self._version_bytes.get(owner, {}).values())
        kept_bytes = self._folders.used_bytes(owner) + by_session.pop("", 0)
        return Holding(kept_bytes, self._folders.snapshot_bytes(owner), versions, by_session)

    def of_session(self, owner: str, session_id: str) -> int:
        sql = "SELECT size_bytes FROM held WHERE owner = ? AND session_id = ?"
        return int(self._database.value(sql, owner, session_id) or 0)

    def owners(self) -> list[str]:
        tables = ("held", "folder_totals", "uploads")
        return self._database.column(" UNION ".join(f"SELECT owner FROM {table} WHERE size_bytes" for table in tables))

    def version_bytes(self, owner: str, run_id: str) -> int:
        return self._version_bytes.get(owner, Counter())[run_id]

    def forget_versions(self, owner: str, run_id: str) -> None:
        self._version_bytes.get(owner, Counter()).pop(run_id, None)

    async def measure(self) -> None:
        """Measures the unnamed versions on the disk.

        They have no rows, as workers write and evict them by themselves.
        """
        # On a full disk, the counts that have fallen to zero stay.
        with suppress(ServerError):
            self._database.write("DELETE FROM held WHERE NOT size_bytes")
        runs = {self._folders.versions_of(run.id): run for run in self._runs.unclosed()}
        self._version_sizes = await anyio.to_thread.run_sync(_measure_versions, list(runs), self._version_sizes)
        self._version_bytes = {}
        for run_folder, sizes in self._version_sizes.items():
            run = runs[run_folder]
            self._version_bytes.setdefault(run.owner, Counter())[run.id] = sum(sizes.values())


def _size(counted: _Counted, row: str) -> str:
    return "(" + " + ".join(f"ifnull(length({row}.{column}), 0)" for column in counted.columns) + ")"


def _add(counted: _Counted, row: str, size: str, source: str = "") -> str:
    owner, session = counted.owner.format(row=row), counted.session.format(row=row)
    return f"""
        INSERT INTO held SELECT ifnull({owner}, ''), {session}, {size} {source} WHERE true
        ON CONFLICT (owner, session_id) DO UPDATE SET size_bytes = size_bytes + excluded.size_bytes;
    """


def _measure_versions(run_folders: list[Path], known: _Sizes) -> _Sizes:
    sizes: _Sizes = {run_folder: {} for run_folder in run_folders}
    for run_folder in run_folders:
        with suppress(OSError):
            for folder in run_folder.iterdir():
                if not folder.name.endswith(PARTIAL):
                    with suppress(OSError):
                        known_bytes = known.get(run_folder, {}).get(folder.name)
                        sizes[run_folder][folder.name] = known_bytes or sum(map(os.path.getsize, folder.iterdir()))
    return sizes
