"""Turns what the scheduler notices into events."""

import anyio

from engine.lifecycle.queue import EventQueue
from engine.lifecycle.settings import LifecycleSettings
from engine.records.errors import OverloadedError, WarmloopError
from engine.scheduling import LifecycleRequest, Scheduler
from engine.scheduling.tenants import Tenants
from statemachine import Create, Delete, Expire, Kind, Resume

_LONGEST_SWEEP_GAP_S = 5


async def relay_wants(tenants: Tenants, queue: EventQueue) -> None:
    """A lane with work and no slot asks for one, and fails its requests if it is refused."""

    async def ask(want: LifecycleRequest) -> None:
        try:
            await queue.submit(Create(want.tenant, Kind(want.kind)) if want.action == "create" else Resume(want.tenant))
        except OverloadedError:
            pass  # the server is closing, and the next one takes the requests from the journal
        except WarmloopError as error:
            tenants.fail_lane(want.tenant, error)

    async with anyio.create_task_group() as asking:
        async for want in tenants.lifecycle_requests:
            if want.action == "delete":
                queue.post(Delete(want.tenant, cause="the run's first request failed"))
            else:
                asking.start_soon(ask, want)


async def reap_sessions(scheduler: Scheduler, settings: LifecycleSettings, queue: EventQueue) -> None:
    while True:
        await anyio.sleep(min(settings.session_timeout / 4, _LONGEST_SWEEP_GAP_S))
        for tenant in scheduler.tenants.newly_silent(settings.session_timeout):
            queue.post(Expire(tenant, cause="its client has been silent for --session-timeout"))
        for tenant in await scheduler.finish_abandoned(settings.session_timeout, settings.run_retention):
            queue.post(Delete(tenant, cause="it has been parked for --run-retention"))
