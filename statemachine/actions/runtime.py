"""These actions start and drain the runtime, and shut the service down."""

from statemachine.actions.answers import CLOSING, end_prewarms, end_waiters
from statemachine.actions.tenants import park, strike
from statemachine.data import Data, ServicePhase, TrainerPhase
from statemachine.effects import (
    Backoff,
    Discard,
    Exit,
    IdleTimer,
    PublishUrl,
    Release,
    RetractUrl,
    SlowEffect,
    StartRuntime,
)
from statemachine.events import Event, Prewarm, Shutdown, Unload
from statemachine.replicas import ReplicaState
from statemachine.reports import Done, Failed
from statemachine.terms import Outcome, ReplicaId, backoff_s


def pin(data: Data, request: Prewarm) -> None:
    data.pinned = True
    data.prewarms[request] = 0


def unpin(data: Data, request: Unload | Shutdown) -> None:
    data.pinned = False
    end_prewarms(data, Outcome.CONFLICT, "an unload came before the runtime was warm")
    data.unloads.append(request)


def start_runtime(data: Data, _: Event) -> None:
    data.epoch += 1
    data.pinned |= data.policy.prewarm
    data.begin(StartRuntime)


def publish(data: Data, done: Done[StartRuntime]) -> None:
    assert done.runtime is not None
    data.end(done.effect)
    data.runtime = done.runtime
    data.replicas = [ReplicaState(ReplicaId(index)) for index in range(data.policy.replicas)]
    data.emit(PublishUrl(done.runtime))
    start_lingering(data, done)


def discard(data: Data, done: Done[SlowEffect]) -> None:
    data.emit(Discard(done.effect.epoch))


def start_lingering(data: Data, _: Event) -> None:
    data.lingering = data.policy.keep_warm
    if data.lingering and data.policy.idle_timeout_s is not None:
        data.begin(IdleTimer, delay_s=data.policy.idle_timeout_s)


def stop_lingering(data: Data, done: Done[IdleTimer]) -> None:
    data.end(done.effect)
    data.lingering = False


def disarm_timer(data: Data, _: Event) -> None:
    data.cancel(IdleTimer)


def note_ended(data: Data, done: Done[SlowEffect]) -> None:
    data.end(done.effect)


def drain(data: Data, _: Event) -> None:
    _drain(data, save=True)


def fail_runtime(data: Data, failed: Failed[SlowEffect]) -> None:
    data.end(failed.effect)
    drain_and_strike(data, failed)


def drain_and_strike(data: Data, fault: Event) -> None:
    """Releases a failed runtime, and counts a strike against every request that waits for one.

    Nothing is saved, because the workers cannot be trusted and the journal holds all that was acknowledged.
    """
    _drain(data, save=False)
    data.begin(Backoff, delay_s=backoff_s(data.faults))
    data.faults += 1
    strike(data, data.tenants.waiting, fault.cause)
    data.prewarms = {request: strikes + 1 for request, strikes in data.prewarms.items()}
    if any(strikes >= data.policy.strike_limit for strikes in data.prewarms.values()):
        data.pinned = False
        end_prewarms(data, Outcome.FAILED, fault.cause)


def _drain(data: Data, *, save: bool) -> None:
    """Retracts the URL, cancels every slow effect, parks every tenant and orders the runtime's release."""
    if data.runtime is not None:
        data.emit(RetractUrl(data.runtime.epoch))
    data.cancel(SlowEffect)
    for tenant in list(data.tenants.in_runtime):
        park(data, tenant.id)
    data.runtime = None
    data.replicas = []
    data.balancing = False
    data.trainer = TrainerPhase.OFF
    data.dedicated = False
    data.begin(Release, save=save)


def close(data: Data, request: Shutdown) -> None:
    data.service = ServicePhase.CLOSING
    for tenant in list(data.tenants.waiting):
        end_waiters(data, tenant.id, Outcome.UNAVAILABLE, CLOSING)
    end_prewarms(data, Outcome.UNAVAILABLE, CLOSING)
    unpin(data, request)


def exit_service(data: Data, _: Event) -> None:
    data.service = ServicePhase.CLOSED
    data.cancel(Backoff)
    data.emit(Exit())
