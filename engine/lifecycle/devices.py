"""Carries out the models' turns at the devices. To its machine, a wait is a slow start, and giving way is an `Unload`.

It looks at the models a few times a second, so that a request pays nothing for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import structlog

from engine.lifecycle.turns import Holder, Turns
from engine.runtime.interface import Demand
from engine.scheduling.queue.admission import Admission
from statemachine import State, Unload
from statemachine.data import Data

LOOK_S = 0.1

log = structlog.get_logger()


class Devices:
    def __init__(self, turn_s: float) -> None:
        self.turns = Turns(turn_s)
        self._seats: dict[str, Seat] = {}

    def seat(self, model: str, admission: Admission, data: Data, post: Callable[[Unload], None]) -> "Seat":
        self._seats[model] = Seat(self, model, admission, data, post)
        return self._seats[model]

    async def watch(self) -> None:
        while True:
            await anyio.sleep(LOOK_S)
            self.look()

    def look(self) -> None:
        turns, now = self.turns, anyio.current_time()
        for model in [model for model in turns.waiters if not self._seats[model].is_wanted]:
            turns.leave(model)  # or it would drain another model for nobody
            self._seats[model].post(Unload(cause="those who waited for room have left"))
        for model in turns.grant():
            self._seats[model].granted.set()
        for model, holder in turns.holders.items():
            self._seats[model].report(holder, now)
        draining = turns.to_drain(now)
        for model, holder in turns.holders.items():
            if model in draining:
                self._seats[model].give_way(holder, draining[model])
            elif not holder.is_leaving:
                self._seats[model].carry_on()
        for model in turns.waiters:
            self._seats[model].wait_for(turns.in_the_way(model))


@dataclass
class Seat:
    """One model's side of the turns: it reports how busy the model is, and makes it wait or give way."""

    devices: Devices
    model: str
    admission: Admission
    data: Data
    post: Callable[[Unload], None]
    granted: anyio.Event = field(default_factory=anyio.Event)
    _started_for: set[str] = field(default_factory=set)  # tenants
    _jobs_released: int = 0

    @property
    def is_wanted(self) -> bool:
        return self.data.pinned or bool(self.data.tenants.waiting)

    async def take(self, demand: Demand) -> None:
        """Waits for room. However it ends, `give_back` must follow."""
        self.granted = anyio.Event()
        self.devices.turns.ask(self.model, demand, anyio.current_time())
        self.devices.look()
        await self.granted.wait()

    def give_back(self) -> None:
        self.devices.turns.leave(self.model)
        self.carry_on()
        self.devices.look()

    def report(self, holder: Holder, now: float) -> None:
        data, admission = self.data, self.admission
        holder.is_pinned = data.pinned
        holder.is_leaving |= data.state is State.DRAINING
        if holder.served_at is None:
            waiting = {tenant.id for tenant in data.tenants.waiting}
            self._started_for = waiting if data.runtime is None else self._started_for & waiting
            if data.runtime and not self._started_for:
                holder.served_at = now
            holder.worked_at = now
        released = admission.training.jobs_released + admission.sampling.jobs_released
        if admission.quarantine.in_flight or data.tenants.waiting or released != self._jobs_released:
            holder.worked_at, self._jobs_released = now, released

    def give_way(self, holder: Holder, other: str) -> None:
        """What is at the worker finishes first, or a request longer than a turn would start over for ever."""
        self.admission.shut()
        self.admission.obstacle = f"{self.model} is giving its device to {other}, and goes on in its next turn"
        if not self.admission.quarantine.in_flight:
            holder.is_leaving = True
            self.post(Unload(cause=f"to make room for {other}"))

    def carry_on(self) -> None:
        self.admission.obstacle = None
        self.admission.reopen()

    def wait_for(self, others: list[str]) -> None:
        if self.admission.obstacle is None:
            log.info("waiting for room on the device", model=self.model, behind=others)
        self.admission.obstacle = (
            f"{self.model} does not fit on its device beside {' and '.join(others)}, "
            "and waits until that is idle or has had its turn"
        )
