"""Other users can use a checkpoint for exactly as long as it is published."""

import anyio
import pytest

from engine.records.errors import CANCELLED, OverloadedError, UserError
from engine.records.requests import SaveCheckpoint
from engine.records.sampling import Sample
from engine.records.weights import AdapterSpec
from tests.scheduling.rig import SPEC, Rig, batch, history, sample

pytestmark = pytest.mark.anyio

WITHDRAWN = "was deleted or has expired, or its owner has unpublished it"


async def published(rig, spec=SPEC):
    run = await rig.new_run("ada", spec)
    await rig.do(run, batch(run, 7))
    path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
    await rig.store.checkpoints.set_public(rig.store.checkpoints.get(path), True)
    return rig.store.checkpoints.get(path)


@pytest.mark.parametrize("how", ["unpublish", "delete", "expire"])
async def test_withdrawing_ends_other_users_samplers_and_their_pending_samples(tmp_path, how):
    async with Rig(tmp_path) as rig, anyio.create_task_group() as tasks:
        saved, checkpoints = await published(rig), rig.store.checkpoints
        own, others = [
            await rig.lanes.sampling.create(await rig.new_session(user), 0, saved) for user in ("ada", "bob")
        ]
        assert history(await rig.outcome(await rig.ask(others))) == [7]

        async def ask_without_a_session():
            with pytest.raises(UserError, match=WITHDRAWN):
                await rig.lanes.sampling.run("bob", saved, sample())

        own_pending, others_pending = await rig.ask(own), await rig.ask(others)
        tasks.start_soon(ask_without_a_session)
        await rig.grant()
        if how == "unpublish":
            await checkpoints.set_public(saved, False)
        else:
            await (checkpoints.delete(saved) if how == "delete" else checkpoints.set_ttl(saved, -1))
        rig.scheduler.end_unshared()

        assert history(await rig.outcome(own_pending)) == [7]
        for request in (others_pending, await rig.ask(others)):
            assert WITHDRAWN in (await rig.outcome(request)).message
        await ask_without_a_session()
        if how == "unpublish":
            assert history(await rig.outcome(await rig.ask(own))) == [7]


async def test_an_overwritten_checkpoint_stays_published(tmp_path):
    async with Rig(tmp_path) as rig:
        saved = await published(rig)
        await rig.do(saved.run_id, SaveCheckpoint("weights", "a", overwrite=True))
        newer = rig.store.checkpoints.get(saved.path)
        assert newer.public and newer.folder != saved.folder
        await rig.store.folders.collect()
        assert [folder.name for folder in rig.store.weights_dir.iterdir()] == [newer.folder]


@pytest.mark.parametrize("kind", ["weights", "sampler_weights", "external_weights"])
async def test_a_taken_name_advises_overwriting_only_where_the_sdk_can(tmp_path, kind):
    async with Rig(tmp_path) as rig:
        run = await rig.new_run()
        _, refusal = [await rig.do(run, SaveCheckpoint(kind, "a")) for _ in range(2)]
        assert "already exists" in refusal.message and ("overwrite" in refusal.message) == (kind == "weights")


async def test_a_sample_of_another_users_live_full_fine_tune_is_its_senders(tmp_path):
    async with Rig(tmp_path) as rig:
        saved = await published(rig, AdapterSpec(rank=0, seed=0))
        await rig.restart(max_queued_requests=2)
        sampler = await rig.lanes.sampling.create(await rig.new_session("bob"), 0, saved)
        answered, cancelled = await rig.ask(sampler), await rig.ask(sampler)
        with pytest.raises(OverloadedError):
            await rig.ask(sampler)
        await rig.submit(saved.run_id, batch(saved.run_id, 8))
        rig.scheduler.futures.cancel(answered, "ada")
        rig.scheduler.futures.cancel(cancelled, "bob")

        assert history(await rig.outcome(answered)) == [7]
        assert (await rig.outcome(cancelled)).message == CANCELLED
        # The worker keeps cached prefixes apart by this name.
        assert [user for command, user in rig.worker.sent if isinstance(command, Sample)] == ["bob"]
        rig.store.usage.write()
        assert rig.store.database.column("SELECT owner FROM usage WHERE sampled_tokens") == ["bob"]
