"""Models compete for devices: real machines, lanes and store, over scripted workers, on a clock that never waits."""

import asyncio
import tempfile
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine import Config
from engine.lifecycle.arbiter import IDLE_AFTER_S
from engine.records.errors import Failure, StartupError, WorkerLostError
from engine.records.sampling import Sample
from engine.records.training import ForwardBackward
from engine.scheduling import Scheduler
from engine.service import open_models
from engine.store import Store
from statemachine import State, Unload
from tests.scheduling.rig import MODEL, SPEC, Worker, batch, history, sample

TURN_S = 3
START_S = 1


class InstantLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer."""

    def __init__(self):
        super().__init__()
        self.now, select = 0.0, self._selector.select

        def jump(timeout):
            if not (ready := select(None if timeout is None else 0)):
                self.now += timeout or 0
            return ready

        self._selector.select = jump

    def time(self):
        return self.now


def run(scenario, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(scenario, Path(folder), *arguments, backend_options={"loop_factory": InstantLoop})


class Runtime(Worker):
    """A sample or a batch takes as many seconds as its first token says."""

    worker_pids = ()
    placement_group = proxy_url = "here"

    def __init__(self, epoch, placement):
        super().__init__(epoch)
        self.placement, self.sampler = placement, self
        self.crashed = anyio.Event()
        self.working = asyncio.create_task(self.work())

    async def work(self):
        while True:
            if not self.calls:
                await anyio.sleep(0.05)
                continue
            match command := self.calls[0].command:
                case Sample():
                    await anyio.sleep(int(command.prompt[0]))
                case ForwardBackward():
                    await anyio.sleep(int(command.batch.tokens[0]))
            self.answer(self.calls.popleft())

    def crash(self):
        self.working.cancel()
        self.die()
        self.crashed.set()

    async def start_trainer(self):
        await anyio.sleep(START_S)
        if self.is_dead:
            raise WorkerLostError("gone")
        return [self]

    async def lost(self):
        await anyio.sleep_forever()

    async def replica_lost(self, replica):
        await self.crashed.wait()
        return "the worker was killed"

    async def release(self):
        self.crash()
        await anyio.sleep(0.2)
        self.placement.runtime = None
        self.placement.used.subtract(self.placement.tenths)


class Placement:
    can_prewarm = True
    replicas = 1

    def __init__(self, tenths, used):
        self.tenths, self.used = tenths, used
        self.runtime = None
        self.failures = 0
        self.peak = 0  # kept, since the runner would turn an assertion here into a failed start

    async def demand(self):
        return {device: tenths / 10 for device, tenths in self.tenths.items()}

    async def start(self, epoch, ask_for_trainer):
        self.used.update(self.tenths)
        self.peak = max(self.peak, *self.used.values())
        try:
            await anyio.sleep(START_S)
            if self.failures:
                self.failures -= 1
                raise StartupError("it did not load")
        except BaseException:
            self.used.subtract(self.tenths)
            raise
        self.runtime = Runtime(epoch, self)
        return self.runtime


class World:
    def __init__(self, store, scheduler, models, placements):
        self.store, self.scheduler, self.models, self.placements = store, scheduler, models, placements

    def data(self, name):
        return self.models.named(name).lifecycle.data

    def states(self):
        return {model.info.name: model.lifecycle.data.state for model in self.models}

    async def outcome(self, request_id):
        outcome = (await self.scheduler.futures.wait(request_id, None, 1e6)).outcome
        assert not isinstance(outcome, Failure), outcome
        return outcome

    async def send_sample(self, name, seconds=0):
        lanes, session = self.models.named(name).lanes, await self.scheduler.open_session("ada")
        sampler = self.store.samplers.get(await lanes.sampling.create(session.id, 0, None))
        return await lanes.sampling.submit(sampler, 0, sample(seconds))

    async def sample(self, name, seconds=0):
        await self.outcome(await self.send_sample(name, seconds))

    async def train(self, name, batches_s):
        training, session = self.models.named(name).lanes.training, await self.scheduler.open_session("ada")
        run_id = (await self.outcome(await training.create(session.id, 0, SPEC))).run_id
        for number, seconds in enumerate(batches_s, start=1):
            outcome = await self.outcome(await training.submit(run_id, number, batch(run_id, seconds)))
            assert history(outcome) == batches_s[:number]

    async def hog(self, name):
        """Two of these never leave the worker without work."""
        while True:
            await self.sample(name, 1)


@asynccontextmanager
async def world(folder, demands, **given_settings):
    config = Config(fsync=False, device_turn=TURN_S, start_attempts=100, session_timeout=1e6, **given_settings)
    used = Counter()
    placements = {name: Placement(tenths, used) for name, tenths in demands.items()}
    infos = [MODEL.model_copy(update={"name": name}) for name in demands]
    with Store.open(folder, flush=False) as store:
        async with (
            Scheduler.open(config, store, infos) as scheduler,
            open_models([config] * len(infos), list(placements.values()), scheduler, store) as models,
        ):
            with anyio.fail_after(2000):
                yield World(store, scheduler, models, placements)
    assert not +used, "a runtime outlived the service"
    assert max(placement.peak for placement in placements.values()) <= 10, "a device was overfilled"


NAMES = st.sampled_from("abcd")
DEMAND = st.dictionaries(st.sampled_from(["GPU 0", "GPU 1"]), st.integers(3, 10), min_size=1)
SECONDS = st.sampled_from([0, 1, 2 * TURN_S])
MOVES = st.one_of(
    st.tuples(st.just("sample"), NAMES, SECONDS),
    st.tuples(st.just("train"), NAMES, st.lists(SECONDS, min_size=1, max_size=2)),
    st.tuples(st.sampled_from(["crash", "unload", "fail to load"]), NAMES, st.none()),
)
WHOLE, HALF = {"GPU 0": 10}, {"GPU 0": 5}


@settings(max_examples=40)
@given(
    demands=st.fixed_dictionaries(dict.fromkeys("abcd", DEMAND)),
    hogs=st.sets(NAMES, max_size=3),
    moves=st.lists(st.tuples(st.sampled_from([0, 0.5, 2]), MOVES), min_size=2, max_size=6),
    prewarm=st.booleans(),
)
# Small models that come and go would keep a large one out for ever, if they could pass it.
@example({"a": HALF, "b": HALF, "c": HALF, "d": WHOLE}, set("abc"), [(2, ("train", "d", [6, 6]))], False)
def test_no_deadlock_and_no_starvation_beside_models_that_are_never_idle(demands, hogs, moves, prewarm):
    async def scenario(folder):
        async with world(folder, demands, prewarm_inference=prewarm) as w, anyio.create_task_group() as hogging:
            for name in sorted(hogs) * 2:
                hogging.start_soon(w.hog, name)
            async with anyio.create_task_group() as clients:
                for pause_s, (move, name, argument) in moves:
                    await anyio.sleep(pause_s)
                    if move in ("sample", "train"):
                        clients.start_soon(getattr(w, move), name, argument)
                    elif move == "unload":
                        clients.start_soon(w.models.named(name).lifecycle.submit, Unload())
                    elif move == "fail to load":
                        w.placements[name].failures += 1
                    elif w.placements[name].runtime:
                        w.placements[name].runtime.crash()
            hogging.cancel_scope.cancel()

    run(scenario)


def test_only_the_idle_model_that_is_in_the_way_is_drained():
    async def scenario(folder):
        async with world(folder, {"old": HALF, "recent": HALF, "apart": {"GPU 1": 10}, "new": HALF}) as w:
            for name in ("apart", "old", "recent"):
                await w.sample(name)
            await anyio.sleep(2 * IDLE_AFTER_S)
            await w.sample("new")
            assert [name for name, state in w.states().items() if state is State.COLD] == ["old"]
            assert "to make room for new" in [entry.cause for entry in w.models.first.lifecycle.history.recent]

    run(scenario)


def test_a_request_waits_for_a_busy_model_and_says_why_and_no_work_is_done_twice():
    async def scenario(folder):
        async with world(folder, {"a": WHOLE, "b": WHOLE}) as w:
            long = await w.send_sample("a", 10 * TURN_S)
            await anyio.sleep(2 * START_S)
            waiting = await w.send_sample("b")
            await anyio.sleep(2 * TURN_S)
            later = await w.send_sample("a")
            await anyio.sleep(1)
            reasons = [w.scheduler.futures.find(request).waiting.reason for request in (long, waiting, later)]
            assert reasons[0] is None
            assert reasons[1].startswith("b does not fit on its device beside a")
            assert reasons[2].startswith("a is giving its device to b")
            for request, epochs in ((long, (1, 1)), (waiting, (2, 1)), (later, (2, 1))):
                await w.outcome(request)
                assert (w.data("a").epoch, w.data("b").epoch) == epochs

    run(scenario)


def test_a_busy_model_keeps_its_device_for_a_whole_turn():
    async def scenario(folder):
        async with world(folder, {"a": WHOLE, "b": WHOLE}) as w, anyio.create_task_group() as hogging:
            hogging.start_soon(w.hog, "a")
            await anyio.sleep(10 * TURN_S)
            asked_at = anyio.current_time()
            await w.sample("b")
            assert TURN_S + START_S <= anyio.current_time() - asked_at < 2 * TURN_S + START_S
            hogging.cancel_scope.cancel()

    run(scenario)


def test_nothing_is_drained_for_a_request_that_was_withdrawn():
    async def scenario(folder):
        async with world(folder, {"a": WHOLE, "b": WHOLE}) as w, anyio.create_task_group() as hogging:
            hogging.start_soon(w.hog, "a")
            await anyio.sleep(TURN_S)
            session_id = w.scheduler.futures.find(await w.send_sample("b")).session_id
            await anyio.sleep(TURN_S / 2)
            assert w.data("b").starting
            await w.models.delete(await w.scheduler.finish_session(session_id, "interrupted"))
            await anyio.sleep(10 * TURN_S)
            assert (w.data("a").epoch, w.data("b").starting) == (1, False)
            await w.sample("b")
            hogging.cancel_scope.cancel()

    run(scenario)


def test_the_models_that_fit_together_are_prewarmed_and_still_give_way():
    async def scenario(folder):
        async with world(folder, {"a": HALF, "large": WHOLE, "b": HALF}, prewarm_inference=True) as w:
            await anyio.sleep(60)
            assert w.states() == {"a": State.WARM_IDLE, "large": State.COLD, "b": State.WARM_IDLE}
            await w.sample("large")
            await anyio.sleep(60)
            assert w.states() == {"a": State.COLD, "large": State.SERVING_N_TENANTS, "b": State.COLD}
            assert [w.data(name).epoch for name in w.placements] == [1, 1, 1]

    run(scenario)
