"""The promises of docs/reference/lifecycle.md, one history each. The world checks the invariants along the way."""

import sys

import pytest

from statemachine.data import Data
from statemachine.effects import (
    Attach,
    Backoff,
    Release,
    ReleaseReplica,
    StartFallback,
    StartRuntime,
    StartTrainer,
    StopTrainer,
)
from statemachine.events import Create, Delete, Resume
from statemachine.machine import Machine
from statemachine.reports import Done
from statemachine.tenants import TenantState, TenantStates
from statemachine.terms import Kind, Outcome, Policy, ReplicaId, State
from tests.statemachine.world import World, runtime_of


def serving(kind=Kind.LORA, **policy):
    world = World(Policy(**policy))
    world.create("a", kind)
    world.come_to_rest()
    return world


def effects(world):
    return [type(effect) for effect in world.effects]


COLD = (State.COLD, None, "off")


@pytest.mark.parametrize(
    ("prewarm", "keep_warm", "kind", "at_first", "after_idle_timeout"),
    [
        (False, False, Kind.LORA, COLD, COLD),
        (False, True, Kind.LORA, (State.WARM_IDLE, 1, "up"), COLD),
        (True, False, Kind.LORA, (State.WARM_IDLE, 1, "off"), (State.WARM_IDLE, 1, "off")),
        (True, True, Kind.LORA, (State.WARM_IDLE, 1, "up"), (State.WARM_IDLE, 1, "off")),
        (False, False, Kind.FULL, COLD, COLD),
        (False, True, Kind.FULL, COLD, COLD),
        (True, False, Kind.FULL, (State.WARM_IDLE, 2, "off"), (State.WARM_IDLE, 2, "off")),
        (True, True, Kind.FULL, (State.WARM_IDLE, 2, "off"), (State.WARM_IDLE, 2, "off")),
    ],
)
def test_what_stays_when_the_last_tenant_leaves(prewarm, keep_warm, kind, at_first, after_idle_timeout):
    world = serving(kind, prewarm=prewarm, keep_warm=keep_warm, idle_timeout_s=60)
    world.delete("a")
    world.come_to_rest()
    assert (world.state, world.live, world.trainer) == at_first
    world.come_to_rest(timers=True)
    assert (world.state, world.live, world.trainer) == after_idle_timeout


def test_a_warm_create_is_one_attach():
    world = serving()
    world.delete("a")
    world.come_to_rest()
    world.create("b", Kind.LORA)
    assert effects(world) == [Attach]


def test_the_next_trainer_waits_until_the_last_has_stopped():
    world = serving(prewarm=True, keep_warm=False)
    world.delete("a")
    world.finish(*world.effects)
    world.create("b", Kind.LORA)
    assert effects(world) == [StopTrainer]
    world.finish(*world.effects)
    assert effects(world) == [StartTrainer]


def test_a_trainer_that_cannot_start_for_declined_samples_fails_them_alone():
    world = serving(Kind.SAMPLER)
    declined = [world.need_fallback(1), world.need_fallback(1)]
    assert effects(world) == [StartFallback]
    world.fail(*world.effects)
    assert [world.outcomes[request] for request in declined] == [Outcome.FAILED] * 2
    assert (world.state, world.live, effects(world)) == (State.SERVING_N_TENANTS, 1, [])


def test_a_run_uses_the_trainer_that_a_declined_sample_started():
    world = serving(Kind.SAMPLER)
    declined = world.need_fallback(1)
    world.create("b", Kind.LORA)
    world.finish(*world.effects)
    assert (world.outcomes[declined], effects(world)) == (Outcome.OK, [Attach])


def test_an_abandoned_run_neither_blocks_full_fine_tuning_nor_returns_into_it():
    world = serving()
    assert world.outcomes[world.create("b", Kind.FULL)] is Outcome.CONFLICT
    world.expire("a")
    create = world.create("b", Kind.FULL)
    world.come_to_rest()
    assert world.outcomes[create] is Outcome.OK
    assert world.outcomes[world.resume("a")] is Outcome.CONFLICT


def test_a_stored_tenant_starts_nothing_until_it_asks():
    world = World(Policy(), stored=[("a", Kind.LORA, False)])
    world.expire("nobody")
    assert not world.effects
    world.resume("a")
    assert effects(world) == [StartRuntime]


def test_a_model_that_never_loads_fails_the_request_after_growing_pauses():
    world = World(Policy(strike_limit=3))
    create = world.create("a", Kind.LORA)
    pauses = []
    for _ in range(3):
        assert create in world.pending
        world.fail(*world.effects)
        assert effects(world) == [Release, Backoff]
        pauses.append(world.effects[1].delay_s)
        for effect in list(world.effects):
            world.finish(effect)
    assert world.outcomes[create] is Outcome.FAILED
    assert pauses == [0.1, 0.2, 0.4]
    assert not (world.effects or world.clients)


def test_a_lost_replicas_runs_move_and_come_back_while_the_others_stay():
    world = World(Policy(replicas=2))
    for tenant in "abcd":
        world.create(tenant, Kind.LORA)
    world.come_to_rest()
    assert [world.homes[tenant].index for tenant in "abcd"] == [0, 1, 0, 1]

    world.lose_replica(1, ReplicaId(0))
    assert effects(world) == [ReleaseReplica] and world.effects[0].runs == ("a", "c")
    world.resume("a"), world.resume("c")
    world.finish(*world.effects)
    assert [world.homes[tenant].index for tenant in "abcd"] == [1, 1, 1, 1]
    world.come_to_rest()
    assert (world.live, world.published) == (1, {1})
    assert [world.homes[tenant] for tenant in "abcd"] == [ReplicaId(0, restarts=1), ReplicaId(1)] * 2


def test_a_replica_that_never_starts_again_is_tried_after_growing_pauses_and_stops_nobody():
    world = serving(replicas=2)
    world.lose_replica(1, ReplicaId(1))
    world.finish(*world.effects)
    pauses = []
    for _ in range(3):
        pauses.append(world.effects[0].delay_s)
        world.finish(*world.effects)
        world.fail(*world.effects)
    assert (pauses, world.slots, world.live) == ([0.1, 0.2, 0.4], {"a": "attached"}, 1)


def test_a_run_whose_attach_kills_one_replica_after_another_fails_alone():
    world = serving(replicas=3, strike_limit=2)
    create = world.create("poison", Kind.LORA)
    for _ in range(2):
        assert create in world.pending
        world.lose_replica(1, world.homes["poison"])
        world.finish(next(effect for effect in world.effects if isinstance(effect, ReleaseReplica)))
    assert (world.outcomes[create], world.slots) == (Outcome.FAILED, {"a": "attached"})


def lines_run_for_one_visit(crowd):
    """Counted, not timed: a crowd is attached, another is parked, and one more tenant comes and goes."""
    parked = (TenantState(f"parked-{n}", Kind.LORA, ever_attached=True) for n in range(crowd))
    machine = Machine(Data(Policy(), TenantStates(parked)))

    def run(*events):
        for event in events:
            machine.handle(event)
        while machine.data.awaited:
            _, effect = next(reversed(machine.data.awaited.items()))
            machine.handle(Done(effect, runtime_of(effect.epoch)))

    run(*(Create(f"attached-{n}", Kind.LORA) for n in range(crowd)))
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        run(Create("visitor", Kind.LORA), Create("refused", Kind.FULL), Resume("parked-0"))
        run(Delete("visitor"))
    finally:
        sys.settrace(tracer)
    return lines


def test_an_event_costs_no_more_among_thousands_of_tenants():
    assert lines_run_for_one_visit(1000) <= lines_run_for_one_visit(3)
