"""Slots are a cache: idle tenants move to host memory, then to disk, and come back unchanged.

A tenant is in exactly one of the four places. One that was never used takes no memory at all.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Reversible
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import structlog
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.records.errors import ServerError
from engine.records.weights import AdapterSpec
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.weights.slot import ROWS, Slot, slot_bytes
from engine.worker.weights.transfers import HostCopy

log = structlog.get_logger()


class _OnHost(NamedTuple):
    rows: list[HostCopy]
    step: Tensor

    @property
    def size_bytes(self) -> int:
        return sum(row.size_bytes for row in self.rows)


class _OnDisk(NamedTuple):
    path: Path
    step: Tensor


class Slots:
    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget, scratch: Path) -> None:
        self._model, self._plan, self._budget, self._scratch = model, plan, budget, scratch
        self._max_resident = model.settings.max_resident_adapters
        self.specs: dict[str, AdapterSpec] = {}
        self.users: dict[str, str] = {}  # by tenant, for the log
        self.resident: dict[str, Slot] = {}  # least recently used first
        self.queued: Reversible[str] = ()  # tenants that wait for a pass, in the order of their turns
        self._pinned = Counter[str]()
        self._on_host: dict[str, _OnHost] = {}
        self._on_disk: dict[str, _OnDisk] = {}
        self._host_bytes = 0
        self._file_numbers = count()

    @property
    def paged_out(self) -> int:
        return len(self._on_host) + len(self._on_disk)

    def size_of(self, tenant: str) -> int:
        return slot_bytes(self._model, self.specs[tenant])

    def holds(self, tenants: int, size_bytes: int) -> bool:
        """Whether so many tenants of this size can share a pass. One always can; beside a paused pass, one only."""
        most = 1 if self._pinned else self._max_resident or tenants
        return tenants <= 1 or (tenants <= most and size_bytes <= self._plan.slot_bytes)

    @contextmanager
    def pinned(self, tenants: Collection[str]) -> Iterator[None]:
        self._pinned.update(iter(tenants))
        try:
            yield
        finally:
            self._pinned -= Counter(iter(tenants))

    def get(self, tenant: str, learns: bool = False) -> Slot:
        """Make a pinned tenant resident, with room for a gradient if it `learns`."""
        if tenant not in self.resident:
            self.make_room(tenant)
            self.put(tenant, self._page_in(tenant))
        slot = self.resident[tenant] = self.resident.pop(tenant)
        if learns and not slot.is_open:
            self._budget.make_room(slot.master.nbytes, Cost.RUNNING_SEQUENCES)
            slot.open_gradient()
        return slot

    def make_room(self, tenant: str) -> None:
        if tenant not in self.resident and self._max_resident:
            for _ in range(len(self.resident) + 1 - self._max_resident):
                self.reclaim(Cost.IDLE_SLOTS)
        self._budget.make_room(self.size_of(tenant), Cost.RUNNING_SEQUENCES)

    def put(self, tenant: str, slot: Slot) -> None:
        self._vacate(tenant)
        self.resident[tenant] = slot

    def drop(self, tenant: str) -> None:
        self._vacate(tenant)
        self.specs.pop(tenant, None)
        self.users.pop(tenant, None)

    @property
    def device_bytes(self) -> int:
        return sum(slot.size_bytes for slot in self.resident.values())

    def reclaimable_bytes(self, up_to: Cost) -> int:
        idle = (slot.size_bytes for tenant, slot in self.resident.items() if tenant not in self._pinned)
        return sum(idle) if up_to >= Cost.IDLE_SLOTS else 0

    def reclaim(self, cost: Cost) -> bool:
        """Pages out the tenant that is likely to be needed last."""
        if cost is not Cost.IDLE_SLOTS:
            return False
        queued = set(self.queued)
        order = chain((tenant for tenant in self.resident if tenant not in queued), reversed(self.queued))
        if tenant := next((each for each in order if each in self.resident and each not in self._pinned), None):
            self._page_out(tenant)
        return tenant is not None

    def _page_in(self, tenant: str) -> Slot:
        spec = self.specs[tenant]
        if host := self._on_host.get(tenant):
            return Slot.paged_in(self._model, spec, host.rows, host.step)
        if disk := self._on_disk.get(tenant):
            rows = load_file(disk.path)
            return Slot.paged_in(self._model, spec, [HostCopy(rows[name]) for name in ROWS if name in rows], disk.step)
        return Slot.pristine(self._model, spec)

    def _vacate(self, tenant: str) -> None:
        self.resident.pop(tenant, None)
        if host := self._on_host.pop(tenant, None):
            self._host_bytes -= host.size_bytes
        if disk := self._on_disk.pop(tenant, None):
            disk.path.unlink()

    def _page_out(self, tenant: str) -> None:
        slot = self.resident.pop(tenant)
        host = self._on_host[tenant] = _OnHost(list(map(HostCopy, slot.rows())), slot.step)
        self._host_bytes += host.size_bytes
        while self._host_bytes > self._plan.host_bytes and self._write_out(next(iter(self._on_host))):
            pass

    def _write_out(self, tenant: str) -> bool:
        host, path = self._on_host[tenant], self._scratch / f"slot-{next(self._file_numbers)}.safetensors"
        try:
            save_file({name: row.tensor() for name, row in zip(ROWS, host.rows, strict=False)}, path)
        except (SafetensorError, OSError) as error:
            about = {"tenant": tenant, "user": self.users.get(tenant), "error": str(error)}
            log.warning("keeping a paged-out tenant in host memory, as it cannot be written", **about)
            path.unlink(missing_ok=True)
            return False
        self._vacate(tenant)
        self._on_disk[tenant] = _OnDisk(path, host.step)
        return True


def not_attached(tenant: str) -> ServerError:
    return ServerError(f"{tenant} has no slot in this worker")
