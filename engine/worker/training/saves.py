"""Writes a tenant as it is now, while it trains on."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from engine.records.training import Save
from engine.records.weights import Stored
from engine.worker.memory.ledger import Cost, Ledger
from engine.worker.model.model import Model
from engine.worker.peers import Peers
from engine.worker.request import Request, answer_when_done
from engine.worker.training.fair_thread import FairThread
from engine.worker.weights import checkpoints
from engine.worker.weights.slot import ROWS, Slot
from engine.worker.weights.versions import Versions

_SAVED_ROWS = {"weights": 1, "optimizer": 3, "gradients": 4}
_RECENT_VERSION_BYTES = 1 << 28


class Saves:
    """To the ledger, the holder of the copies that are on their way to the host."""

    def __init__(self, model: Model, peers: Peers, ledger: Ledger, versions: Versions) -> None:
        self._model, self._peers, self._ledger, self._versions = model, peers, ledger, versions
        self._writer = FairThread("checkpoints")  # one thread, so a tenant's saves are answered in order
        self._copier = FairThread("checkpoint-copies")
        self._copied_bytes = self._fetched_bytes = 0  # each is written by one thread

    def start(self, command: Save, slot: Slot, request: Request) -> None:
        if command.contents == "gradients" and slot.has_gradient:
            self._peers.sum_to_leader(slot.gradient)
        if not self._peers.leads:
            return
        rows, spec = slot.rows()[: _SAVED_ROWS[command.contents]], slot.spec
        size_bytes = sum(row.nbytes for row in rows)
        budget = {"none": 0, "recent": max(size_bytes, _RECENT_VERSION_BYTES), "all": float("inf")}[command.versions]
        versions, step = (
            self._versions.write_recent(command.tenant, budget),
            self._model.device.download(slot.step.long()),
        )
        fetch = self._copy(request.user, rows, size_bytes)

        def write() -> Stored:
            weights, *rest = fetch()
            state = {**dict(zip(ROWS[1:], rest, strict=False)), "step": step} if rest else {}
            for version in versions:
                version.result()
            return checkpoints.write(self._model, Path(command.folder), spec, weights, state)

        answer_when_done(request.answer, self._writer.submit(request.user, write))

    @property
    def device_bytes(self) -> int:
        return self._copied_bytes - self._fetched_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes if up_to >= Cost.IDLE_SLOTS else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.IDLE_SLOTS or not self.device_bytes:
            return False
        self._copier.drain()
        return True

    def _copy(self, user: str, rows: list[Tensor], size_bytes: int) -> Callable[[], list[Tensor]]:
        device = self._model.device
        # Ranks must agree on the free memory, so among several the leader makes no copy on the device.
        if not (device.is_gpu and self._peers.count == 1 and self._ledger.make_room(size_bytes, Cost.IDLE_PREFIXES)):
            on_host = [device.fetch_later(row)() if row.is_cuda else row.clone() for row in rows]
            return lambda: on_host
        # A copy on the device takes a millisecond.
        fetches = [device.fetch_later(row.clone()) for row in rows]
        self._copied_bytes += size_bytes

        def fetch() -> list[Tensor]:
            fetched = [fetches.pop(0)() for _ in range(len(fetches))]
            self._fetched_bytes += size_bytes
            return fetched

        return self._copier.submit(user, fetch).result
