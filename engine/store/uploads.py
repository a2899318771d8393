"""Uploads are weights on their way in. Their bytes count against the owner's quota from before they are written."""

import time
import uuid
from functools import partial
from pathlib import Path

import msgspec

from engine.records.errors import NotFoundError
from engine.records.weights import AdapterSpec
from engine.store.database import Database
from engine.store.folders import Folders


class Upload(msgspec.Struct, frozen=True):
    id: str
    owner: str
    base_model: str
    spec: AdapterSpec | None
    project_id: str | None
    expires_at: float
    size_bytes: int = 0
    checkpoint_path: str | None = None


class Uploads:
    def __init__(self, database: Database, folders: Folders, root: Path) -> None:
        self._database = database
        self._folders = folders
        self._root = root

    async def start(
        self, owner: str, base_model: str, spec: AdapterSpec | None, project_id: str | None, expires_at: float
    ) -> Upload:
        upload = Upload(uuid.uuid4().hex, owner, base_model, spec, project_id, expires_at)
        self._database.insert("uploads", **msgspec.structs.asdict(upload))
        await self._database.durable()
        return upload

    def get(self, upload_id: str) -> Upload:
        upload = self._database.row(Upload, "SELECT * FROM uploads WHERE id = ?", upload_id)
        if upload is None:
            raise NotFoundError("there is no such upload: it never existed, or has expired")
        return upload

    def folder(self, upload: Upload) -> Path:
        return self._root / upload.id

    def count(self, upload: Upload, size_bytes: int) -> None:
        """Adds bytes to the upload's size, or takes them off if the number is negative."""
        self._database.write(
            "UPDATE uploads SET size_bytes = max(size_bytes + ?, 0) WHERE id = ?", size_bytes, upload.id
        )

    def keep_until(self, upload: Upload, expires_at: float) -> None:
        self._database.write("UPDATE uploads SET expires_at = max(expires_at, ?) WHERE id = ?", expires_at, upload.id)

    def close(self, upload: Upload, checkpoint_path: str | None) -> None:
        """Notes that the upload's files have become that checkpoint, or were refused. `remove_files` comes next."""
        self._database.write(
            "UPDATE uploads SET size_bytes = 0, checkpoint_path = ? WHERE id = ?", checkpoint_path, upload.id
        )

    async def remove_files(self, upload: Upload) -> None:
        await self._folders.remove([self.folder(upload)])

    async def delete_expired(self) -> None:
        for upload in self._database.rows(Upload, "SELECT * FROM uploads WHERE expires_at <= ?", time.time()):
            # The files go first, so that a crash leaves none without a row.
            await self.remove_files(upload)
            self._database.freeing(partial(self._database.write, "DELETE FROM uploads WHERE id = ?", upload.id))
