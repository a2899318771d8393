"""A tenant holds its lanes. Only the state machine knows whether the tenant is new, parked, attached or away."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from engine.scheduling.accounts.presence import Client
from engine.scheduling.queue.job import Job
from engine.scheduling.queue.lane import Lane, LaneContext
from engine.scheduling.sampling.lane import SamplingLane
from engine.scheduling.training.lane import TrainingLane
from engine.scheduling.training.snapshots import Snapshotter
from engine.store import Run

TenantKind: TypeAlias = Literal["sampler", "lora", "full"]


class LifecycleRequest(NamedTuple):
    """A tenant's request to the lifecycle, which turns it into an event. Asking twice does no harm."""

    action: Literal["attach", "delete"]
    tenant: str


class Tenant:
    """A training run, or all of one client session's sampling."""

    def __init__(
        self,
        tenant_id: str,
        client: Client,
        run: Run | None,
        ask: Callable[[LifecycleRequest], None],
        is_held_back: Callable[[Job], bool],
        context: LaneContext,
    ) -> None:
        self.id = tenant_id
        self.client = client
        self.kind: TenantKind = "sampler" if run is None else "lora" if run.spec.rank else "full"
        # A dormant tenant has work, but asks for no slot until one of its clients calls again.
        self.is_dormant = False
        self._ask = ask
        self.sampling = SamplingLane(tenant_id, client.owner, self.wake, is_held_back, context)
        self.training = TrainingLane(run, self.wake, self._ask_to_delete, context) if run else None
        self.snapshotter = Snapshotter(self.training, context) if self.training else None

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return (self.training, self.sampling) if self.training else (self.sampling,)

    @property
    def is_open(self) -> bool:
        return any(lane.is_open for lane in self.lanes)

    @property
    def is_needed(self) -> bool:
        """Whether the tenant has work that needs a slot."""
        return bool(self.sampling.pending or (self.training and self.training.is_needed))

    @property
    def served_sessions(self) -> set[str]:
        """The sessions that wait for this tenant.

        Besides its own, these are the ones whose samples need its full fine-tune's weights, or need its run to be
        rebuilt.
        """
        samples = self.training.held_samples if self.training else []
        if self.kind == "full":
            samples += self.sampling.pending
        return {self.client.session_id, *(job.entry.session_id for job in samples if job.pending)}

    def wake(self) -> None:
        """Asks for a slot, unless the lanes are open.

        The lifecycle answers with `Tenants.attach` or `Tenants.refuse`.
        """
        self.is_dormant = False
        if not self.is_open:
            self._ask(LifecycleRequest("attach", self.id))

    def _ask_to_delete(self) -> None:
        self._ask(LifecycleRequest("delete", self.id))
