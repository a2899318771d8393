"""Queues each tenant's training commands in a lane, and chooses the units of the next micro-batch.

A tenant's commands start in the order in which they came, whatever other tenants do.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from engine.records.errors import Failure
from engine.records.training import Attach, Detach, DropGradient, ForwardBackward, Load, OptimStep, Publish, Save
from engine.system.fair_queue import WeightedFairQueue
from engine.worker.memory.activations import Activations
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL
from engine.worker.request import Request
from engine.worker.training.job import TrainingJob
from engine.worker.training.units import Unit, UnitLimits, plan_units
from engine.worker.weights.slots import SlotCache, not_attached

ControlCommand: TypeAlias = Attach | Detach | OptimStep | DropGradient | Publish | Save | Load

# A tenant fills about a quarter of a micro-batch before the next tenant does. Smaller portions would leave many
# requests half done and none answered.
_PORTIONS_PER_MICRO_BATCH = 4
# A micro-batch may page in this many times `paging_bytes` of slots, because one tenant alone often leaves it small.
_PAGING_TIMES = 2
# A tenant runs up to this many control commands in a row, so that its slot is paged in once for them all.
_CONTROLS_IN_A_ROW = 8
# A unit's activations are planned to take at most this share of the memory budget. The rest is for tenants and samples.
_UNIT_SHARE = 0.85


class Control(NamedTuple):
    """A queued command that needs no forward pass."""

    request: Request
    command: ControlCommand
    # Each step of this verifies one more block of the checkpoint that the command loads, and yields the block's size.
    verifying: Iterator[int]


@dataclass(eq=False)
class PreparedJob:
    """A job whose data have been cut into units, with its progress through them."""

    job: TrainingJob
    # No micro-batch has taken these units yet.
    untaken: deque[Unit]
    # This counts the units that have not been launched on the device, whether or not they have been taken.
    unlaunched: int
    has_added_gradient: bool = False

    @property
    def request(self) -> Request:
        return self.job.request


class Withdrawn(NamedTuple):
    """A request that was taken out of its lane."""

    request: Request
    tenant: str
    # Part of the request's gradient is already in the tenant's slot.
    left_gradient: bool


QueuedCommand: TypeAlias = TrainingJob | PreparedJob | Control
CommandQueue: TypeAlias = deque[QueuedCommand]


class CommandQueues:
    """All tenants' lanes.

    A lane is in `_control` if a control command is at its head, in `training` if a job is, and in neither if it is
    empty. In both, the tenant that has waited longest comes first.
    """

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        weights: Mapping[str, float],
        must_wait: Callable[[str, QueuedCommand], bool],
    ) -> None:
        self._must_wait = must_wait
        self._limits = _unit_limits(model, plan)
        self._plan = plan
        self._weights = weights
        # A cancel names only a request's id, so this finds the request and with it the lane.
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()
        self._controls_taken = 0
        self._control: dict[str, CommandQueue] = {}
        self.training: dict[str, CommandQueue] = {}

    @property
    def has_control(self) -> bool:
        return bool(self._control)

    @property
    def control_users(self) -> set[str]:
        return {user for _, user in self._ready(self._control)}

    @property
    def training_users(self) -> set[str]:
        return {user for _, user in self._ready(self.training)}

    def add(self, entry: TrainingJob | Control) -> None:
        tenant = entry.command.tenant
        self._requests[entry.request.id] = entry.request
        if lane := self._control.get(tenant) or self.training.get(tenant):
            lane.append(entry)
        else:
            self._file(tenant, deque([entry]))

    def take_control(self, users: Collection[str]) -> Control | None:
        """Removes and returns a control command from the head of one of these users' lanes, if there is one."""
        tenant = next((each for each, user in self._ready(self._control) if user in users), None)
        if tenant is None:
            return None
        lane = self._control[tenant]
        head = lane.popleft()
        assert isinstance(head, Control)
        self._controls_taken += 1
        if not (lane and isinstance(lane[0], Control)) or self._controls_taken == _CONTROLS_IN_A_ROW:
            self._file(tenant, self._control.pop(tenant))
            self._controls_taken = 0
        return head

    def withdraw(self, request_id: int) -> Withdrawn | None:
        """Takes a request out of its lane, unless all of it has been launched."""
        if (request := self._requests.get(request_id)) is None:
            return None
        assert isinstance(request.command, ControlCommand | ForwardBackward)
        tenant = request.command.tenant
        lanes = self._control if tenant in self._control else self.training
        for entry in lanes.get(tenant, ()):
            if entry.request is request:
                lane = lanes.pop(tenant)
                lane.remove(entry)
                self._file(tenant, lane)
                return Withdrawn(request, tenant, isinstance(entry, PreparedJob) and entry.has_added_gradient)
        return None

    def put_back(self, tenant: str, *entries: QueuedCommand) -> None:
        """Puts entries back at the head of the tenant's lane, which then waits behind the other lanes."""
        lane = self._control.pop(tenant, None) or self.training.pop(tenant, deque())
        lane.extendleft(entries)
        self._file(tenant, lane)

    def hold(self, tenant: str, work: PreparedJob) -> None:
        """Keeps a job at the head of its lane until `release`, so that nothing overtakes a pass that pauses."""
        self.put_back(tenant, *([] if work.untaken else [work]))

    def release(self, tenant: str, work: PreparedJob) -> None:
        if not work.untaken:
            self.training[tenant].popleft()
            self._file(tenant, self.training.pop(tenant))

    def abandon(self, work: PreparedJob) -> None:
        """Drops the remaining units of a job that has failed."""
        if work.untaken:
            tenant = work.untaken[0].tenant
            lane = self.training.pop(tenant)
            lane.remove(work)
            self._file(tenant, lane)

    def take_micro_batch(
        self, token_budget: int, slots: SlotCache, users: Collection[str]
    ) -> list[tuple[PreparedJob, Unit]]:
        """Removes and returns the units of the next micro-batch, with each tenant's units side by side.

        Users share the token budget by weight, and a user's tenants are served in rotation. A unit that exceeds the
        budget counts as filling it.
        """
        taken: dict[str, list[tuple[PreparedJob, Unit]]] = {}
        room = token_budget
        size_bytes = absent_bytes = 0
        queue = WeightedFairQueue(self._weights)
        for each in users:
            queue.join(each)
        while (user := queue.choose()) is not None:
            tenant = next((each for each, owner in self._ready(self.training) if owner == user), None)
            if tenant is None:
                queue.leave(user)
                continue
            lane = self.training[tenant]
            if tenant not in slots.specs:
                lane.popleft().request.answer(Failure.of(not_attached(tenant)))
                self._file(tenant, self.training.pop(tenant))
                continue
            if tenant not in taken:
                if absent_bytes >= _PAGING_TIMES * self._plan.paging_bytes:
                    break
                size_bytes += slots.size_of(tenant)
                absent_bytes += 0 if tenant in slots.resident else slots.size_of(tenant)
            tenant_count = len(taken) if tenant in taken else len(taken) + 1
            if not slots.holds(tenant_count, size_bytes):
                break
            units, spent = self._take_portion(lane, slots.specs[tenant].rank, room, token_budget)
            if not units:
                break
            taken.setdefault(tenant, []).extend(units)
            room -= spent
            queue.charge(user, spent)
            self._file(tenant, self.training.pop(tenant))
        return [each for units in taken.values() for each in units]

    def _take_portion(
        self, lane: CommandQueue, rank: int, room: int, token_budget: int
    ) -> tuple[list[tuple[PreparedJob, Unit]], int]:
        """Removes and returns some units from the head of a lane, and how much of the token budget they use."""
        units, spent = [], 0
        while lane and spent <= token_budget // _PORTIONS_PER_MICRO_BATCH:
            work = lane[0]
            if isinstance(work, Control):
                break
            if isinstance(work, TrainingJob):
                lane[0] = work = self._prepare(work, rank)
            cost = min(len(work.untaken[0].tokens), token_budget)
            if spent + cost > room:
                break
            units.append((work, work.untaken.popleft()))
            spent += cost
            if not work.untaken:
                lane.popleft()
        return units, spent

    def _prepare(self, job: TrainingJob, rank: int) -> PreparedJob:
        # A unit with parts must be able to pause, and its prefix knows nothing of images.
        may_have_parts = rank > 0 and not job.command.images
        units = plan_units(job.data, self._limits if may_have_parts else self._limits._replace(kept_tokens=0))
        return PreparedJob(job, deque(units), len(units))

    def _ready(self, lanes: Mapping[str, CommandQueue]) -> Iterator[tuple[str, str]]:
        """Yields each tenant whose next command may run now, with its user."""
        return (
            (tenant, lane[0].request.user) for tenant, lane in lanes.items() if not self._must_wait(tenant, lane[0])
        )

    def _file(self, tenant: str, lane: CommandQueue) -> None:
        """Puts a lane last among those with the same kind of head, or drops it if it is empty."""
        if lane:
            lanes = self._control if isinstance(lane[0], Control) else self.training
            lanes[tenant] = lane


def _unit_limits(model: Model, plan: MemoryPlan) -> UnitLimits:
    fitting = int(plan.shared_bytes * _UNIT_SHARE) // Activations.of(model).token_bytes(KEEP_ALL)
    # It is rounded so that a few bytes more or less after a restart do not change the units, and with them the bits.
    step = max(plan.micro_batch_tokens // 16, 1)
    return UnitLimits(
        sharing_tokens=model.sharing_tokens if model.native else None,
        micro_batch_tokens=plan.micro_batch_tokens,
        kept_tokens=fitting // step * step,
        longest_sequence=plan.longest_sequence,
    )
