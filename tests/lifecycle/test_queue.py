"""The real queue, runner and machine, over a backend that only keeps books."""

from contextlib import suppress

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from engine.records.errors import ServerError, WarmloopError, WorkerLostError
from statemachine import Create, Delete, Expire, Kind, Prewarm, Resume, Shutdown, State, Unload
from tests.lifecycle.backend import Backend

pytestmark = pytest.mark.anyio

tenants = st.sampled_from("abc")
deeds = st.one_of(
    st.builds(Create, tenants, st.sampled_from(Kind)),
    st.builds(Create, tenants, st.just(Kind.LORA)),
    st.builds(Resume, tenants) | st.builds(Delete, tenants) | st.builds(Expire, tenants),
    st.sampled_from([Prewarm(), Unload(), "crash", "decline", 0, 1] * 3 + [Shutdown()]),
)
pauses = st.integers(0, 12)
producers = st.lists(
    st.lists(st.tuples(pauses, deeds, st.none() | pauses), min_size=2, max_size=8), min_size=2, max_size=6
)
scripts = st.lists(st.tuples(pauses, st.sampled_from([False] * 4 + [True])), min_size=10, max_size=40)


@pytest.fixture(autouse=True, scope="module")
def no_backoff():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("statemachine.terms.FIRST_BACKOFF_S", 0)
        patch.setattr("statemachine.actions.replicas.BALANCE_AFTER_S", 0)
        yield


async def turns(count):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


async def produce(lifecycle, backend, plan):
    async def ask(request):
        with suppress(WarmloopError):
            await lifecycle.submit(request)

    for pause, deed, patience in plan:
        await turns(pause)
        if deed == "crash":
            for runtime in backend.allocated.values():
                runtime.crashed.set()
        elif isinstance(deed, int):
            for runtime in backend.allocated.values():
                runtime.homes[deed % backend.replicas].crashed.set()
        elif deed == "decline":
            for runtime in list(backend.allocated.values()):
                with suppress(ServerError, WorkerLostError):
                    await runtime.ask_for_trainer()
        elif isinstance(deed, Expire):
            lifecycle.post(deed)
        elif patience is None:
            await ask(deed)
        else:
            async with anyio.create_task_group() as asking:
                asking.start_soon(ask, deed)
                await turns(patience)
                asking.cancel_scope.cancel()


@settings(max_examples=80)
@given(producers, scripts, st.booleans(), st.booleans(), st.sampled_from([None, 0]), st.integers(1, 3))
async def test_concurrent_producers_all_get_answers_and_nothing_leaks(
    plans, script, prewarm, keep_warm, idle_timeout, replicas
):
    backend = Backend(script, replicas)
    flags = {"prewarm_inference": prewarm, "keep_runtime_warm_on_last_unload": keep_warm, "idle_timeout": idle_timeout}
    with capture_logs(), anyio.fail_after(30), backend.lifecycle(**flags) as opened:
        async with opened as lifecycle, anyio.create_task_group() as tasks:
            for plan in plans:
                tasks.start_soon(produce, lifecycle, backend, plan)
    assert not backend.breaches
    assert not (backend.allocated or backend.slots or backend.url)
    assert lifecycle.data.state is State.COLD


async def test_each_transition_is_one_line_with_its_event_epoch_and_cause():
    backend = Backend()
    with capture_logs() as lines, backend.lifecycle() as opened:
        async with opened as lifecycle:
            await lifecycle.submit(Create("a", Kind.SAMPLER))
            backend.allocated[1].crashed.set()
            while lifecycle.data.state is not State.COLD:
                await turns(1)
    assert [(line["event"], line["epoch"], line["dest"], line["cause"]) for line in lines[:7]] == [
        ("Create", 0, "COLD", "A new tenant starts to wait for a slot."),
        ("Create", 1, "COLD", "A tenant is waiting, so a runtime is started."),
        ("Done StartRuntime", 1, "WARM_IDLE", "The runtime has started, so its proxy URL is published."),
        ("Done StartRuntime", 1, "SERVING_N_TENANTS", "A tenant is waiting, so the idle runtime starts to serve."),
        (
            "Done StartRuntime",
            1,
            "SERVING_N_TENANTS",
            "A sampling tenant is attached at once, because it needs no trainer.",
        ),
        ("Done Attach", 1, "SERVING_N_TENANTS", "The tenant has been attached, and has its slot."),
        ("RuntimeLost", 1, "DRAINING", "the worker was killed"),
    ]
    assert len(lines) == lifecycle.history.counts.total()


async def test_the_url_is_stored_once_while_trainers_come_and_go():
    backend = Backend()
    with backend.lifecycle(prewarm_inference=True, keep_runtime_warm_on_last_unload=False) as opened:
        async with opened as lifecycle:
            for tenant in "abc":
                await lifecycle.submit(Create(tenant, Kind.LORA))
                await lifecycle.submit(Delete(tenant))
    assert (backend.published, backend.breaches) == ([1], [])


async def test_a_url_that_cannot_be_stored_is_a_fault_and_not_a_log_line():
    backend = Backend([(20, False)] * 100)
    backend.disk_is_full = True
    with backend.lifecycle() as opened:
        async with opened as lifecycle:
            with pytest.raises(ServerError, match="the proxy URL could not be published: the disk is full"):
                await lifecycle.submit(Create("a", Kind.LORA))
            backend.disk_is_full = False
            await lifecycle.submit(Create("b", Kind.LORA))
    assert (backend.published, backend.breaches) == ([4], [])


async def test_a_backend_that_cannot_prewarm_warns_and_serves_on_demand():
    backend = Backend()
    backend.can_prewarm = False
    with capture_logs() as lines, backend.lifecycle(prewarm_inference=True) as opened:
        async with opened as lifecycle:
            await lifecycle.submit(Delete("nobody"))
            assert lifecycle.data.epoch == 0
            await lifecycle.submit(Create("a", Kind.LORA))
            assert not lifecycle.data.pinned
    assert lines[0] == {"event": "this backend cannot prewarm, so inference starts on demand", "log_level": "warning"}


async def test_workers_for_a_declined_sample_are_the_tables_trainer():
    backend = Backend()
    with backend.lifecycle(prewarm_inference=True, keep_runtime_warm_on_last_unload=False) as opened:
        async with opened as lifecycle:
            await lifecycle.submit(Create("a", Kind.SAMPLER))
            runtime = backend.allocated[1]
            backend.script = iter([(0, True)])
            with pytest.raises(ServerError, match="a bug in placement"):
                await runtime.ask_for_trainer()
            await runtime.ask_for_trainer()
            assert (runtime.has_trainer, lifecycle.data.trainer) == (True, "up")

            await lifecycle.submit(Delete("a"))
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(WorkerLostError, match="stopped serving"):
                await runtime.ask_for_trainer()
            assert (runtime.has_trainer, lifecycle.data.trainer) == (False, "off")
    assert (backend.published, backend.breaches) == ([1], [])


async def test_a_save_that_hangs_cannot_hold_up_a_drain():
    async def hang(save):
        backend.slots.clear()
        await anyio.sleep_forever()

    backend = Backend()
    backend.close_all = hang
    with backend.lifecycle(drain_timeout=0.01) as opened:
        async with opened as lifecycle:
            await lifecycle.submit(Create("a", Kind.LORA))
            await lifecycle.submit(Unload())
            assert not backend.allocated
