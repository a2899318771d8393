import pytest
from msgspec.structs import replace

from engine.records.errors import UserError
from engine.scheduling.sampling.rollouts import MAX_CALLS, MAX_TOKENS, MAX_VERSIONS_PER_RUN
from engine.store import StoredSampler
from engine.store.rollouts import Rollout
from tests.scheduling.rig import Rig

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
        with pytest.raises(UserError, match="--max-disk-gb"):
            rollouts.check_room(ROLLOUT, 1, 1)
        await rollouts.delete(ROLLOUT.id)
        await rollouts.open(ROLLOUT, SAMPLER)
