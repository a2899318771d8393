"""Queues each tenant's training commands in a lane, and chooses the units of the next micro-batch.

A tenant's commands start in the order in which they came, whatever other tenants do.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from engine.records.errors import Failure
from engine.records.training import Attach, Detach, DropGradient, ForwardBackward, Load, OptimStep, Publish, Save
from engine.records.weights import AdapterSpec
from engine.system.fair_queue import WeightedFairQueue
from engine.worker.memory.activations import Activations
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.model.stepwise import KEEP_ALL
from engine.worker.request import Request
from engine.worker.training.capacity import longest_sequence
from engine.worker.training.job import TrainingJob
from engine.worker.training.sub_batches import cut, least_tokens
from engine.worker.training.units import Unit, UnitLimits, plan_units, units_of
from engine.worker.weights.slots import SlotCache, not_attached

ControlCommand: TypeAlias = Attach | Detach | OptimStep | DropGradient | Publish | Save | Load

# A tenant fills about a quarter of a micro-batch before the next tenant does. Smaller portions would leave many
# requests half done and none answered.
_PORTIONS_PER_MICRO_BATCH = 4
# While a quarter of a micro-batch is empty, up to so many tenants whose next work does not fit in it are passed over.
_MOST_PASSED_OVER = 8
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
    # The units are only one sub-batch, whose gradient is taken out of the slot once they have run.
    is_sub_batch: bool
    has_added_gradient: bool = False

    @classmethod
    def of(cls, job: TrainingJob, units: Sequence[Unit], is_sub_batch: bool) -> "PreparedJob":
        return cls(job, deque(units), len(units), is_sub_batch)

    @property
    def request(self) -> Request:
        return self.job.request


@dataclass(eq=False)
class SplitJob:
    """A job that runs as sub-batches. It keeps its place in the lane until all of them have been added up."""

    job: TrainingJob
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


QueuedCommand: TypeAlias = TrainingJob | PreparedJob | SplitJob | Control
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
        specs: Mapping[str, AdapterSpec],
        must_wait: Callable[[str, QueuedCommand], bool],
    ) -> None:
        self._must_wait = must_wait
        self._limits = _unit_limits(model, plan)
        self._plan = plan
        self._longest_sequence = partial(longest_sequence, model, plan)
        self._specs = specs
        self._least_tokens = lru_cache(1024)(partial(least_tokens, model, micro_batch_tokens=plan.micro_batch_tokens))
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
        """Puts a command last in its tenant's lane. Another replica's sub-batch keeps the units that it came with."""
        tenant = entry.command.tenant
        self._requests[entry.request.id] = entry.request
        queued: QueuedCommand = entry
        if isinstance(entry, TrainingJob) and (order := entry.command.sub_batch):
            queued = PreparedJob.of(entry, units_of(entry.data, order.units, self._limits), is_sub_batch=True)
        if lane := self._control.get(tenant) or self.training.get(tenant):
            lane.append(queued)
        else:
            self._file(tenant, deque([queued]))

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
        return self.remove(request.command.tenant, request)

    def remove(self, tenant: str, request: Request) -> Withdrawn | None:
        """Takes all that is queued of a request out of the tenant's lane, and returns None if nothing was."""
        removed = self._remove(tenant, lambda entry: entry.request is request)
        whole = (each for each in removed if isinstance(each, SplitJob | PreparedJob) and not _is_sub_batch(each))
        return Withdrawn(request, tenant, any(each.has_added_gradient for each in whole)) if removed else None

    def requests_of(self, tenant: str) -> list[Request]:
        return [entry.request for entry in self._control.get(tenant) or self.training.get(tenant) or ()]

    def due_to_split(self) -> list[tuple[str, str]]:
        """Returns each tenant whose next command is a large job that may start now, with its user."""
        heads = ((tenant, lane[0]) for tenant, lane in self.training.items() if self._is_large(lane[0]))
        return [(tenant, head.request.user) for tenant, head in heads if not self._must_wait(tenant, head)]

    def split_next(self, tenant: str) -> list[tuple[SplitJob, list[list[Unit]]]]:
        """Cuts the large jobs that only split jobs come before, and returns each with its sub-batches' units."""
        lane, found = self.training[tenant], []
        for index, entry in enumerate(list(lane)):
            if isinstance(entry, TrainingJob) and self._is_large(entry):
                lane[index] = split = SplitJob(entry)
                least = self._least_tokens(self._specs[tenant])
                found.append((split, cut(self._plan_units(entry), least, self._plan.micro_batch_tokens)))
            elif not (isinstance(entry, SplitJob) or _is_sub_batch(entry)):
                break
        return found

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
            self._remove(tenant, lambda entry: entry is work)

    def take_micro_batch(
        self, token_budget: int, slots: SlotCache, users: Collection[str]
    ) -> list[tuple[PreparedJob, Unit]]:
        """Removes and returns the units of the next micro-batch, with each tenant's units side by side.

        Users share the token budget by weight, and a user's tenants are served in rotation. A unit that exceeds the
        budget counts as filling it. A tenant that is passed over keeps its place at the front of the rotation.
        """
        taken: dict[str, list[tuple[PreparedJob, Unit]]] = {}
        passed_over: set[str] = set()
        room = token_budget
        size_bytes = absent_bytes = 0
        queue = WeightedFairQueue(self._weights)
        for each in users:
            queue.join(each)
        while (user := queue.choose()) is not None:
            waiting = (each for each, owner in self._ready(self.training) if owner == user)
            tenant = next((each for each in waiting if each not in passed_over), None)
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
                # Nobody is paged in ahead of their turn.
                if passed_over and tenant not in slots.resident:
                    break
                if 2 * room < token_budget and slots.would_displace_graphs([*taken, tenant]):
                    break
                if not slots.holds(len(taken) + 1, size_bytes + slots.size_of(tenant)):
                    break
            units, spent = self._take_portion(lane, room, token_budget)
            if not units:
                passed_over.add(tenant)
                if room * _PORTIONS_PER_MICRO_BATCH < token_budget or len(passed_over) > _MOST_PASSED_OVER:
                    break
                continue
            if tenant not in taken:
                size_bytes += slots.size_of(tenant)
                absent_bytes += 0 if tenant in slots.resident else slots.size_of(tenant)
            taken.setdefault(tenant, []).extend(units)
            room -= spent
            queue.charge(user, spent)
            self._file(tenant, self.training.pop(tenant))
        return [each for units in taken.values() for each in units]

    def _take_portion(
        self, lane: CommandQueue, room: int, token_budget: int
    ) -> tuple[list[tuple[PreparedJob, Unit]], int]:
        """Removes and returns some units from the head of a lane, and how much of the token budget they use.

        A small job is taken whole or not at all. Half done, it would keep its gradient's memory for a whole rotation,
        and its next pass would need a copy of that.
        """
        small_tokens = min(self._plan.micro_batch_tokens // _PORTIONS_PER_MICRO_BATCH, token_budget)
        units, spent = [], 0
        while lane and spent <= token_budget // _PORTIONS_PER_MICRO_BATCH:
            work = lane[0]
            if isinstance(work, Control | SplitJob) or self._is_large(work):
                break
            if isinstance(work, TrainingJob):
                lane[0] = work = PreparedJob.of(work, self._plan_units(work), is_sub_batch=False)
            count = len(work.untaken) if len(work.job.command.batch.tokens) <= small_tokens else 1
            cost = min(sum(len(unit.tokens) for unit in islice(work.untaken, count)), token_budget)
            if spent + cost > room:
                break
            units += [(work, work.untaken.popleft()) for _ in range(count)]
            spent += cost
            if not work.untaken:
                lane.popleft()
        return units, spent

    def _plan_units(self, job: TrainingJob) -> list[Unit]:
        # A unit with parts must be able to pause, and its prefix knows nothing of images.
        spec = self._specs[job.command.tenant]
        limits = self._limits._replace(longest_sequence=self._longest_sequence(spec))
        may_have_parts = spec.rank > 0 and not job.command.images
        return plan_units(job.data, limits if may_have_parts else limits._replace(kept_tokens=0))

    def _is_large(self, entry: QueuedCommand) -> bool:
        """Returns whether the entry is a job that has yet to be cut into sub-batches."""
        if not isinstance(entry, TrainingJob) or (spec := self._specs.get(entry.command.tenant)) is None:
            return False
        tokens = len(entry.command.batch.tokens)
        return tokens > self._plan.micro_batch_tokens and tokens >= self._least_tokens(spec)

    def _ready(self, lanes: Mapping[str, CommandQueue]) -> Iterator[tuple[str, str]]:
        """Yields each tenant whose next command may run now, with its user. A large job runs only as sub-batches."""
        for tenant, lane in lanes.items():
            head = lane[0]
            if not (isinstance(head, SplitJob) or self._is_large(head) or self._must_wait(tenant, head)):
                yield tenant, head.request.user

    def _remove(self, tenant: str, is_removed: Callable[[QueuedCommand], bool]) -> list[QueuedCommand]:
        lanes = self._control if tenant in self._control else self.training
        if removed := [entry for entry in lanes.get(tenant, ()) if is_removed(entry)]:
            self._file(tenant, deque(entry for entry in lanes.pop(tenant) if not is_removed(entry)))
        return removed

    def _file(self, tenant: str, lane: CommandQueue) -> None:
        """Puts a lane last among those with the same kind of head, or drops it if it is empty."""
        if lane:
            lanes = self._control if isinstance(lane[0], Control) else self.training
            lanes[tenant] = lane


def _is_sub_batch(entry: QueuedCommand) -> bool:
    return isinstance(entry, PreparedJob) and entry.is_sub_batch


def _unit_limits(model: Model, plan: MemoryPlan) -> UnitLimits:
    room_bytes = int((plan.shared_bytes - plan.graph_bytes) * _UNIT_SHARE)
    fitting = room_bytes // Activations.of(model).token_bytes(KEEP_ALL)
    # It is rounded so that a few bytes more or less after a restart do not change the units, and with them the bits.
    step = max(plan.micro_batch_tokens // 16, 1)
    return UnitLimits(
        sharing_tokens=model.sharing_tokens if model.native else None,
        micro_batch_tokens=plan.micro_batch_tokens,
        kept_tokens=fitting // step * step,
        longest_sequence=plan.longest_sequence,
    )
