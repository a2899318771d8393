"""The actions of the table's rows, which change the data and emit effects.

An action never decides whether it should run: the table has done that.
"""

from collections.abc import Iterable

from statemachine.data import Data, ServicePhase, TrainerPhase
from statemachine.effects import (
    Answer,
    Attach,
    Backoff,
    Detach,
    Discard,
    Exit,
    Forget,
    IdleTimer,
    PublishUrl,
    Release,
    RetractUrl,
    SlowEffect,
    StartFallback,
    StartRuntime,
    StartTrainer,
    StopTrainer,
)
from statemachine.events import (
    Create,
    Delete,
    Event,
    Expire,
    NeedFallback,
    Prewarm,
    RequestEvent,
    Resume,
    Shutdown,
    Unload,
)
from statemachine.reports import Done, Failed
from statemachine.tenants import Phase, TenantState
from statemachine.terms import Kind, Outcome

FIRST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 10.0

_CLOSING = "the server is shutting down"
_NOT_SERVING = "the runtime that the sample was sent to has stopped serving"
_IN_USE = (
    "full fine-tuning needs the model to itself, and {tenant} cannot share it with another client's work. "
    "Close the other client, or wait until its session times out"
)
_KEPT_OUT = "full fine-tuning needs the model to itself, and a full fine-tune keeps {tenant} out until it ends"

# Answers


def answer_ok(data: Data, request: RequestEvent) -> None:
    _answer(data, [request], Outcome.OK)


def answer_closing(data: Data, request: RequestEvent) -> None:
    _answer(data, [request], Outcome.UNAVAILABLE, _CLOSING)


def answer_gone(data: Data, request: Create | Resume) -> None:
    _answer(data, [request], Outcome.GONE, f"{request.tenant} does not exist, or was deleted")


def answer_conflict(data: Data, request: Create | Resume) -> None:
    # The text does not name the other tenant, since it may be another user's.
    rival = next((other.id for other in data.tenants.present_full if other.id != request.tenant), None)
    data.emit(Answer(request, Outcome.CONFLICT, (_KEPT_OUT if rival else _IN_USE).format(tenant=request.tenant), rival))


def answer_prewarms(data: Data, _: Event) -> None:
    _answer_prewarms(data, Outcome.OK)


def answer_unloads(data: Data, _: Event) -> None:
    _answer(data, data.unloads, Outcome.OK)
    data.unloads.clear()


def answer_stale(data: Data, request: NeedFallback) -> None:
    _answer(data, [request], Outcome.UNAVAILABLE, _NOT_SERVING)


def answer_fallbacks(data: Data, _: Event) -> None:
    _answer_fallbacks(data, Outcome.OK)


def refuse_fallbacks(data: Data, _: Event) -> None:
    _answer_fallbacks(data, Outcome.UNAVAILABLE, _NOT_SERVING)


def _answer(data: Data, requests: Iterable[RequestEvent], outcome: Outcome, detail: str = "") -> None:
    for request in requests:
        data.emit(Answer(request, outcome, detail))


def _answer_prewarms(data: Data, outcome: Outcome, detail: str = "") -> None:
    _answer(data, data.prewarms, outcome, detail)
    data.prewarms.clear()


def _answer_fallbacks(data: Data, outcome: Outcome, detail: str = "") -> None:
    _answer(data, data.fallbacks, outcome, detail)
    data.fallbacks.clear()


def _answer_waiters(data: Data, tenant_id: str, outcome: Outcome, detail: str = "") -> None:
    _answer(data, data.tenants[tenant_id].waiters, outcome, detail)
    data.tenants.change(tenant_id, waiters=(), strikes=0)


# Tenants


def add_tenant(data: Data, request: Create) -> None:
    data.tenants.put(TenantState(request.tenant, request.kind, waiters=(request,)))


def refuse_tenant(data: Data, request: Create) -> None:
    # The answer goes first, so that the tenant's queued requests fail with the conflict as their reason.
    answer_conflict(data, request)
    data.emit(Forget(request.tenant))


def wait_for_attach(data: Data, request: Create | Resume) -> None:
    data.tenants.change(request.tenant, away=False, waiters=(*data.tenants[request.tenant].waiters, request))


def mark_deleted(data: Data, request: Delete) -> None:
    _answer_waiters(data, request.tenant, Outcome.GONE, f"{request.tenant} was deleted")
    data.tenants.change(request.tenant, deleted=True, deletes=(*data.tenants[request.tenant].deletes, request))


def mark_away(data: Data, event: Expire) -> None:
    data.tenants.change(event.tenant, away=True)


def attach_sampler(data: Data, _: Event) -> None:
    _attach(data, data.tenants.queued_samplers.first())


def attach_lora(data: Data, _: Event) -> None:
    _attach(data, data.tenants.queued_loras.first())


def attach_full(data: Data, _: Event) -> None:
    data.dedicated = True
    _attach(data, data.tenants.queued_full.first())


def _attach(data: Data, tenant: TenantState) -> None:
    data.tenants.change(tenant.id, phase=Phase.ATTACHING)
    data.begin(Attach, tenant=tenant.id)


def note_attached(data: Data, done: Done[Attach]) -> None:
    data.end(done.effect)
    data.faults = 0
    data.tenants.change(done.effect.tenant, phase=Phase.ATTACHED, ever_attached=True)
    _answer_waiters(data, done.effect.tenant, Outcome.OK)


def fail_tenant(data: Data, failed: Failed[Attach]) -> None:
    data.end(failed.effect)
    data.tenants.change(failed.effect.tenant, phase=Phase.PARKED)
    _give_up(data, data.tenants[failed.effect.tenant], failed.cause)


def _give_up(data: Data, tenant: TenantState, cause: str) -> None:
    """Fails the requests that wait for this tenant to be attached.

    A tenant that was never attached is deleted, so that it leaves nothing behind. A returning tenant keeps its state,
    and may ask again.
    """
    _answer_waiters(data, tenant.id, Outcome.FAILED, cause)
    data.tenants.change(tenant.id, deleted=tenant.deleted or not tenant.ever_attached)


def detach(data: Data, _: Event) -> None:
    tenant = data.tenants.leaving.first()
    data.tenants.change(tenant.id, phase=Phase.DETACHING)
    data.begin(Detach, tenant=tenant.id, save=tenant.kind is not Kind.SAMPLER and not tenant.deleted)


def note_detached(data: Data, done: Done[Detach]) -> None:
    data.end(done.effect)
    data.tenants.change(done.effect.tenant, phase=Phase.PARKED)


def forget(data: Data, _: Event) -> None:
    tenant = data.tenants.forgettable.first()
    data.tenants.remove(tenant.id)
    data.emit(Forget(tenant.id))
    _answer(data, tenant.deletes, Outcome.OK)


# The trainer


def start_trainer(data: Data, _: Event) -> None:
    data.trainer = TrainerPhase.STARTING
    data.begin(StartTrainer)


def note_trainer_up(data: Data, done: Done[StartTrainer | StartFallback]) -> None:
    data.end(done.effect)
    data.trainer = TrainerPhase.UP


def stop_trainer(data: Data, _: Event) -> None:
    data.trainer = TrainerPhase.STOPPING
    data.begin(StopTrainer)


def note_trainer_off(data: Data, done: Done[StopTrainer]) -> None:
    data.end(done.effect)
    data.trainer = TrainerPhase.OFF


def wait_for_trainer(data: Data, request: NeedFallback) -> None:
    data.fallbacks.append(request)


def start_fallback(data: Data, _: Event) -> None:
    data.trainer = TrainerPhase.STARTING
    data.begin(StartFallback)


def fail_fallbacks(data: Data, failed: Failed[StartFallback]) -> None:
    data.end(failed.effect)
    data.trainer = TrainerPhase.OFF
    _answer_fallbacks(data, Outcome.FAILED, failed.cause)


# The runtime


def pin(data: Data, request: Prewarm) -> None:
    data.pinned = True
    data.prewarms[request] = 0


def unpin(data: Data, request: Unload | Shutdown) -> None:
    data.pinned = False
    _answer_prewarms(data, Outcome.CONFLICT, "an unload came before the runtime was warm")
    data.unloads.append(request)


def start_runtime(data: Data, _: Event) -> None:
    data.epoch += 1
    data.pinned |= data.policy.prewarm
    data.begin(StartRuntime)


def publish(data: Data, done: Done[StartRuntime]) -> None:
    assert done.runtime is not None
    data.end(done.effect)
    data.runtime = done.runtime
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
    data.begin(Backoff, delay_s=min(FIRST_BACKOFF_S * 2 ** min(data.faults, 16), LONGEST_BACKOFF_S))
    data.faults += 1
    for tenant in list(data.tenants.waiting):
        data.tenants.change(tenant.id, strikes=tenant.strikes + 1)
        if tenant.strikes + 1 >= data.policy.strike_limit:
            _give_up(data, tenant, fault.cause)
    data.prewarms = {request: strikes + 1 for request, strikes in data.prewarms.items()}
    if any(strikes >= data.policy.strike_limit for strikes in data.prewarms.values()):
        data.pinned = False
        _answer_prewarms(data, Outcome.FAILED, fault.cause)


def _drain(data: Data, *, save: bool) -> None:
    """Retracts the URL, cancels every slow effect, parks every tenant and orders the runtime's release."""
    if data.runtime is not None:
        data.emit(RetractUrl(data.runtime.epoch))
    data.cancel(SlowEffect)
    for tenant in list(data.tenants.in_runtime):
        data.tenants.change(tenant.id, phase=Phase.PARKED)
    data.runtime = None
    data.trainer = TrainerPhase.OFF
    data.dedicated = False
    data.begin(Release, save=save)


# The service


def close(data: Data, request: Shutdown) -> None:
    data.service = ServicePhase.CLOSING
    for tenant in list(data.tenants.waiting):
        _answer_waiters(data, tenant.id, Outcome.UNAVAILABLE, _CLOSING)
    _answer_prewarms(data, Outcome.UNAVAILABLE, _CLOSING)
    unpin(data, request)


def exit_service(data: Data, _: Event) -> None:
    data.service = ServicePhase.CLOSED
    data.cancel(Backoff)
    data.emit(Exit())
