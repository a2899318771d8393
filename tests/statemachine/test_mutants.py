"""The model of the world has teeth: a table with one guard or row missing, or one known mistake made, is caught."""

import random
from dataclasses import replace

import pytest

from statemachine import guards
from statemachine.actions import replicas, runtime, tenants, trainer
from statemachine.effects import PublishUrl
from statemachine.table import TABLE
from tests.statemachine.moves import MOVES, POLICIES, STORED
from tests.statemachine.world import World

pytestmark = pytest.mark.slow

WALKS = 200
STEPS = 60


def walk(table, walks=WALKS):
    for seed in range(walks):
        pick = random.Random(seed).choice
        world = World(POLICIES[seed % len(POLICIES)], pick(STORED), table)
        for _ in range(STEPS):
            pick(MOVES)(world, pick)
        world.come_to_rest(timers=True)


def assert_caught(table):
    # A lookup that a missing guard lets through counts too.
    with pytest.raises((AssertionError, LookupError, StopIteration)):
        walk(table)


def test_the_real_table_passes_the_same_walks():
    walk(TABLE)


@pytest.mark.parametrize(
    ("row", "guard"),
    [pytest.param(row, g, id=f"{row.id}-{g.__name__}") for row in TABLE for g in (*row.when, *row.unless)],
)
def test_taking_a_guard_away_is_caught(row, guard):
    when, unless = ([kept for kept in side if kept is not guard] for side in (row.when, row.unless))
    assert_caught([replace(row, when=when, unless=unless) if other is row else other for other in TABLE])


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.id)
def test_taking_a_row_away_is_caught(row):
    assert_caught([other for other in TABLE if other is not row])


def drop_the_group_with_the_trainer(data, _):
    data.runtime = None


def publish_again_for_the_trainer(data, _):
    data.emit(PublishUrl(data.runtime))


def share_a_dedicated_runtime(data, _):
    data.dedicated = False


def leave_the_pin_set(data, _):
    data.pinned = True


def forgive_strikes(data, _):
    for tenant in list(data.tenants.waiting):
        data.tenants.change(tenant.id, strikes=0)


def keep_a_failed_create(data, failed):
    data.tenants.change(failed.effect.tenant, deleted=bool(data.tenants[failed.effect.tenant].deletes))


def place_on_the_first_replica(data, _):
    attach = data.outbox[-1]
    data.outbox[-1] = data.awaited[attach.ticket] = replace(attach, home=data.replicas[0].id)


def reuse_the_replicas_id(data, done):
    data.replicas[done.effect.replica.index].id = replace(done.effect.replica, restarts=0)


@pytest.mark.parametrize(
    ("action", "mistake"),
    [
        (trainer.stop_trainer, drop_the_group_with_the_trainer),
        (trainer.note_trainer_up, publish_again_for_the_trainer),
        (tenants.attach_full, share_a_dedicated_runtime),
        (runtime.unpin, leave_the_pin_set),
        (runtime.drain_and_strike, forgive_strikes),
        (tenants.fail_tenant, keep_a_failed_create),
        (tenants.attach_lora, place_on_the_first_replica),
        (replicas.note_replica_up, reuse_the_replicas_id),
    ],
)
def test_a_mistaken_action_is_caught(action, mistake):
    def mistaken(data, event):
        action(data, event)
        mistake(data, event)

    assert_caught([replace(row, do=mistaken) if row.do is action else row for row in TABLE])


def test_matching_completions_by_epoch_instead_of_ticket_is_caught():
    def of_this_epoch(data, report):
        return report.effect.epoch == data.epoch

    assert_caught([replace(r, when=[of_this_epoch if g is guards.awaited else g for g in r.when]) for r in TABLE])
