"""Keeps the attached tenants' slots. Idle ones are paged out to host memory, then to disk, and come back unchanged.

A tenant's state is in exactly one of those three places, or nowhere if it has never been used.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Reversible
from contextlib import contextmanager
from itertools import chain, count, islice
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
from engine.worker.weights.tiered_cache import TieredCache
from engine.worker.weights.transfers import HostCopy

log = structlog.get_logger()

# Room is kept for as many gradients as there were at any of so many recent passes, and for at least so many tenants'.
_RECENT_PASSES = 32
_LEAST_GRADIENTS = 2


class _OnHost(NamedTuple):
    rows: list[HostCopy]
    step: Tensor


class _OnDisk(NamedTuple):
    path: Path
    step: Tensor


class SlotCache(TieredCache[str, Slot, _OnHost]):
    """The slots of all attached tenants, by tenant."""

    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget, scratch: Path) -> None:
        super().__init__(Cost.IDLE_SLOTS, plan.host_bytes)
        self._model = model
        self._plan = plan
        self._budget = budget
        self._scratch = scratch
        self._max_resident = model.settings.max_resident_adapters
        self.specs: dict[str, AdapterSpec] = {}
        # Each tenant's user is kept only for the log.
        self.users: dict[str, str] = {}
        # These tenants wait for a micro-batch, in the order of their turns.
        self.queued: Reversible[str] = ()
        self._pinned = Counter[str]()
        self._on_disk: dict[str, _OnDisk] = {}
        self._file_numbers = count()
        self._recent_gradient_bytes = deque([0], _RECENT_PASSES)

    @property
    def paged_out(self) -> int:
        return len(self.on_host) + len(self._on_disk)

    def size_of(self, tenant: str) -> int:
        return slot_bytes(self._model, self.specs[tenant])

    def holds(self, tenants: int, size_bytes: int) -> bool:
        """Returns whether so many tenants, of this total size, can share a micro-batch.

        One tenant always can. Beside a paused micro-batch, only one can.
        """
        most = 1 if self._pinned else self._max_resident or tenants
        return tenants <= 1 or (tenants <= most and size_bytes <= self._plan.slot_bytes)

    def would_displace_graphs(self, tenants: Collection[str]) -> bool:
        """Returns whether opening these tenants' gradients would cost the training graphs their memory."""
        slots = (self.resident[tenant] for tenant in tenants if tenant in self.resident)
        needed_bytes = sum(slot.row_bytes for slot in slots if not slot.is_open)
        available = self._budget.available_bytes
        return available(Cost.VERSIONS) < needed_bytes <= available(Cost.TRAINING_GRAPHS)

    @contextmanager
    def pinned(self, tenants: Collection[str]) -> Iterator[None]:
        """Keeps these tenants from being paged out inside the block."""
        self._pinned.update(iter(tenants))
        try:
            yield
        finally:
            self._pinned -= Counter(iter(tenants))

    def get(self, tenant: str, learns: bool = False) -> Slot:
        """Returns a pinned tenant's slot, paging it in if need be, with room for a gradient if it `learns`."""
        if tenant not in self.resident:
            self.put(tenant, self._page_in(tenant, is_offloaded=self.make_room(tenant)))
        slot = self._use(tenant)
        if learns and not slot.is_open:
            self._budget.make_room(slot.row_bytes, Cost.RUNNING_SEQUENCES)
            slot.open_gradient()
        return slot

    def get_for_step(self, tenant: str, needs_state: bool) -> Slot:
        """Returns a pinned tenant's slot, whose state is on the device if it `needs_state` or there is ample room."""
        slot = self.get(tenant, learns=True)
        # With less room, the next pass would offload it again.
        if slot.is_offloaded and (needs_state or self._budget.available_bytes(Cost.NOTHING) >= 2 * slot.state_bytes):
            self._budget.make_room(slot.state_bytes, Cost.RUNNING_SEQUENCES)
            slot.restore()
        return slot

    def note_pass(self) -> None:
        """Notes how much memory the gradients take, now that a pass has opened those that it needs."""
        self._recent_gradient_bytes.append(self._gradient_bytes)

    @property
    def gradient_reserve_bytes(self) -> int:
        """The memory that the next passes are likely to need for gradients, beyond what those take at present."""
        least_bytes = sum(slot.row_bytes for slot in islice(reversed(self.resident.values()), _LEAST_GRADIENTS))
        all_bytes = sum(slot.row_bytes for slot in self.resident.values())
        return max(min(max(least_bytes, *self._recent_gradient_bytes), all_bytes) - self._gradient_bytes, 0)

    @property
    def awaited_bytes(self) -> int:
        """The size of the slots that are not on the device, though their tenants wait for a micro-batch."""
        return sum(
            self.size_of(tenant) for tenant in self.queued if tenant in self.specs and tenant not in self.resident
        )

    @property
    def idle_bytes(self) -> int:
        """The size of the slots that are on the device, though their tenants wait for no micro-batch."""
        queued = set(self.queued)
        return sum(self._resident_bytes(tenant) for tenant in self._evictable() if tenant not in queued)

    @property
    def _gradient_bytes(self) -> int:
        return sum(slot.row_bytes for slot in self.resident.values() if slot.is_open)

    def make_room(self, tenant: str) -> bool:
        """Frees enough device memory for a new slot of this tenant, and returns whether that must be offloaded."""
        if tenant not in self.resident and self._max_resident:
            for _ in range(len(self.resident) + 1 - self._max_resident):
                self.reclaim(Cost.IDLE_SLOTS)
        spec = self.specs[tenant]
        is_offloaded = self._may_offload(spec) and self.size_of(tenant) > self._budget.available_bytes(Cost.IDLE_SLOTS)
        self._budget.make_room(slot_bytes(self._model, spec, is_offloaded), Cost.RUNNING_SEQUENCES)
        return is_offloaded

    def put(self, tenant: str, slot: Slot) -> None:
        """Makes this the tenant's slot, in place of whatever state it had."""
        self._vacate(tenant)
        self.resident[tenant] = slot
        if slot.is_offloaded:
            self._keep_to_host_budget()

    def drop(self, tenant: str) -> None:
        self._vacate(tenant)
        self.specs.pop(tenant, None)
        self.users.pop(tenant, None)

    @property
    def device_bytes(self) -> int:
        return sum(slot.size_bytes for slot in self.resident.values())

    def reclaimable_bytes(self, up_to: Cost) -> int:
        offloadable = self._offloadable() if up_to >= Cost.OPTIMIZER_STATE else []
        return super().reclaimable_bytes(up_to) + sum(slot.state_bytes for slot in offloadable)

    def reclaim(self, cost: Cost) -> bool:
        if cost is Cost.OPTIMIZER_STATE and (slots := self._offloadable()):
            slots[0].offload()
            self._keep_to_host_budget()
            return True
        return super().reclaim(cost)

    @property
    def _resident_host_bytes(self) -> int:
        return sum(slot.state_bytes for slot in self.resident.values() if slot.is_offloaded)

    def _keep_to_host_budget(self) -> None:
        """Spills idle tenants to disk until the offloaded states and the paged-out slots fit the host's budget."""
        self._spill_to_budget()
        for tenant in [each for each in self._evictable() if self.resident[each].is_offloaded]:
            if self._resident_host_bytes > self._host_budget_bytes:
                self._page_out(tenant)

    def _may_offload(self, spec: AdapterSpec) -> bool:
        return self._plan.offloads_optimizer and spec.rank > 0

    def _offloadable(self) -> list[Slot]:
        pinned = (self.resident[tenant] for tenant in self._pinned if tenant in self.resident)
        return [slot for slot in pinned if self._may_offload(slot.spec) and not slot.is_offloaded]

    def _evictable(self) -> Iterator[str]:
        return (tenant for tenant in self.resident if tenant not in self._pinned)

    def _next_to_evict(self) -> str | None:
        """Returns the tenant that is likely to be needed last: an idle one, or else the last in the queue."""
        queued = set(self.queued)
        idle = (tenant for tenant in self._evictable() if tenant not in queued)
        waiting = (tenant for tenant in reversed(self.queued) if tenant in self.resident and tenant not in self._pinned)
        return next(chain(idle, waiting), None)

    def _resident_bytes(self, tenant: str) -> int:
        return self.resident[tenant].size_bytes

    def _paged_out_bytes(self, tenant: str) -> int:
        return sum(row.size_bytes for row in self.on_host[tenant].rows)

    def _copy_to_host(self, slot: Slot) -> _OnHost:
        # This only launches the copies. What takes time is pinning new host memory, which torch keeps for later ones.
        with self._model.device.uncharged():
            return _OnHost([HostCopy(row) if isinstance(row, Tensor) else row for row in slot.rows()], slot.step)

    def _page_in(self, tenant: str, is_offloaded: bool) -> Slot:
        spec = self.specs[tenant]
        if host := self.on_host.get(tenant):
            return Slot.paged_in(self._model, spec, host.rows, host.step, is_offloaded)
        if disk := self._on_disk.get(tenant):
            rows = load_file(disk.path)
            copies = [HostCopy(rows[name]) for name in ROWS if name in rows]
            return Slot.paged_in(self._model, spec, copies, disk.step, is_offloaded)
        return Slot.pristine(self._model, spec, is_offloaded)

    def _vacate(self, tenant: str) -> None:
        self._leave_device(tenant)
        self._leave_host(tenant)
        if disk := self._on_disk.pop(tenant, None):
            disk.path.unlink()

    def _spill(self, tenant: str) -> bool:
        host = self.on_host[tenant]
        path = self._scratch / f"slot-{next(self._file_numbers)}.safetensors"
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
