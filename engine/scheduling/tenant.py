"""A tenant as scheduling sees it: its lanes, and whether it has asked for a slot."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from engine.scheduling.job import Job
from engine.scheduling.lane import Lane, LaneContext
from engine.scheduling.presence import Client
from engine.scheduling.sampling_lane import SamplingLane
from engine.scheduling.training_lane import TrainingLane
from engine.store import Run

TenantKind: TypeAlias = Literal["sampler", "lora", "full"]


class LifecycleRequest(NamedTuple):
    """An event for the state machine. If a create or a resume fails, `Tenants.fail_lane` has to hear of it."""

    action: Literal["create", "resume", "delete"]
    tenant: str
    kind: TenantKind


class Tenant:
    """A training run, or all of one client session's sampling."""

    def __init__(
        self,
        tenant_id: str,
        client: Client,
        run: Run | None,
        want: Callable[[LifecycleRequest], None],
        is_held_back: Callable[[Job], bool],
        context: LaneContext,
    ) -> None:
        self.id = tenant_id
        self.client = client
        self.kind: TenantKind = "sampler" if run is None else "lora" if run.spec.rank else "full"
        self.phase: Literal["parked", "asking", "attached"] = "parked"
        self.is_new = True  # it has never had a slot
        self.is_expired = False  # it has been reported silent since it last asked for one
        self._want = want
        self.sampling = SamplingLane(tenant_id, client.owner, self.wake, is_held_back, context)
        self.training = TrainingLane(run, self.wake, self._abort, context) if run else None

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return (self.training, self.sampling) if self.training else (self.sampling,)

    @property
    def is_needed(self) -> bool:
        return bool(self.sampling.pending or (self.training and self.training.is_needed))

    def wake(self) -> None:
        if self.phase == "parked":
            self.phase, self.is_expired = "asking", False
            self._want(LifecycleRequest("create" if self.is_new else "resume", self.id, self.kind))

    def _abort(self) -> None:
        self._want(LifecycleRequest("delete", self.id, self.kind))
