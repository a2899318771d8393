"""A view of the queue, for the status page."""

from dataclasses import dataclass

from engine.scheduling.queue.admission import Admission
from engine.scheduling.queue.job import Waiting
from engine.scheduling.tenant import TenantKind
from engine.scheduling.tenants import Tenants


@dataclass(frozen=True)
class TenantStatus:
    id: str
    owner: str
    kind: TenantKind
    pending: int  # requests without an outcome
    running: int  # of those, at the worker
    place: int | None  # among the tenants that wait for room, from 1
    waiting: Waiting | None  # how its oldest pending request stands
    step: int | None  # its last optimizer step since the server started
    losses: tuple[float, ...]  # per token, of its recent batches; may hold NaN


def tenant_statuses(tenants: Tenants, admission: Admission) -> list[TenantStatus]:
    places = {
        lane: place
        for queue in (admission.sampling, admission.training)
        for place, lane in enumerate(queue.waiting(), start=1)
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
            step=tenant.training.stats.step if tenant.training else None,
            losses=tuple(tenant.training.stats.losses) if tenant.training else (),
        )
        for tenant in tenants
    ]
