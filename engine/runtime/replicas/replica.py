"""A replica is one copy of the model. Its processes start, fail and stop without those of the other replicas."""

import asyncio
import math
import shutil
import time
from pathlib import Path

import anyio

from engine.records.weights import Peer
from engine.runtime.interface import ReplicaStatus
from engine.runtime.process_set import ProcessSet, ProcessSpec
from engine.runtime.processes.link import TcpLink

# A replica's peak load is forgotten with this time constant, which is about as long as an agent's tool call.
_PEAK_MEMORY_S = 5.0


class Replica:
    """A replica's processes over all its lives, the link to the latest, and the work that it has been sent."""

    # After a loss this stays as it is, and fails every call, until the next start.
    link: TcpLink

    def __init__(self, index: int, timeout_s: float) -> None:
        self.index = index
        self.processes = ProcessSet(self._report_loss, timeout_s)
        # Whoever starts or stops the processes holds this.
        self.lock = anyio.Lock()
        # This is set from when the state machine has the replica released until it has been started again.
        self.is_released = False
        self.is_stalled = False
        # These count the sampling in flight: its sequences, and its work in sampled tokens.
        self.sequences = 0
        self.load = 0
        self.routed_sequences = 0
        # This counts its samples that are isolated, because they may well crash it.
        self.isolated_samples = 0
        self._peak_load = self._peaked_at = 0.0
        # This counts the tokens of the batches in flight of the runs that live here.
        self.training_tokens = 0
        self._folder: Path | None = None
        self._is_connected = False
        self.forget_loss()

    @property
    def is_running(self) -> bool:
        return self._is_connected and self.link.is_open

    @property
    def takes_work(self) -> bool:
        """Whether it may be given samples and sub-batches that could as well go elsewhere."""
        return self.is_running and not self.is_stalled and not self.isolated_samples

    @property
    def peer(self) -> Peer:
        return Peer(self.index, self.link.url)

    @property
    def recent_load(self) -> float:
        """The most sampling work that it has had lately. Agents' turns come in waves, and so this is soon back."""
        return max(self.load, self._peak_load * math.exp((self._peaked_at - time.monotonic()) / _PEAK_MEMORY_S))

    def begin_sampling(self, sequences: int, work: int) -> None:
        self.sequences += sequences
        self.routed_sequences += sequences
        self.load += work

    def end_sampling(self, sequences: int, work: int) -> None:
        self._peak_load, self._peaked_at = self.recent_load, time.monotonic()
        self.sequences -= sequences
        self.load -= work

    def status(self) -> ReplicaStatus:
        return ReplicaStatus(self.processes.pids, self.routed_sequences, self.is_stalled)

    async def start(self, specs: list[ProcessSpec], secret: str, folder: Path) -> None:
        """Starts the processes, which keep their files in `folder`. If that fails or is cancelled, none is left."""
        self._folder = folder
        try:
            (url,) = await self.processes.launch(specs)
            self.link = await self.processes.connect(url, secret)
        except BaseException:
            await self.stop()
            raise
        self._is_connected = True

    async def stop(self) -> None:
        self._is_connected = False
        self._peak_load = 0.0
        await self.processes.stop()
        if folder := self._folder:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(lambda: shutil.rmtree(folder, ignore_errors=True))

    async def lost(self) -> str:
        return await asyncio.shield(self._loss)

    def forget_loss(self) -> None:
        self._loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def _report_loss(self, reason: str) -> None:
        self.processes.disconnect(reason)
        if not self._loss.done():
            self._loss.set_result(reason)
