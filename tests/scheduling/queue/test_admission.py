import sys
from collections import Counter

import anyio
import pytest
from msgspec.structs import replace

from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint
from engine.records.sampling import SamplingParams
from engine.records.weights import AdapterSpec
from engine.scheduling.accounts.allowances import Allowance
from tests.scheduling.rig import Rig, batch, history, sample, step

pytestmark = pytest.mark.anyio


async def test_users_share_by_tokens_however_many_runs_and_requests_they_have(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(admission_tokens=200)
        greedy = [await rig.new_run("greedy") for _ in range(10)]
        modest = await rig.new_run("modest")
        for run in greedy * 10:
            await rig.submit(run, batch(run, 1, tokens=40))
        for _ in range(300):
            await rig.submit(modest, batch(modest, 1, tokens=10))
        for _ in range(10):  # what was at the worker before the second user came
            await rig.work()
        tokens = Counter()
        while tokens.total() < 4000:
            command = await rig.work()
            tokens[command.tenant] += len(command.batch.tokens)
        assert 0.45 < tokens[modest] / tokens.total() < 0.55
        assert min(tokens[run] for run in greedy) >= max(tokens[run] for run in greedy) - 40


@pytest.mark.parametrize("owner", ["ada", "bob"])
async def test_a_small_request_does_not_wait_for_another_tenants_backlog(tmp_path, owner):
    async with Rig(tmp_path) as rig:
        await rig.restart(admission_tokens=100)
        busy, small = await rig.new_run("ada"), await rig.new_run(owner)
        for _ in range(50):
            await rig.submit(busy, batch(busy, 1, tokens=500))
        await rig.submit(small, batch(small, 1))
        await rig.submit(small, step(small))
        assert [call.command.tenant for call in rig.worker.calls] == [busy, small, small]


async def test_queued_steps_are_at_the_worker_before_the_last_has_finished(tmp_path):
    async with Rig(tmp_path) as rig:
        runs = [await rig.new_run() for _ in range(8)]
        for run in runs * 3:
            await rig.submit(run, batch(run, 1, tokens=4096))
            await rig.submit(run, step(run))
        assert len(rig.worker.calls) == 48


async def test_a_waiting_request_says_why(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(admission_tokens=1)
        run, other = await rig.new_run("ada"), await rig.new_run("bob")
        first, second, third = [await rig.submit(run, batch(run, 1)) for _ in range(3)]
        assert (await rig.future(first)).waiting == ("active", None)
        assert (await rig.future(second)).waiting == (
            "paused_capacity",
            "the device is busy with your earlier requests",
        )
        await rig.submit(other, batch(other, 1))
        assert (await rig.future(second)).waiting.state == "paused_rate_limit"
        assert [(one.pending, one.running, one.place) for one in rig.lanes.status()] == [(3, 1, 1), (1, 1, None)]
        await rig.work()
        await rig.crash()
        assert (await rig.future(third)).waiting == ("paused_capacity", "the model is being loaded")
        await rig.grant()
        assert "being rebuilt: 1 requests" in (await rig.future(third)).waiting.reason
        await rig.settle()
        assert [one.losses for one in rig.lanes.status()] == [(1, 1, 1), (1,)]


async def test_a_sample_with_a_stale_epoch_is_sent_again(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.scheduling.sampling.lane._STALE_DELAY_S", 0)
    async with Rig(tmp_path) as rig:
        request = await rig.ask(await rig.lanes.sampling.create(await rig.new_session(), 0, None))
        rig.worker.epoch += 1
        assert (await rig.work()).epoch == rig.epoch
        rig.tenants.route_samples(rig.worker.epoch, rig.worker)
        await anyio.wait_all_tasks_blocked()
        assert history(await rig.outcome(request)) == []


async def test_no_sample_is_sent_while_no_url_is_published(tmp_path):
    async with Rig(tmp_path) as rig:
        sampler = await rig.lanes.sampling.create(await rig.new_session(), 0, None)
        await rig.grant()
        rig.tenants.stop_samples()
        request = await rig.ask(sampler)
        assert not rig.worker.calls
        rig.start_worker()
        assert history(await rig.outcome(request)) == []


async def test_a_full_fine_tunes_samples_belong_to_it(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run(spec=AdapterSpec(rank=0, seed=0))
        await rig.ask((await rig.do(run, PublishSampler(0))).sampler_id)
        assert (await rig.work()).tenant == run
        assert [tenant.kind for tenant in rig.tenants] == ["full"]


async def test_work_per_request_does_not_grow_with_tenants_or_backlog(tmp_path):
    async def lines_per_request(tenants):
        lines = 0

        def count(frame, event, _):
            nonlocal lines
            lines += 1
            return count if "/engine/" in frame.f_code.co_filename else None

        async with Rig(tmp_path / str(tenants)) as rig:
            await rig.restart(admission_tokens=3)
            runs = [await rig.new_run(f"user{number % (tenants // 2)}") for number in range(tenants)]
            tracer = sys.gettrace()
            sys.settrace(count)
            try:
                for run in runs * 5:
                    await rig.submit(run, batch(run, 1))
                await rig.settle()
            finally:
                sys.settrace(tracer)
        return lines / (5 * tenants)

    assert await lines_per_request(100) < 1.1 * await lines_per_request(10)


async def test_users_share_by_weight(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(admission_tokens=200)
        rig.scheduler.allowances.of = lambda user: Allowance(weight=3 if user == "heavy" else 1)
        runs = {user: await rig.new_run(user) for user in ("light", "heavy")}
        for run in runs.values():
            for _ in range(150):
                await rig.submit(run, batch(run, 1, tokens=10))
        commands = [await rig.work() for _ in range(180)][60:]
        assert Counter((command.tenant, command.user_weight) for command in commands) == {
            (runs["light"], 1): pytest.approx(30, abs=3),
            (runs["heavy"], 3): pytest.approx(90, abs=3),
        }


async def test_one_request_that_fills_the_window_leaves_others_their_share(tmp_path):
    async with Rig(tmp_path) as rig:
        greedy, other = [await rig.lanes.sampling.create(await rig.new_session(user), 0, None) for user in "ab"]
        await rig.grant()
        for _ in range(2):
            await rig.ask(greedy, replace(sample(), num_samples=1024, params=SamplingParams(512, 0)))
        for _ in range(100):
            await rig.ask(other)
        assert Counter(user for _, user in rig.worker.sent) == {"a": 1, "b": 100}


async def test_only_a_few_of_a_runs_saves_are_at_the_worker_at_once(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        saves = [await rig.submit(run, SaveCheckpoint("weights", f"save-{number}")) for number in range(10)]
        assert len(rig.worker.calls) == 4
        assert (await rig.outcome(saves[-1])).path.endswith("save-9")


async def test_full_fine_tuning_can_be_withheld_also_from_a_checkpoint(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.scheduler.allowances.of = lambda user: Allowance(full_fine_tuning=user == "ada")
        full = AdapterSpec(rank=0, seed=0)
        path = (await rig.do(await rig.new_run("ada", full), SaveCheckpoint("weights", "all"))).path
        for source in (None, LoadCheckpoint(path, optimizer=False)):
            assert "the keys file withholds it from bob" in (await rig.new_run("bob", full, source)).message
        assert await rig.history(await rig.new_run("bob")) == []
