"""Makes base models that do not fit on a device together share it over time, as the arbiter decides.

A model's state machine knows nothing of this: waiting looks like a slow start, and giving way is an `Unload`. The
models are polled a few times a second, so that a request pays nothing for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import structlog

from engine.lifecycle.arbiter import DeviceArbiter, Lease
from engine.runtime.interface import Demand
from engine.scheduling.queue.admission import Admission
from statemachine import State, Unload
from statemachine.data import Data

_POLL_S = 0.1

log = structlog.get_logger()


class Devices:
    """Applies the arbiter's decisions to all of the server's models."""

    def __init__(self, time_slice_s: float) -> None:
        self.arbiter = DeviceArbiter(time_slice_s)
        self._claims: dict[str, DeviceClaim] = {}

    def add(self, model: str, admission: Admission, data: Data, post: Callable[[Unload], None]) -> "DeviceClaim":
        self._claims[model] = DeviceClaim(self, model, admission, data, post)
        return self._claims[model]

    async def watch(self) -> None:
        while True:
            await anyio.sleep(_POLL_S)
            self.poll()

    def poll(self) -> None:
        arbiter = self.arbiter
        now = anyio.current_time()
        for model in [model for model in arbiter.waiters if not self._claims[model].is_wanted]:
            # If it stayed in line, it would drain another model for nobody.
            arbiter.leave(model)
            self._claims[model].post(Unload(cause="those who waited for room have left"))
        for model in arbiter.grant():
            self._claims[model].granted.set()
        for model, lease in arbiter.holders.items():
            self._claims[model].report(lease, now)
        draining = arbiter.to_drain(now)
        for model, lease in arbiter.holders.items():
            if model in draining:
                self._claims[model].give_way(lease, draining[model])
            elif not lease.is_leaving:
                self._claims[model].carry_on()
        for model in arbiter.waiters:
            self._claims[model].wait_for(arbiter.in_the_way(model))


@dataclass
class DeviceClaim:
    """One model's link to the arbiter. It reports how busy the model is, and makes it wait or give way."""

    devices: Devices
    model: str
    admission: Admission
    data: Data
    post: Callable[[Unload], None]
    granted: anyio.Event = field(default_factory=anyio.Event)
    # These are the tenants that the runtime was started for, and that still wait for their slots.
    _started_for: set[str] = field(default_factory=set)
    _jobs_released: int = 0

    @property
    def is_wanted(self) -> bool:
        return self.data.pinned or bool(self.data.tenants.waiting)

    async def take(self, demand: Demand) -> None:
        """Waits until the model has room on its devices. However that ends, the caller must call `give_back`."""
        self.granted = anyio.Event()
        self.devices.arbiter.ask(self.model, demand, anyio.current_time())
        self.devices.poll()
        await self.granted.wait()

    def give_back(self) -> None:
        self.devices.arbiter.leave(self.model)
        self.carry_on()
        self.devices.poll()

    def report(self, lease: Lease, now: float) -> None:
        """Brings the model's lease up to date with its state machine and its queues."""
        data, admission = self.data, self.admission
        lease.is_pinned = data.pinned
        lease.is_leaving |= data.state is State.DRAINING
        if lease.served_at is None:
            waiting = {tenant.id for tenant in data.tenants.waiting}
            self._started_for = waiting if data.runtime is None else self._started_for & waiting
            if data.runtime and not self._started_for:
                lease.served_at = now
            lease.worked_at = now
        released = admission.training.jobs_released + admission.sampling.jobs_released
        if admission.quarantine.in_flight or data.tenants.waiting or released != self._jobs_released:
            lease.worked_at = now
            self._jobs_released = released

    def give_way(self, lease: Lease, other: str) -> None:
        """Stops admitting work, and unloads the model once the worker has finished what it has.

        Without that wait, a request longer than a time slice would start over for ever.
        """
        self.admission.shut()
        self.admission.obstacle = f"{self.model} is giving its device to {other}, and goes on in its next turn"
        if not self.admission.quarantine.in_flight:
            lease.is_leaving = True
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
