"""How long sampling records last, and whom they cost."""

import time

import numpy as np
import pytest
from msgspec.structs import replace

from engine.records.errors import OverloadedError, ServerError
from engine.records.sampling import (
    RECORDED_TOP,
    Candidates,
    Completion,
    Sample,
    Samples,
    SamplingParams,
    SamplingRecord,
)
from engine.store import Store, sampling_records
from engine.store.backup import back_up
from engine.store.sessions import direct_session
from tests.scheduling.rig import Rig, Worker, sample

pytestmark = pytest.mark.anyio

RECORDED = replace(sample(), params=SamplingParams(max_tokens=400, seed=0), is_recorded=True)  # 27 kB
HOUR_S = 3600


@pytest.fixture(autouse=True)
def worker_with_tops(monkeypatch):
    def answer(_, command):
        assert isinstance(command, Sample)
        tokens = np.zeros((command.params.max_tokens, command.top_logprobs), np.int32)
        top = Candidates(tokens, tokens.astype(np.float32))
        return Samples((Completion(top.tokens[:, 0], top.logprobs[:, 0], "length", top),))

    monkeypatch.setattr(Worker, "run", answer)


@pytest.fixture
def later(monkeypatch):
    return lambda seconds, now=time.time: monkeypatch.setattr(time, "time", lambda: now() + seconds)


async def record(rig, session):
    """Returns the sequence's id."""
    request = await rig.ask(await rig.lanes.sampling.create(session, 0, None), RECORDED)
    assert (await rig.outcome(request)).completions[0].top is None
    return f"{request}:0"


def kept(store):
    return set(store.database.column("SELECT sequence_id FROM sampling_records"))


async def test_a_record_outlives_its_result_a_restart_and_a_backup_until_a_day_after_its_use(tmp_path, later):
    async with Rig(tmp_path / "data") as rig:
        await rig.restart(result_retention=0)
        session = await rig.new_session()
        used, unused = await record(rig, session), await record(rig, session)
        rig.scheduler.futures.tidy()
        assert rig.scheduler.futures.find(used.rpartition(":")[0]) is None
        await rig.restart()
        (tmp_path / "copy").mkdir()
        back_up(tmp_path / "data", tmp_path / "copy")
        with Store.open(tmp_path / "copy", flush=False) as copy:
            assert kept(copy) == {used, unused}
        records = rig.store.journal.sampling_records
        later(23 * HOUR_S)
        assert records.use(session, [used])[used].top.tokens.shape == (400, RECORDED_TOP)
        for hours, left in ((23, {used, unused}), (25, {used}), (48, set())):
            later(hours * HOUR_S)
            records.delete_expired()
            assert kept(rig.store) == left


async def test_records_fill_their_owners_quota_which_then_sheds_those_unused_for_an_hour(tmp_path, later):
    async with Rig(tmp_path) as rig:
        await rig.restart(max_disk_gb=90_000 / 1e9, result_retention=0)
        session, ids = await rig.new_session("ada"), []
        for _ in range(3):
            ids.append(await record(rig, session))
            rig.scheduler.futures.tidy()
        assert 81_000 < rig.store.holdings.of("ada").total_bytes < 84_000
        rig.scheduler.disk_quota.shed_records()
        with pytest.raises(OverloadedError, match="Sampling records stay for an hour"):
            await record(rig, session)
        bobs = await record(rig, await rig.new_session("bob"))
        later(2 * HOUR_S)
        rig.store.journal.sampling_records.use(session, ids[:1])
        rig.scheduler.disk_quota.shed_records()
        assert kept(rig.store) == {ids[0], bobs}
        await record(rig, session)


async def test_a_finished_sessions_records_go_a_batch_at_a_time_also_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling_records, "_BATCH_BYTES", 1)
    async with Rig(tmp_path) as rig:
        session, other = await rig.new_session(), await rig.new_session("bob")
        *_, bobs = [await record(rig, each) for each in (session, session, session, other)]
        await rig.scheduler.finish_session(session, "success")
        await rig.store.sessions.prune(time.time() + 1)
        assert len(kept(rig.store)) == 3
        await rig.restart()
        for _ in range(2):
            rig.store.journal.sampling_records.delete_expired()
        assert kept(rig.store) == {bobs}
        assert rig.store.holdings.of_session("ada", session) == 0


async def test_records_that_a_full_disk_refused_are_stored_before_they_are_used(tmp_path, monkeypatch):
    def full(*_):
        raise ServerError("the disk is full")

    async with Rig(tmp_path) as rig:
        session = await rig.new_session()
        with monkeypatch.context() as patch:
            patch.setattr(rig.store.journal.sampling_records, "add", full)
            sequence = await record(rig, session)
            with pytest.raises(ServerError, match="the disk is full"):
                rig.scheduler.futures.write_refused_records(session)
        rig.scheduler.futures.write_refused_records(session)
        assert kept(rig.store) == {sequence}


async def test_a_rollouts_records_outlast_their_owners_silence_on_the_chat_routes(tmp_path):
    async with Rig(tmp_path) as rig:
        direct, records = direct_session("ada"), rig.store.journal.sampling_records
        tokens = np.zeros((1, RECORDED_TOP), np.int32)
        records.add(direct, "call", [SamplingRecord(tokens[:, 0], Candidates(tokens, tokens.astype(np.float32)))])
        rig.scheduler.presence.add(direct, "ada", heard_at=0)
        await rig.scheduler.finish_abandoned(timeout_s=0, retention_s=0)
        assert direct not in rig.scheduler.presence.clients
        assert records.use(await rig.new_session("ada"), ["call:0"]).keys() == {"call:0"}
