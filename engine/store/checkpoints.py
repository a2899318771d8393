"""This module stores named checkpoints. A name is only ever a value in a row, and never part of a file's path."""

import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from engine.records.errors import ConflictError, NotFoundError, ServerError, UserError
from engine.records.requests import CheckpointKind, SaveCheckpoint
from engine.records.training import Optimizer
from engine.records.weights import AdapterSpec, Stored
from engine.store.database import Database, Page, as_json
from engine.store.folders import Folders
from engine.store.runs import Run, Runs

# One transaction deletes this many at most, because no other request is answered during it.
DELETED_AT_ONCE = 250

_USE_STORED_EVERY_S = 60
_SCHEME = "tinker://"
_KEY = "run_id = ? AND kind = ? AND name = ?"
_PATH = f"'{_SCHEME}' || run_id || '/' || kind || '/' || name"
_NOW = "(julianday('now') - 2440587.5) * 86400"
_LIVE = f"""
    SELECT checkpoints.*, runs.owner, runs.project_id, runs.base_model, runs.spec, runs.optimizer, folders.size_bytes
    FROM checkpoints JOIN runs ON runs.id = run_id JOIN folders ON folders.name = folder
    WHERE expires_at IS NULL OR expires_at > {_NOW}
"""
# Copies share a folder. When one is deleted, the folder counts against the owner of the newest that is left.
_CHARGE_A_HOLDER = """
    UPDATE folders SET owner = holders.owner FROM (
        SELECT folder, owner, max(checkpoints.created_at) FROM checkpoints JOIN runs ON runs.id = run_id
        WHERE folder IN (SELECT value FROM json_each(?)) GROUP BY folder
    ) AS holders WHERE name = holders.folder
"""


def checkpoint_path(run_id: str, kind: str, name: str) -> str:
    return f"{_SCHEME}{run_id}/{kind}/{name}"


class Checkpoint(msgspec.Struct, frozen=True):
    """A saved checkpoint, with the owner, base model, spec and optimizer of its run."""

    run_id: str
    kind: CheckpointKind
    name: str
    # `Store.folders.get` gives this folder's path and checksum.
    folder: str
    created_at: float
    expires_at: float | None
    public: bool
    user_metadata: dict[str, str] | None
    # Its downloads are encrypted to these keys.
    recipients: list[str] | None
    owner: str
    base_model: str
    spec: AdapterSpec
    size_bytes: int
    optimizer: Optimizer = "adamw"
    # This is when it was last read, up to a minute behind.
    used_at: float | None = None
    # It was saved after this step of its run's history.
    step: int | None = None

    @property
    def path(self) -> str:
        return checkpoint_path(self.run_id, self.kind, self.name)

    def is_visible_to(self, user: str) -> bool:
        return self.public or self.owner == user


class Storage(msgspec.Struct, frozen=True):
    """The number and total size of one owner's checkpoints in one project."""

    owner: str
    project_id: str | None
    count: int
    size_bytes: int


class Checkpoints:
    def __init__(self, database: Database, folders: Folders, runs: Runs) -> None:
        self._database = database
        self._folders = folders
        self._runs = runs

    def get(self, path: str) -> Checkpoint:
        key = path.removeprefix(_SCHEME).split("/")
        if not path.startswith(_SCHEME) or len(key) != 3:
            raise UserError(f"{path!r} is not a checkpoint path, which has the form tinker://RUN/KIND/NAME")
        checkpoint = self._find(*key)
        if checkpoint is None:
            raise NotFoundError(f"there is no checkpoint {path!r}: it was never saved, was deleted or has expired")
        return checkpoint

    def find(self, path: str) -> Checkpoint | None:
        with suppress(NotFoundError):
            return self.get(path)
        return None

    def use(self, path: str, user: str) -> Checkpoint | None:
        """Returns the checkpoint if it exists and `user` may see it, and notes the use so that pruning spares it."""
        checkpoint = self.find(path)
        now = time.time()
        if checkpoint is None or not checkpoint.is_visible_to(user):
            return None
        if now - (checkpoint.used_at or 0) > _USE_STORED_EVERY_S:
            # A full disk must not keep anyone from reading.
            with suppress(ServerError):
                self._database.write(f"UPDATE checkpoints SET used_at = ? WHERE {_KEY}", now, *_key(checkpoint))
        return checkpoint

    def page(
        self,
        *,
        owner: str | None = None,
        run_id: str | None = None,
        kind: CheckpointKind | None = None,
        project_id: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> Page[Checkpoint]:
        filters: dict[str, object] = {"owner": owner, "run_id": run_id, "kind": kind, "project_id": project_id}
        return self._database.page(Checkpoint, _LIVE, filters, limit, offset)

    def check_name(self, run_id: str, save: SaveCheckpoint) -> None:
        if not save.overwrite and (taken := self._find(run_id, save.kind, save.name)):
            # In the SDK, only `save_state` has that argument.
            overwrite = ", pass overwrite=True" if save.kind == "weights" else ""
            raise ConflictError(f"{taken.path} already exists: choose another name{overwrite}, or delete it first")

    def add(self, run: Run, save: SaveCheckpoint, stored: Stored, step: int | None = None) -> str:
        """Adds a checkpoint and returns its path.

        If it overwrites another, it stays published, and that one's samplers keep their weights.
        """
        self.check_name(run.id, save)
        replaced = self._find(run.id, save.kind, save.name)
        with self._database.transaction():
            self._database.insert(
                "checkpoints",
                run_id=run.id,
                kind=save.kind,
                name=save.name,
                folder=self._folders.add(stored, run.owner),
                created_at=time.time(),
                expires_at=_expiry(save.ttl_s),
                public=bool(replaced and replaced.public),
                user_metadata=save.user_metadata,
                recipients=save.recipients,
                step=step,
            )
        return checkpoint_path(run.id, save.kind, save.name)

    def add_with_run(self, run: Run, saves: Iterable[SaveCheckpoint], stored: Stored) -> list[str]:
        """Adds a run that cannot train, with checkpoints that all name one folder, and returns their paths.

        The folder is one written at `Folders.new()` for an import, or another checkpoint's for a copy.
        """
        with self._database.transaction():
            self._runs.add(msgspec.structs.replace(run, closed=True))
            return [self.add(run, save, stored) for save in saves]

    async def adopt(self, run: Run, saves: Iterable[SaveCheckpoint], stored: Stored) -> list[str]:
        """Does what `add_with_run` does, and flushes it to the disk."""
        paths = self.add_with_run(run, saves, stored)
        await self._database.durable()
        return paths

    async def set_public(self, checkpoint: Checkpoint, public: bool) -> None:
        self._database.write(f"UPDATE checkpoints SET public = ? WHERE {_KEY}", public, *_key(checkpoint))
        await self._database.durable()

    async def set_ttl(self, checkpoint: Checkpoint, ttl_s: float | None) -> None:
        self._database.write(f"UPDATE checkpoints SET expires_at = ? WHERE {_KEY}", _expiry(ttl_s), *_key(checkpoint))
        await self._database.durable()

    async def delete(self, *checkpoints: Checkpoint) -> None:
        """Deletes the checkpoints in one transaction, before anything is awaited, and then removes their files."""
        keys = as_json(list(map(_key, checkpoints)))
        fields = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(3))
        self._delete(f"(run_id, kind, name) IN (SELECT {fields} FROM json_each(?))", keys)
        await self._folders.collect()

    def bytes_of_run(self, run_id: str) -> int:
        return int(self._database.value(f"SELECT sum(size_bytes) FROM ({_LIVE}) WHERE run_id = ?", run_id) or 0)

    def storage(self, owner: str | None, project_id: str | None) -> list[Storage]:
        """Returns the checkpoints' totals by owner and project. An argument that is None stands for any."""
        return self._database.rows(
            Storage,
            f"""SELECT owner, project_id, count(*) AS count, sum(size_bytes) AS size_bytes FROM ({_LIVE})
                WHERE owner = ifnull(?1, owner) AND (?2 IS NULL OR project_id = ?2) GROUP BY owner, project_id""",
            owner,
            project_id,
        )

    def delete_expired(self) -> bool:
        """Deletes a batch of expired checkpoints, and returns whether there were any.

        The rest are invisible meanwhile.
        """
        batch = f"SELECT rowid FROM checkpoints WHERE expires_at <= ? LIMIT {DELETED_AT_ONCE}"
        return self._delete(f"rowid IN ({batch})", time.time())

    def _find(self, *key: str) -> Checkpoint | None:
        return self._database.row(Checkpoint, f"SELECT * FROM ({_LIVE}) WHERE {_KEY}", *key)

    def _delete(self, condition: str, *values: object) -> bool:
        def delete() -> bool:
            doomed = f"FROM checkpoints WHERE {condition}"
            folders = self._database.column(f"SELECT folder {doomed}", *values)
            for path in self._database.column(f"DELETE {doomed} RETURNING {_PATH}", *values):
                self._database.write("UPDATE samplers SET folder = NULL WHERE folder NOT NULL AND model_path = ?", path)
            if folders:
                self._database.write(_CHARGE_A_HOLDER, as_json(folders))
            return bool(folders)

        return self._database.freeing(delete)


def _key(checkpoint: Checkpoint) -> tuple[str, str, str]:
    return checkpoint.run_id, checkpoint.kind, checkpoint.name


def _expiry(ttl_s: float | None) -> float | None:
    return None if ttl_s is None else time.time() + ttl_s
