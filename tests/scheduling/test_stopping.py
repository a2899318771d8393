"""Stopping runs and sessions, and finding what ended ones left."""

import pytest

from engine.records.errors import NotFoundError, UserError
from engine.records.requests import PublishSampler, SaveCheckpoint
from engine.store.sessions import STOPPED
from tests.scheduling.rig import SPEC, Rig, batch, step

pytestmark = pytest.mark.anyio

DAY_S = 86_400


async def test_a_stopped_run_says_why_also_after_a_restart_and_its_session_goes_on(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        session = rig.tenants.find(run).client.session_id
        sibling = (await rig.outcome(await rig.lanes.training.create(session, 1, SPEC))).run_id
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        sampler = (await rig.do(run, PublishSampler(0))).sampler_id
        pending = [await rig.submit(run, batch(run, 1)), await rig.ask(sampler)]
        await rig.grant()

        assert await rig.scheduler.stop_run(rig.store.runs.get(run), "stopped by root") == [("tiny", run)]
        for _ in range(2):
            for request in [*pending, await rig.ask(sampler)]:
                assert "is closed (stopped by root)" in (await rig.outcome(request)).message
            with pytest.raises(UserError, match=r"is closed \(stopped by root\)"):
                await rig.submit(run, step(run))
            assert await rig.history(sibling) == [] and rig.store.checkpoints.get(path)
            await rig.restart()


async def test_a_late_poll_of_a_stopped_session_tells_its_owner_alone_why(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run("ada")
        request = await rig.submit(run, step(run))
        await rig.scheduler.finish_session(rig.tenants.find(run).client.session_id, STOPPED, "stopped by root")
        for user, message in [("ada", r"has finished \(stopped by root\)"), ("bob", "there is no request")]:
            with pytest.raises(NotFoundError, match=message):
                await rig.scheduler.futures.wait(request, user, 0)
