"""The folders of unnamed versions, which outlive the worker.

A folder's time is when it was last used, and its files' time is when it was written.
"""

import os
import shutil
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from engine.records.weights import Version
from engine.system.folders import PARTIAL
from engine.worker.model.model import Model
from engine.worker.weights import checkpoints


class _Folder(NamedTuple):
    used_at_ns: int
    written_at_ns: int
    size_bytes: int
    path: Path


class VersionDisk:
    def __init__(self, model: Model, root: Path, budget_bytes: int, writes: bool) -> None:
        self._model, self.budget_bytes, self._writes = model, budget_bytes, writes
        self._writer = ThreadPoolExecutor(1, "version-files")
        self._root = root
        self._bytes = budget_bytes  # an upper bound, made exact when it passes the budget

    def write(self, version: Version, values: Future[Tensor] | None) -> Future[None]:
        """Without `values`, the version is on disk already or gone."""
        return self._writer.submit(self._write, version, values)

    def touch(self, version: Version) -> bool:
        try:
            _stamp(Path(version.folder))
        except FileNotFoundError:
            return False
        return True

    def touch_later(self, version: Version) -> None:
        self._writer.submit(self.touch, version)

    def _write(self, version: Version, values: Future[Tensor] | None) -> None:
        if not self._writes or self.touch(version) or values is None:
            return
        self._bytes += checkpoints.write(self._model, Path(version.folder), version.spec, values.result()).size_bytes
        with suppress(FileNotFoundError):  # the server removes a deleted run's folders
            for path in [*Path(version.folder).iterdir(), Path(version.folder)]:
                _stamp(path)
        if self._bytes > self.budget_bytes:
            self._prune(keep=Path(version.folder))

    def _prune(self, keep: Path) -> None:
        """The run that holds the most gives way, so that one user's RL does not push out another's few versions."""
        by_run = {run: _measure(run) for run in self._root.iterdir()}
        run_bytes = Counter({run: sum(folder.size_bytes for folder in folders) for run, folders in by_run.items()})
        spare = {run: deque(_in_order_of_going(folders, keep)) for run, folders in by_run.items()}
        self._bytes = run_bytes.total()
        # Somewhat below the budget, so that the next write needs no scan.
        while self._bytes > 0.9 * self.budget_bytes and (runs := [run for run in spare if spare[run]]):
            run = max(runs, key=lambda run: run_bytes[run])
            folder = spare[run].popleft()
            with suppress(FileNotFoundError):
                shutil.rmtree(folder.path.rename(folder.path.with_name(folder.path.name + PARTIAL)))
            run_bytes[run] -= folder.size_bytes
            self._bytes -= folder.size_bytes


def _stamp(path: Path) -> None:
    """Sets its time to now. The file system's own clock is too coarse to order two small versions."""
    now_ns = time.time_ns()
    os.utime(path, ns=(now_ns, now_ns))


def _measure(run: Path) -> list[_Folder]:
    found = []
    for folder in run.glob("*"):
        with suppress(FileNotFoundError):  # the server removes a deleted run's folders
            files = [file.stat() for file in folder.iterdir()]
            written_at_ns = max((file.st_mtime_ns for file in files), default=0)
            found.append(_Folder(folder.stat().st_mtime_ns, written_at_ns, sum(file.st_size for file in files), folder))
    return found


def _in_order_of_going(folders: list[_Folder], keep: Path) -> list[_Folder]:
    """Returns the least recently used first. The run's first version, which is often a reference, comes last."""
    whole = [folder for folder in folders if not folder.path.name.endswith(PARTIAL)]
    first = min(whole, key=lambda folder: folder.written_at_ns, default=None)
    return sorted((folder for folder in folders if folder.path != keep), key=lambda folder: (folder is first, folder))
