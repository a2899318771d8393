import random

import pytest
from msgspec.structs import replace

from engine.records.errors import OverloadedError
from engine.records.requests import PublishSampler, SaveCheckpoint
from engine.records.sampling import SamplingParams
from engine.store import Run
from tests.scheduling.rig import SPEC, Rig, batch, history, noise, sample, step

pytestmark = pytest.mark.anyio

QUOTA_BYTES = 100_000


async def limited(rig, weights):
    """A run whose weights, and so its checkpoints and samples, hold that many numbers."""
    await rig.restart(max_disk_gb=QUOTA_BYTES / 1e9)
    run = await rig.new_run("ada")
    rig.worker.slots[run] = [0] * weights
    return run


def stored(rig, owner="ada"):
    return rig.store.holdings.of(owner).total_bytes


async def test_results_count_from_before_they_exist_until_they_are_dropped(tmp_path):
    large = replace(sample(), params=SamplingParams(max_tokens=5000, seed=0))  # 40 kB
    async with Rig(tmp_path) as rig:
        rig.settings = rig.settings.model_copy(update={"result_retention": 0})
        run = await limited(rig, 0)
        rig.worker.slots[run] = noise(5000)
        sampler = (await rig.do(run, PublishSampler(0))).sampler_id
        requests = [await rig.ask(sampler, large) for _ in range(2)]
        for _ in ("pending", "stored"):
            with pytest.raises(OverloadedError, match=r"--max-disk-gb.*fetch the results"):
                await rig.ask(sampler, large)
            await rig.settle()
            rig.scheduler.futures.tidy()
        assert 70_000 < stored(rig) < QUOTA_BYTES
        assert await rig.history(await rig.new_run("bob")) == []

        await rig.outcome(requests[0])
        rig.scheduler.futures.tidy()
        assert len(history(await rig.outcome(await rig.ask(sampler, large)))) == 5000
        too_large = replace(large, num_samples=3)
        assert "needs up to 0.00012 more" in (await rig.outcome(await rig.ask(sampler, too_large))).message
        assert rig.scheduler.disk_quota.set_aside["ada"] == 0


async def test_what_a_silent_session_holds_is_an_error_rather_than_a_wait(tmp_path):
    async with Rig(tmp_path) as rig:
        left, run = await limited(rig, 0), await rig.new_run("ada")
        rig.worker.slots[left] = noise(30_000)
        await rig.do(left, batch(left, 1))
        with pytest.raises(OverloadedError):
            await rig.submit(run, step(run))
        client = rig.tenants.find(left).client
        client.silent_since -= 3600
        assert "end sessions that you no longer need" in (await rig.do(run, step(run))).message
        await rig.scheduler.finish_session(client.session_id, "success")
        assert (await rig.do(run, step(run))).step == 1


async def test_saves_that_were_queued_together_stop_at_the_quota_and_training_goes_on(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await limited(rig, 20_000)  # 60 kB a checkpoint
        saves = [await rig.submit(run, SaveCheckpoint("weights", str(number))) for number in range(5)]
        outcomes = [await rig.outcome(save) for save in saves]
        assert ["--max-disk-gb" in getattr(outcome, "message", "") for outcome in outcomes] == [False] * 2 + [True] * 3
        await rig.store.folders.collect()
        assert len(list(rig.store.weights_dir.iterdir())) == 2
        assert (await rig.do(run, step(run))).step == 1


async def test_a_journal_that_fills_the_quota_is_cut_by_an_early_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.scheduling.model_lanes.ROUND_S", 0.001)
    async with Rig(tmp_path) as rig:
        run = await limited(rig, 0)
        await rig.do(run, batch(run, 1, tokens=20_000))
        with pytest.raises(OverloadedError):
            await rig.submit(run, step(run))
        while not rig.store.runs.get(run).snapshot:
            await rig.settle()
        assert (await rig.do(run, step(run))).step == 1


async def test_a_shared_folder_is_charged_to_someone_who_still_has_it(tmp_path):
    async with Rig(tmp_path) as rig:
        store = rig.store
        saved = store.checkpoints.get((await rig.do(await rig.new_run(), SaveCheckpoint("weights", "a"))).path)
        holder = Run(id="copy", session_id=None, owner="bob", base_model="tiny", spec=SPEC)
        [copy] = await store.checkpoints.adopt(
            holder, [SaveCheckpoint("weights", "a")], store.folders.get(saved.folder)
        )
        await store.checkpoints.delete(store.checkpoints.get(copy))
        assert (store.folders.used_bytes("ada"), stored(rig, "bob")) == (saved.size_bytes, 0)


async def test_the_running_count_equals_a_count_from_scratch_and_every_kind_is_in_it(tmp_path):
    choose, metadata = random.Random(0).choice, {"note": "x" * 1000}
    async with Rig(tmp_path) as rig:
        session = (await rig.scheduler.open_session("ada", user_metadata=metadata)).id
        assert stored(rig) > 1000
        runs = [await rig.new_run(owner) for owner in ("ada", "ada", "bob")]
        for number in range(60):
            run = choose(runs)
            save = SaveCheckpoint("weights", choose("ab"), overwrite=choose([True, False]), user_metadata=metadata)
            outcome = await rig.do(run, choose([batch(run, 1, number + 1), step(run), save, PublishSampler(number)]))
            if hasattr(outcome, "sampler_id"):
                await rig.ask(outcome.sampler_id)
            if number % 20 == 10:
                await rig.snapshot(run)
        await rig.scheduler.finish_session(session, "errored", "y" * 500)
        await rig.scheduler.finish_session(rig.tenants.find(runs[0]).client.session_id, "success")
        await rig.delete(runs[0])
        await rig.settle()
        rig.scheduler.futures.tidy()
        await rig.store.folders.collect()
        await rig.store.holdings.measure()
        before = [rig.store.holdings.of(owner) for owner in ("ada", "bob")]
        files = [*tmp_path.glob("weights/*/*"), *(versions := list(tmp_path.glob("versions/*/*/*")))]
        rows = rig.store.database.value("SELECT sum(size_bytes) FROM held")
        assert versions and sum(one.total_bytes for one in before) == rows + sum(file.stat().st_size for file in files)

        await rig.restart()
        await rig.store.holdings.measure()
        assert [rig.store.holdings.of(owner) for owner in ("ada", "bob")] == before


async def test_versions_and_snapshots_take_no_room_from_checkpoints(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await limited(rig, 40_000)  # 120 kB for each version, snapshot and checkpoint
        for number in range(3):
            await rig.do(run, PublishSampler(number))
        await rig.drain()
        await rig.store.holdings.measure()
        assert stored(rig) > 4 * QUOTA_BYTES
        assert "end sessions" in (await rig.new_run("ada")).message  # it would add a snapshot
        assert (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        assert "delete checkpoints" in (await rig.do(run, SaveCheckpoint("weights", "b"))).message
        assert len(list(tmp_path.glob("versions/*/*"))) == 3


async def test_overwriting_needs_no_more_room_than_the_checkpoint_had(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await limited(rig, 20_000)
        saves = [SaveCheckpoint("weights", name, overwrite=True) for name in "abcb"]
        assert [hasattr(await rig.do(run, save), "path") for save in saves] == [True, True, False, True]
