"""Writes a tenant as it is now, while it trains on."""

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
from engine.worker.weights.slots import Slots
from engine.worker.weights.versions import Versions

_SAVED_ROWS = {"weights": 1, "optimizer": 3, "gradients": 4}
_INLINE_BYTES = 1 << 24  # copying this much takes a few milliseconds, which is no longer than a turn
_IDLE_WAIT_S = 0.001  # for a copy, before the main loop looks for new requests again


@dataclass
class _Reading:
    """A copy that is made straight from a slot, which must not change until it is done."""

    slot: Slot | None  # None once it has been waited for, to free its memory
    rows: Future[list[Tensor]] | None  # None on the ranks that write nothing


class Saves:
    """Starts saves, and counts for the memory budget the device memory that their copies keep in use.

    A save copies the slot on the device if there is room, and the tenant trains on at once. Otherwise another thread
    copies it to the host, and only that tenant waits.
    """

    def __init__(self, model: Model, peers: Peers, budget: MemoryBudget, slots: Slots, versions: Versions) -> None:
        self._model, self._peers, self._budget, self._slots, self._versions = model, peers, budget, slots, versions
        self._readings: dict[str, _Reading] = {}  # by tenant; all ranks agree on who is here
        self._writer = FairThread("checkpoints")  # one thread, so a tenant's saves are answered in order
        self._waiter = FairThread("snapshots")  # so that no save queues behind a snapshot that waits for versions
        self._copier = FairThread("checkpoint-copies")
        self._copied_bytes = self._fetched_bytes = 0  # each is written by one thread

    def start(self, command: Save, slot: Slot, request: Request) -> None:
        if command.contents == "gradients" and slot.has_gradient:
            self._peers.sum_to_leader(slot.gradient)
        rows, spec = slot.rows()[: _SAVED_ROWS[command.contents]], slot.spec
        fetch = self._copy(command.tenant, request.user, slot, rows)
        if fetch is None:
            return
        step, versions = self._model.device.download(slot.step.long()), []
        if command.versions != "none":
            versions = self._versions.write_unnamed(command.tenant, everything=command.versions == "all")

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
        copies = {tenant: reading.rows for tenant, reading in self._readings.items() if reading.rows}
        done, _ = wait(copies.values(), _IDLE_WAIT_S if is_idle else 0)
        for tenant in self._peers.from_leader([tenant for tenant, copy in copies.items() if copy in done]):
            del self._readings[tenant]

    @property
    def device_bytes(self) -> int:
        # A slot that is paged out while it is read keeps its memory, though `Slots` has stopped counting it.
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

    def _copy(self, tenant: str, user: str, slot: Slot, rows: list[Tensor]) -> Callable[[], list[Tensor]] | None:
        """Returns a function that waits for the rows on the host, or None on a rank that writes nothing."""
        device, leads, size_bytes = self._model.device, self._peers.leads, sum(row.nbytes for row in rows)
        # Ranks must agree on the free memory, so among several the leader makes no copy on the device.
        if device.is_gpu and self._peers.count == 1 and self._budget.make_room(size_bytes, Cost.IDLE_PREFIXES):
            return self._copy_on_device(user, rows, size_bytes)
        fetches = [device.fetch_later(row) if row.is_cuda else row.clone for row in rows] if leads else []
        if size_bytes <= _INLINE_BYTES:
            on_host = _fetch_all(fetches)
            return (lambda: on_host) if leads else None
        copy = self._copier.submit(user, partial(_fetch_all, fetches)) if leads else None
        self._readings[tenant] = _Reading(slot, copy)
        return copy.result if copy else None

    def _copy_on_device(self, user: str, rows: list[Tensor], size_bytes: int) -> Callable[[], list[Tensor]]:
        # A copy on the device takes a millisecond.
        fetches = [self._model.device.fetch_later(row.clone()) for row in rows]
        self._copied_bytes += size_bytes

        def fetch() -> list[Tensor]:
            fetched = _fetch_all(fetches)
            self._fetched_bytes += size_bytes
            return fetched

        return self._copier.submit(user, fetch).result


def _with_versions(snapshot: Future[Stored], versions: list[Future[None]]) -> Stored:
    stored = snapshot.result()
    for version in versions:
        version.result()
    return stored


def _fetch_all(fetches: list[Callable[[], Tensor]]) -> list[Tensor]:
    """Empties the list as it goes, so that each row's device memory is let go as soon as it has been copied."""
    return [fetches.pop(0)() for _ in range(len(fetches))]
