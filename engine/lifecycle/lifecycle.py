"""Runs one model's state machine, event queue, effect runner and event producers for as long as the service runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus

from engine.lifecycle.devices import Devices
from engine.lifecycle.history import TransitionHistory
from engine.lifecycle.producers import expire_silent, relay_requests
from engine.lifecycle.queue import EventQueue
from engine.lifecycle.runner import EffectRunner
from engine.lifecycle.settings import LifecycleSettings
from engine.runtime.interface import Placement, Runtime
from engine.scheduling.queue.admission import Admission
from engine.scheduling.tenants import Tenants
from engine.store.proxy import Proxy
from statemachine import Kind, Prewarm, Shutdown
from statemachine.data import Data
from statemachine.machine import Machine
from statemachine.tenants import TenantStates
from statemachine.terms import Policy

log = structlog.get_logger()


@dataclass(frozen=True)
class DeviceSharing:
    """What a lifecycle needs if its model shares the server's devices with other models."""

    model: str
    admission: Admission
    devices: Devices
    # This says whether the model fits beside the earlier models that are prewarmed.
    has_room_at_start: bool


class Lifecycle(EventQueue):
    """One model's running state machine. Anyone may `submit` or `post` events, and read `data`."""

    def __init__(
        self,
        settings: LifecycleSettings,
        placement: Placement,
        tenants: Tenants,
        proxy: Proxy,
        tasks: TaskGroup,
        sharing: DeviceSharing | None,
    ) -> None:
        if settings.prewarm_inference and not placement.can_prewarm:
            log.warning("this backend cannot prewarm, so inference starts on demand")
        policy = Policy(
            prewarm=settings.prewarm_inference and placement.can_prewarm,
            keep_warm=settings.keep_runtime_warm_on_last_unload,
            idle_timeout_s=settings.idle_timeout,
            strike_limit=settings.start_attempts,
            replicas=placement.replicas,
        )
        # Only runs are restored. A sampling tenant is created again by its next request.
        stored = {tenant.id: Kind(tenant.kind) for tenant in tenants if tenant.training}
        self.data = Data(policy, TenantStates.restored(stored), epoch=proxy.epoch)
        super().__init__(Machine(self.data), TransitionHistory(tenants.owner_of, sharing.model if sharing else None))
        self.prewarms_at_start = policy.prewarm and (sharing is None or sharing.has_room_at_start)
        self._first_prewarm = Prewarm(cause="--prewarm-inference")
        claim = sharing.devices.add(sharing.model, sharing.admission, self.data, self.post) if sharing else None
        self._runner = EffectRunner(
            placement, tenants, proxy, queue=self, tasks=tasks, drain_timeout_s=settings.drain_timeout, claim=claim
        )

    @property
    def runtime(self) -> Runtime | None:
        """The runtime that is up or is still being released, if there is one."""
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
        tenants: Tenants,
        proxy: Proxy,
        sharing: DeviceSharing | None = None,
    ) -> AsyncIterator["Lifecycle"]:
        """Runs a lifecycle for the duration of the block.

        However the block ends, even by cancellation, the tenants are saved and the runtime is released.
        """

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
