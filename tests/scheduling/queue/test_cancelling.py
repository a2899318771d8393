"""Cancelling and finishing, as the server sees them. Each test plays the worker's part by hand."""

import pytest

from engine.records.errors import CANCELLED, AbortedError, Failure, UserError
from engine.records.requests import PublishSampler
from tests.scheduling.rig import Rig, batch, history, idle, step

pytestmark = pytest.mark.anyio

WAS_CANCELLED = Failure("user", CANCELLED)


async def abort(rig):
    """The worker's oldest call had begun, so it drops the slot. What was sent behind that call fails for want of it."""
    call = rig.worker.calls.popleft()
    assert call.cancelled
    del rig.worker.slots[call.command.tenant]
    call.settle(AbortedError(CANCELLED))
    while rig.worker.calls:
        rig.worker.calls.popleft().settle(UserError("not attached"))
    await idle()


@pytest.mark.parametrize("moment", ["queued", "sent", "begun", "worker dies"])
@pytest.mark.parametrize("has_snapshot", [False, True])
async def test_a_cancelled_batch_leaves_no_gradient_now_or_after_a_crash(tmp_path, moment, has_snapshot):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.do(run, batch(run, 1))
        if has_snapshot:
            await rig.snapshot(run)
        await rig.do(run, batch(run, 2))
        if moment == "queued":
            await rig.crash()
        cancelled, *later = [await rig.submit(run, each) for each in (batch(run, 3), batch(run, 4), step(run))]
        rig.scheduler.futures.cancel(cancelled, "ada")
        if moment == "sent":
            assert [call.cancelled for call in rig.worker.calls] == [True, False, False]
            rig.worker.refuse(UserError(CANCELLED))
        elif moment == "begun":
            await abort(rig)
        elif moment == "worker dies":
            await rig.crash()
        await idle()
        assert await rig.outcome(cancelled) == WAS_CANCELLED
        assert history(await rig.outcome(later[0])) == [1, 2, 4]
        assert f"a request before it failed: {CANCELLED}" in (await rig.outcome(later[1])).message
        assert await rig.history(run) == []
        await rig.restart()
        assert await rig.history(run) == []


async def test_a_cancel_that_comes_too_late_changes_nothing(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        request = await rig.submit(run, batch(run, 1))
        rig.scheduler.futures.cancel(request, "ada")
        assert history(await rig.outcome(request)) == [1]
        await rig.restart()
        assert await rig.history(run) == [1]


@pytest.mark.parametrize("ending", ["crash", "restart"])
async def test_a_batch_is_not_withdrawn_once_a_later_answer_may_have_shown_it(tmp_path, ending):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        request, _ = await rig.submit(run, batch(run, 1)), await rig.submit(run, PublishSampler(0))
        rig.scheduler.futures.cancel(request, "ada")
        rig.worker.run(rig.worker.calls[0].command)  # its answer waits for the device, and the next one's does not
        rig.worker.answer(rig.worker.calls.pop())
        await idle()
        await getattr(rig, ending)()
        rig.scheduler.futures.cancel(request, "ada")
        assert history(await rig.outcome(request)) == [1]


async def test_a_snapshot_that_an_abort_overtakes_is_not_kept(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        first = await rig.submit(run, batch(run, 1))
        rig.tenants._context.tasks.start_soon(rig.tenants.find(run).snapshotter.take)
        await idle()
        rig.scheduler.futures.cancel(await rig.submit(run, batch(run, 2)), "ada")
        rig.worker.run(rig.worker.calls.popleft().command)  # unanswered, so it is sent again
        rig.worker.answer(rig.worker.calls.popleft())
        await abort(rig)
        assert history(await rig.outcome(first)) == [1]
        await rig.restart()
        assert await rig.history(run) == [1]


async def test_finishing_a_session_cancels_all_that_it_has_at_the_worker(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        session = rig.store.runs.get(run).session_id
        await rig.ask(await rig.lanes.sampling.create(session, 0, None))
        for request in (batch(run, 1, tokens=100_000), batch(run, 2, tokens=500_000), step(run)):
            await rig.submit(run, request)
        await rig.grant()
        await rig.scheduler.finish_session(session, "interrupted")
        assert [call.cancelled for call in rig.worker.calls] == [True] * 4
