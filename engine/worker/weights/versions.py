"""Published weights, which never change, in a cache over device, host and disk. The least recently used go first.

A version must be on disk before it leaves host memory, and before a snapshot cuts its publishing from the journal. No
client says when it is done with one, so all of a run's versions are written until they have filled its share of the
disk's budget. RL goes on to publish far more than any disk holds, and never returns to most of them. So a later version
is written only if it is among its run's newest, or was sampled when it no longer was. Any other is gone, and says so.
"""

import math
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from engine.records.errors import UserError
from engine.records.weights import Version
from engine.system.folders import verify
from engine.worker.layout import Weights
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.weights import checkpoints
from engine.worker.weights.version_disk import VersionDisk

NEWEST = 4
_SHARE_OF_DISK = 0.25
_TOUCHED_EVERY_S = 60

_serials = count()


@dataclass(eq=False)
class CachedVersion:
    """A version that some tenant holds. With neither copy, it is read from its folder."""

    version: Version
    size_bytes: int
    serial: int = field(default_factory=lambda: next(_serials))  # a rebuilt version has another, and shares no cache
    holders: set[str] = field(default_factory=set)
    requests: int = 0
    running: int = 0  # sequences, which pin it to the device
    on_device: Weights | None = None
    on_host: Future[Tensor] | None = None
    read: Future[Tensor] | None = None  # from its folder, for requests that wait; it goes to the device next
    written: Future[None] | None = None
    newer: list[int] = field(default_factory=lambda: [0])  # its run's count of publishes, shared
    number: int = 0  # that count when it was published
    returned_to: bool = False
    is_early: bool = False  # its run's first, which is often a reference, or within the run's share of the disk
    touched_at: float = -math.inf  # when its folder was last marked as used

    @property
    def is_in_memory(self) -> bool:
        return bool(self.on_device or self.on_host)

    @property
    def is_old(self) -> bool:
        return self.newer[0] - self.number >= NEWEST

    @property
    def must_be_written(self) -> bool:
        """An early one is written only once, or runs that fill the disk would keep pushing out each other's."""
        is_written = self.written is not None and not (self.written.done() and self.written.exception())
        return self.returned_to or not self.is_old or (self.is_early and not is_written)


class Versions:
    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget, disk: VersionDisk) -> None:
        self._model, self._plan, self._budget, self._disk = model, plan, budget, disk
        self.held: dict[str, CachedVersion] = {}
        self._by_holder: defaultdict[str, dict[CachedVersion, None]] = defaultdict(dict)  # least recently used first
        self._publishes: defaultdict[str, list[int]] = defaultdict(lambda: [0])
        self._on_device: dict[CachedVersion, None] = {}
        self._on_host: dict[CachedVersion, None] = {}
        self.device_bytes = self._host_bytes = 0
        self._copier = ThreadPoolExecutor(1, "version-copies")
        self._reader = ThreadPoolExecutor(1, "version-reads")
        self.dropped: list[int] = []  # serials, for the prefix cache to forget

    def publish(self, tenant: str, version: Version, values: Tensor) -> None:
        held = self._hold(tenant, version)
        held.newer = self._publishes[tenant]
        held.newer[0] += 1
        held.number = held.newer[0]
        held.is_early = held.number == 1 or held.number * held.size_bytes <= _SHARE_OF_DISK * self._disk.budget_bytes
        if held.on_device is None and held.on_host is None:
            self._make_room(held.size_bytes, Cost.RUNNING_SEQUENCES)
            self._place(held, values.clone())

    def acquire(self, tenant: str, version: Version) -> CachedVersion:
        """For one request, until `finish`."""
        held = self._hold(tenant, version)
        held.requests += 1
        held.returned_to |= held.is_old
        if version.checksum is None and time.monotonic() - held.touched_at > _TOUCHED_EVERY_S:
            held.touched_at = time.monotonic()
            self._disk.touch_later(version)  # or the disk would drop first what is always served from memory
        return held

    def finish(self, held: CachedVersion) -> None:
        held.requests -= 1
        if held.read and not held.requests:
            held.read.cancel()
            held.read = None
        self._drop_if_unused(held)

    def release(self, tenant: str) -> None:
        self._publishes.pop(tenant, None)
        for held in self._by_holder.pop(tenant, {}):
            held.holders.remove(tenant)
            self._drop_if_unused(held)

    def start_reading(self, held: CachedVersion) -> None:
        """Checks and reads the version's folder on another thread, since that can take seconds."""
        held.read = self._reader.submit(self._read, held)

    def bring(self, held: CachedVersion, must: bool) -> bool:
        """Moves a version that is in memory, or has been read, to the device.

        Unless it `must`, it returns False if there is no room until running sequences end.
        """
        if held.on_device:
            self._on_device[held] = self._on_device.pop(held)
            return True
        if not self._make_room(held.size_bytes, Cost.IDLE_SLOTS) and not must:
            return False
        values, held.read = held.on_host or held.read, None
        assert values
        self._place(held, values.result().to(self._model.device.where))
        return True

    def write(self, version_id: str) -> Future[None]:
        held = self.held[version_id]
        if held.written is None or (held.written.done() and not Path(held.version.folder).exists()):
            source = self._copy_to_host(held.on_device) if held.on_device else held.on_host
            held.written = self._disk.write(held.version, source)
        return held.written

    def write_unnamed(self, tenant: str, *, everything: bool) -> list[Future[None]]:
        """Starts writing the tenant's versions that may be used again, or all that it holds, as they were published."""
        unnamed = [held for held in self._by_holder.get(tenant, {}) if held.version.checksum is None]
        unnamed.sort(key=lambda held: held.number)
        return [self.write(held.version.id) for held in unnamed if everything or held.must_be_written]

    def wait_for_copies(self) -> None:
        self._copier.submit(int).result()

    def reclaimable_bytes(self, up_to: Cost) -> int:
        if up_to is Cost.RUNNING_SEQUENCES:
            return self.device_bytes
        return sum(held.size_bytes for held in self._on_device if not held.running) if up_to >= Cost.VERSIONS else 0

    def reclaim(self, cost: Cost) -> bool:
        idle = next((held for held in self._on_device if not held.running), None) if cost is Cost.VERSIONS else None
        if idle:
            self._move_to_host(idle)
        return idle is not None

    def _hold(self, tenant: str, version: Version) -> CachedVersion:
        if version.id not in self.held:
            size_bytes = self._model.layout.size(version.spec) * self._model.device.dtype.itemsize
            self.held[version.id] = CachedVersion(version, size_bytes)
        held = self.held[version.id]
        held.holders.add(tenant)
        for holder in held.holders:
            self._by_holder[holder][held] = self._by_holder[holder].pop(held, None)
        return held

    def _place(self, held: CachedVersion, values: Tensor) -> None:
        self._leave_host(held)
        held.read = None
        held.on_device, self._on_device[held] = self._model.layout.weights(held.version.spec, values), None
        self.device_bytes += held.size_bytes

    def _make_room(self, size_bytes: int, up_to: Cost) -> bool:
        while self.device_bytes + size_bytes > self._plan.version_bytes and self.reclaim(Cost.VERSIONS):
            pass
        return self._budget.make_room(size_bytes, up_to)

    def _move_to_host(self, held: CachedVersion) -> None:
        assert held.on_device
        held.on_host, self._on_host[held] = self._copy_to_host(held.on_device), None
        self._host_bytes += held.size_bytes
        self._leave_device(held)
        while self._host_bytes > self._plan.host_bytes:
            oldest = next(iter(self._on_host))
            # Ranks must agree on what is dropped, so that cannot depend on whether a write has finished.
            is_kept = oldest.requests or oldest.returned_to or oldest.is_early or not oldest.is_old
            if oldest.version.checksum is None and is_kept:
                self.write(oldest.version.id)
                self._leave_host(oldest)
            else:
                self._leave_host(oldest)
                if not oldest.requests:
                    self._drop(oldest)

    def _copy_to_host(self, weights: Weights) -> Future[Tensor]:
        return self._copier.submit(self._model.device.fetch_later(weights.values))

    def _leave_device(self, held: CachedVersion) -> None:
        if held.on_device:
            held.on_device = self._on_device.pop(held)
            self.device_bytes -= held.size_bytes

    def _leave_host(self, held: CachedVersion) -> None:
        if held.on_host:
            held.on_host = self._on_host.pop(held)
            self._host_bytes -= held.size_bytes

    def _drop_if_unused(self, held: CachedVersion) -> None:
        if not held.holders and not held.requests:
            self._drop(held)

    def _drop(self, held: CachedVersion) -> None:
        self._leave_device(held)
        self._leave_host(held)
        for holder in held.holders:
            del self._by_holder[holder][held]
        del self.held[held.version.id]
        self.dropped.append(held.serial)

    def _read(self, held: CachedVersion) -> Tensor:
        version, model = held.version, self._model
        if held.written:
            held.written.exception()
        if version.checksum is None and not self._disk.touch(version):
            raise UserError(
                "this sampling client's weights are gone: unnamed versions are kept only up to a budget. "
                "Publish again, or keep weights under a name with save_weights_for_sampler"
            )
        if version.checksum:
            verify(Path(version.folder), version.checksum)
        values = torch.zeros(model.layout.size(version.spec), dtype=model.device.dtype)
        checkpoints.read_weights(model, Path(version.folder), version.spec, values)
        return values
