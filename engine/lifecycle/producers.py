"""Turns what the scheduler notices into events. It posts nothing that the machine knows, to keep the log short."""

from collections.abc import Callable

import anyio

from engine.lifecycle.queue import EventQueue
from engine.lifecycle.settings import LifecycleSettings
from engine.scheduling import Scheduler
from engine.scheduling.tenants import Tenants
from statemachine import Create, Delete, Expire, Kind, Resume
from statemachine.data import Data

_LONGEST_SWEEP_GAP_S = 5


async def relay_requests(tenants: Tenants, settings: LifecycleSettings, data: Data, queue: EventQueue) -> None:
    """Posts the creates, resumes and deletes that the tenants' lanes ask for."""
    async for action, tenant_id in tenants.lifecycle_requests:
        if action == "delete":
            queue.post(Delete(tenant_id, cause="the run's first request failed"))
            continue
        # The tenant may have been closed since it asked.
        tenant = tenants.find(tenant_id)
        if not tenant or tenants.defer_if_unwanted(tenant, settings.session_timeout):
            continue
        if tenant_id not in data.tenants:
            queue.post(Create(tenant_id, Kind(tenant.kind)))
        elif not data.tenants[tenant_id].waiters:
            queue.post(Resume(tenant_id))


async def expire_silent(tenants: Tenants, settings: LifecycleSettings, data: Data, queue: EventQueue) -> None:
    """Posts `Expire` for each tenant whose client has been silent for `--session-timeout`."""
    while True:
        await _until_next_sweep(settings)
        for tenant_id in tenants.silent(settings.session_timeout):
            known = data.tenants.get(tenant_id)
            if known and known.present and not known.waiters:
                queue.post(Expire(tenant_id, cause="its client has been silent for --session-timeout"))


async def reap_sessions(
    scheduler: Scheduler, settings: LifecycleSettings, queue_of: Callable[[str], EventQueue]
) -> None:
    """Deletes the tenants of sessions that have been abandoned for `--run-retention`.

    One such task serves all models, because a session may have tenants in each of them.
    """
    while True:
        await _until_next_sweep(settings)
        for base_model, tenant_id in await scheduler.finish_abandoned(settings.session_timeout, settings.run_retention):
            queue_of(base_model).post(Delete(tenant_id, cause="it has been parked for --run-retention"))


async def _until_next_sweep(settings: LifecycleSettings) -> None:
    await anyio.sleep(min(settings.session_timeout / 4, _LONGEST_SWEEP_GAP_S))
