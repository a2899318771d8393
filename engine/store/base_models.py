"""This module records which weights each base model's name stands for."""

import msgspec

from engine.store.database import Database


class KnownModel(msgspec.Struct, frozen=True, kw_only=True):
    """A row of the table `base_models`, whose columns `schema.sql` explains."""

    name: str
    fingerprint: str
    repository: str | None = None
    revision: str | None = None
    digest: str | None = None
    file_stats: str | None = None

    def has_weights_of(self, other: "KnownModel") -> bool:
        digests = {self.digest, other.digest} - {None}
        return self.fingerprint == other.fingerprint and len(digests) < 2


class BaseModels:
    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, model: KnownModel) -> None:
        self._database.insert("base_models", **msgspec.structs.asdict(model))

    def by_name(self) -> dict[str, KnownModel]:
        return {model.name: model for model in self._database.rows(KnownModel, "SELECT * FROM base_models")}

    def names_in_use(self) -> set[str]:
        """Returns the names of the models that have a checkpoint, or a run that can still train."""
        used = "NOT closed OR id IN (SELECT run_id FROM checkpoints)"
        return set(self._database.column(f"SELECT DISTINCT base_model FROM runs WHERE {used}"))
