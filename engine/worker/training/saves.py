"""Writes checkpoints and snapshots in the background. Each holds the tenant as it was when its `Save` ran."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from engine.records.training import Save
from engine.records.weights import Stored
from engine.worker.distributed.peers import Peers
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.model.model import Model
from engine.worker.request import Request, answer_when_done
from engine.worker.training.fair_thread import FairThread
from engine.worker.weights import checkpoints
from engine.worker.weights.slot import ROWS, Slot
from engine.worker.weights.slots import SlotCache
from engine.worker.weights.transfers import HostCopy
from engine.worker.weights.versions import VersionCache

# Each kind of save holds this many of a slot's rows, from the first.
_SAVED_ROWS = {"weights": 1, "optimizer": 3, "gradients": 4}
# The worker's own thread copies up to this much. That takes a few milliseconds, which is no longer than a turn.
_INLINE_BYTES = 1 << 24
# An idle worker waits this long for a copy before it looks for new requests again.
_IDLE_WAIT_S = 0.001


@dataclass
class _SlotRead:
    """A copy that is made straight from a slot, which must not change until it is done."""

    # This becomes None once the copy has been waited for, so that the slot's memory can be freed.
    slot: Slot | None
    rows: Future[list[Tensor]]


class Saves:
    """Starts saves, and tells the memory budget how much device memory their copies keep in use.

    A save copies the slot on the device if there is room, and the tenant trains on at once. Otherwise another thread
    copies it to the host, and only that tenant waits.
    """

    def __init__(
        self, model: Model, peers: Peers, budget: MemoryBudget, slots: SlotCache, versions: VersionCache
    ) -> None:
        self._model = model
        self._peers = peers
        self._budget = budget
        self._slots = slots
        self._versions = versions
        # These tenants' slots are being copied. All ranks agree on which they are.
        self._readings: dict[str, _SlotRead] = {}
        # One thread writes, so a tenant's saves are answered in order.
        self._writer = FairThread("checkpoints")
        # Snapshots wait for their versions on another thread, so that no save queues behind them.
        self._waiter = FairThread("snapshots")
        self._copier = FairThread("checkpoint-copies")
        # Only the worker's thread adds to the first count, and only the copier to the second, so they need no lock.
        self._copied_bytes = 0
        self._fetched_bytes = 0

    def start(self, command: Save, slot: Slot, request: Request) -> None:
        """Starts to copy and write the slot. The request is answered once the files are on disk."""
        spec = slot.spec
        rows = slot.rows()[: _SAVED_ROWS[command.contents]]
        fetch = self._copy(command.tenant, request.user, slot, rows)
        if sharded := self._model.sharded:
            wholes = [sharded.gather_later(spec, partial(_row, fetch, index)) for index in range(len(rows))]
            fetch = partial(_fetch_all, [whole.result for whole in wholes])
        step = self._model.device.download(slot.step.long())
        versions = []
        if command.versions != "none":
            self._versions.pin(command.tenant, command.pinned)
            versions = self._versions.write_unnamed(command.tenant, everything=command.versions == "all")
        if not self._peers.leads:
            return

        def write() -> Stored:
            weights, *rest = fetch()
            state = {**dict(zip(ROWS[1:], rest, strict=False)), "step": step} if rest else {}
            return checkpoints.write(self._model, Path(command.folder), spec, weights, state)

        written = self._writer.submit(request.user, write)
        if versions:
            written = self._waiter.submit(request.user, partial(_with_versions, written, versions))
        answer_when_done(request.answer, written)

    def is_reading(self, tenant: str) -> bool:
        return tenant in self._readings

    def release_tenants(self, is_idle: bool) -> None:
        """Lets the tenants whose slots have been copied go on. A worker that `is_idle` waits a moment for them."""
        if not self._readings:
            return
        copies = {tenant: reading.rows for tenant, reading in self._readings.items()}
        done, _ = wait(copies.values(), _IDLE_WAIT_S if is_idle else 0)
        for tenant in set.intersection(*self._peers.gather({each for each, copy in copies.items() if copy in done})):
            del self._readings[tenant]

    @property
    def device_bytes(self) -> int:
        # A slot that is paged out while it is read keeps its memory, though `SlotCache` has stopped counting it.
        kept = (
            reading.slot.size_bytes
            for tenant, reading in self._readings.items()
            if reading.slot and reading.slot is not self._slots.resident.get(tenant)
        )
        return self._copied_bytes - self._fetched_bytes + sum(kept)

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes if up_to >= Cost.IDLE_SLOTS else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.IDLE_SLOTS or not self.device_bytes:
            return False
        self._copier.drain()
        for reading in self._readings.values():
            reading.slot = None
        return True

    def _copy(self, tenant: str, user: str, slot: Slot, rows: list[Tensor | HostCopy]) -> Callable[[], list[Tensor]]:
        """Returns a function that waits for this rank's rows on the host."""
        size_bytes = len(rows) * slot.row_bytes
        # Ranks must agree on the free memory, so among several none makes a copy on the device.
        may_clone = self._model.device.is_gpu and self._peers.count == 1 and not slot.is_offloaded
        if may_clone and self._budget.make_room(size_bytes, Cost.IDLE_PREFIXES):
            return self._copy_on_device(user, [row for row in rows if isinstance(row, Tensor)], size_bytes)
        fetches = list(map(self._fetch_later, rows))
        if size_bytes <= _INLINE_BYTES:
            on_host = _fetch_all(fetches)
            return lambda: on_host
        copy = self._copier.submit(user, partial(_fetch_all, fetches))
        self._readings[tenant] = _SlotRead(slot, copy)
        return copy.result

    def _fetch_later(self, row: Tensor | HostCopy) -> Callable[[], Tensor]:
        if isinstance(row, HostCopy):
            return row.tensor
        return self._model.device.fetch_later(row) if row.is_cuda else row.clone

    def _copy_on_device(self, user: str, rows: list[Tensor], size_bytes: int) -> Callable[[], list[Tensor]]:
        """Returns a function that waits for the rows on the host. They are cloned on the device, in a millisecond."""
        fetches = [self._model.device.fetch_later(row.clone()) for row in rows]
        self._copied_bytes += size_bytes

        def fetch() -> list[Tensor]:
            fetched = _fetch_all(fetches)
            self._fetched_bytes += size_bytes
            return fetched

        return self._copier.submit(user, fetch).result


def _with_versions(snapshot: Future[Stored], versions: list[Future[None]]) -> Stored:
    """Returns the snapshot once it and the versions that go with it have all been written."""
    stored = snapshot.result()
    for version in versions:
        version.result()
    return stored


def _row(fetch: Callable[[], list[Tensor]], index: int) -> Tensor:
    return fetch()[index]


def _fetch_all(fetches: list[Callable[[], Tensor]]) -> list[Tensor]:
    """Returns the rows on the host. It empties the list, so each row's device memory is freed once it is copied."""
    return [fetches.pop(0)() for _ in range(len(fetches))]
