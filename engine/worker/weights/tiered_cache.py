"""The cache over device memory, host memory and disk that both slots and versions use.

An entry is in at most one of the two memories. When the memory budget needs room, an entry moves from the device to the
host, and when the host's budget is exceeded, the entries that have been there longest are spilled to disk.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from engine.worker.memory.budget import Cost

K = TypeVar("K", bound=Hashable)
OnDevice = TypeVar("OnDevice")
OnHost = TypeVar("OnHost")


class TieredCache(ABC, Generic[K, OnDevice, OnHost]):
    """Keeps the order of use and the host's budget. A subclass says what may be evicted, and how to copy it."""

    def __init__(self, eviction_cost: Cost, host_budget_bytes: int) -> None:
        self._eviction_cost = eviction_cost
        self._host_budget_bytes = host_budget_bytes
        # These entries are on the device, least recently used first.
        self.resident: dict[K, OnDevice] = {}
        self.on_host: dict[K, OnHost] = {}
        self._host_bytes = 0

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return sum(map(self._resident_bytes, self._evictable())) if up_to >= self._eviction_cost else 0

    def reclaim(self, cost: Cost) -> bool:
        """Moves one entry from the device to the host, and returns whether there was one to move."""
        key = self._next_to_evict() if cost is self._eviction_cost else None
        if key is None:
            return False
        self._page_out(key)
        return True

    def _page_out(self, key: K) -> None:
        self.on_host[key] = self._copy_to_host(self.resident[key])
        self._host_bytes += self._paged_out_bytes(key)
        self._leave_device(key)
        self._spill_to_budget()

    def _spill_to_budget(self) -> None:
        while self.on_host and self._host_bytes + self._resident_host_bytes > self._host_budget_bytes:
            if not self._spill(next(iter(self.on_host))):
                break

    @property
    def _resident_host_bytes(self) -> int:
        """The host memory that the entries on the device take."""
        return 0

    def _use(self, key: K) -> OnDevice:
        """Returns a resident entry, and marks it as the most recently used."""
        value = self.resident[key] = self.resident.pop(key)
        return value

    def _next_to_evict(self) -> K | None:
        return next(self._evictable(), None)

    def _leave_device(self, key: K) -> None:
        self.resident.pop(key, None)

    def _leave_host(self, key: K) -> None:
        if key in self.on_host:
            self._host_bytes -= self._paged_out_bytes(key)
            del self.on_host[key]

    @abstractmethod
    def _evictable(self) -> Iterator[K]:
        """Yields the resident entries that nothing has pinned, least recently used first."""

    @abstractmethod
    def _resident_bytes(self, key: K) -> int:
        """Returns the size of an entry that is on the device."""

    @abstractmethod
    def _paged_out_bytes(self, key: K) -> int:
        """Returns the size of an entry that is in host memory."""

    @abstractmethod
    def _copy_to_host(self, value: OnDevice) -> OnHost:
        """Starts the copy, without waiting for it."""

    @abstractmethod
    def _spill(self, key: K) -> bool:
        """Takes the entry out of host memory, writing it to disk if it must be kept, and returns whether it could."""
