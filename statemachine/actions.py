"""The actions of the table's rows, which change the data and emit effects.

An action never decides whether it should run: the table has done that.
"""

from collections.abc import Iterable

from statemachine.data import Data, ServicePhase, TrainerPhase
from statemachine.effects import (
    Answer,
    AttachTenant,
    Backoff,
    BalanceTimer,
    DetachTenant,
    Discard,
    Exit,
    Forget,
    IdleTimer,
    PublishUrl,
    Release,
    ReleaseReplica,
    ReplicaBackoff,
    RetractUrl,
    SlowEffect,
    StartFallback,
    StartReplica,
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
from statemachine.replicas import ReplicaPhase, ReplicaState
from statemachine.reports import Done, Failed, ReplicaLost
from statemachine.tenants import Phase, TenantState
from statemachine.terms import Kind, Outcome, ReplicaId

FIRST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 10.0
BALANCE_AFTER_S = 2.0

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
    _attach(data, data.tenants.queued_samplers.first(), home=None)


def attach_lora(data: Data, _: Event) -> None:
    _attach(data, data.tenants.queued_loras.first(), home=data.up_replicas()[0].id)


def attach_full(data: Data, _: Event) -> None:
    data.dedicated = True
    _attach(data, data.tenants.queued_full.first(), home=data.up_replicas()[0].id)


def _attach(data: Data, tenant: TenantState, home: ReplicaId | None) -> None:
    data.tenants.change(tenant.id, phase=Phase.ATTACHING, home=home.index if home else None, moving=False)
    data.begin(AttachTenant, tenant=tenant.id, home=home)


def note_attached(data: Data, done: Done[AttachTenant]) -> None:
    data.end(done.effect)
    data.faults = 0
    if home := done.effect.home:
        data.replicas[home.index].faults = 0
    data.tenants.change(done.effect.tenant, phase=Phase.ATTACHED, ever_attached=True)
    _answer_waiters(data, done.effect.tenant, Outcome.OK)


def fail_tenant(data: Data, failed: Failed[AttachTenant]) -> None:
    data.end(failed.effect)
    _park(data, failed.effect.tenant)
    _give_up(data, data.tenants[failed.effect.tenant], failed.cause)


def _give_up(data: Data, tenant: TenantState, cause: str) -> None:
    """Fails the requests that wait for this tenant to be attached.

    A tenant that was never attached is deleted, so that it leaves nothing behind. A returning tenant keeps its state,
    and may ask again.
    """
    _answer_waiters(data, tenant.id, Outcome.FAILED, cause)
    data.tenants.change(tenant.id, deleted=tenant.deleted or not tenant.ever_attached)


def detach(data: Data, _: Event) -> None:
    _detach(data, data.tenants.leaving.first())


def _detach(data: Data, tenant: TenantState) -> None:
    data.tenants.change(tenant.id, phase=Phase.DETACHING)
    home = None if tenant.home is None else data.replicas[tenant.home].id
    data.begin(DetachTenant, tenant=tenant.id, home=home, save=tenant.kind is not Kind.SAMPLER and not tenant.deleted)


def note_detached(data: Data, done: Done[DetachTenant]) -> None:
    data.end(done.effect)
    tenant = data.tenants[done.effect.tenant]
    _park(data, tenant.id, moving=tenant.moving and tenant.present)


def _park(data: Data, tenant_id: str, *, moving: bool = False) -> None:
    data.tenants.change(tenant_id, phase=Phase.PARKED, home=None, moving=moving)


def _strike(data: Data, tenants: Iterable[TenantState], cause: str) -> None:
    """Counts a strike against each of these tenants that waits for a slot, and fails those that reach the limit."""
    for tenant in [tenant for tenant in tenants if tenant.waiters]:
        data.tenants.change(tenant.id, strikes=tenant.strikes + 1)
        if tenant.strikes + 1 >= data.policy.strike_limit:
            _give_up(data, tenant, cause)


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


# Replicas


def release_replica(data: Data, lost: ReplicaLost) -> None:
    """Takes a lost replica out of service. Its runs count as detaching until their lanes have been closed."""
    data.replicas[lost.replica.index].phase = ReplicaPhase.RELEASING
    data.cancel(SlowEffect, home=lost.replica)
    runs = list(data.tenants.living_on(lost.replica.index))
    for run in runs:
        data.tenants.change(run.id, phase=Phase.DETACHING, moving=False)
    data.begin(ReleaseReplica, replica=lost.replica, runs=tuple(run.id for run in runs))
    _strike(data, runs, lost.cause)


def park_runs(data: Data, done: Done[ReleaseReplica]) -> None:
    for run in done.effect.runs:
        _park(data, run)
    back_off_replica(data, done)


def back_off_replica(data: Data, report: Done[ReleaseReplica] | Failed[StartReplica]) -> None:
    data.end(report.effect)
    replica = data.replicas[report.effect.replica.index]
    replica.phase = ReplicaPhase.BACKING_OFF
    data.begin(ReplicaBackoff, replica=replica.id, delay_s=_backoff_s(replica.faults))
    replica.faults += 1


def start_replica(data: Data, done: Done[ReplicaBackoff]) -> None:
    data.end(done.effect)
    replica = data.replicas[done.effect.replica.index]
    replica.phase = ReplicaPhase.STARTING
    replica.id = ReplicaId(replica.id.index, replica.id.restarts + 1)
    data.begin(StartReplica, replica=replica.id)


def note_replica_up(data: Data, done: Done[StartReplica]) -> None:
    data.end(done.effect)
    data.replicas[done.effect.replica.index].phase = ReplicaPhase.UP


def start_balancing(data: Data, _: Event) -> None:
    data.balancing = True
    data.begin(BalanceTimer, delay_s=BALANCE_AFTER_S)


def stop_balancing(data: Data, done: Done[BalanceTimer]) -> None:
    data.end(done.effect)
    data.balancing = False


def move_run(data: Data, done: Done[BalanceTimer]) -> None:
    stop_balancing(data, done)
    run = data.tenants.living_on(data.up_replicas()[-1].id.index).last()
    data.tenants.change(run.id, moving=True)
    _detach(data, run)


def _backoff_s(faults: int) -> float:
    return min(FIRST_BACKOFF_S * 2.0 ** min(faults, 16), LONGEST_BACKOFF_S)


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
    data.begin(Backoff, delay_s=_backoff_s(data.faults))
    data.faults += 1
    _strike(data, data.tenants.waiting, fault.cause)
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
        _park(data, tenant.id)
    data.runtime = None
    data.replicas = []
    data.balancing = False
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
