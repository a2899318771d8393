"""By default a snapshot falls due by what a replay would cost."""

import anyio
import pytest

from engine.scheduling.training.snapshots import SHORTEST_INTERVAL_S, replay_s_worth
from tests.scheduling.rig import Rig, batch, idle

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("size_bytes", [30e6, 323e6, 1.4e9, 3e9])
def test_a_device_that_only_trains_writes_under_20_gb_an_hour_and_replays_ten_minutes_at_most(size_bytes):
    assert size_bytes * 3600 / replay_s_worth(size_bytes) < 20e9
    assert replay_s_worth(size_bytes) <= 600


async def test_only_work_that_a_replay_would_repeat_makes_one_due(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        tenant = rig.tenants.find(run)
        rig.worker.slots[run] = [0] * 100_000
        await rig.do(run, batch(run, 1))
        await rig.snapshot(run)
        worth_s = replay_s_worth(rig.store.state_bytes(rig.store.runs.get(run)))

        async def work(device_s, **options):
            await rig.submit(run, batch(run, 1, **options))
            await idle()
            rig.worker.calls[0].device_s = device_s
            await rig.settle()

        async def takes_one(interval_s=None, after_s=SHORTEST_INTERVAL_S):
            tenant.training.journal.dirty_since -= after_s
            before = rig.store.runs.get(run).snapshot
            await rig.working(tenant.snapshotter.take_if_due, interval_s)
            return rig.store.runs.get(run).snapshot != before

        with anyio.fail_after(60):
            await work(0.6 * worth_s)
            await work(10 * worth_s, forward_only=True)
            assert not await takes_one()
            await work(0.6 * worth_s)
            assert await takes_one()
            await work(0.1 * worth_s)
            assert not await takes_one() and await takes_one(interval_s=60)
            await work(10 * worth_s)
            assert not await takes_one(after_s=0)


@pytest.mark.parametrize("batches", [0, 1, 9])
async def test_a_journal_is_cut_in_batches_and_a_crash_among_them_replays_nothing_twice(tmp_path, monkeypatch, batches):
    monkeypatch.setattr("engine.store.journal._BATCH_ROWS", 2)
    async with Rig(tmp_path) as rig:
        run, other = await rig.new_run(), await rig.new_run()
        for mark in range(5):
            await rig.do(run, batch(run, mark))
            await rig.do(other, batch(other, mark))
        turns, purge_batch = iter(range(batches)), rig.store.journal.purge_batch
        rig.store.journal.purge_batch = lambda: next(turns, None) is not None and purge_batch()
        await rig.snapshot(run)
        await rig.do(run, batch(run, 5))
        assert sum(entry.run_id == run for entry in rig.store.journal.entries()) == 1 + max(5 - 2 * batches, 0)
        await rig.restart()
        assert (await rig.history(run), await rig.history(other)) == (list(range(6)), list(range(5)))
