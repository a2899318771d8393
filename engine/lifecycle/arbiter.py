"""Decides which base models hold the devices, which wait, and which must give way. It has no clock and does no I/O.

A model gets all its devices at once and holds none while it waits, so there is no deadlock. No model overtakes an
earlier one that waits for the same device, and every lease ends, so there is no starvation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine.runtime.interface import Demand

# A shorter gap is only a client's pause between two requests.
IDLE_AFTER_S = 1

# Shares that add up to a whole device may exceed 1 by a rounding error.
_WHOLE = 1 + 1e-9


@dataclass
class Lease:
    """A model's hold on its shares of the devices."""

    demand: Demand
    # This is when the tenants that the model started for got their slots. It is never drained before that.
    served_at: float | None = None
    # This is when the model was last seen with work.
    worked_at: float = 0
    is_pinned: bool = False
    is_leaving: bool = False


@dataclass(frozen=True)
class Waiter:
    demand: Demand
    since: float


class DeviceArbiter:
    """The leases of the models that hold devices, and the line of those that wait, in order of arrival.

    A busy model may keep a device for `time_slice_s` while another model waits for it.
    """

    def __init__(self, time_slice_s: float) -> None:
        self._time_slice_s = time_slice_s
        self.holders: dict[str, Lease] = {}
        self.waiters: dict[str, Waiter] = {}

    def ask(self, model: str, demand: Demand, now: float) -> None:
        self.waiters[model] = Waiter(demand, now)

    def leave(self, model: str) -> None:
        self.waiters.pop(model, None)
        self.holders.pop(model, None)

    def grant(self) -> list[str]:
        """Gives a lease to each waiting model that fits, and returns those models."""
        granted: list[str] = []
        while True:
            fitting = [
                model for model, waiter in self._first_in_line() if not self._devices_lacking(waiter, self.holders)
            ]
            if not fitting:
                return granted
            self.holders[fitting[0]] = Lease(self.waiters.pop(fitting[0]).demand)
            granted.append(fitting[0])

    def to_drain(self, now: float) -> dict[str, str]:
        """Returns the models that must give way, each mapped to the waiting model that it gives way to.

        No model is chosen unless that makes enough room.
        """
        chosen: dict[str, str] = {}
        for model, waiter in self._first_in_line():
            staying = [name for name, lease in self.holders.items() if not lease.is_leaving and name not in chosen]
            going = [name for name in staying if self._may_go(self.holders[name], waiter, now)]
            staying = [name for name in staying if name not in going]
            if self._devices_lacking(waiter, staying):
                continue
            for name in sorted(going, key=lambda name: self._cost(self.holders[name], now), reverse=True):
                if self._devices_lacking(waiter, [*staying, name]):
                    chosen[name] = model
                else:
                    staying.append(name)
        return chosen

    def in_the_way(self, model: str) -> list[str]:
        """Returns the holders that a waiting model does not fit beside, or else the waiters ahead of it."""
        waiter, line = self.waiters[model], list(self.waiters)
        short = self._devices_lacking(waiter, self.holders)
        holders = [name for name, lease in self.holders.items() if short & lease.demand.keys()]
        return holders or [n for n in line[: line.index(model)] if self.waiters[n].demand.keys() & waiter.demand.keys()]

    def _first_in_line(self) -> Iterator[tuple[str, Waiter]]:
        """Yields the waiters that want none of the devices that an earlier waiter wants."""
        wanted: set[str] = set()
        for model, waiter in self.waiters.items():
            if wanted.isdisjoint(waiter.demand):
                yield model, waiter
            wanted.update(waiter.demand)

    def _devices_lacking(self, waiter: Waiter, holders: Iterable[str]) -> set[str]:
        """Returns the devices on which the waiter does not fit beside these holders."""
        return overfull([waiter.demand, *(self.holders[name].demand for name in holders)]) & waiter.demand.keys()

    def _may_go(self, lease: Lease, waiter: Waiter, now: float) -> bool:
        if lease.served_at is None:
            return False
        return _is_idle(lease, now) or now - max(lease.served_at, waiter.since) >= self._time_slice_s

    def _cost(self, lease: Lease, now: float) -> tuple[bool, bool, float | None]:
        """Returns a sort key for the cost of draining a model.

        Busy models keep their order, so that one that has begun to give way is not swapped for another.
        """
        is_idle = _is_idle(lease, now)
        return not is_idle, lease.is_pinned, lease.worked_at if is_idle else lease.served_at


def overfull(demands: Iterable[Demand]) -> set[str]:
    """Returns the devices that cannot meet all of these demands.

    A demand for more than a whole device counts as a whole one, so that its model may try the device alone.
    """
    totals: dict[str, float] = {}
    for demand in demands:
        for device, share in demand.items():
            totals[device] = totals.get(device, 0) + min(share, 1)
    return {device for device, total in totals.items() if total > _WHOLE}


def _is_idle(lease: Lease, now: float) -> bool:
    return now - lease.worked_at >= IDLE_AFTER_S
