import random
import shutil

import pytest

from engine.records.errors import Failure, ServerError
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint
from engine.records.training import ForwardBackward
from tests.scheduling.rig import MODEL, SPEC, STEP, Rig, batch, history, idle, sample, step

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("seed", range(12))
async def test_every_request_is_applied_once_and_in_order_whatever_befalls(tmp_path, seed):
    dice = random.Random(seed)
    async with Rig(tmp_path) as rig:
        await rig.restart(admission_tokens=dice.choice([1, 4, 1000]))
        applied = {await rig.new_run(owner): [] for owner in ("ada", "ada", "bob")}
        expected, published, saved, sent = {}, {}, {}, []

        async def ended(requests):
            outcomes = [(await rig.future(request)).outcome for request in requests]
            return [(outcome, requests[key]) for key, outcome in zip(requests, outcomes, strict=True) if outcome]

        async def submit(run, request):
            request_id = await rig.submit(run, request)
            sent.append((run, rig.numbers[run], request))
            return request_id

        for mark in range(1, 150):
            run = dice.choice(list(applied))
            match dice.choice(
                ["batch"] * 4 + ["work"] * 8 + ["step", "publish", "sample", "save", "load", "resend", "fault"] * 2
            ):
                case "batch":
                    applied[run].append(mark)
                    expected[await submit(run, batch(run, mark, dice.randint(1, 3)))] = list(applied[run])
                case "step":
                    applied[run].append(STEP)
                    await submit(run, step(run))
                case "publish":
                    published[await submit(run, PublishSampler(mark))] = list(applied[run])
                case "save":
                    saved[await submit(run, SaveCheckpoint("weights", str(mark)))] = list(applied[run])
                case "sample" if ready := await ended(published):
                    outcome, weights = dice.choice(ready)
                    expected[await rig.ask(outcome.sampler_id)] = weights
                case "load" if ready := await ended(saved):
                    outcome, weights = dice.choice(ready)
                    applied[run] = list(weights)
                    await submit(run, LoadCheckpoint(outcome.path, True))
                case "resend" if sent:
                    await rig.lanes.training.submit(*dice.choice(sent))
                case "work":
                    for _ in range(3):
                        await rig.work()
                case "fault":
                    match dice.choice(["crash", "restart", "drain", "snapshot", "park"]):
                        case "snapshot":
                            await rig.snapshot(run)
                        case "park":
                            await rig.working(rig.tenants.detach, run, save=True)
                        case fault:
                            await getattr(rig, fault)()
                    await rig.store.folders.collect()

        assert {key: history(await rig.outcome(key)) for key in expected} == expected
        assert {run: await rig.history(run) for run in applied} == applied
        await rig.drain()
        assert rig.store.journal.entries() == []


async def test_a_resend_gets_its_first_result_across_a_restart(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        first = await rig.submit(run, batch(run, 7))
        await rig.do(run, step(run))
        await rig.restart()
        assert await rig.lanes.training.submit(run, 1, batch(run, 7)) == first
        assert history(await rig.outcome(first)) == [7]
        assert not rig.worker.slots, "a stored result needs no runtime"
        assert await rig.history(run) == [7, STEP]


async def test_a_create_that_was_pending_at_a_restart_ends(tmp_path):
    async with Rig(tmp_path) as rig:
        session = await rig.new_session()
        request = await rig.lanes.training.create(session, 0, SPEC)
        await rig.restart()
        assert (await rig.outcome(request)).run_id == f"{session}:train:0"


async def test_a_snapshot_ends_the_replay_and_replaces_the_last_one(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        for mark in (1, 2):
            await rig.do(run, batch(run, mark))
            await rig.snapshot(run)
        await rig.do(run, batch(run, 3))
        await rig.restart()
        await rig.submit(run, step(run))
        await rig.grant()
        assert [call.command.batch.tokens[0] for call in rig.worker.calls] == [3]
        await rig.store.folders.collect()
        assert len(list(rig.store.weights_dir.iterdir())) == 1


async def test_a_sample_wakes_the_run_that_must_rebuild_its_version(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.do(run, batch(run, 1))
        sampler = (await rig.do(run, PublishSampler(0))).sampler_id
        await rig.do(run, batch(run, 2))
        await rig.restart()
        assert history(await rig.outcome(await rig.ask(sampler))) == [1]


async def test_a_replayed_load_keeps_a_deleted_checkpoint(tmp_path):
    async with Rig(tmp_path) as rig:
        source = await rig.new_run()
        await rig.do(source, batch(source, 1))
        path = (await rig.do(source, SaveCheckpoint("weights", "a"))).path
        run = await rig.new_run(source=LoadCheckpoint(path, True))
        await rig.store.checkpoints.delete(rig.store.checkpoints.get(path))
        await rig.restart()
        assert await rig.history(run) == [1]


async def test_a_run_that_cannot_be_rebuilt_says_so_and_never_answers_from_other_weights(tmp_path):
    async with Rig(tmp_path) as rig:
        run, other = await rig.new_run(), await rig.new_run()
        await rig.do(run, batch(run, 1))
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        await rig.do(run, batch(run, 2))
        await rig.do(run, LoadCheckpoint(path, True))
        sampler = (await rig.do(run, PublishSampler(0))).sampler_id
        [file] = rig.store.weights_dir.glob("*/weights.json")
        file.write_text("[9]")
        await rig.crash()
        for request in [await rig.submit(run, step(run)), await rig.ask(sampler)]:
            assert "could not be rebuilt (the checkpoint is damaged" in (await rig.outcome(request)).message
        assert "could not be rebuilt" in (await rig.do(run, step(run))).message
        assert "could not be rebuilt" in (await rig.outcome(await rig.ask(sampler))).message
        assert not rig.worker.versions
        assert await rig.history(other) == []


async def test_a_moved_data_folder_carries_on(tmp_path):
    async with Rig(tmp_path / "old") as rig:
        run = await rig.new_run()
        await rig.do(run, batch(run, 1))
        sampler = (await rig.do(run, PublishSampler(0))).sampler_id
        await rig.snapshot(run)
        await rig.do(run, batch(run, 2))
        pending = await rig.ask(sampler)
    rig.root = shutil.move(tmp_path / "old", tmp_path / "new")
    async with rig:
        assert history(await rig.outcome(pending)) == [1]
        assert await rig.history(run) == [1, 2]


async def test_runs_of_another_base_model_are_refused_by_name_and_kept(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.do(run, batch(run, 1))
        pending = await rig.submit(run, step(run))
        rig.model = MODEL.model_copy(update={"name": "other", "source": "other"})
        await rig.restart()
        assert "another base model" in (await rig.outcome(pending)).message
        with pytest.raises(Exception, match="belongs to the base model 'tiny'"):
            await rig.submit(run, step(run))
        rig.model = MODEL
        await rig.restart()
        assert await rig.history(run) == [1]
        assert "before it failed: the server was restarted with another" in (await rig.do(run, step(run))).message


async def test_a_request_that_kills_the_worker_fails_alone(tmp_path):
    poison, crashes = 666, 0
    async with Rig(tmp_path) as rig:
        runs = [await rig.new_run(owner) for owner in ("ada", "bob")]
        marks = {runs[0]: [*range(20), poison, 20], runs[1]: list(range(60))}
        requests = [await rig.submit(run, batch(run, mark)) for run in runs for mark in marks[run]]
        while rig.worker.calls:
            commands = [call.command for call in rig.worker.calls]
            if any(isinstance(one, ForwardBackward) and one.batch.tokens[0] == poison for one in commands):
                crashes += 1
                await rig.crash()
            else:
                await rig.work()
            await rig.grant()
        [failure] = [one for request in requests if isinstance(one := await rig.outcome(request), Failure)]
        assert "stopped the worker 2 times while it ran alone" in failure.message
        assert crashes <= 5
        assert await rig.history(runs[0]) == list(range(21))
        assert await rig.history(runs[1]) == list(range(60))
        for _ in range(3):
            await rig.submit(runs[0], step(runs[0]))
        assert len(rig.worker.calls) == 3, "the quarantine is over"


@pytest.mark.parametrize("ending", ["attached", "refused", "deleted", "dormant"])
async def test_after_two_crashes_no_suspect_runs_while_a_run_waits_for_its_slot(tmp_path, ending):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run("ada")
        session = await rig.new_session("bob")
        sampler = await rig.lanes.sampling.create(session, 0, None)
        await rig.ask(sampler, sample())
        await rig.grant()
        await rig.crash()
        await rig.grant()
        await rig.submit(run, batch(run, 1))
        await rig.crash()

        await rig.tenants.attach(f"{session}:sampling", None)
        await idle()
        assert not rig.worker.calls, "a third crash would use up the run's last attempt"
        match ending:
            case "attached":
                await rig.tenants.attach(run, rig.worker)
            case "refused":
                rig.tenants.refuse(run, ServerError("its snapshot is damaged"))
            case "deleted":
                rig.tenants.forget(run)
            case "dormant":
                assert rig.tenants.defer_if_unwanted(rig.tenants.find(run), timeout_s=0)
        assert len(rig.worker.calls) == 1


async def test_a_request_that_was_only_there_for_three_crashes_is_not_failed(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        request = await rig.submit(run, batch(run, 1))
        for _ in range(3):
            await rig.crash()
            await rig.grant()
        assert history(await rig.outcome(request)) == [1]


async def test_a_replay_that_kills_the_worker_every_time_does_not_go_on_for_ever(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.do(run, batch(run, 1))
        await rig.crash()
        request = await rig.submit(run, step(run))
        for _ in range(7):
            await rig.grant()
            await rig.crash()
        assert "could not be rebuilt" in (await rig.outcome(request)).message
