"""A run's history under crashes, failures and pruning. The scripted worker gives every batch a loss of 1."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from engine.records.errors import ServerError, UserError
from engine.records.history import Step
from engine.records.requests import SaveCheckpoint
from engine.records.training import Logprobs, Stepped
from tests.scheduling.accounts.test_pruning import EVERYTHING, confirmation, http
from tests.scheduling.rig import Rig, batch, idle, step

pytestmark = pytest.mark.anyio


def supervised(run, *weights):
    request = batch(run, 1, tokens=len(weights))
    inputs = {"weights": np.array(weights, np.float32)[:, None]}
    return replace(request, loss="cross_entropy", batch=replace(request.batch, inputs=inputs))


def steps(rig, run):
    return [one for piece in rig.store.history.read(run) for one in piece]


async def answered(rig, run, request, result):
    await rig.submit(run, request)
    await rig.grant()
    rig.worker.calls.popleft().settle(result)
    await idle()


async def step_with_loss(rig, run, loss, grad_norm=1.0):
    request = supervised(run, 1)
    await answered(rig, run, request, Logprobs(request.batch.lengths, request.batch.widths, np.zeros((1, 1)), loss))
    await answered(rig, run, step(run), Stepped(0, grad_norm))


@pytest.mark.parametrize("snapshot_after", [None, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("fault", ["crash", "restart"])
async def test_a_fault_after_every_request_neither_doubles_a_step_nor_loses_a_batch(tmp_path, fault, snapshot_after):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        script = [supervised(run, 1, 0), supervised(run, 1, 1, 1), step(run), supervised(run, 4), step(run)]
        for index, request in enumerate(script):
            await rig.do(run, request)
            await rig.do(run, batch(run, 0, forward_only=True))
            if index == snapshot_after:
                await rig.snapshot(run)
            await getattr(rig, fault)()
        await rig.history(run)
        assert [(one.step, one.loss, one.tokens) for one in steps(rig, run)] == [(1, 2 / 4, 5), (2, 1 / 4, 1)]


async def test_answers_that_overtake_each_other_count_for_their_own_steps(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        for request in (supervised(run, 2), step(run), SaveCheckpoint("weights", "a"), supervised(run, 4), step(run)):
            await rig.submit(run, request)
        await rig.grant()
        calls = [rig.worker.calls.popleft() for _ in range(5)]
        results = [rig.worker.run(call.command) for call in calls]
        for index in (1, 3, 0, 4, 2):
            calls[index].settle(results[index])
            await idle()
        assert [(one.step, one.loss) for one in steps(rig, run)] == [(1, 1 / 2), (2, 1 / 4)]
        assert [one.step for one in rig.store.checkpoints.page().items] == [1]


async def test_a_dropped_gradient_counts_for_no_step(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.do(run, supervised(run, 1))
        await rig.submit(run, supervised(run, 1))
        await rig.submit(run, step(run))
        await rig.grant()
        rig.worker.refuse(UserError("no"))
        await rig.do(run, supervised(run, 8))
        await rig.do(run, step(run))
        assert [(one.step, one.loss) for one in steps(rig, run)] == [(1, 1 / 8)]


async def test_a_step_that_a_full_disk_refused_is_stored_later(tmp_path, monkeypatch):
    def refuse(*_):
        raise ServerError("the disk is full")

    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.do(run, supervised(run, 2))
        with monkeypatch.context() as patch:
            patch.setattr(rig.store.history, "add", refuse)
            assert await rig.do(run, step(run)) == Stepped(1, 0.0)
        assert not steps(rig, run)
        rig.scheduler.futures.tidy()
        assert [(one.step, one.loss) for one in steps(rig, run)] == [(1, 1 / 2)]


async def test_divergence_is_a_loss_that_leaps_or_stays_high_or_a_number_that_is_not_finite(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        for loss in (4.0, 9.0, 3.0, 3.0, 7.0, 2.0, 2.0, 7.0, 7.0, 2.0, 2.0):
            await step_with_loss(rig, run, loss)
        await step_with_loss(rig, run, math.nan, grad_norm=math.nan)
        found = steps(rig, run)
        assert [one.step for one in found if one.diverged] == [2, 9, 10, 12]
        assert (found[-1].loss, found[-1].grad_norm, found[-1].skipped) == (None, None, True)


async def test_a_long_history_is_read_whole_or_thinned_with_its_spikes(tmp_path):
    async with Rig(tmp_path) as rig, http(rig) as client:
        run = await rig.new_run("local")
        odd = {777: Step(777, 50.0), 1234: Step(1234, -1.0), 3000: Step(3000, None, diverged=True)}
        with rig.store.database.transaction():
            for number in range(1, 4501):
                rig.store.history.add(run, odd.get(number) or Step(number, 1 / number))

        async def numbers(**query):
            return [one["step"] for one in (await client.get(f"/runs/{run}/history", params=query)).json()["steps"]]

        assert await numbers() == list(range(1, 4501))
        assert await numbers(first=10, last=12, points=3) == [10, 11, 12]
        assert [await numbers(points=points) for points in range(4)] == [[], [4500], [1, 4500], [1, 4500]]
        thinned = await numbers(points=100)
        assert 90 < len(thinned) <= 100 and thinned == sorted(thinned) and {1, 4500, *odd} <= set(thinned)
        assert (await client.get(f"/runs/{run}/history?points=-1")).is_client_error


async def test_a_history_outlives_its_run_and_goes_when_that_is_pruned(tmp_path):
    async with Rig(tmp_path) as rig, http(rig) as client:
        runs = {name: await rig.new_run("local") for name in ("bare", "saved", "published", "live")}
        for name, run in runs.items():
            await rig.do(run, step(run))
            if name != "bare":
                saved = rig.store.checkpoints.get((await rig.do(run, SaveCheckpoint("weights", name))).path)
                await rig.store.checkpoints.set_public(saved, name == "published")
            if name != "live":
                await rig.scheduler.finish_session(rig.tenants.find(run).client.session_id, "success")

        async def kept():
            return {name for name, run in runs.items() if (await client.get(f"/runs/{run}/history")).is_success}

        # Here --run-retention has passed for every finished session.
        await rig.store.sessions.prune(float("inf"))
        assert await kept() == set(runs)
        assert not (await client.get("/prune", params=EVERYTHING | {"checkpoints": "intermediate"})).json()["items"]
        plan = await client.get("/prune", params=EVERYTHING)
        removed = await client.post("/prune", json=confirmation(plan))
        assert removed.json()["size_bytes"] == plan.json()["size_bytes"]
        assert await kept() == {"published", "live"}
        assert rig.store.database.value("SELECT count(*) FROM steps") == 2
