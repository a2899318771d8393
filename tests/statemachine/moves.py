"""Everything that can happen next in a `World`. `pick` chooses from a list: Hypothesis, or a seeded generator."""

from itertools import product

from statemachine.terms import Kind, Policy
from tests.statemachine.world import INFALLIBLE

TENANTS = ["a", "b", "c"]
KINDS = [Kind.LORA, Kind.SAMPLER, Kind.FULL]
POLICIES = [
    Policy(prewarm, keep_warm, idle_timeout_s, strike_limit=2)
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


def end_late(world, pick):
    if world.cancelled:
        world.end_late(pick(world.cancelled), succeeds=pick([True, False]))


def repeat(world, pick):
    if world.reported:
        world.repeat(pick(world.reported))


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
    end_late,
]
