"""These actions take a tenant from its creation, through attaching and detaching, to its removal from the store."""

from collections.abc import Iterable

from statemachine.actions.answers import answer_all, answer_conflict, end_waiters
from statemachine.data import Data
from statemachine.effects import Attach, Detach, Forget
from statemachine.events import Create, Delete, Event, Expire, Resume
from statemachine.reports import Done, Failed
from statemachine.tenants import Phase, TenantState
from statemachine.terms import Kind, Outcome, ReplicaId


def add_tenant(data: Data, request: Create) -> None:
    data.tenants.put(TenantState(request.tenant, request.kind, waiters=(request,)))


def refuse_tenant(data: Data, request: Create) -> None:
    # The answer goes first, so that the tenant's queued requests fail with the conflict as their reason.
    answer_conflict(data, request)
    data.emit(Forget(request.tenant))


def wait_for_attach(data: Data, request: Create | Resume) -> None:
    data.tenants.change(request.tenant, away=False, waiters=(*data.tenants[request.tenant].waiters, request))


def mark_deleted(data: Data, request: Delete) -> None:
    end_waiters(data, request.tenant, Outcome.GONE, f"{request.tenant} was deleted")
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
    data.begin(Attach, tenant=tenant.id, home=home)


def note_attached(data: Data, done: Done[Attach]) -> None:
    data.end(done.effect)
    data.faults = 0
    if home := done.effect.home:
        data.replicas[home.index].faults = 0
    data.tenants.change(done.effect.tenant, phase=Phase.ATTACHED, ever_attached=True)
    end_waiters(data, done.effect.tenant, Outcome.OK)


def fail_tenant(data: Data, failed: Failed[Attach]) -> None:
    data.end(failed.effect)
    park(data, failed.effect.tenant)
    _give_up(data, data.tenants[failed.effect.tenant], failed.cause)


def _give_up(data: Data, tenant: TenantState, cause: str) -> None:
    """Fails the requests that wait for this tenant to be attached.

    A tenant that was never attached is deleted, so that it leaves nothing behind. A returning tenant keeps its state,
    and may ask again.
    """
    end_waiters(data, tenant.id, Outcome.FAILED, cause)
    data.tenants.change(tenant.id, deleted=tenant.deleted or not tenant.ever_attached)


def detach(data: Data, _: Event) -> None:
    begin_detach(data, data.tenants.leaving.first())


def begin_detach(data: Data, tenant: TenantState) -> None:
    data.tenants.change(tenant.id, phase=Phase.DETACHING)
    home = None if tenant.home is None else data.replicas[tenant.home].id
    data.begin(Detach, tenant=tenant.id, home=home, save=tenant.kind is not Kind.SAMPLER and not tenant.deleted)


def note_detached(data: Data, done: Done[Detach]) -> None:
    data.end(done.effect)
    tenant = data.tenants[done.effect.tenant]
    park(data, tenant.id, moving=tenant.moving and tenant.present)


def park(data: Data, tenant_id: str, *, moving: bool = False) -> None:
    """Notes that the tenant has no slot. A run that is `moving` gets another one without a request."""
    data.tenants.change(tenant_id, phase=Phase.PARKED, home=None, moving=moving)


def strike(data: Data, tenants: Iterable[TenantState], cause: str) -> None:
    """Counts a strike against each of these tenants that waits for a slot, and fails those that reach the limit."""
    for tenant in [tenant for tenant in tenants if tenant.waiters]:
        data.tenants.change(tenant.id, strikes=tenant.strikes + 1)
        if tenant.strikes + 1 >= data.policy.strike_limit:
            _give_up(data, tenant, cause)


def forget(data: Data, _: Event) -> None:
    tenant = data.tenants.forgettable.first()
    data.tenants.remove(tenant.id)
    data.emit(Forget(tenant.id))
    answer_all(data, tenant.deletes, Outcome.OK)
