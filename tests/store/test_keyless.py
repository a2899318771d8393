import numpy as np
import pytest

from engine.api.common.keys import Keys
from engine.records.requests import SaveCheckpoint
from engine.records.sampling import Candidates, SamplingRecord
from engine.store import Store
from engine.store.sessions import direct_session
from tests.scheduling.rig import Rig, batch, history

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("users", "heir"),
    [
        ({"ann": "", "old": "admin = true\nrevoked = true", "root": "admin = true", "eve": "admin = true"}, "root"),
        ({"root": "admin = true", "local": ""}, None),
        ({"ann": ""}, None),
    ],
)
def test_the_heir_is_the_first_admin_unless_a_user_has_the_keyless_name(tmp_path, users, heir):
    file = tmp_path / "keys.toml"
    file.write_text("".join(f'[users.{name}]\nkey = "tml-{name}"\n{more}\n' for name, more in users.items()))
    assert (Keys(file).heir, Keys(None).heir) == (heir, None)


async def test_the_heir_gets_checkpoints_and_live_runs_and_nobody_elses(tmp_path):
    async with Rig(tmp_path) as rig:
        run, others = await rig.new_run("local"), await rig.new_run("ann")
        await rig.do(run, batch(run, 7))
        path = (await rig.do(run, SaveCheckpoint("weights", "a"))).path
        await rig.snapshot(run)
        before = rig.store.holdings.of("local")
    with Store.open(tmp_path, heir="root") as store:
        assert (store.checkpoints.get(path).owner, store.runs.get(others).owner) == ("root", "ann")
        assert (store.holdings.of("root"), store.holdings.of("local").total_bytes) == (before, 0)
    async with rig:
        request = await rig.submit(run, batch(run, 0, forward_only=True))
        await rig.settle()
        assert history((await rig.scheduler.futures.wait(request, "root", 0)).outcome) == [7]


def test_the_heir_can_train_on_what_a_keyless_rollout_recorded(tmp_path):
    top = Candidates(np.array([[5]], np.int32), np.zeros((1, 1), np.float32))
    with Store.open(tmp_path) as store:
        for owner in ("local", "ann"):
            record = SamplingRecord(np.array([5], np.int32), top)
            store.journal.sampling_records.add(direct_session(owner), owner, [record])
    with Store.open(tmp_path, heir="root") as store:
        session = store.sessions.add("root", [], None, None, None)
        assert list(store.journal.sampling_records.use(session.id, ["local:0", "ann:0"])) == ["local:0"]
        assert store.holdings.of("local").total_bytes == 0
