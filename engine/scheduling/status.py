"""This module describes each tenant's queue for the status page."""

from dataclasses import dataclass

from engine.scheduling.queue.admission import Admission
from engine.scheduling.queue.job import Waiting
from engine.scheduling.tenant import TenantKind
from engine.scheduling.tenants import Tenants


@dataclass(frozen=True)
class TenantStatus:
    """One tenant's row on the status page."""

    id: str
    owner: str
    kind: TenantKind
    # This counts the requests that have no outcome yet, and `running` counts those of them that are at the worker.
    pending: int
    running: int
    # This is its place among the tenants that wait for admission, counted from 1.
    place: int | None
    # This says why its oldest pending request has no outcome yet.
    waiting: Waiting | None
    # This is its last optimizer step.
    step: int | None
    # These are the losses for each weighted token of its recent batches, and may include NaN.
    losses: tuple[float, ...]


def tenant_statuses(tenants: Tenants, admission: Admission) -> list[TenantStatus]:
    places = {
        lane: place
        for window in (admission.sampling, admission.training)
        for place, lane in enumerate(window.waiting(), start=1)
    }
    return [
        TenantStatus(
            id=tenant.id,
            owner=tenant.client.owner,
            kind=tenant.kind,
            pending=sum(len(lane.pending) for lane in tenant.lanes),
            running=sum(job.pending for lane in tenant.lanes for job in lane.in_flight),
            place=next((places[lane] for lane in tenant.lanes if lane in places), None),
            waiting=next((lane.explain(job) for lane in tenant.lanes for job in lane.pending), None),
            step=tenant.training.history.step if tenant.training else None,
            losses=tuple(tenant.training.history.batch_losses) if tenant.training else (),
        )
        for tenant in tenants
    ]
