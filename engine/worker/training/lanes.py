"""Each tenant's commands in the order they came, and the choice of units for the next pass."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from engine.records.errors import Failure
from engine.records.training import Attach, Detach, Load, OptimStep, Publish, Save
from engine.worker.memory.plan import Plan
from engine.worker.model.model import Model
from engine.worker.request import Request
from engine.worker.schedule import Schedule
from engine.worker.training.job import Job
from engine.worker.training.units import Unit, plan_units
from engine.worker.weights.slots import Slots, not_attached

ControlCommand: TypeAlias = Attach | Detach | OptimStep | Publish | Save | Load

# A tenant's turn in a pass. Smaller turns would leave many requests half done and none answered.
_TURNS_PER_PASS = 4


class Control(NamedTuple):
    """A command that needs no pass."""

    request: Request
    command: ControlCommand


@dataclass(eq=False)
class Work:
    """Jobs whose data were cut into units together, and which are answered together."""

    jobs: list[Job]
    untaken: deque[Unit]
    unlaunched: int
    has_started: bool = False

    @property
    def request(self) -> Request:
        return self.jobs[0].request


Lane: TypeAlias = deque[Job | Work | Control]


class Lanes:
    """A lane that holds anything is in `_control` or in `training`, by what stands at its head."""

    def __init__(self, model: Model, plan: Plan, schedule: Schedule) -> None:
        self._model, self._plan, self._schedule = model, plan, schedule
        self._control: dict[str, Lane] = {}
        self.training: dict[str, Lane] = {}  # longest without a turn first

    @property
    def has_control(self) -> bool:
        return bool(self._control)

    def add(self, entry: Job | Control) -> None:
        tenant = entry.command.tenant
        if lane := self._control.get(tenant) or self.training.get(tenant):
            lane.append(entry)
        else:
            self._file(tenant, deque([entry]))

    def take_control(self) -> Iterator[Control]:
        """Yields the control commands at the head of each tenant's lane."""
        while self._control:
            tenant = next(iter(self._control))
            lane = self._control.pop(tenant)
            while lane and isinstance(head := lane[0], Control):
                lane.popleft()
                yield head
            self._file(tenant, lane)

    def abandon(self, work: Work) -> None:
        if work.untaken:
            tenant = work.untaken[0].tenant
            lane = self.training.pop(tenant)
            lane.remove(work)
            self._file(tenant, lane)

    def take_pass(self, token_budget: int, replicas: int, slots: Slots) -> list[tuple[Work, Unit]]:
        """Tenants take turns until the budget is spent. A unit over the budget has a replica to itself."""
        taken: dict[str, list[tuple[Work, Unit]]] = {}
        room, size_bytes = token_budget * replicas, 0
        while self.training:
            heads = {lane[0].request: tenant for tenant, lane in self.training.items()}
            tenant = heads[request := self._schedule.next(heads)]
            lane = self.training[tenant]
            if tenant not in slots.specs:
                lane.popleft().request.answer(Failure.of(not_attached(tenant)))
                self._file(tenant, self.training.pop(tenant))
                continue
            size_bytes += 0 if tenant in taken else slots.size_of(tenant)
            if not slots.holds(len(taken) + (tenant not in taken), size_bytes):
                break
            units, spent = self._take_turn(lane, room, token_budget)
            if not units:
                break
            taken.setdefault(tenant, []).extend(units)
            room -= spent
            self._schedule.charge(request, sum(len(unit.tokens) for _, unit in units))
            self._file(tenant, self.training.pop(tenant))
        return [each for units in taken.values() for each in units]

    def _take_turn(self, lane: Lane, room: int, token_budget: int) -> tuple[list[tuple[Work, Unit]], int]:
        units, spent = [], 0
        while lane and not isinstance(work := lane[0], Control) and spent <= token_budget // _TURNS_PER_PASS:
            if isinstance(work, Job):
                lane[0] = work = self._cut(work, lane)
            cost = min(len(work.untaken[0].tokens), token_budget)
            if spent + cost > room:
                break
            units.append((work, work.untaken.popleft()))
            spent += cost
            if not work.untaken:
                lane.popleft()
        return units, spent

    def _cut(self, first: Job, lane: Lane) -> Work:
        """The SDK cuts a large batch into several requests. Which have come by now is timing, so not when exact."""
        jobs, sharing = [first], self._model.sharing_tokens if self._model.packed else None
        while sharing and not self._model.is_exact and len(lane) > 1 and isinstance(following := lane[1], Job):
            if following.objective != first.objective or _openings(following, sharing).isdisjoint(
                _openings(jobs[-1], sharing)
            ):
                break
            jobs.append(following)
            del lane[1]
        units = plan_units([datum for job in jobs for datum in job.data], sharing, self._plan)
        return Work(jobs, deque(units), len(units))

    def _file(self, tenant: str, lane: Lane) -> None:
        if lane:
            (self._control if isinstance(lane[0], Control) else self.training)[tenant] = lane


def _openings(job: Job, tokens: int) -> set[bytes]:
    return {datum.tokens[:tokens].tobytes() for datum in job.data if len(datum.tokens) >= tokens}
