import pytest
from msgspec.structs import replace

from engine.records.errors import UserError
from engine.scheduling.sampling.rollouts import MAX_CALLS, MAX_TOKENS, MAX_VERSIONS_PER_RUN
from engine.store import StoredSampler
from engine.store.rollouts import Rollout
from tests.scheduling.accounts.test_pruning import ended_run, prunable
from tests.scheduling.rig import Rig, sample

pytestmark = pytest.mark.anyio

ROLLOUT = Rollout(
    id="r",
    owner="ada",
    sampling_params={},
    record_stability_info=False,
    keep_reasoning=False,
    metadata={"note": "x" * 1000},
    created_at=0,
    used_at=0,
)
SAMPLER = StoredSampler(id="", session_id="", owner="ada", base_model="tiny", run_id="run")


async def test_a_rollout_takes_calls_and_tokens_up_to_its_limits(tmp_path):
    async with Rig(tmp_path) as rig:
        nearly_full = replace(ROLLOUT, calls=MAX_CALLS - 1, tokens=MAX_TOKENS - 10)
        rig.scheduler.rollouts.check_room(nearly_full, 1, 10)
        for calls, tokens, cause in ((2, 1, "4,096 calls"), (1, 11, "8,388,608 tokens")):
            with pytest.raises(UserError, match=cause):
                rig.scheduler.rollouts.check_room(nearly_full, calls, tokens)


async def test_rollouts_hold_a_limited_number_of_a_runs_versions(tmp_path):
    async with Rig(tmp_path) as rig:
        rollouts = rig.scheduler.rollouts
        for number in range(MAX_VERSIONS_PER_RUN):
            await rollouts.open(replace(ROLLOUT, id=f"r{number}"), replace(SAMPLER, version=f"v{number}"))
        await rollouts.open(ROLLOUT, replace(SAMPLER, version="v0"))
        another = replace(ROLLOUT, id="another"), replace(SAMPLER, version="new")
        with pytest.raises(UserError, match="hold 128 versions"):
            await rollouts.open(*another)
        await rollouts.delete("r1")
        await rollouts.open(*another)


async def test_a_rollout_takes_its_owners_quota_until_it_is_deleted(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.restart(max_disk_gb=1e-6)
        rollouts = rig.scheduler.rollouts
        await rollouts.open(ROLLOUT, SAMPLER)
        with pytest.raises(UserError, match=r"--max-disk-gb.*delete checkpoints or rollouts"):
            rollouts.check_room(ROLLOUT, 1, 1)
        await rollouts.delete(ROLLOUT.id)
        await rollouts.open(ROLLOUT, SAMPLER)


async def open_on(rig, saved):
    sampler = replace(SAMPLER, run_id=saved.run_id, model_path=saved.path, folder=saved.folder)
    await rig.scheduler.rollouts.open(ROLLOUT, sampler)
    return rig.store.samplers.get(ROLLOUT.id)


async def test_pruning_spares_a_checkpoint_for_as_long_as_a_rollout_is_open_on_it(tmp_path):
    async with Rig(tmp_path) as rig:
        held, _ = await ended_run(rig, "held", "idle", owner="ada")
        await open_on(rig, held)
        assert await prunable(rig) == {"idle"}
        await rig.scheduler.rollouts.delete(ROLLOUT.id)
        assert await prunable(rig) == {"held", "idle"}


async def test_unpublishing_ends_the_calls_of_another_users_rollout(tmp_path):
    async with Rig(tmp_path) as rig:
        [saved] = await ended_run(rig, "shared", owner="bob")
        await rig.store.checkpoints.set_public(saved, True)
        sampler = await open_on(rig, saved)
        rig.lanes.sampling.version_to_use(sampler)
        await rig.store.checkpoints.set_public(saved, False)
        with pytest.raises(UserError, match="has unpublished it"):
            await rig.lanes.sampling.run("ada", sampler, sample())
