"""Slots are a cache: the least recently used tenants move to host memory, then to disk, and come back unchanged.

A tenant is in exactly one of the four places. One that was never used takes no memory at all.
"""

from collections.abc import Collection
from itertools import count
from pathlib import Path
from typing import NamedTuple

import structlog
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.records.errors import ServerError
from engine.records.weights import AdapterSpec
from engine.worker.memory import Plan
from engine.worker.model.model import Model
from engine.worker.training.slot import Slot, slot_bytes

log = structlog.get_logger()


class _OnHost(NamedTuple):
    rows: Tensor
    step: int


class _OnDisk(NamedTuple):
    path: Path
    step: int


class Slots:
    def __init__(self, model: Model, plan: Plan, max_resident: int | None, scratch: Path) -> None:
        self._model, self._plan, self._max_resident, self._scratch = model, plan, max_resident, scratch
        self.specs: dict[str, AdapterSpec] = {}
        self.resident: dict[str, Slot] = {}  # least recently used first
        self._on_host: dict[str, _OnHost] = {}
        self._on_disk: dict[str, _OnDisk] = {}
        self._resident_bytes = self._host_bytes = 0
        self._file_numbers = count()

    @property
    def paged_out(self) -> int:
        return len(self._on_host) + len(self._on_disk)

    def size_of(self, tenant: str) -> int:
        return slot_bytes(self._model, self.specs[tenant])

    def holds(self, tenants: int, size_bytes: int) -> bool:
        """Whether so many tenants of this total size can be resident together. One always can."""
        return tenants <= 1 or (tenants <= (self._max_resident or tenants) and size_bytes <= self._plan.slot_bytes)

    def get(self, tenant: str, keep: Collection[str] = ()) -> Slot:
        """Make the tenant resident, at the expense of any but `keep`."""
        if tenant in self.resident:
            slot = self.resident[tenant] = self.resident.pop(tenant)
            return slot
        self.make_room(tenant, keep)
        spec = self.specs[tenant]
        if host := self._on_host.get(tenant):
            slot = Slot(self._model, spec, host.rows, host.step)
        elif disk := self._on_disk.get(tenant):
            slot = Slot(self._model, spec, load_file(disk.path)["rows"], disk.step)
        else:
            slot = Slot.pristine(self._model, spec)
        self.put(tenant, slot)
        return slot

    def make_room(self, tenant: str, keep: Collection[str] = ()) -> None:
        while tenant not in self.resident and not self.holds(
            len(self.resident) + 1, self._resident_bytes + self.size_of(tenant)
        ):
            self._page_out(next(other for other in self.resident if other not in keep))

    def put(self, tenant: str, slot: Slot) -> None:
        self._vacate(tenant)
        self.resident[tenant] = slot
        self._resident_bytes += self.size_of(tenant)

    def drop(self, tenant: str) -> None:
        self._vacate(tenant)
        self.specs.pop(tenant, None)

    def page_out_all_but(self, keep: Collection[str]) -> None:
        for tenant in [tenant for tenant in self.resident if tenant not in keep]:
            self._page_out(tenant)

    def _vacate(self, tenant: str) -> None:
        if self.resident.pop(tenant, None):
            self._resident_bytes -= self.size_of(tenant)
        if host := self._on_host.pop(tenant, None):
            self._host_bytes -= host.rows.nbytes
        if disk := self._on_disk.pop(tenant, None):
            disk.path.unlink()

    def _page_out(self, tenant: str) -> None:
        slot = self.resident[tenant]
        rows = slot.live_rows()
        host = _OnHost(self._model.device.fetch_later(rows)() if rows.is_cuda else rows.clone(), int(slot.step))
        self._vacate(tenant)
        self._on_host[tenant] = host
        self._host_bytes += host.rows.nbytes
        while self._host_bytes > self._plan.host_bytes and self._write_out(next(iter(self._on_host))):
            pass

    def _write_out(self, tenant: str) -> bool:
        host, path = self._on_host[tenant], self._scratch / f"slot-{next(self._file_numbers)}.safetensors"
        try:
            save_file({"rows": host.rows}, path)
        except (SafetensorError, OSError) as error:
            log.warning("keeping a paged-out tenant in host memory, as it cannot be written", error=str(error))
            path.unlink(missing_ok=True)
            return False
        self._vacate(tenant)
        self._on_disk[tenant] = _OnDisk(path, host.step)
        return True


def not_attached(tenant: str) -> ServerError:
    return ServerError(f"{tenant} has no slot in this worker")
