"""Samples that arrive or end together share a transaction, and each keeps the promises of one alone."""

import asyncio

import pytest

from engine.records.errors import Failure, OverloadedError
from engine.records.requests import SaveCheckpoint
from engine.records.sampling import Samples
from tests.scheduling.rig import Rig, idle, sample

pytestmark = pytest.mark.anyio


async def new_sampler(rig, owner="ada", checkpoint=None):
    return rig.store.samplers.get(await rig.lanes.sampling.create(await rig.new_session(owner), 0, checkpoint))


def together(rig, *requests):
    submits = (rig.lanes.sampling.submit(sampler, seq, sample(seq)) for sampler, seq in requests)
    return asyncio.gather(*submits, return_exceptions=True)


async def test_arrivals_share_one_commit_and_a_resend_among_them_runs_once(tmp_path):
    async with Rig(tmp_path) as rig:
        sampler = await new_sampler(rig)
        before = rig.store.database._commits
        ids = await together(rig, (sampler, 1), (sampler, 2), (sampler, 1))
        assert rig.store.database._commits == before + 1
        assert ids == [f"{sampler.id}:{seq}" for seq in (1, 2, 1)]
        assert [entry.request_id for entry in rig.store.journal.entries()] == ids[:2]


async def test_the_queue_limit_counts_a_users_own_arrivals(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(max_queued_requests=2)
        ada, bob = await new_sampler(rig), await new_sampler(rig, "bob")
        answers = await together(rig, (ada, 1), (ada, 2), (ada, 3), (bob, 1))
        assert [type(answer) for answer in answers] == [str, str, OverloadedError, str]


async def test_the_others_are_accepted_when_the_first_caller_leaves(tmp_path):
    async with Rig(tmp_path) as rig:
        sampler = await new_sampler(rig)
        first, second = (asyncio.create_task(rig.lanes.sampling.submit(sampler, seq, sample())) for seq in (1, 2))
        await asyncio.sleep(0)
        first.cancel()
        assert isinstance(await rig.outcome(await second), Samples)


async def test_a_checkpoint_that_goes_as_its_sample_arrives_fails_only_that_sample(tmp_path):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        checkpoint = rig.store.checkpoints.get((await rig.do(run, SaveCheckpoint("sampler_weights", "a"))).path)
        doomed, other = await new_sampler(rig, checkpoint=checkpoint), await new_sampler(rig)
        answers = together(rig, (doomed, 1), (other, 1))
        await asyncio.sleep(0)
        await rig.store.checkpoints.delete(checkpoint)
        failed, answered = [await rig.outcome(request) for request in await answers]
        assert failed == Failure(
            "user", f"{checkpoint.path} was deleted or has expired, or its owner has unpublished it"
        )
        assert isinstance(answered, Samples)


async def test_an_ended_sample_is_in_the_journal_until_it_is_stored_and_stored_before_it_is_given(tmp_path):
    async with Rig(tmp_path) as rig:
        sampler = await new_sampler(rig)
        ids = await together(rig, (sampler, 1), (sampler, 2))
        await rig.grant()
        while rig.worker.calls:
            rig.worker.answer(rig.worker.calls.popleft())
        await idle()
        journaled = [entry.request_id for entry in rig.store.journal.entries()]
        assert all((key in journaled) != bool(rig.store.journal.future(key).outcome) for key in ids)

        await rig.future(ids[0])
        assert all(isinstance(rig.store.journal.future(key).decoded(), Samples) for key in ids)
        assert rig.store.journal.entries() == []
