"""However a long journal ends, no turn of the event loop deletes more than one batch of it."""

import asyncio
from itertools import pairwise

import anyio
import pytest

from engine.records.errors import ServerError
from tests.scheduling.rig import SPEC, Rig, batch

pytestmark = pytest.mark.anyio

STEPS = 12


async def two_runs_of_one_session(rig):
    session = await rig.new_session()
    runs = [(await rig.outcome(await rig.lanes.training.create(session, seq, SPEC))).run_id for seq in range(2)]
    for mark in range(STEPS):
        for run in runs:
            await rig.do(run, batch(run, mark))
    return session, *runs


async def end(rig, how, session, run):
    match how:
        case "snapshot":
            await rig.snapshot(run)
        case "unload":
            await rig.delete(run)
        case "stop":
            await rig.scheduler.stop_run(rig.store.runs.get(run), "stopped")
        case "finish":
            await rig.scheduler.finish_session(session, "success")


def stored_rows(rig):
    return rig.store.database.value("SELECT (SELECT count(*) FROM journal) + (SELECT count(*) FROM futures)")


@pytest.mark.parametrize(("limit", "value", "most_rows"), [("_BATCH_ROWS", 3, 3), ("_BATCH_BYTES", 1, 1)])
@pytest.mark.parametrize("how", ["snapshot", "unload", "stop", "finish"])
async def test_each_turn_of_the_loop_deletes_one_batch_at_most(tmp_path, monkeypatch, how, limit, value, most_rows):
    monkeypatch.setattr(f"engine.store.journal.{limit}", value)
    # Only an unloaded run's journal is left to housekeeping, which would otherwise add a batch of its own to a turn.
    monkeypatch.setattr("engine.scheduling.housekeeping.ROUND_S", 0.01 if how == "unload" else 3600)
    async with Rig(tmp_path) as rig:
        session, run, other = await two_runs_of_one_session(rig)
        counts = [stored_rows(rig)]
        left = 0 if how == "finish" else counts[0] - STEPS
        with anyio.fail_after(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(end, rig, how, session, run)
                while counts[-1] > left:
                    await asyncio.sleep(0)
                    counts.append(stored_rows(rig))
        assert stored_rows(rig) == left
        assert max(before - after for before, after in pairwise(counts)) <= most_rows
        if how != "finish":
            await rig.crash()
            assert await rig.history(other) == list(range(STEPS))


@pytest.mark.parametrize("how", ["unload", "stop", "finish"])
async def test_a_restart_deletes_what_a_closed_run_has_left(tmp_path, how):
    async with Rig(tmp_path) as rig:
        session, run, other = await two_runs_of_one_session(rig)
        rig.store.journal.purge_batch = lambda: False
        await end(rig, how, session, run)
        assert len(rig.store.journal.entries()) == 2 * STEPS
        await rig.restart()
        assert [entry.run_id for entry in rig.store.journal.entries()] == ([] if how == "finish" else [other] * STEPS)
        assert rig.store.journal.sessions() == ([] if how == "finish" else [session])


async def test_versions_that_a_failed_flush_keeps_on_the_disk_are_removed_later(tmp_path, monkeypatch):
    async def fail():
        raise ServerError("the disk is full")

    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        versions = rig.store.folders.versions_of(run)
        versions.mkdir()
        with monkeypatch.context() as patch:
            patch.setattr(rig.store.database, "durable", fail)
            # An error here would end the lifecycle's task group, and the server with it.
            await rig.delete(run)
        assert versions.exists()
        await rig.store.folders.collect()
        assert not versions.exists()
