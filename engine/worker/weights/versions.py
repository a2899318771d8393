"""Keeps the published versions, which never change, on the device, the host or the disk.

A version must be on disk before it leaves host memory, and before a snapshot cuts its publishing from the journal. No
client says when it is done with one, so all of a run's versions are written until they have filled its share of the
disk's budget. RL goes on to publish far more than any disk holds, and never returns to most of them. So a later version
is written only if it is among its run's newest, was sampled when it no longer was, or is pinned by an open rollout. Any
other is gone, and says so.

Those rules are kept by the replica that published the version. Another replica copies it when it is first sampled
there, and may drop its copy at any time.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from torch import Tensor

from engine.records.replicas import SendVersion
from engine.records.weights import NEWEST_VERSIONS, Peer, Version
from engine.worker.layout import Weights
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.request import Answer
from engine.worker.weights.tiered_cache import TieredCache
from engine.worker.weights.version_copies import VersionCopies
from engine.worker.weights.version_disk import VersionDisk

# All of a run's versions are written until they take this share of the disk's budget.
_SHARE_OF_DISK = 0.25
# The folder of a version that is being sampled is marked as used this often.
_TOUCHED_EVERY_S = 60

_serials = count()


@dataclass
class _PublishCount:
    """The number of versions that a run has published. They all refer to it, also after the run is detached."""

    total: int = 0
    newest_serial: int | None = None


@dataclass(eq=False)
class CachedVersion:
    """A version that a tenant or a request uses. If it is in neither memory, it has to be read from its folder."""

    cache: "VersionCache"
    version: Version
    size_bytes: int
    # The prefix cache knows the version by this number. A rebuilt version gets another, and so shares no pages.
    serial: int = field(default_factory=lambda: next(_serials))
    # These tenants have published it or sampled from it.
    tenants: set[str] = field(default_factory=set)
    requests: int = 0
    # This counts its admitted sequences, which pin it to the device.
    running: int = 0
    # A read from its folder lasts from when requests begin to wait for it until the weights go to the device.
    read: Future[Tensor | None] | None = None
    written: Future[None] | None = None
    # It was the `number`th of its run's publishes.
    publishes: _PublishCount = field(default_factory=_PublishCount)
    number: int = 0
    was_sampled_when_old: bool = False
    is_pinned: bool = False
    # An early version is its run's first, which is often a reference model, or within the run's share of the disk.
    is_early: bool = False
    # Its folder was last marked as used at this time.
    touched_at: float = -math.inf
    # It is a copy of a version of this other replica.
    source: Peer | None = None

    @property
    def on_device(self) -> Weights | None:
        return self.cache.resident.get(self)

    @property
    def on_host(self) -> Future[Tensor] | None:
        return self.cache.on_host.get(self)

    @property
    def is_in_memory(self) -> bool:
        return bool(self.on_device or self.on_host)

    @property
    def is_old(self) -> bool:
        return self.publishes.total - self.number >= NEWEST_VERSIONS

    @property
    def may_be_used_again(self) -> bool:
        return self.is_pinned or self.was_sampled_when_old or not self.is_old

    @property
    def must_be_written(self) -> bool:
        """Whether a snapshot of its run needs it on disk.

        An early version is written only once, or runs that fill the disk would keep pushing out each other's.
        """
        is_written = self.written is not None and not (self.written.done() and self.written.exception())
        return self.may_be_used_again or (self.is_early and not is_written)


class VersionCache(TieredCache[CachedVersion, Weights, Future[Tensor]]):
    """The versions that this worker's tenants use. One leaves when its last tenant and its last request have."""

    def __init__(
        self, model: Model, plan: MemoryPlan, budget: MemoryBudget, disk: VersionDisk, copies: VersionCopies
    ) -> None:
        super().__init__(Cost.VERSIONS, plan.host_bytes)
        self._model = model
        self._plan = plan
        self._budget = budget
        self._disk = disk
        self._copies = copies
        # The replicas that ask for a version at about the same time share one copy of it on the host.
        self._last_sent: tuple[CachedVersion, Future[Tensor] | None] | None = None
        # Every version in use is here under its id, wherever its weights are.
        self.held: dict[str, CachedVersion] = {}
        # Each tenant's versions are in the order of their last use.
        self._by_tenant: defaultdict[str, dict[CachedVersion, None]] = defaultdict(dict)
        self._publishes: defaultdict[str, _PublishCount] = defaultdict(_PublishCount)
        self._pinned: dict[str, frozenset[str]] = {}
        self.device_bytes = 0
        self._copier = ThreadPoolExecutor(1, "version-copies")
        # The prefix cache has yet to forget the versions with these serials.
        self.dropped: list[int] = []
        # It has yet to learn that these versions' runs have published newer ones.
        self.superseded: list[int] = []

    def publish(self, tenant: str, version: Version, values: Tensor) -> None:
        """Keeps a copy of these flat weights on the device as the version."""
        cached = self._hold(tenant, version)
        cached.source = None
        publishes = cached.publishes = self._publishes[tenant]
        # A publish that runs out of memory is tried again, and must not age the run's other versions twice.
        if publishes.newest_serial != cached.serial:
            if publishes.newest_serial is not None:
                self.superseded.append(publishes.newest_serial)
            publishes.newest_serial = cached.serial
            publishes.total += 1
        cached.number = publishes.total
        is_within_share = cached.number * cached.size_bytes <= _SHARE_OF_DISK * self._disk.budget_bytes
        cached.is_early = cached.number == 1 or is_within_share
        if not cached.is_in_memory:
            self._make_room(cached.size_bytes, Cost.RUNNING_SEQUENCES)
            self._place(cached, values.clone())

    def pin(self, run: str, version_ids: Collection[str]) -> None:
        """Keeps exactly these of the run's unnamed versions whatever their age, in memory or on the disk."""
        pinned = frozenset(version_ids)
        before, self._pinned[run] = self._pinned.get(run), pinned
        for version_id in pinned | (before or frozenset()):
            if cached := self.held.get(version_id):
                cached.is_pinned = version_id in pinned
        if pinned != before:
            self._disk.pin(run, pinned)

    def acquire(self, tenant: str, version: Version) -> CachedVersion:
        """Returns the version for one request, and keeps it from being lost until `finish`."""
        cached = self._hold(tenant, version)
        cached.requests += 1
        cached.was_sampled_when_old |= cached.is_old
        if version.checksum is None and time.monotonic() - cached.touched_at > _TOUCHED_EVERY_S:
            cached.touched_at = time.monotonic()
            # Otherwise the disk would first prune the versions that are always served from memory.
            self._disk.touch_later(version)
        return cached

    def set_source(self, version: Version, source: Peer | None) -> None:
        """Says which replica an acquired version is copied from if it is not in memory. Without one, it is read."""
        cached = self.held[version.id]
        if source and not cached.source:
            # A replica is seldom asked for an older version than those it has, and a mistake only costs a prefill.
            run = Path(version.folder).parent
            others = (each for each in self.held.values() if each is not cached)
            self.superseded += [each.serial for each in others if Path(each.version.folder).parent == run]
        cached.source = source

    def finish(self, cached: CachedVersion) -> None:
        cached.requests -= 1
        if cached.read and not cached.requests:
            cached.read.cancel()
            cached.read = None
        self._drop_if_unused(cached)

    def release(self, tenant: str) -> None:
        """Lets go of all the versions of a tenant that is being detached."""
        self._publishes.pop(tenant, None)
        self._pinned.pop(tenant, None)
        for cached in self._by_tenant.pop(tenant, {}):
            cached.tenants.remove(tenant)
            self._drop_if_unused(cached)

    def start_reading(self, cached: CachedVersion) -> None:
        read_folder = partial(self._disk.start_reading, cached.version, cached.written)
        if cached.source and self._model.shard.rank == 0:
            cached.read = self._copies.pull(cached.version, cached.source, read_folder)
        else:
            cached.read = read_folder()

    def send(self, command: SendVersion, answer: Answer) -> None:
        """Starts sending a version to another replica, if it is in memory."""
        cached = self.held.get(command.version.id)
        values = None
        if cached and cached.is_in_memory:
            if not self._last_sent or self._last_sent[0] is not cached:
                self._last_sent = cached, self._whole_on_host(cached)
            values = self._last_sent[1]
        if self._model.shard.rank == 0:
            self._copies.send(command, answer, values, cached.written if cached else None)

    def move_to_device(self, cached: CachedVersion, must: bool) -> bool:
        """Moves a version that is in memory, or has been read, to the device.

        Unless it `must`, it returns False if there is no room until running sequences end.
        """
        if cached.on_device:
            self._use(cached)
            return True
        # The copy is taken first, because making room evicts other versions to the host, which can spill this one.
        on_host = cached.on_host
        if not self._make_room(cached.size_bytes, Cost.IDLE_SLOTS) and not must:
            if on_host and not cached.on_host:
                self.start_reading(cached)
            return False
        read, cached.read = cached.read, None
        if on_host:
            values = on_host.result().to(self._model.device.where)
        else:
            assert read
            values = self._disk.finish_reading(cached.version, read)
        self._place(cached, values)
        return True

    def write(self, version_id: str) -> Future[None]:
        """Starts writing the version to its folder, unless it is there or on its way. All ranks call it together."""
        cached = self.held[version_id]
        is_missing = bool(cached.written and cached.written.done() and not Path(cached.version.folder).exists())
        if cached.written is None or self._model.shard.from_leader(is_missing):
            cached.written = self._disk.write(cached.version, self._whole_on_host(cached))
        return cached.written

    def write_unnamed(self, tenant: str, *, everything: bool) -> list[Future[None]]:
        """Starts writing the tenant's versions that may be used again, or all of them, in the order of publishing."""
        unnamed = [cached for cached in self._by_tenant.get(tenant, {}) if cached.version.checksum is None]
        unnamed.sort(key=lambda cached: cached.number)
        # Only the leader knows how its earlier writes ended.
        due = self._model.shard.from_leader([each.version.id for each in unnamed if everything or each.must_be_written])
        return list(map(self.write, due))

    def wait_for_copies(self) -> None:
        """Waits until the evicted versions have reached the host, and so have freed their device memory."""
        self._copier.submit(lambda: None).result()

    def reclaimable_bytes(self, up_to: Cost) -> int:
        # Preempting all sequences would unpin every version.
        return self.device_bytes if up_to is Cost.RUNNING_SEQUENCES else super().reclaimable_bytes(up_to)

    def _evictable(self) -> Iterator[CachedVersion]:
        return (cached for cached in self.resident if not cached.running)

    def _resident_bytes(self, cached: CachedVersion) -> int:
        return cached.size_bytes

    def _paged_out_bytes(self, cached: CachedVersion) -> int:
        return cached.size_bytes

    def _copy_to_host(self, weights: Weights) -> Future[Tensor]:
        return self._copier.submit(self._model.device.fetch_later(weights.values))

    def _whole_on_host(self, cached: CachedVersion) -> Future[Tensor] | None:
        """Starts bringing the unsplit weights to the leader's host, if they are in memory. All ranks call it."""
        own = self._copy_to_host(cached.on_device) if cached.on_device else cached.on_host
        sharded = self._model.sharded
        return sharded.gather_later(cached.version.spec, own.result) if sharded and own else own

    def _spill(self, cached: CachedVersion) -> bool:
        # Ranks must agree on what is dropped, so that cannot depend on whether a write has finished.
        is_kept = cached.requests or cached.is_early or cached.may_be_used_again
        if cached.version.checksum is None and is_kept and not cached.source:
            self.write(cached.version.id)
        elif not cached.requests:
            self._drop(cached)
        self._leave_host(cached)
        return True

    def _leave_device(self, cached: CachedVersion) -> None:
        if cached.on_device:
            self.device_bytes -= cached.size_bytes
        super()._leave_device(cached)

    def _hold(self, tenant: str, version: Version) -> CachedVersion:
        if version.id not in self.held:
            size_bytes = self._model.layout.size(version.spec) * self._model.device.dtype.itemsize
            self.held[version.id] = CachedVersion(self, version, size_bytes)
        cached = self.held[version.id]
        cached.tenants.add(tenant)
        for each in cached.tenants:
            self._by_tenant[each][cached] = self._by_tenant[each].pop(cached, None)
        return cached

    def _place(self, cached: CachedVersion, values: Tensor) -> None:
        self._leave_host(cached)
        cached.read = None
        self.resident[cached] = self._model.layout.weights(cached.version.spec, values)
        self.device_bytes += cached.size_bytes

    def _make_room(self, size_bytes: int, up_to: Cost) -> bool:
        """Evicts idle versions beyond their share of the device, and then asks the memory budget for the room."""
        while self.device_bytes + size_bytes > self._plan.version_bytes and self.reclaim(Cost.VERSIONS):
            pass
        return self._budget.make_room(size_bytes, up_to)

    def _drop_if_unused(self, cached: CachedVersion) -> None:
        if not cached.tenants and not cached.requests:
            self._drop(cached)

    def _drop(self, cached: CachedVersion) -> None:
        self._leave_device(cached)
        self._leave_host(cached)
        for tenant in cached.tenants:
            del self._by_tenant[tenant][cached]
        del self.held[cached.version.id]
        if self._last_sent and self._last_sent[0] is cached:
            self._last_sent = None
        self.dropped.append(cached.serial)
