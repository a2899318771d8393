from types import SimpleNamespace

import anyio
import httpx
import pytest

from engine.api.app import create_app
from engine.api.common.keys import Keys
from engine.api.common.services import Services
from engine.api.common.settings import ApiSettings
from engine.records.requests import SaveCheckpoint
from engine.records.weights import Stored
from engine.scheduling.accounts.pruning import Pruning
from engine.store import Run
from engine.store.usage import DAY_S
from tests.scheduling.rig import SPEC, Rig, history, sample

pytestmark = pytest.mark.anyio

EVERYTHING = {"checkpoints": "all", "older_than_days": 0}


def pruning(rig, checkpoints="all", days=1):
    presence = rig.scheduler.presence
    return Pruning(
        store=rig.store, presence=presence, age_s=days * DAY_S, session_timeout_s=300, checkpoints=checkpoints
    )


async def ended_run(rig, *names, expiring=(), owner="local"):
    """Returns the checkpoints of a run that finished two days ago."""
    run = await rig.new_run(owner)
    saves = [SaveCheckpoint("weights", name, ttl_s=DAY_S if name in expiring else None) for name in names]
    paths = [(await rig.do(run, save)).path for save in saves]
    await rig.scheduler.finish_session(rig.tenants.find(run).client.session_id, "success")
    rig.store.database.write("UPDATE runs SET last_request_at = last_request_at - ? WHERE id = ?", 2 * DAY_S, run)
    return list(map(rig.store.checkpoints.get, paths))


async def prunable(rig, *criteria, **more):
    return {one.name for leftover in await pruning(rig, *criteria, **more).find() for one in leftover.checkpoints}


def http(rig):
    services = Services(
        settings=ApiSettings(),
        session_timeout_s=300,
        store=rig.store,
        scheduler=rig.scheduler,
        models=SimpleNamespace(),
    )
    transport = httpx.ASGITransport(create_app(services, Keys(None)))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost/api/v1", headers={"X-API-Key": "tml-a"})


def confirmation(plan, **more):
    return EVERYTHING | {"ids": [item["id"] for item in plan.json()["items"]]} | more


def names(rig):
    return {one.name for one in rig.store.checkpoints.page().items}


async def test_pruning_finds_only_what_has_ended_and_spares_what_is_shared_or_in_use(tmp_path):
    async with Rig(tmp_path) as rig:
        store, runs = rig.store, {name: await rig.new_run(name) for name in ("live", "silent", "finished")}
        clients = {name: rig.tenants.find(run).client for name, run in runs.items()}
        for run in runs.values():
            for name in ("early", "published", "sampled", "last"):
                saved = store.checkpoints.get((await rig.do(run, SaveCheckpoint("weights", name))).path)
                await store.checkpoints.set_public(saved, name == "published")
                if name == "sampled":
                    await rig.lanes.sampling.create(clients["live"].session_id, rig.number("samplers"), saved)
        imported = Run(id="import", session_id=None, owner="ada", base_model="tiny", spec=SPEC)
        await store.checkpoints.adopt(imported, [SaveCheckpoint("weights", "a")], store.folders.get(saved.folder))
        await rig.scheduler.finish_session(clients["finished"].session_id, "success")
        clients["silent"].silent_since -= 2 * DAY_S
        clients["silent"].heard_at -= 2 * DAY_S
        store.database.write("UPDATE runs SET last_request_at = last_request_at - ?", 2 * DAY_S)

        async def found(checkpoints, days=1):
            leftovers = await pruning(rig, checkpoints, days).find()
            return sorted((one.owner, *(saved.name for saved in one.checkpoints)) for one in leftovers)

        assert await found("none") == await found("none", days=0) == [("silent",)]
        assert await found("intermediate") == [("finished", "early"), ("silent",), ("silent", "early")]
        assert await found("all") == [("finished", "last", "early"), ("silent",), ("silent", "last", "early")]
        assert await found("all", days=3) == []
        clients["silent"].hear()
        assert await found("all") == [("finished", "last", "early")]


async def test_a_checkpoint_that_is_served_without_a_session_is_in_use(tmp_path):
    async with Rig(tmp_path) as rig:
        served, _ = await ended_run(rig, "served", "idle")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rig.lanes.sampling.run, "local", served, sample())
            await rig.grant()
            assert await prunable(rig, days=0) == {"idle"}
            await rig.settle()
        assert await prunable(rig, days=0) == {"idle"}
        await rig.restart()
        assert await prunable(rig, days=1) == {"idle"}
        rig.store.database.write("UPDATE checkpoints SET used_at = used_at - ?", 2 * DAY_S)
        assert await prunable(rig, days=1) == {"idle", "served"}


async def test_a_request_without_a_session_keeps_its_weights_until_it_ends(tmp_path):
    async with Rig(tmp_path) as rig, anyio.create_task_group() as tasks:
        [saved], ended = await ended_run(rig, "a"), anyio.Event()

        async def ask():
            assert history(await rig.lanes.sampling.run("local", saved, sample())) == []
            ended.set()

        tasks.start_soon(ask)
        await rig.grant()
        await rig.store.checkpoints.delete(saved)
        await rig.settle()
        await ended.wait()
        await rig.store.folders.collect()
        assert not list(rig.store.weights_dir.iterdir())


@pytest.mark.parametrize(
    ("expiring", "gone"), [((), {"early", "best"}), (("rolling",), {"early"}), (("best", "rolling"), {"best"})]
)
async def test_intermediate_leaves_a_checkpoint_that_does_not_expire(tmp_path, expiring, gone):
    async with Rig(tmp_path) as rig:
        await ended_run(rig, "early", "best", "rolling", expiring=expiring)
        assert await prunable(rig, "intermediate") == gone


@pytest.mark.parametrize("names_its_preview", [True, False])
async def test_only_what_was_shown_and_still_qualifies_goes(tmp_path, names_its_preview):
    async with Rig(tmp_path) as rig, http(rig) as client:
        hidden, shown, _ = await ended_run(rig, "was published", "is published", "old")
        await rig.store.checkpoints.set_public(hidden, True)
        plan = await client.get("/prune", params=EVERYTHING)
        await rig.store.checkpoints.set_public(hidden, False)
        await rig.store.checkpoints.set_public(shown, True)
        removal = confirmation(plan)
        if names_its_preview:
            await client.get("/prune", params=EVERYTHING)  # in another tab, say
            removal["preview"] = plan.json()["preview"]
        assert "no such preview" in (await client.post("/prune", json=confirmation(plan, preview="unknown"))).text
        [removed] = (await client.post("/prune", json=removal)).json()["items"]
        assert (removed["checkpoints"], names(rig)) == (1, {"was published", "is published"})


async def test_no_turn_of_the_event_loop_does_more_work_in_a_larger_store(tmp_path):
    """Work is counted in steps of SQLite's virtual machine, which do not depend on the clock."""

    async def longest_turn(root, count):
        async with Rig(root) as rig, http(rig) as client:
            store, session, steps = rig.store, await rig.new_session("local"), [0]
            await rig.scheduler.finish_session(session, "success")
            with store.database.transaction():
                for number in range(count // 10):
                    run = Run(id=str(number), session_id=session, owner="local", base_model="tiny", spec=SPEC)
                    store.runs.add(run)
                    store.runs.close(run.id)
                    for name in "0123456789":
                        store.checkpoints.add(run, SaveCheckpoint("weights", name), Stored(f"{number}-{name}", "", 1))

            def count_steps():
                steps[-1] += 1

            async def mark_turns():
                while True:
                    steps.append(0)
                    await anyio.lowlevel.checkpoint()

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(mark_turns)
                store.database._connection.set_progress_handler(count_steps, 100)
                for route in ("checkpoints", "training_runs", "sessions", "runs?finished=true", "usage"):
                    (await client.get(route)).raise_for_status()
                for route in ("checkpoints/search", "sessions/search"):
                    (await client.post(route, json={})).raise_for_status()
                (await client.get("billing/usage/checkpoints/current")).raise_for_status()
                rig.scheduler.disk_quota.check_keeping("local")
                reading = max(steps)
                plan = await client.get("/prune", params=EVERYTHING)
                assert (await client.post("/prune", json=confirmation(plan))).json()["size_bytes"] == count
                tasks.cancel_scope.cancel()
            assert not names(rig) and store.folders.used_bytes("local") == 0
            return reading, max(steps)

    small, large = await longest_turn(tmp_path / "small", 500), await longest_turn(tmp_path / "large", 2000)
    assert large[0] <= small[0] + 10 and large[1] < 1.2 * small[1]
