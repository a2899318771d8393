"""Each tenant's commands in the order they came, and the choice of units for the next pass."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from engine.records.errors import Failure
from engine.records.training import Attach, Detach, DropGradient, ForwardBackward, Load, OptimStep, Publish, Save
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.request import Request
from engine.worker.training.job import TrainingJob
from engine.worker.training.units import Unit, plan_units
from engine.worker.weights.slots import Slots, not_attached

ControlCommand: TypeAlias = Attach | Detach | OptimStep | DropGradient | Publish | Save | Load

# A tenant's turn in a pass. Smaller turns would leave many requests half done and none answered.
_TURNS_PER_PASS = 4
_PAGING_TIMES = 2  # of `paging_bytes` may come to the device for a pass, which with one tenant alone is often small
_CONTROLS_IN_A_ROW = 8  # of one tenant, whose slot is then paged in once for them all


class Control(NamedTuple):
    """A command that needs no pass."""

    request: Request
    command: ControlCommand
    verifying: Iterator[int]  # what is left to check of the checkpoint that it loads


@dataclass(eq=False)
class PreparedJob:
    """Jobs whose data were cut into units together, and which are answered together."""

    jobs: list[TrainingJob]
    untaken: deque[Unit]
    unlaunched: int
    has_started: bool = False

    @property
    def request(self) -> Request:
        return self.jobs[0].request


class Withdrawn(NamedTuple):
    request: Request
    tenant: str
    left_gradient: bool  # part of its own is in the tenant's slot


QueuedCommand: TypeAlias = TrainingJob | PreparedJob | Control
CommandQueue: TypeAlias = deque[QueuedCommand]


class CommandQueues:
    """A lane that holds anything is in `_control` or in `training`, by what stands at its head."""

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        weights: Mapping[str, float],
        must_wait: Callable[[str, QueuedCommand], bool],
    ) -> None:
        self._must_wait = must_wait
        self._model, self._plan, self._weights = model, plan, weights
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()  # by id, for a cancel to find
        self._controls_taken = 0
        self._control: dict[str, CommandQueue] = {}
        self.training: dict[str, CommandQueue] = {}  # longest without a turn first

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
        tenant, self._requests[entry.request.id] = entry.command.tenant, entry.request
        if lane := self._control.get(tenant) or self.training.get(tenant):
            lane.append(entry)
        else:
            self._file(tenant, deque([entry]))

    def take_control(self, users: Collection[str]) -> Control | None:
        """A control command from the head of one of these users' lanes."""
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
        """Takes a request out of its lane, unless all of it has been launched. Jobs cut with it start again."""
        if (request := self._requests.get(request_id)) is None:
            return None
        assert isinstance(request.command, ControlCommand | ForwardBackward)
        tenant = request.command.tenant
        lanes = self._control if tenant in self._control else self.training
        for place, entry in enumerate(lane := lanes.get(tenant, deque())):
            parts: Sequence[TrainingJob | Control] = entry.jobs if isinstance(entry, PreparedJob) else [entry]
            if any(part.request is request for part in parts):
                del lane[place]
                for part in reversed([part for part in parts if part.request is not request]):
                    lane.insert(place, part)
                self._file(tenant, lanes.pop(tenant))
                has_gradient = (
                    isinstance(entry, PreparedJob) and entry.has_started and not entry.jobs[0].command.forward_only
                )
                return Withdrawn(request, tenant, has_gradient)
        return None

    def put_back(self, tenant: str, *entries: QueuedCommand) -> None:
        """At the head of the lane, which then waits behind the others."""
        lane = self._control.pop(tenant, None) or self.training.pop(tenant, deque())
        lane.extendleft(entries)
        self._file(tenant, lane)

    def hold(self, tenant: str, work: PreparedJob) -> None:
        """Keeps work at the head of its lane while its last unit runs, until `release`."""
        self.put_back(tenant, *([] if work.untaken else [work]))

    def release(self, tenant: str, work: PreparedJob) -> None:
        if not work.untaken:
            self.training[tenant].popleft()
            self._file(tenant, self.training.pop(tenant))

    def abandon(self, work: PreparedJob) -> None:
        if work.untaken:
            tenant = work.untaken[0].tenant
            lane = self.training.pop(tenant)
            lane.remove(work)
            self._file(tenant, lane)

    def take_pass(
        self, token_budget: int, replicas: int, slots: Slots, users: Collection[str]
    ) -> list[tuple[PreparedJob, Unit]]:
        """Users share the budget by weight, and their tenants take turns. A unit over it has a replica to itself."""
        taken: dict[str, list[tuple[PreparedJob, Unit]]] = {}
        room, size_bytes, absent_bytes = token_budget * replicas, 0, 0
        served = dict.fromkeys(users, 0.0)  # tokens over weight
        while served:
            user = min(served, key=served.__getitem__)
            tenant = next((each for each, owner in self._ready(self.training) if owner == user), None)
            if tenant is None:
                del served[user]
                continue
            lane = self.training[tenant]
            if tenant not in slots.specs:
                head = lane.popleft()
                for job in head.jobs if isinstance(head, PreparedJob) else [head]:
                    job.request.answer(Failure.of(not_attached(tenant)))
                self._file(tenant, self.training.pop(tenant))
                continue
            if tenant not in taken:
                if absent_bytes >= _PAGING_TIMES * self._plan.paging_bytes:
                    break
                size_bytes += slots.size_of(tenant)
                absent_bytes += 0 if tenant in slots.resident else slots.size_of(tenant)
            if not slots.holds(len(taken) + (tenant not in taken), size_bytes):
                break
            units, spent = self._take_turn(lane, room, token_budget)
            if not units:
                break
            taken.setdefault(tenant, []).extend(units)
            room -= spent
            served[user] += spent / self._weights[user]
            self._file(tenant, self.training.pop(tenant))
        return [each for units in taken.values() for each in units]

    def _take_turn(
        self, lane: CommandQueue, room: int, token_budget: int
    ) -> tuple[list[tuple[PreparedJob, Unit]], int]:
        units, spent = [], 0
        while lane and not isinstance(work := lane[0], Control) and spent <= token_budget // _TURNS_PER_PASS:
            if isinstance(work, TrainingJob):
                lane[0] = work = self._cut(work, lane)
            cost = min(len(work.untaken[0].tokens), token_budget)
            if spent + cost > room:
                break
            units.append((work, work.untaken.popleft()))
            spent += cost
            if not work.untaken:
                lane.popleft()
        return units, spent

    def _cut(self, first: TrainingJob, lane: CommandQueue) -> PreparedJob:
        """The SDK cuts a large batch into several requests. Which have come by now is timing, so not when exact."""
        jobs, sharing = [first], self._model.sharing_tokens if self._model.native else None
        while sharing and not self._model.is_exact and len(lane) > 1 and isinstance(following := lane[1], TrainingJob):
            if following.objective != first.objective or _openings(following, sharing).isdisjoint(
                _openings(jobs[-1], sharing)
            ):
                break
            jobs.append(following)
            del lane[1]
        units = plan_units([datum for job in jobs for datum in job.data], sharing, self._plan)
        return PreparedJob(jobs, deque(units), len(units))

    def _ready(self, lanes: Mapping[str, CommandQueue]) -> Iterator[tuple[str, str]]:
        """Tenants and their users."""
        return (
            (tenant, lane[0].request.user) for tenant, lane in lanes.items() if not self._must_wait(tenant, lane[0])
        )

    def _file(self, tenant: str, lane: CommandQueue) -> None:
        if lane:
            (self._control if isinstance(lane[0], Control) else self.training)[tenant] = lane


def _openings(job: TrainingJob, tokens: int) -> set[bytes]:
    return {datum.content_ids[:tokens].tobytes() for datum in job.data if len(datum.tokens) >= tokens}
