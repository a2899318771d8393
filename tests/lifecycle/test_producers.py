"""The real scheduler under the real lifecycle, over a placement that only keeps books."""

from contextlib import asynccontextmanager

import anyio
import pytest

from engine.lifecycle.lifecycle import Lifecycle
from engine.lifecycle.settings import LifecycleSettings
from engine.records.sampling import Sample
from engine.records.weights import AdapterSpec
from engine.records.wire import Ok
from engine.scheduling import Scheduler
from engine.scheduling.settings import SchedulingSettings
from engine.store import Store
from statemachine import State, Unload
from tests.lifecycle.backend import Backend
from tests.scheduling.rig import MODEL, SPEC, Call, sample
from tests.server import until

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def service(folder, backend, **settings):
    with Store.open(folder, flush=False) as store, anyio.fail_after(30):
        async with (
            Scheduler.open(SchedulingSettings(), store, [MODEL]) as scheduler,
            Lifecycle.open(
                LifecycleSettings(**settings), backend, scheduler.lanes["tiny"].tenants, store.proxy
            ) as lifecycle,
        ):
            yield store, scheduler, lifecycle


def fired(lifecycle, row):
    return sum(entry.row == row for entry in lifecycle.history.recent)


async def test_a_refused_create_gives_the_reason_and_closes_its_run(tmp_path):
    async with service(tmp_path, Backend()) as (store, scheduler, lifecycle):
        session = (await scheduler.open_session("ada")).id
        await scheduler.lanes["tiny"].sampling.create(session, 0, None)
        request = await scheduler.lanes["tiny"].training.create(session, 0, AdapterSpec(rank=0, seed=0))
        failure = (await scheduler.futures.wait(request, None, 30)).outcome
        assert failure.kind == "user" and "full fine-tuning needs the model to itself" in failure.message
        assert store.runs.get(f"{session}:train:0").closed
        assert [tenant.id for tenant in scheduler.lanes["tiny"].tenants] == [
            tenant.id for tenant in lifecycle.data.tenants
        ]


async def test_a_create_that_no_runtime_starts_for_gives_the_reason_and_is_forgotten(tmp_path):
    async with service(tmp_path, Backend([(0, True)]), start_attempts=1) as (store, scheduler, lifecycle):
        session = (await scheduler.open_session("ada")).id
        request = await scheduler.lanes["tiny"].training.create(session, 0, SPEC)
        assert (await scheduler.futures.wait(request, None, 30)).outcome.message == "no room"
        await until(lambda: fired(lifecycle, "S3"))
        assert store.runs.get(f"{session}:train:0").closed and not list(scheduler.lanes["tiny"].tenants)


async def test_a_silent_tenant_is_expired_once_for_each_visit(tmp_path):
    async with service(tmp_path, Backend(), session_timeout=0.01) as (_, scheduler, lifecycle):
        sessions = [(await scheduler.open_session("ada")).id for _ in range(2)]
        # The second session's visit makes sweeps happen while the first is away.
        for visit, session in enumerate([*sessions, sessions[0]], start=1):
            await scheduler.lanes["tiny"].sampling.create(session, visit, None)
            await until(lambda visit=visit: fired(lifecycle, "C6") == visit)
            assert fired(lifecycle, "R11") == visit


async def test_a_request_that_a_full_fine_tune_keeps_out_says_whose_it_is(tmp_path):
    async with service(tmp_path, Backend()) as (_, scheduler, _):
        ada, bob = [(await scheduler.open_session(user)).id for user in ("ada", "bob")]
        await scheduler.futures.wait(
            await scheduler.lanes["tiny"].training.create(ada, 0, AdapterSpec(rank=0, seed=0)), None, 30
        )
        failure = (
            await scheduler.futures.wait(await scheduler.lanes["tiny"].training.create(bob, 0, SPEC), None, 30)
        ).outcome
        assert f"a full fine-tune keeps {bob}:train:0 out" in failure.message
        assert "belongs to ada" in failure.message and ada not in failure.message


class Holding(Backend):
    """Its samplers keep the samples that they are sent, and answer none."""

    def __init__(self):
        super().__init__()
        self.samples = []

    async def start(self, epoch, ask_for_trainer):
        runtime = await super().start(epoch, ask_for_trainer)
        runtime.send = self.send
        return runtime

    def send(self, command, on_progress=None, *, user):
        call = Call(command, on_progress)
        self.samples.append(call) if isinstance(command, Sample) else call.settle(Ok())
        return call

    @property
    def running(self):
        return sum(not call.cancelled for call in self.samples)


async def test_a_dead_clients_samples_are_parked_through_an_unload_and_a_restart_until_it_returns(tmp_path):
    backend = Holding()
    async with service(tmp_path, backend, session_timeout=0.05) as (store, scheduler, lifecycle):
        session = (await scheduler.open_session("ada")).id
        sampler = store.samplers.get(await scheduler.lanes["tiny"].sampling.create(session, 0, None))
        async with anyio.create_task_group() as tasks:
            first = await scheduler.lanes["tiny"].sampling.submit(sampler, 0, sample())
            tasks.start_soon(scheduler.futures.wait, first, None, 30)
            for number in range(1, 500):
                await scheduler.lanes["tiny"].sampling.submit(sampler, number, sample())
            await until(lambda: backend.running == 500 and scheduler.presence.clients[session].polls)
            assert scheduler.lanes["tiny"].tenants.silent(0) == []  # a client that is waiting in a poll is there
            tasks.cancel_scope.cancel()
        await until(lambda: not backend.running)
        await lifecycle.submit(Unload())
        await anyio.wait_all_tasks_blocked()
        assert (len(scheduler.futures), lifecycle.data.state, lifecycle.data.starting) == (500, State.COLD, False)

    backend = Holding()
    async with service(tmp_path, backend, session_timeout=0.05) as (_, scheduler, lifecycle):
        await until(lambda: next(iter(scheduler.lanes["tiny"].tenants)).is_dormant)
        assert not backend.samples
        with scheduler.presence.hear(session).polling():
            await until(lambda: backend.running == 500)
