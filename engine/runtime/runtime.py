"""The part that all runtimes share, and the runtime whose workers also sample.

A runtime owns its placement group and every process in it. It reports the first loss, and frees everything on release.
"""

import asyncio
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from pathlib import Path

import anyio

from engine.records.errors import StartupError, WarmloopError
from engine.records.launch import Launch
from engine.records.wire import CloseTrainer, Inspect, OpenTrainer, Usage
from engine.runtime.cluster.group import COLLECTIVES_ON_LOOPBACK, LOOPBACK, PlacementGroup
from engine.runtime.interface import Link
from engine.runtime.plan import PlacementPlan
from engine.runtime.process_set import ProcessSet, ProcessSpec
from engine.runtime.processes.link import TcpLink


class GroupRuntime(ABC):
    """A runtime in a placement group. Each subclass brings its own sampler."""

    proxy_url: str

    def __init__(self, plan: PlacementPlan, epoch: int, group: PlacementGroup) -> None:
        self.epoch = epoch
        self.placement_group = group.id
        self._plan = plan
        self._group = group
        self._secret = secrets.token_urlsafe()
        self._scratch_dir = plan.scratch_dir / group.id
        self._process_sets: list[ProcessSet] = []
        self._loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._group_watcher = asyncio.create_task(self._watch_group())

    @abstractmethod
    async def start_sampler(self) -> None:
        """Starts base inference. If it raises `StartupError`, the caller releases the runtime."""

    @property
    @abstractmethod
    def sampler(self) -> Link: ...

    @abstractmethod
    async def start_trainer(self) -> Link: ...

    @abstractmethod
    async def stop_trainer(self) -> None: ...

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return tuple(pid for processes in self._process_sets for pid in processes.pids)

    async def lost(self) -> str:
        return await asyncio.shield(self._loss)

    async def release(self) -> None:
        self._group_watcher.cancel()
        for processes in self._process_sets:
            processes.disconnect("the runtime was released")
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as stops:
                for processes in self._process_sets:
                    stops.start_soon(processes.stop)
            await self._group.release()
            await anyio.to_thread.run_sync(lambda: shutil.rmtree(self._scratch_dir, ignore_errors=True))

    def _new_process_set(self) -> ProcessSet:
        self._process_sets.append(ProcessSet(self._report_loss, self._plan.settings.worker_timeout))
        return self._process_sets[-1]

    async def _start_workers(self, processes: ProcessSet) -> TcpLink:
        folder = self._new_folder()
        (url,) = await processes.launch([self._worker(rank, folder) for rank in range(self._plan.ranks)])
        return await processes.connect(url, self._secret)

    def _worker(self, rank: int, folder: Path) -> ProcessSpec:
        plan = self._plan
        replica, shard = divmod(rank, plan.worker.tensor_parallel_size)
        bundle = self._group.bundles[replica]
        launch = Launch(
            settings=plan.worker,
            logs=plan.logs,
            epoch=self.epoch,
            secret=self._secret,
            versions_dir=plan.versions_dir,
            scratch_dir=folder / f"rank-{rank}",
            host=bundle.host,
            samples=plan.settings.sampler == "builtin",
            rank=rank,
            device_index=bundle.first_device + shard,
            rendezvous=folder / "rendezvous" if plan.ranks > 1 else None,
        )
        env = {}
        if plan.ranks > 1:
            env["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // plan.ranks))
            if bundle.host == LOOPBACK:
                env |= COLLECTIVES_ON_LOOPBACK
        return ProcessSpec(f"worker {rank}", bundle, "engine.worker", launch, env, listens=rank == 0)

    def _new_folder(self) -> Path:
        folder = self._scratch_dir / secrets.token_hex(4)
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise StartupError(f"the folder {folder} cannot be made: {error.strerror}") from error
        return folder

    async def _watch_group(self) -> None:
        self._report_loss(await self._group.lost())

    def _report_loss(self, reason: str) -> None:
        if not self._loss.done():
            self._loss.set_result(reason)
        for processes in self._process_sets:
            processes.disconnect(reason)


class BuiltinRuntime(GroupRuntime):
    """A runtime whose workers both train and sample, and so live as long as it does.

    A single link keeps all commands in one order.
    """

    _link: TcpLink

    async def start_sampler(self) -> None:
        self._link = await self._start_workers(self._new_process_set())
        self.proxy_url = self._link.url

    @property
    def sampler(self) -> Link:
        return self._link

    async def start_trainer(self) -> Link:
        await open_trainer(self._link)
        return self._link

    async def stop_trainer(self) -> None:
        await self._link.send(CloseTrainer()).result()

    async def longest_sequence(self) -> int:
        """Returns the longest sequence that the workers' memory allows, or raises `StartupError`."""
        try:
            usage = await self._link.send(Inspect()).result()
        except WarmloopError as error:
            raise StartupError(str(error)) from error
        assert isinstance(usage, Usage) and usage.longest_sequence is not None
        return usage.longest_sequence


async def open_trainer(link: Link) -> None:
    """Tells the workers to set up training, and to undo that if it fails or is cancelled."""
    try:
        await link.send(OpenTrainer()).result()
    except BaseException as error:
        link.send(CloseTrainer())
        if isinstance(error, WarmloopError):
            raise StartupError(str(error)) from error
        raise
