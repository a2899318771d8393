"""Reads versions from their folders, and keeps the folders of unnamed versions, which outlive the worker.

Among several ranks, only the leader touches these folders. The others could not know when its writes have ended or what
it has pruned, so they get their share of each version that is read, or the error, from the leader.

A folder's modification time is when it was last used, and that of its files is when it was written. A version that is
pinned has an empty folder beside its own, so that the next worker does not prune it either.
"""

import os
import shutil
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.records.errors import UserError
from engine.records.weights import Version, versions_folder
from engine.system.folders import PARTIAL, PRIVATE_FOLDER, verify
from engine.worker.model.model import Model
from engine.worker.weights import checkpoints

_PIN = ".pinned"
# Another replica may still be writing a partial folder that has changed within this time.
_WRITING_NS = 3600 * 10**9


class _Folder(NamedTuple):
    used_at_ns: int
    written_at_ns: int
    size_bytes: int
    path: Path


class VersionDisk:
    """Reads on one thread, and on another writes, pins and prunes within the disk's budget."""

    def __init__(self, model: Model, root: Path, budget_bytes: int, leads: bool) -> None:
        self._model = model
        self._root = root
        self.budget_bytes = budget_bytes
        self._leads = leads
        self._writer = ThreadPoolExecutor(1, "version-files")
        self._reader = ThreadPoolExecutor(1, "version-reads")
        # This is an upper bound on the folders' size, which is made exact when it passes the budget.
        self._bytes = budget_bytes

    def start_reading(self, version: Version, written: Future[None] | None) -> Future[Tensor | None]:
        """Checks and reads the version on another thread, once it has been `written`, since that can take seconds."""
        return self._reader.submit(self._read, version, written)

    def finish_reading(self, version: Version, read: Future[Tensor | None]) -> Tensor:
        """Returns this rank's weights on the device, or raises the read's error. All ranks call it together."""
        model = self._model
        if error := model.shard.from_leader(read.exception() if self._leads else None):
            raise error
        values = read.result()
        if model.sharded:
            values = model.sharded.scatter(version.spec, values, model.device.dtype)
        assert values is not None
        return values.to(model.device.where)

    def write(self, version: Version, values: Future[Tensor] | None) -> Future[None]:
        """Starts writing the version unless its folder exists. Without `values`, it is on disk already or gone."""
        return self._writer.submit(self._write, version, values)

    def touch(self, version: Version) -> bool:
        """Marks the version's folder as just used, and returns whether it exists."""
        try:
            _stamp(Path(version.folder))
        except FileNotFoundError:
            return False
        return True

    def touch_later(self, version: Version) -> None:
        if self._leads:
            self._writer.submit(self.touch, version)

    def pin(self, run_id: str, version_ids: frozenset[str]) -> None:
        """Keeps exactly these of the run's versions from being pruned, even beyond the budget."""
        if self._leads:
            self._writer.submit(self._pin, self._root / versions_folder(run_id), version_ids)

    def _pin(self, run: Path, version_ids: frozenset[str]) -> None:
        for mark in run.glob(f"*{_PIN}"):
            if mark.stem not in version_ids:
                mark.rmdir()
        for version_id in version_ids:
            run.mkdir(PRIVATE_FOLDER, exist_ok=True)
            (run / f"{version_id}{_PIN}").mkdir(PRIVATE_FOLDER, exist_ok=True)

    def _read(self, version: Version, written: Future[None] | None) -> Tensor | None:
        if not self._leads:
            return None
        if written:
            wait([written])
        if version.checksum is None and not self.touch(version):
            raise UserError(
                "this sampling client's weights are gone: unnamed versions are kept only up to a budget. "
                "Publish again, or keep weights under a name with save_weights_for_sampler"
            )
        if version.checksum:
            verify(Path(version.folder), version.checksum)
        layout = self._model.layout.whole
        values = torch.zeros(layout.size(version.spec), dtype=self._model.device.dtype)
        checkpoints.read_weights(self._model, Path(version.folder), version.spec, values, layout)
        return values

    def _write(self, version: Version, values: Future[Tensor] | None) -> None:
        if not self._leads or self.touch(version) or values is None:
            return
        stored = checkpoints.write(self._model, Path(version.folder), version.spec, values.result())
        # All replicas share the budget, and the others may have written as much since the last scan.
        self._bytes += stored.size_bytes * self._model.settings.trainer_replicas
        with suppress(FileNotFoundError):  # The server removes a deleted run's folders at any time.
            for path in [*Path(version.folder).iterdir(), Path(version.folder)]:
                _stamp(path)
        if self._bytes > self.budget_bytes:
            self._prune(keep=Path(version.folder))

    def _prune(self, keep: Path) -> None:
        """Removes folders until the rest fit the budget.

        The run that holds the most gives way, so that one user's RL does not push out another's few versions.
        """
        by_run = {run: _measure(run) for run in self._root.iterdir()}
        run_bytes = Counter({run: sum(folder.size_bytes for folder in folders) for run, folders in by_run.items()})
        spare = {run: deque(_in_eviction_order(folders, keep)) for run, folders in by_run.items()}
        self._bytes = run_bytes.total()
        # It prunes to somewhat below the budget, so that the next write needs no scan.
        while self._bytes > 0.9 * self.budget_bytes and (runs := [run for run in spare if spare[run]]):
            run = max(runs, key=lambda run: run_bytes[run])
            folder = spare[run].popleft()
            with suppress(FileNotFoundError):
                shutil.rmtree(folder.path.rename(folder.path.with_name(folder.path.name + PARTIAL)))
            run_bytes[run] -= folder.size_bytes
            self._bytes -= folder.size_bytes


def _stamp(path: Path) -> None:
    """Sets the path's time to now. The file system's own clock is too coarse to order two small versions."""
    now_ns = time.time_ns()
    os.utime(path, ns=(now_ns, now_ns))


def _measure(run: Path) -> list[_Folder]:
    """Returns the run's folders that count against the budget, which pinned ones do not."""
    found = []
    for folder in run.glob("*"):
        if _PIN in folder.name or folder.with_name(folder.name + _PIN).exists():
            continue
        with suppress(FileNotFoundError):  # The server removes a deleted run's folders at any time.
            files = [file.stat() for file in folder.iterdir()]
            written_at_ns = max((file.st_mtime_ns for file in files), default=0)
            found.append(_Folder(folder.stat().st_mtime_ns, written_at_ns, sum(file.st_size for file in files), folder))
    return found


def _in_eviction_order(folders: list[_Folder], keep: Path) -> list[_Folder]:
    """Returns the folders, least recently used first. The run's first version, often a reference model, is last."""
    whole = [folder for folder in folders if not folder.path.name.endswith(PARTIAL)]
    first = min(whole, key=lambda folder: folder.written_at_ns, default=None)
    abandoned_before_ns = time.time_ns() - _WRITING_NS
    abandoned = [each for each in folders if each.path.name.endswith(PARTIAL) and each.used_at_ns < abandoned_before_ns]
    spare = (folder for folder in whole + abandoned if folder.path != keep)
    return sorted(spare, key=lambda folder: (folder is first, folder))
