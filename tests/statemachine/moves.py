"""Everything that can happen next in a `World`. `pick` chooses from a list: Hypothesis, or a seeded generator."""

from itertools import product

from statemachine.effects import BalanceTimer, IdleTimer, StartReplica
from statemachine.terms import Kind, Policy, ReplicaId
from tests.statemachine.world import INFALLIBLE

TENANTS = ["a", "b", "c"]
KINDS = [Kind.LORA, Kind.SAMPLER, Kind.FULL]
POLICIES = [
    Policy(prewarm, keep_warm, idle_timeout_s, strike_limit=2, replicas=replicas)
    for replicas in (1, 2, 3)
    for prewarm, keep_warm, idle_timeout_s in product([False, True], [True, False], [None, 60.0])
]
STORED = [(), (("a", Kind.LORA, False),), (("a", Kind.FULL, True), ("b", Kind.SAMPLER, False))]


def create(world, pick):
    world.create(pick(TENANTS), pick(KINDS))


def resume(world, pick):
    world.resume(pick(TENANTS))


def delete(world, pick):
    world.delete(pick(TENANTS))


def expire(world, pick):
    world.expire(pick(TENANTS))


def operate(world, pick):
    # After a shutdown little can happen, so it is rare.
    pick([world.prewarm, world.unload] * 4 + [world.shutdown])()


def decline(world, pick):
    world.need_fallback(world.epoch - pick([0, 0, 0, 1]))


def finish(world, pick):
    if world.effects:
        world.finish(pick(world.effects))


def fail(world, pick):
    if effects := [effect for effect in world.effects if not isinstance(effect, INFALLIBLE)]:
        world.fail(pick(effects))


def lose(world, pick):
    world.lose(world.epoch - pick([0, 1]))


def lose_replica(world, pick):
    world.lose_replica(world.epoch - pick([0, 0, 0, 1]), pick([*world.replicas] or [ReplicaId(0)]))


def crowd(world, pick):
    """Brings many runs while a replica is down, so that they must be spread out once it is back."""
    finish_all(world, but=IdleTimer)
    lose_replica(world, pick)
    for tenant in [*TENANTS, "d", "e"]:
        world.create(tenant, Kind.LORA)
    finish_all(world, but=IdleTimer | pick([StartReplica, BalanceTimer]))
    for _ in range(3):
        pick([finish, fail, repeat])(world, pick)


def finish_all(world, but):
    for _ in range(100):
        if effects := [effect for effect in world.effects if not isinstance(effect, but)]:
            world.finish(effects[0])


def end_late(world, pick):
    if world.cancelled:
        world.end_late(pick(world.cancelled), succeeds=pick([True, False]))


def repeat(world, pick):
    if world.reported:
        world.repeat(pick(world.reported[-pick([5, 1000]) :]))


def rest(world, pick):
    world.come_to_rest(timers=pick([False, True]))


# Completions are weighted up, or few walks would get as far as an attached tenant.
MOVES = [
    *[finish] * 6,
    *[create, repeat] * 3,
    *[delete, expire, decline, rest] * 2,
    resume,
    operate,
    fail,
    lose,
    lose_replica,
    crowd,
    end_late,
]
