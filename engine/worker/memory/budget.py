"""The memory budget is the one account of the device memory that the worker's caches share.

It stores no sizes of its own, but asks each consumer what it holds. To make room, it takes back what is cheapest to
lose.
"""

from enum import IntEnum, auto
from typing import Protocol


class Cost(IntEnum):
    """What is lost by giving memory back, from the cheapest to the dearest."""

    # This includes the idle prefixes of superseded versions, which reinforcement learning leaves behind at every step.
    NOTHING = auto()
    IDLE_PREFIXES = auto()
    VERSIONS = auto()
    # This is for graphs that have outgrown the plan's share. Those within it go right after the idle slots.
    TRAINING_GRAPHS = auto()
    IDLE_SLOTS = auto()
    # A tenant that is training keeps its float32 weights and its moments on the host, which slows its steps down.
    OPTIMIZER_STATE = auto()
    RUNNING_SEQUENCES = auto()


class MemoryConsumer(Protocol):
    """Something that holds device memory, and may be able to give some back."""

    @property
    def device_bytes(self) -> int: ...

    def reclaimable_bytes(self, up_to: Cost) -> int:
        """Returns how much it could give back at this cost or less."""

    def reclaim(self, cost: Cost) -> bool:
        """Gives back one thing of exactly this cost, and returns whether it had one."""


class MemoryBudget:
    """Shares a capacity among its `consumers`. Of things that cost the same, an earlier consumer's goes first."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        # A long training micro-batch keeps this much while it pauses for other work.
        self.lent_bytes = 0
        # This is the running total of the tenants' bytes that were paged out to make room.
        self.paged_bytes = 0
        self.consumers: list[MemoryConsumer] = []

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.lent_bytes - sum(consumer.device_bytes for consumer in self.consumers)

    def available_bytes(self, up_to: Cost, asker: MemoryConsumer | None = None) -> int:
        """Returns what is free, plus what could be reclaimed from all but the `asker` at this cost or less."""
        return self.free_bytes + sum(
            consumer.reclaimable_bytes(up_to) for consumer in self.consumers if consumer is not asker
        )

    def make_room(self, size_bytes: float, up_to: Cost, asker: MemoryConsumer | None = None) -> bool:
        """Reclaims memory from all but the `asker` until so much is free, and returns whether that succeeded.

        It reserves nothing. A micro-batch's activations need no entry unless it pauses, because they are gone before
        anything else is launched.
        """
        others = [consumer for consumer in self.consumers if consumer is not asker]
        while (free_bytes := self.free_bytes) < size_bytes:
            paid = _reclaim_cheapest(others, up_to)
            if paid is None:
                return False
            if paid is Cost.IDLE_SLOTS:
                self.paged_bytes += self.free_bytes - free_bytes
        return True


def _reclaim_cheapest(consumers: list[MemoryConsumer], up_to: Cost) -> Cost | None:
    """Takes back one thing and returns its cost, or returns None if there is nothing cheap enough."""
    for cost in Cost:
        if cost <= up_to and any(consumer.reclaim(cost) for consumer in consumers):
            return cost
    return None
