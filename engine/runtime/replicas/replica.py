"""A replica is one copy of the model. Its processes start, fail and stop without those of the other replicas."""

import asyncio
import math
import shutil
import time
from pathlib import Path

import anyio

from engine.records.errors import WarmloopError
from engine.records.weights import Peer
from engine.records.wire import Inspect
from engine.runtime.interface import ReplicaStatus
from engine.runtime.process_set import ProcessSet, ProcessSpec
from engine.runtime.processes.link import TcpLink

# A replica's peak load is forgotten with this time constant, which is about as long as an agent's tool call.
_PEAK_MEMORY_S = 5.0


class _RecentPeak:
    """The largest value that has been noted lately. It fades with time."""

    def __init__(self) -> None:
        self._value = self._noted_at = 0.0

    @property
    def value(self) -> float:
        return self._value * math.exp((self._noted_at - time.monotonic()) / _PEAK_MEMORY_S)

    def note(self, value: float) -> None:
        self._value, self._noted_at = max(value, self.value), time.monotonic()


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
        # This counts those of the sequences whose version was published here.
        self._own_sequences = 0
        self.routed_sequences = 0
        # This counts its samples that are isolated, because they may well crash it.
        self.isolated_samples = 0
        self._peak_load, self._peak_own_sequences = _RecentPeak(), _RecentPeak()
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
        return max(self.load, self._peak_load.value)

    @property
    def expected_sequences(self) -> int:
        """How many more sequences its own runs have had in flight lately than now. They are likely to be back soon."""
        return max(0, round(self._peak_own_sequences.value) - self._own_sequences)

    def begin_sampling(self, sequences: int, work: int, *, is_home: bool) -> None:
        self.sequences += sequences
        self._own_sequences += sequences if is_home else 0
        self.routed_sequences += sequences
        self.load += work

    def end_sampling(self, sequences: int, work: int, *, is_home: bool) -> None:
        self._peak_load.note(self.load)
        self._peak_own_sequences.note(self._own_sequences)
        self.sequences -= sequences
        self._own_sequences -= sequences if is_home else 0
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
        self._peak_load, self._peak_own_sequences = _RecentPeak(), _RecentPeak()
        await self.processes.stop()
        if folder := self._folder:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(lambda: shutil.rmtree(folder, ignore_errors=True))

    async def lost(self) -> str:
        return await asyncio.shield(self._loss)

    async def probe(self) -> None:
        """Returns once the replica has answered a call, or else once its loss has been reported."""
        if self._is_connected:
            loss = self._loss
            try:
                await self.link.send(Inspect()).result()
            except WarmloopError:
                await asyncio.shield(loss)

    def forget_loss(self) -> None:
        self._loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def _report_loss(self, reason: str) -> None:
        self.processes.disconnect(reason)
        if not self._loss.done():
            self._loss.set_result(reason)
