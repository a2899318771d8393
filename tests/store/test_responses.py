"""Stored responses are kept apart, stay within their budget, and expire."""

import random

import pytest

from engine.store import Store, responses

pytestmark = pytest.mark.anyio

# Compression cannot shorten this.
RECORD = random.Random(0).randbytes(1000)


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path, flush=False) as opened:
        yield opened


async def add(store, response_id, owner="ada", rollout_id=None):
    await store.responses.add(
        owner=owner, rollout_id=rollout_id, response_id=response_id, record=RECORD, budget_bytes=2500
    )


def ids(store):
    return store.database.column("SELECT id FROM responses ORDER BY id")


async def test_the_oldest_response_makes_room_within_its_own_budget(store):
    await add(store, "bob's", owner="bob")
    await add(store, "plain")
    for number in range(5):
        await add(store, f"rollout {number}", rollout_id=str(number))
    assert ids(store) == ["bob's", "plain", "rollout 2", "rollout 3", "rollout 4"]


async def test_a_response_is_found_only_by_its_owner_in_its_rollout(store):
    await add(store, "a", rollout_id="1")
    for owner, rollout_id in [("bob", "1"), ("ada", "2"), ("ada", None)]:
        assert await store.responses.get(owner, rollout_id, "a") is None
        assert not await store.responses.delete(owner, rollout_id, "a")
    assert await store.responses.get("ada", "1", "a") == RECORD


async def test_a_response_expires(store, monkeypatch):
    await add(store, "new")
    monkeypatch.setattr(responses, "LIFETIME_S", 0)
    await add(store, "old")
    store.responses.delete_expired()
    assert ids(store) == ["new"]
