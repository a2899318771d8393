import anyio
import numpy as np
import pytest

from engine.records.errors import ConflictError, Failure, NotFoundError, OverloadedError, ServerError, UserError
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint
from engine.records.sampling import Completion, Progress
from engine.records.weights import AdapterSpec
from tests.scheduling.rig import SPEC, STEP, Rig, batch, history, noise, sample, step

pytestmark = pytest.mark.anyio


async def test_later_requests_run_after_a_refusal_a_gap_and_a_latecomer(tmp_path):
    async with Rig(tmp_path) as rig:
        run, submit = await rig.new_run(), rig.lanes.training.submit
        assert await rig.outcome(await submit(run, 1, Failure("user", "no"))) == Failure("user", "no")
        assert history(await rig.outcome(await submit(run, 3, batch(run, 3)))) == [3]
        assert "came late" in (await rig.outcome(await submit(run, 2, batch(run, 2)))).message
        assert history(await rig.outcome(await submit(run, 4, batch(run, 4)))) == [3, 4]


async def test_a_result_goes_a_while_after_it_is_fetched_and_its_request_never_runs_again(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(result_retention=0)
        run = await rig.new_run()
        fetched, unfetched = await rig.submit(run, batch(run, 1)), await rig.submit(run, batch(run, 2))
        await rig.outcome(fetched)
        rig.scheduler.futures.tidy()
        await rig.restart()
        with pytest.raises(NotFoundError):
            await rig.future(fetched)
        assert "ran long ago" in (await rig.outcome(await rig.lanes.training.submit(run, 1, batch(run, 1)))).message
        assert history(await rig.outcome(unfetched)) == [1, 2]
        assert await rig.history(run) == [1, 2]


async def test_a_result_is_kept_while_its_client_sleeps(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        request = await rig.submit(run, batch(run, 1))
        await rig.outcome(request)
        client = rig.tenants.find(run).client
        client.silent_since -= 86400
        client.hear()
        rig.scheduler.futures.tidy()
        assert history(await rig.outcome(request)) == [1]


async def test_another_users_future_is_not_found(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run("ada")
        request = await rig.submit(run, step(run))
        assert (await rig.scheduler.futures.wait(request, "ada", 0)).outcome is None
        with pytest.raises(NotFoundError):
            await rig.scheduler.futures.wait(request, "bob", 0)


@pytest.mark.parametrize("limit", [{"max_queued_requests": 2}, {"max_queued_gb": 1e-5}])
async def test_a_user_past_the_queue_limit_is_told_to_retry_and_others_are_not(tmp_path, limit):
    async with Rig(tmp_path) as rig:
        await rig.restart(**limit)
        run, other = await rig.new_run("ada"), await rig.new_run("bob")
        for mark in (1, 2):
            await rig.submit(run, batch(run, mark, tokens=1000))
        with pytest.raises(OverloadedError, match="2 requests"):
            await rig.submit(run, step(run))
        await rig.lanes.training.submit(run, 2, step(run))  # a resend needs no room
        await rig.do(other, step(other))
        await rig.submit(run, step(run))
        assert await rig.history(run) == [1, 2, STEP]


async def test_the_disk_quota_refuses_saves_and_creates_until_something_is_deleted(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(max_disk_gb=1e-4)
        run, other = await rig.new_run("ada"), await rig.new_run("bob")
        rig.worker.slots[run] = [0] * 40_000  # so that one checkpoint fills the quota
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        assert "--max-disk-gb" in (await rig.do(run, SaveCheckpoint("weights", "b"))).message
        assert "--max-disk-gb" in (await rig.new_run("ada")).message
        assert (await rig.do(other, SaveCheckpoint("weights", "b"))).path
        await rig.store.checkpoints.delete(rig.store.checkpoints.get(path))
        assert (await rig.do(run, SaveCheckpoint("weights", "b"))).path


async def test_of_two_queued_saves_under_one_name_the_second_fails_and_leaves_nothing(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        first, second = [await rig.submit(run, SaveCheckpoint("weights", "a")) for _ in range(2)]
        assert f"{(await rig.outcome(first)).path} already exists" in (await rig.outcome(second)).message
        await rig.store.folders.collect()
        assert len(list(rig.store.weights_dir.iterdir())) == 1


async def test_a_sampler_keeps_an_overwritten_checkpoint_but_not_a_deleted_one(tmp_path):
    async with Rig(tmp_path) as rig:
        run, save = await rig.new_run(), SaveCheckpoint("sampler_weights", "a", overwrite=True)
        path = (await rig.do(run, save)).path
        sampler = await rig.lanes.sampling.create(await rig.new_session(), 0, rig.store.checkpoints.get(path))
        await rig.submit(run, batch(run, 1))
        await rig.do(run, save)
        await rig.store.folders.collect()
        assert history(await rig.outcome(await rig.ask(sampler))) == []
        await rig.store.checkpoints.delete(rig.store.checkpoints.get(path))
        assert "was deleted" in (await rig.outcome(await rig.ask(sampler))).message
        assert not list(rig.store.weights_dir.iterdir())


async def test_inflight_samplers_follow_the_newest_inflight_version_and_others_stay(tmp_path):
    async with Rig(tmp_path) as rig:
        run, samplers = await rig.new_run(), []
        for mark, inflight in enumerate([False, True, True, False]):
            await rig.submit(run, batch(run, mark))
            samplers.append((await rig.do(run, PublishSampler(mark, inflight))).sampler_id)
        assert [len(history(await rig.outcome(await rig.ask(sampler)))) for sampler in samplers] == [1, 3, 3, 4]


@pytest.mark.parametrize(
    ("spec", "optimizer", "cause"),
    [
        (AdapterSpec(8, 0), False, "has rank 4, but this run has rank 8"),
        (AdapterSpec(4, 0, train_mlp=False), False, "train_mlp"),
        (SPEC, True, "no optimizer state"),
    ],
)
async def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path, spec, optimizer, cause):
    async with Rig(tmp_path) as rig:
        path = (await rig.do(await rig.new_run(), SaveCheckpoint("sampler_weights", "a"))).path
        assert cause in (await rig.new_run(spec=spec, source=LoadCheckpoint(path, optimizer))).message
        assert rig.store.runs.page().total == 1


async def test_a_run_created_from_a_damaged_checkpoint_fails_and_gives_up_its_slot(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        next(rig.store.weights_dir.glob("*/weights.json")).unlink()
        assert "damaged" in (await rig.new_run(source=LoadCheckpoint(path, False))).message
        assert list(rig.worker.slots) == [tenant.id for tenant in rig.tenants] == [run]


async def test_a_backlog_asks_for_a_slot_once_and_again_after_a_refusal(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.drain()
        backlog = [await rig.submit(run, step(run)) for _ in range(3)]
        assert rig.tenants.lifecycle_requests.statistics().current_buffer_used == 1
        assert rig.tenants.lifecycle_requests.receive_nowait() == ("attach", run)
        rig.tenants.refuse(run, ConflictError("the runtime is taken"))
        assert [await rig.outcome(request) for request in backlog] == [Failure("user", "the runtime is taken")] * 3
        assert await rig.history(run) == []


async def test_a_full_database_fails_new_requests_and_loses_no_accepted_one(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        accepted = await rig.submit(run, batch(run, 1))
        rig.worker.slots[run] = noise(5000)  # so that its result needs new pages
        rig.store.database.value("PRAGMA max_page_count = 1")
        refused = await rig.do(run, batch(run, 2, tokens=5000))
        assert refused == Failure("server", "the server could not write to its data folder: database or disk is full")
        assert history(await rig.outcome(accepted)) == [*noise(5000), 1]
        rig.store.database.value("PRAGMA max_page_count = 1000000")
        rig.scheduler.futures.tidy()
        await rig.restart()
        assert len(history(await rig.outcome(accepted))) == 5001
        assert await rig.history(run) == [1]


async def test_a_cancelled_sample_is_stopped_at_the_worker_and_not_run_after_a_restart(tmp_path):
    async with Rig(tmp_path) as rig:
        request = await rig.ask(await rig.lanes.sampling.create(await rig.new_session("ada"), 0, None))
        await rig.grant()
        rig.scheduler.futures.cancel(request, "bob")
        assert not rig.worker.calls[0].cancelled
        rig.scheduler.futures.cancel(request, "ada")
        assert rig.worker.calls[0].cancelled
        await rig.restart()
        assert "cancelled" in (await rig.outcome(request)).message


async def test_a_direct_sample_is_freed_when_its_caller_leaves(tmp_path):
    async with Rig(tmp_path) as rig:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rig.lanes.sampling.run, "ada", None, sample())
            await rig.grant()
            tasks.cancel_scope.cancel()
        assert rig.worker.calls[0].cancelled
        assert len(rig.scheduler.futures) == 0


@pytest.mark.parametrize("redrawn", [[1, 2, 3], [1, 9, 3]], ids=["the same tokens", "other tokens"])
async def test_a_stream_goes_on_after_a_crash_if_the_same_tokens_are_drawn_again(tmp_path, redrawn):
    seen, errors = [], []

    def progress(tokens):
        return Progress(0, Completion(np.array(tokens, np.int32), -np.array(tokens, np.float32), None))

    async def stream():
        try:
            await rig.lanes.sampling.run("ada", None, sample(), seen.append)
        except ServerError as error:
            errors.append(str(error))

    async with Rig(tmp_path) as rig, anyio.create_task_group() as tasks:
        tasks.start_soon(stream)
        await rig.grant()
        rig.worker.calls[0].on_progress(progress([1, 2]))
        await rig.crash()
        await rig.grant()
        rig.worker.calls[0].on_progress(progress(redrawn[:1]))
        rig.worker.calls[0].on_progress(progress(redrawn[1:]))
        rig.worker.answer(rig.worker.calls[0])
    streamed = [(each.gained.tokens.tolist(), each.gained.logprobs.tolist()) for each in seen]
    if redrawn == [1, 2, 3]:
        assert (streamed, errors) == ([([1, 2], [-1, -2]), ([3], [-3])], [])
    else:
        assert streamed == [([1, 2], [-1, -2])] and "middle of this stream" in errors[0]


async def test_a_silent_client_is_expired_and_can_return(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        await rig.submit(run, batch(run, 1))
        await rig.settle()
        assert [rig.tenants.silent(timeout_s) for timeout_s in (60, 0)] == [[], [run]]
        await rig.working(rig.tenants.detach, run, save=True)
        assert not rig.worker.slots
        assert await rig.scheduler.finish_abandoned(0, 60) == []
        assert await rig.history(run) == [1]
        assert rig.tenants.silent(0) == [run]


async def test_after_a_long_outage_a_client_still_has_the_session_timeout_to_return(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        rig.store.sessions.mark_heard(rig.store.runs.get(run).session_id, 0)
        await rig.restart()
        assert await rig.scheduler.finish_abandoned(60, 60) == []
        assert await rig.scheduler.finish_abandoned(0, 60) == [("tiny", run)]


async def test_an_abandoned_session_leaves_only_its_checkpoints(tmp_path):
    async with Rig(tmp_path) as rig:
        run, bare = await rig.new_run(), await rig.new_run()
        await rig.do(run, PublishSampler(0))
        await rig.snapshot(run)
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        await rig.submit(run, batch(run, 1))
        for _, tenant in await rig.scheduler.finish_abandoned(0, 0):
            await rig.delete(tenant)
        await rig.store.folders.collect()
        assert not rig.worker.slots and not rig.store.journal.sessions() and not list(rig.store.versions_dir.iterdir())
        assert [folder.name for folder in rig.store.weights_dir.iterdir()] == [rig.store.checkpoints.get(path).folder]
        assert rig.store.runs.find(bare) is None
        with pytest.raises(UserError, match="is closed"):
            await rig.submit(run, step(run))


async def test_every_command_names_its_user(tmp_path):
    async with Rig(tmp_path) as rig:
        for owner in ("ada", "bob"):
            run = await rig.new_run(owner)
            await rig.submit(run, batch(run, 1))
            await rig.submit(run, step(run))
            await rig.do(run, LoadCheckpoint((await rig.do(run, SaveCheckpoint("weights", "a"))).path, True))
            await rig.outcome(await rig.ask((await rig.do(run, PublishSampler(0))).sampler_id))
            await rig.snapshot(run)
            for _, tenant in await rig.scheduler.finish_session(rig.store.runs.get(run).session_id, "success"):
                await rig.delete(tenant)
            kinds = {type(command).__name__ for command, _ in rig.worker.sent}
            assert kinds == {"Attach", "ForwardBackward", "OptimStep", "Save", "Load", "Publish", "Sample", "Detach"}
            assert {user for _, user in rig.worker.sent} == {owner}
            rig.worker.sent.clear()
