"""Joins one model's machine, its queue, the effect runner and the producers, for as long as the service runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus

from engine.lifecycle.devices import Devices
from engine.lifecycle.history import History
from engine.lifecycle.producers import expire_silent, relay_requests
from engine.lifecycle.queue import EventQueue
from engine.lifecycle.runner import EffectRunner
from engine.lifecycle.settings import LifecycleSettings
from engine.runtime.interface import Placement, Runtime
from engine.scheduling.queue.admission import Admission
from engine.scheduling.tenants import Tenants as LaneTenants
from engine.store.proxy import Proxy
from statemachine import Kind, Prewarm, Shutdown
from statemachine.data import Data
from statemachine.machine import Machine
from statemachine.tenants import Tenants
from statemachine.terms import Policy

log = structlog.get_logger()


@dataclass(frozen=True)
class Sharing:
    """For a model that is one of several."""

    model: str
    admission: Admission
    devices: Devices
    has_room_at_start: bool  # beside the earlier models that are prewarmed


class Lifecycle(EventQueue):
    """Anyone may `submit` or `post` events, and read `data`."""

    def __init__(
        self,
        settings: LifecycleSettings,
        placement: Placement,
        tenants: LaneTenants,
        proxy: Proxy,
        tasks: TaskGroup,
        sharing: Sharing | None,
    ) -> None:
        if settings.prewarm_inference and not placement.can_prewarm:
            log.warning("this backend cannot prewarm, so inference starts on demand")
        policy = Policy(
            prewarm=settings.prewarm_inference and placement.can_prewarm,
            keep_warm=settings.keep_runtime_warm_on_last_unload,
            idle_timeout_s=settings.idle_timeout,
            strike_limit=settings.start_attempts,
        )
        stored = {tenant.id: Kind(tenant.kind) for tenant in tenants if tenant.training}  # runs only
        self.data = Data(policy, Tenants.restored(stored), epoch=proxy.epoch)
        super().__init__(Machine(self.data), History(tenants.owner_of, sharing.model if sharing else None))
        self.prewarms_at_start = policy.prewarm and (sharing is None or sharing.has_room_at_start)
        self._first_prewarm = Prewarm(cause="--prewarm-inference")
        seat = sharing.devices.seat(sharing.model, sharing.admission, self.data, self.post) if sharing else None
        self._runner = EffectRunner(
            placement, tenants, proxy, queue=self, tasks=tasks, drain_timeout_s=settings.drain_timeout, seat=seat
        )

    @property
    def runtime(self) -> Runtime | None:
        """The one that is up, or is still being released."""
        return self._runner.runtime(self.data.epoch)

    @property
    def is_in_first_prewarm(self) -> bool:
        return self._first_prewarm in self.data.prewarms

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        settings: LifecycleSettings,
        placement: Placement,
        tenants: LaneTenants,
        proxy: Proxy,
        sharing: Sharing | None = None,
    ) -> AsyncIterator["Lifecycle"]:
        """However the block ends, cancellation included, tenants are saved and the runtime is released."""

        async def run(task_status: TaskStatus[Lifecycle]) -> None:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as tasks:
                    lifecycle = cls(settings, placement, tenants, proxy, tasks, sharing)
                    if lifecycle.prewarms_at_start:
                        lifecycle.post(lifecycle._first_prewarm)
                    tasks.start_soon(relay_requests, tenants, settings, lifecycle.data, lifecycle)
                    tasks.start_soon(expire_silent, tenants, settings, lifecycle.data, lifecycle)
                    task_status.started(lifecycle)
                    await lifecycle.consume(lifecycle._runner.carry_out)
                    tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as background:
            lifecycle = await background.start(run)
            try:
                yield lifecycle
            finally:
                lifecycle.post(Shutdown())
