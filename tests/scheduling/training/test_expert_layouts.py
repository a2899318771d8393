"""New runs get the model's expert layout, and checkpoints of the other one still load."""

from contextlib import asynccontextmanager

import pytest

from engine.records.errors import UserError
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint
from engine.records.training import Attach, Load
from engine.records.weights import AdapterSpec
from tests.scheduling.rig import MODEL, SPEC, Rig, batch

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def upgraded(root, spec=SPEC):
    """A server that shares outer factors, and the loading of a checkpoint from before it did."""
    async with Rig(root) as rig:
        run = await rig.new_run(spec=spec)
        await rig.do(run, batch(run, 7))
        path = (await rig.do(run, SaveCheckpoint("weights", "old"))).path
        rig.model = MODEL.model_copy(update={"expert_layout": "shared_outer"})
        await rig.restart()
        yield rig, LoadCheckpoint(path, True)


def layouts(rig, run):
    """As stored, and as the worker was last told."""
    attached = [command for command, _ in rig.worker.sent if isinstance(command, Attach) and command.tenant == run]
    return {rig.store.runs.get(run).spec.expert_layout, attached[-1].spec.expert_layout}


async def test_a_new_run_has_the_model_s_layout_and_a_resumed_one_its_checkpoint_s(tmp_path):
    async with upgraded(tmp_path) as (rig, load):
        assert layouts(rig, await rig.new_run()) == {"shared_outer"}
        resumed = await rig.new_run(spec=rig.store.checkpoints.get(load.path).spec, source=load)
        assert layouts(rig, resumed) == {"per_expert"}


@pytest.mark.parametrize("parked", [False, True])
async def test_an_untouched_run_takes_the_layout_of_what_it_loads_for_good(tmp_path, parked):
    async with upgraded(tmp_path) as (rig, load):
        run = await rig.new_run()
        assert await rig.history(run) == []
        if parked:
            await rig.drain()
        await rig.submit(run, load)
        await rig.grant()
        await rig.do(run, batch(run, 8))
        assert [type(command) for command, _ in rig.worker.sent][-3:-1] == [Attach, Load]
        assert layouts(rig, run) == {"per_expert"}
        await rig.restart()
        assert await rig.history(run) == [7, 8]
        assert layouts(rig, run) == {"per_expert"}


@pytest.mark.parametrize("snapshotted", [False, True])
@pytest.mark.parametrize("use", ["train", "publish", "save"])
async def test_a_used_run_refuses_the_other_layout_by_name(tmp_path, use, snapshotted):
    async with upgraded(tmp_path) as (rig, load):
        run = await rig.new_run()
        uses = {"train": batch(run, 8), "publish": PublishSampler(0), "save": SaveCheckpoint("weights", "new")}
        await rig.do(run, uses[use])
        if snapshotted:
            await rig.snapshot(run)
        assert "has the expert layout per_expert" in (await rig.do(run, load)).message
        assert layouts(rig, run) == {"shared_outer"}


async def test_a_checkpoint_that_is_refused_or_has_no_experts_changes_no_layout(tmp_path):
    async with upgraded(tmp_path / "refused") as (rig, load):
        run = await rig.new_run(spec=AdapterSpec(8, 0))
        assert "has rank 4" in (await rig.do(run, load)).message
        assert layouts(rig, run) == {"shared_outer"}
    async with upgraded(tmp_path / "attention", AdapterSpec(4, 0, train_mlp=False)) as (rig, load):
        run = await rig.new_run()
        await rig.do(run, load)
        assert (await rig.history(run), layouts(rig, run)) == ([7], {"shared_outer"})


async def test_a_run_goes_no_further_if_the_worker_has_no_room_for_the_other_layout(tmp_path):
    async with upgraded(tmp_path) as (rig, load):
        run, carry_out = await rig.new_run(), rig.worker.run

        def refuse_slots(command):
            if isinstance(command, Attach):
                raise UserError("rank 4 does not fit")
            return carry_out(command)

        rig.worker.run = refuse_slots
        requests = [await rig.submit(run, load), await rig.submit(run, SaveCheckpoint("weights", "mislabelled"))]
        for request in requests:
            assert "rank 4 does not fit" in (await rig.outcome(request)).message
