"""No step applies part of a batch, wherever and whenever the rest of it fails."""

import shutil
import time
from dataclasses import replace

import pytest

from engine.records.accumulation import BatchPart
from engine.records.errors import ConflictError, Failure, UserError
from engine.records.requests import PublishSampler, SaveCheckpoint
from engine.records.training import ForwardBackward
from tests.scheduling.rig import STEP, Rig, batch, history, idle, step

pytestmark = pytest.mark.anyio

FULL = BatchPart("loss", forward_only=False, datums=10, first_bytes=50, room_bytes=49)
LAST = BatchPart("loss", forward_only=False, datums=3, first_bytes=50, room_bytes=500)
BAD = Failure("user", "data[2] is bad")


async def nothing(rig, run):
    pass


async def crash(rig, run):
    await rig.crash()


async def restart(rig, run):
    await rig.restart()


async def snapshot_and_restart(rig, run):
    await rig.grant()
    await rig.snapshot(run)
    await rig.restart()


async def send(rig, run, marks, between=nothing, fails_in="api"):
    """Send one batch, with a part for each mark. None marks a part that fails. Returns the parts' outcomes."""
    outcomes = []
    for index, mark in enumerate(marks):
        part = LAST if index == len(marks) - 1 else FULL
        request = await rig.submit(run, BAD if mark is None and fails_in == "api" else batch(run, mark or 0), part)
        if mark is None and fails_in == "worker":
            await rig.grant()
            while not (isinstance(sent := rig.worker.calls[0].command, ForwardBackward) and sent.batch.tokens[0] == 0):
                await rig.work()
            rig.worker.refuse(BAD.error())
        outcomes.append(await rig.outcome(request))
        await between(rig, run)
    return outcomes


@pytest.mark.parametrize("between", [nothing, crash, restart, snapshot_and_restart])
@pytest.mark.parametrize("fails_in", ["api", "worker"])
@pytest.mark.parametrize("marks", [[None], [None, 2], [1, None], [1, None, 3]])
async def test_a_failed_batch_fails_the_step_behind_it_and_counts_once_when_mended(tmp_path, marks, fails_in, between):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await send(rig, run, marks, between, fails_in)
        assert "is bad" in (await rig.do(run, step(run))).message
        assert await rig.history(run) == []
        await send(rig, run, marks, between, fails_in)
        await send(rig, run, [7, 8], between)
        await rig.do(run, step(run))
        assert await rig.history(run) == [7, 8, STEP]
        await rig.restart()
        assert await rig.history(run) == [7, 8, STEP]


async def test_a_refused_batch_leaves_the_batches_before_it_unless_part_of_it_is_mixed_with_them(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        for marks in ([1, 2], [None, 3], [4]):
            await send(rig, run, marks)
        await rig.do(run, step(run))
        for marks in ([5], [6, None], [7]):
            await send(rig, run, marks)
        assert "data[12] is bad" in (await rig.do(run, step(run))).message
        assert await rig.history(run) == [1, 2, 4, STEP]


@pytest.mark.parametrize("ending", [nothing, crash, restart])
async def test_a_step_that_is_at_the_worker_when_its_batch_fails_moves_nothing(tmp_path, ending):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        queued = [(batch(run, 1), FULL), (batch(run, 2), LAST), (step(run), None), (PublishSampler(0), None)]
        queued += [(batch(run, 3), LAST), (step(run), None)]
        _, _, behind, published, _, _ = [await rig.submit(run, request, part) for request, part in queued]
        await rig.work()
        rig.worker.refuse(UserError("too long"))
        await idle()
        await ending(rig, run)
        assert "a request before it failed: too long" in (await rig.outcome(behind)).message
        assert history(await rig.outcome(await rig.ask((await rig.outcome(published)).sampler_id))) == []
        await rig.restart()
        assert await rig.history(run) == [3, STEP]


async def test_a_round_that_got_no_slot_can_be_sent_again(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.drain()
        for request in (batch(run, 1), step(run)):
            await rig.submit(run, request)
        rig.tenants.refuse(run, ConflictError("the runtime is taken"))
        for request in (batch(run, 1), step(run)):
            await rig.submit(run, request)
        assert await rig.history(run) == [1, STEP]


@pytest.mark.parametrize("is_slow_part", [False, True])
async def test_a_batch_that_ends_on_a_full_part_is_over_once_its_client_has_been_told_of_its_failure(
    tmp_path, monkeypatch, is_slow_part
):
    monkeypatch.setattr("engine.scheduling.intake.batch_end._QUIET_S", 0)
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        failed = await rig.submit(run, BAD, FULL)
        upload_start = time.monotonic()
        await rig.lanes.training.wait_for_end_of_batch(failed)
        await rig.submit(
            run, batch(run, 1), replace(LAST, started_at=upload_start if is_slow_part else time.monotonic())
        )
        await rig.submit(run, step(run))
        assert await rig.history(run) == ([] if is_slow_part else [1, STEP])


async def test_a_part_that_never_arrives_fails_the_step(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.submit(run, batch(run, 1), FULL)
        rig.number(run)
        await rig.submit(run, batch(run, 3), LAST)
        assert "never reached the server" in (await rig.do(run, step(run))).message
        assert await rig.history(run) == []


async def test_a_custom_losss_backward_pass_is_cut_where_its_forward_pass_was(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        for datums, room_bytes in ((10, 0), (9, 0), (3, 500)):
            await rig.submit(run, batch(run, 0, forward_only=True), BatchPart("loss", True, datums, 50, room_bytes))
        for datums, request in ((10, batch(run, 1)), (9, BAD), (3, batch(run, 3))):
            await rig.submit(run, request, BatchPart("loss", False, datums, 20, room_bytes=500))
        assert "data[12] is bad" in (await rig.do(run, step(run))).message
        assert await rig.history(run) == []


@pytest.mark.parametrize("first", [step, lambda run: batch(run, 9), lambda run: SaveCheckpoint("weights", "a")])
async def test_a_client_is_told_when_a_restore_has_lost_its_requests(tmp_path, first):
    async with Rig(tmp_path / "live") as rig:
        run = await rig.new_run()
        await rig.do(run, step(run))
    shutil.copytree(rig.root, tmp_path / "copy")
    async with rig:
        for _ in range(2):
            await rig.do(run, step(run))
    rig.root = tmp_path / "copy"
    async with rig:
        await rig.restart()
        assert "lost this client's requests 2 to 3" in (await rig.do(run, first(run))).message
        await rig.restart()
        await rig.submit(run, batch(run, 1))
        assert "lost this client's requests 2 to 3" in (await rig.do(run, step(run))).message
        assert await rig.history(run) == [STEP]
