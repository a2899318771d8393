"""Which models have the devices, which wait, and which must give way. Pure: the caller brings the time.

A model gets all its devices at once, and holds none while it waits, so there is no deadlock. Nobody passes an earlier
model that waits for one of the same devices, and a holder's turn ends, so there is no starvation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine.runtime.interface import Demand

IDLE_AFTER_S = 1  # a client's pause between two requests is not idleness

_WHOLE = 1 + 1e-9


@dataclass
class Holder:
    demand: Demand
    served_at: float | None = None  # when the tenants that it started for had their slots; it is not drained before
    worked_at: float = 0  # when it was last seen with work
    is_pinned: bool = False
    is_leaving: bool = False


@dataclass(frozen=True)
class Waiter:
    demand: Demand
    since: float


class Turns:
    def __init__(self, turn_s: float) -> None:
        self._turn_s = turn_s
        self.holders: dict[str, Holder] = {}
        self.waiters: dict[str, Waiter] = {}  # in order of arrival

    def ask(self, model: str, demand: Demand, now: float) -> None:
        self.waiters[model] = Waiter(demand, now)

    def leave(self, model: str) -> None:
        self.waiters.pop(model, None)
        self.holders.pop(model, None)

    def grant(self) -> list[str]:
        """Returns the waiters that have become holders."""
        granted = []
        while model := next((name for name, w in self._first_in_line() if not self._short(w, self.holders)), None):
            self.holders[model] = Holder(self.waiters.pop(model).demand)
            granted.append(model)
        return granted

    def to_drain(self, now: float) -> dict[str, str]:
        """The holders that are to give way, each with the model that it is for. None goes unless that makes room."""
        chosen: dict[str, str] = {}
        for model, waiter in self._first_in_line():
            staying = [name for name, holder in self.holders.items() if not holder.is_leaving and name not in chosen]
            going = [name for name in staying if self._may_go(self.holders[name], waiter, now)]
            staying = [name for name in staying if name not in going]
            if self._short(waiter, staying):
                continue
            for name in sorted(going, key=lambda name: self._cost(self.holders[name], now), reverse=True):
                if self._short(waiter, [*staying, name]):
                    chosen[name] = model
                else:
                    staying.append(name)
        return chosen

    def in_the_way(self, model: str) -> list[str]:
        """Of a waiter: the holders that it does not fit beside, or else the waiters ahead of it."""
        waiter, line = self.waiters[model], list(self.waiters)
        short = self._short(waiter, self.holders)
        holders = [name for name, holder in self.holders.items() if short & holder.demand.keys()]
        return holders or [n for n in line[: line.index(model)] if self.waiters[n].demand.keys() & waiter.demand.keys()]

    def _first_in_line(self) -> Iterator[tuple[str, Waiter]]:
        wanted: set[str] = set()
        for model, waiter in self.waiters.items():
            if wanted.isdisjoint(waiter.demand):
                yield model, waiter
            wanted.update(waiter.demand)

    def _short(self, waiter: Waiter, holders: Iterable[str]) -> set[str]:
        return overfull([waiter.demand, *(self.holders[name].demand for name in holders)]) & waiter.demand.keys()

    def _may_go(self, holder: Holder, waiter: Waiter, now: float) -> bool:
        if holder.served_at is None:
            return False
        return _is_idle(holder, now) or now - max(holder.served_at, waiter.since) >= self._turn_s

    def _cost(self, holder: Holder, now: float) -> tuple[bool, bool, float | None]:
        """Of draining it. Busy ones keep their order, so that one that has begun to give way is not swapped."""
        is_idle = _is_idle(holder, now)
        return not is_idle, holder.is_pinned, holder.worked_at if is_idle else holder.served_at


def overfull(demands: Iterable[Demand]) -> set[str]:
    """The devices that cannot meet all of these. One that wants more than a whole device may try it alone."""
    totals: dict[str, float] = {}
    for demand in demands:
        for device, share in demand.items():
            totals[device] = totals.get(device, 0) + min(share, 1)
    return {device for device, total in totals.items() if total > _WHOLE}


def _is_idle(holder: Holder, now: float) -> bool:
    return now - holder.worked_at >= IDLE_AFTER_S
