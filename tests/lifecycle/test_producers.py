"""The real scheduler under the real lifecycle, over a placement that only keeps books."""

from contextlib import asynccontextmanager

import anyio
import pytest

from engine.lifecycle.lifecycle import Lifecycle
from engine.lifecycle.settings import LifecycleSettings
from engine.records.weights import AdapterSpec
from engine.scheduling import Scheduler
from engine.scheduling.settings import SchedulingSettings
from engine.store import Store
from tests.lifecycle.backend import Backend
from tests.scheduling.rig import MODEL, SPEC

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def service(folder, backend, **settings):
    with Store.open(folder, flush=False) as store, anyio.fail_after(30):
        async with (
            Scheduler.open(SchedulingSettings(), store, MODEL) as scheduler,
            Lifecycle.open(LifecycleSettings(**settings), backend, scheduler, store.proxy) as lifecycle,
        ):
            yield store, scheduler, lifecycle


def fired(lifecycle, row):
    return sum(entry.row == row for entry in lifecycle.history.recent)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.002)


async def test_a_refused_create_gives_the_reason_and_closes_its_run(tmp_path):
    async with service(tmp_path, Backend()) as (store, scheduler, lifecycle):
        session = (await scheduler.open_session("ada")).id
        await scheduler.sampling.create(session, 0, None)
        request = await scheduler.training.create(session, 0, AdapterSpec(rank=0, seed=0))
        failure = (await scheduler.futures.wait(request, None, 30)).outcome
        assert failure.kind == "user" and "full fine-tuning needs the model to itself" in failure.message
        assert store.runs.get(f"{session}:train:0").closed
        assert [tenant.id for tenant in scheduler.tenants] == [tenant.id for tenant in lifecycle.data.tenants]


async def test_a_create_that_no_runtime_starts_for_gives_the_reason_and_is_forgotten(tmp_path):
    async with service(tmp_path, Backend([(0, True)]), start_attempts=1) as (store, scheduler, lifecycle):
        session = (await scheduler.open_session("ada")).id
        request = await scheduler.training.create(session, 0, SPEC)
        assert (await scheduler.futures.wait(request, None, 30)).outcome.message == "no room"
        await until(lambda: fired(lifecycle, "S3"))
        assert store.runs.get(f"{session}:train:0").closed and not list(scheduler.tenants)


async def test_a_silent_tenant_is_expired_once_for_each_visit(tmp_path):
    async with service(tmp_path, Backend(), session_timeout=0.01) as (_, scheduler, lifecycle):
        sessions = [(await scheduler.open_session("ada")).id for _ in range(2)]
        # The second session's visit makes sweeps happen while the first is away.
        for visit, session in enumerate([*sessions, sessions[0]], start=1):
            await scheduler.sampling.create(session, visit, None)
            await until(lambda visit=visit: fired(lifecycle, "C6") == visit)
            assert fired(lifecycle, "R11") == visit
