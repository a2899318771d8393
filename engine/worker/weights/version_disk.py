"""The folders of unnamed versions, which outlive the worker. A folder's time is when it was last used."""

import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from engine.records.folders import PARTIAL
from engine.records.weights import Version
from engine.worker.model.model import Model
from engine.worker.weights import checkpoints


class VersionDisk:
    def __init__(self, model: Model, root: Path, budget_bytes: int, writes: bool) -> None:
        self._model, self._budget_bytes, self._writes = model, budget_bytes, writes
        self._writer = ThreadPoolExecutor(1, "version-files")
        self._root = root
        self._bytes = budget_bytes  # an upper bound, made exact when it passes the budget

    def write(self, version: Version, values: Future[Tensor] | None) -> Future[None]:
        """Without `values`, the version is on disk already or gone."""
        return self._writer.submit(self._write, version, values)

    def touch(self, version: Version) -> bool:
        try:
            os.utime(version.folder)
        except FileNotFoundError:
            return False
        return True

    def _write(self, version: Version, values: Future[Tensor] | None) -> None:
        if not self._writes or self.touch(version) or values is None:
            return
        self._bytes += checkpoints.write(self._model, Path(version.folder), version.spec, values.result()).size_bytes
        if self._bytes > self._budget_bytes:
            self._prune(keep=Path(version.folder))

    def _prune(self, keep: Path) -> None:
        found = []
        for folder in self._root.glob("*/*"):
            with suppress(FileNotFoundError):  # the server removes a deleted run's folders
                found.append((folder.stat().st_mtime_ns, sum(file.stat().st_size for file in folder.iterdir()), folder))
        self._bytes = sum(size for _, size, _ in found)
        for _, size, folder in sorted(found):
            # Somewhat below the budget, so that the next write needs no scan.
            if self._bytes > 0.9 * self._budget_bytes and folder != keep:
                with suppress(FileNotFoundError):
                    shutil.rmtree(folder.rename(folder.with_name(folder.name + PARTIAL)))
                self._bytes -= size
