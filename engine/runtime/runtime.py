"""The part that all runtimes share, and the runtime whose workers also sample.

A runtime owns its placement group and every process in it. It reports losses, and frees everything on release.
It restarts nothing by itself: the state machine has a lost replica released, and started again.
"""

import asyncio
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from engine.records.errors import StartupError, WarmloopError, WorkerLostError
from engine.records.launch import Launch
from engine.records.wire import CloseTrainer, Inspect, OpenTrainer, Usage
from engine.runtime.cluster.group import COLLECTIVES_ON_LOOPBACK, LOOPBACK, PlacementGroup
from engine.runtime.interface import Link, ReplicaStatus
from engine.runtime.plan import PlacementPlan
from engine.runtime.process_set import ProcessSpec
from engine.runtime.replicas.home import HomeLink
from engine.runtime.replicas.replica import Replica
from engine.runtime.replicas.router import Router
from engine.system.host import usable_cores

WORKER_MODULE = "engine.worker"
# A replica that takes longer than this to answer is probably only busy.
_PROBE_TIMEOUT_S = 1.0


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
        self._replicas = [Replica(index, plan.settings.worker_timeout) for index in range(plan.worker.trainer_replicas)]
        self._router = Router(self._replicas)
        self._homes = [HomeLink(replica, self._replicas, self._router.publishes) for replica in self._replicas]
        self._process_sets = [replica.processes for replica in self._replicas]
        # While this is set, every replica that has not been released is to have its workers running.
        self._has_workers = False
        self._loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def start_sampler(self) -> None:
        """Starts base inference. If it raises `StartupError`, the caller releases the runtime."""

    @property
    @abstractmethod
    def sampler(self) -> Link: ...

    @property
    @abstractmethod
    def inspectable(self) -> Sequence[Link]: ...

    @abstractmethod
    async def start_trainer(self) -> Sequence[Link]: ...

    @abstractmethod
    async def stop_trainer(self) -> None: ...

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return tuple(pid for processes in self._process_sets for pid in processes.pids)

    async def lost(self) -> str:
        return await asyncio.shield(self._loss)

    def replica_status(self, replica: int) -> ReplicaStatus:
        return self._replicas[replica].status()

    async def replica_lost(self, replica: int) -> str:
        return await self._replicas[replica].lost()

    async def release_replica(self, replica: int) -> None:
        lost = self._replicas[replica]
        lost.is_released = True
        self._router.forget(lost)
        async with lost.lock:
            await lost.stop()
            lost.forget_loss()
        # Replicas often die together, of one request or with their node. Unless those losses are known before this
        # one's runs get new homes, a run would try one dead replica after another, and use up its attempts.
        with anyio.move_on_after(_PROBE_TIMEOUT_S):
            async with anyio.create_task_group() as probes:
                for other in self._replicas:
                    probes.start_soon(other.probe)

    async def start_replica(self, replica: int) -> None:
        released = self._replicas[replica]
        async with released.lock:
            if self._has_workers:
                await self._launch(released)
            released.is_released = False

    async def release(self) -> None:
        for processes in self._process_sets:
            processes.disconnect("the runtime was released")
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as stops:
                for processes in self._process_sets:
                    stops.start_soon(processes.stop)
            await self._group.release()
            await anyio.to_thread.run_sync(lambda: shutil.rmtree(self._scratch_dir, ignore_errors=True))

    @abstractmethod
    def _trainer_command(self) -> OpenTrainer | CloseTrainer | None:
        """Returns the command that brings new workers to the state that the trainer is in, if they need one."""

    async def _start_workers(self) -> None:
        """Starts the workers of all replicas together. If one fails, none is left running."""

        async def start(replica: Replica) -> None:
            async with replica.lock:
                if not (replica.is_released or replica.processes.pids):
                    await self._launch(replica)

        self._has_workers = True
        try:
            async with anyio.create_task_group() as starts:
                for replica in self._replicas:
                    starts.start_soon(start, replica)
        except BaseException as error:
            await self._stop_workers()
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None

    async def _stop_workers(self) -> None:
        async def stop(replica: Replica) -> None:
            async with replica.lock:
                await replica.stop()

        self._has_workers = False
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as stops:
                for replica in self._replicas:
                    stops.start_soon(stop, replica)

    async def _launch(self, replica: Replica) -> None:
        await self._group.bundles[replica.index].prepare()
        folder = self._new_folder()
        ranks = range(self._plan.worker.tensor_parallel_size)
        await replica.start([self._worker(replica.index, rank, folder) for rank in ranks], self._secret, folder)
        if command := self._trainer_command():
            replica.link.send(command)

    async def _tell_all(self, command: OpenTrainer | CloseTrainer) -> None:
        """Has every running replica carry out the command. One that is lost meanwhile is reported by itself."""
        for pending in [replica.link.send(command) for replica in self._replicas if replica.is_running]:
            with suppress(WorkerLostError):
                await pending.result()

    async def _open_trainer(self) -> None:
        """Tells the workers to set up training, and to undo that if it fails or is cancelled."""
        try:
            await self._tell_all(OpenTrainer())
        except BaseException as error:
            for replica in self._replicas:
                if replica.is_running:
                    replica.link.send(CloseTrainer())
            if isinstance(error, WarmloopError):
                raise StartupError(str(error)) from error
            raise

    def _worker(self, replica: int, rank: int, folder: Path) -> ProcessSpec:
        plan = self._plan
        shards = plan.worker.tensor_parallel_size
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
            replica=replica,
            rank=rank,
            device_index=bundle.first_device + rank,
            rendezvous=folder / "rendezvous" if shards > 1 else None,
        )
        env = {}
        if plan.ranks > 1:
            env["OMP_NUM_THREADS"] = str(max(1, usable_cores() // plan.ranks))
            if bundle.host == LOOPBACK:
                env |= COLLECTIVES_ON_LOOPBACK
        return ProcessSpec(f"worker {replica * shards + rank}", bundle, WORKER_MODULE, launch, env, listens=rank == 0)

    def _new_folder(self) -> Path:
        folder = self._scratch_dir / secrets.token_hex(4)
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise StartupError(f"the folder {folder} cannot be made: {error.strerror}") from error
        return folder


class BuiltinRuntime(GroupRuntime):
    """A runtime whose replicas both train and sample, and so run for as long as it does.

    Its proxy URL names its router, which runs in the server and outlives any one replica.
    """

    _last_trainer_command: OpenTrainer | CloseTrainer | None = None

    async def start_sampler(self) -> None:
        await self._start_workers()
        self.proxy_url = f"router://{self.placement_group}"

    @property
    def sampler(self) -> Link:
        return self._router

    @property
    def inspectable(self) -> Sequence[Link]:
        return [replica.link for replica in self._replicas]

    async def start_trainer(self) -> Sequence[Link]:
        self._last_trainer_command = OpenTrainer()
        await self._open_trainer()
        return self._homes

    async def stop_trainer(self) -> None:
        self._last_trainer_command = CloseTrainer()
        await self._tell_all(CloseTrainer())

    async def longest_sequence(self) -> int:
        """Returns the longest sequence that every replica's memory allows, or raises `StartupError`."""
        lengths = []
        for link in self.inspectable:
            try:
                usage = await link.send(Inspect()).result()
            except WarmloopError as error:
                raise StartupError(str(error)) from error
            assert isinstance(usage, Usage) and usage.longest_sequence is not None
            lengths.append(usage.longest_sequence)
        return min(lengths)

    def _trainer_command(self) -> OpenTrainer | CloseTrainer | None:
        return self._last_trainer_command
