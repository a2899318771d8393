"""This module stores samplers, which say what weights each sampling client answers from."""

from functools import lru_cache

import msgspec

from engine.records.errors import NotFoundError
from engine.store.database import Database


class StoredSampler(msgspec.Struct, frozen=True, kw_only=True):
    """A row of the table `samplers`, whose columns `schema.sql` explains.

    A sampler answers from a checkpoint, from an unnamed version or, without a `run_id`, from the base model. One that
    is `inflight` answers from its run's newest such version.
    """

    id: str
    session_id: str
    owner: str
    base_model: str
    run_id: str | None = None
    model_path: str | None = None
    folder: str | None = None
    version: str | None = None
    inflight: bool = False


def sampler_id(session_id: str, sampler_seq: int) -> str:
    return f"{session_id}:sample:{sampler_seq}"


class Samplers:
    def __init__(self, database: Database) -> None:
        self._database = database
        # Only a cached sampler's id, session and owner are sure to be up to date.
        self.get_cached = lru_cache(1024)(self.get)

    def add(self, sampler: StoredSampler) -> None:
        self._database.insert("samplers", **msgspec.structs.asdict(sampler))

    def find(self, sampler_id: str) -> StoredSampler | None:
        return self._database.row(StoredSampler, "SELECT * FROM samplers WHERE id = ?", sampler_id)

    def get(self, sampler_id: str) -> StoredSampler:
        sampler = self.find(sampler_id)
        if sampler is None:
            raise NotFoundError(f"there is no sampling session {sampler_id!r}")
        return sampler

    def of_session(self, session_id: str) -> list[StoredSampler]:
        return self._database.rows(
            StoredSampler, "SELECT * FROM samplers WHERE session_id = ? ORDER BY rowid", session_id
        )

    def release(self, session_id: str) -> None:
        """Releases the checkpoints that a session's samplers hold."""
        self._database.write("UPDATE samplers SET folder = NULL WHERE session_id = ? AND folder NOT NULL", session_id)
