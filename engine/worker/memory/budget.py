"""The one account of the device's memory. It counts what its holders hold, and takes back the cheapest first."""

from enum import IntEnum, auto
from typing import Protocol


class Cost(IntEnum):
    """Of giving memory back."""

    NOTHING = auto()
    IDLE_PREFIXES = auto()
    VERSIONS = auto()
    IDLE_SLOTS = auto()
    RUNNING_SEQUENCES = auto()


class Holder(Protocol):
    @property
    def device_bytes(self) -> int: ...

    def reclaimable_bytes(self, up_to: Cost) -> int: ...

    def reclaim(self, cost: Cost) -> bool:
        """Give back one thing of just this cost, if there is one."""


class MemoryBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.lent_bytes = 0  # to a training pass that pauses
        self.paged_bytes = 0  # of tenants that were paged out to make room, ever
        self.holders: list[Holder] = []

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.lent_bytes - sum(holder.device_bytes for holder in self.holders)

    def available_bytes(self, up_to: Cost, asker: Holder | None = None) -> int:
        return self.free_bytes + sum(holder.reclaimable_bytes(up_to) for holder in self.holders if holder is not asker)

    def make_room(self, size_bytes: float, up_to: Cost, asker: Holder | None = None) -> bool:
        """Unless a pass pauses, its activations need no entry: they are gone before anything else is launched."""
        others = [holder for holder in self.holders if holder is not asker]
        while (free_bytes := self.free_bytes) < size_bytes:
            paid = next((cost for cost in Cost if cost <= up_to for holder in others if holder.reclaim(cost)), None)
            if paid is None:
                return False
            if paid is Cost.IDLE_SLOTS:
                self.paged_bytes += self.free_bytes - free_bytes
        return True
