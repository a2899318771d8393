"""Decides which queued job goes to the worker next.

Weighted fair queueing by tokens. While a window of tokens has room, the user who has been served least for their weight
goes next, round-robin among their lanes. A user's own share of the window is open to them even when others have filled
it. Work per job does not grow with the number of lanes or jobs.
"""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from engine.scheduling.queue.job import Job
from engine.scheduling.queue.quarantine import Quarantine

_SAMPLING_WINDOWS = 4


class FairLane(Protocol):
    @property
    def owner(self) -> str: ...

    @property
    def weight(self) -> float:
        """Its owner's."""

    @property
    def is_running(self) -> bool:
        """Whether any of its jobs is at the worker."""

    def head(self) -> Job | None:
        """The job that it would send now."""

    def send_head(self) -> None: ...


@dataclass(eq=False)
class _User:
    name: str
    served_tokens: float = 0  # divided by the weight
    weight: float = 0
    jobs_in_flight: int = 0
    tokens_in_flight: int = 0
    # Those with a job to send, in round-robin order.
    lanes: OrderedDict[FairLane, None] = field(default_factory=OrderedDict)
    in_heap: bool = False


class FairQueue:
    def __init__(self, window_tokens: int, quarantine: Quarantine) -> None:
        self._window_tokens = window_tokens
        self._quarantine = quarantine
        self._tokens_in_flight = 0
        self.jobs_released = 0
        self._users: dict[str, _User] = {}  # with jobs waiting or in flight
        self._total_weight = 0.0  # theirs
        self._heap: list[tuple[float, str]] = []  # (served tokens, user); a stale key is renewed when it is popped
        self._clock = 0.0  # virtual time: a returning user starts here, so idling earns no credit

    @property
    def user_count(self) -> int:
        return len(self._users)

    def offer(self, lane: FairLane) -> None:
        """Call whenever a lane may have a new head."""
        user = self._users.get(lane.owner) or self._users.setdefault(lane.owner, _User(lane.owner, self._clock))
        if (weight := lane.weight) != user.weight:
            self._total_weight += weight - user.weight
            user.weight = weight
        if lane.head():
            user.lanes[lane] = None
            if not user.in_heap:
                user.in_heap = True
                heapq.heappush(self._heap, (user.served_tokens, user.name))
        self.fill()
        # Even with a full window, each user may have their share or one job in flight, and a lone user one a lane.
        while not self._quarantine.is_full and self._next_fits_share(user):
            self._serve(user)
        if (job := lane.head()) and (not job.entry.tokens or (len(self._users) == 1 and not lane.is_running)):
            self._admit(user, lane)
        if not lane.head():
            user.lanes.pop(lane, None)
        self._drop_if_idle(user)

    def fill(self) -> None:
        while self._heap and self._tokens_in_flight < self._window_tokens and not self._quarantine.is_full:
            served_tokens, name = heapq.heappop(self._heap)
            user = self._users[name]
            if served_tokens == user.served_tokens:
                self._clock = max(self._clock, served_tokens)
                self._serve(user)
            if user.lanes:
                heapq.heappush(self._heap, (user.served_tokens, name))
            else:
                user.in_heap = False
                self._drop_if_idle(user)

    def release(self, job: Job) -> None:
        """The job has left the worker. Offer its lane next."""
        self._tokens_in_flight -= job.entry.tokens
        user = self._users[job.lane.owner]
        user.jobs_in_flight -= 1
        user.tokens_in_flight -= job.entry.tokens
        self._quarantine.in_flight.remove(job)
        self.jobs_released += 1

    def waiting(self) -> list[FairLane]:
        """The lanes that wait for room, in about the order that they will get it."""
        users = sorted(self._users.values(), key=lambda user: user.served_tokens)
        turns = [(turn, lane) for user in users for turn, lane in enumerate(user.lanes) if lane.head()]
        return [lane for _, lane in sorted(turns, key=lambda pair: pair[0])]

    def _next_fits_share(self, user: _User) -> bool:
        while user.lanes:
            if job := next(iter(user.lanes)).head():
                wanted = (user.tokens_in_flight + job.entry.tokens) / self._window_tokens
                return not user.jobs_in_flight or wanted * self._total_weight <= user.weight
            user.lanes.popitem(last=False)
        return False

    def _serve(self, user: _User) -> None:
        while user.lanes and not self._quarantine.is_full:
            lane, _ = user.lanes.popitem(last=False)
            if lane.head():
                self._admit(user, lane)
                if lane.head():
                    user.lanes[lane] = None
                return

    def _admit(self, user: _User, lane: FairLane) -> None:
        """Send the lane's head, and the jobs without tokens right behind it."""
        job = lane.head()
        while job and not self._quarantine.is_full:
            user.served_tokens += job.entry.tokens / user.weight
            user.jobs_in_flight += 1
            user.tokens_in_flight += job.entry.tokens
            self._tokens_in_flight += job.entry.tokens
            self._quarantine.in_flight.add(job)
            lane.send_head()
            if (job := lane.head()) and job.entry.tokens:
                return

    def _drop_if_idle(self, user: _User) -> None:
        if not user.in_heap and not user.jobs_in_flight and self._users.get(user.name) is user:
            del self._users[user.name]
            self._total_weight = self._total_weight - user.weight if self._users else 0.0


class Admission:
    """Training and sampling take turns inside the worker, so each has a window of its own."""

    def __init__(self, window_tokens: int) -> None:
        self.obstacle: str | None = None  # for clients: which other model this one waits for, or gives way to
        self.quarantine = Quarantine()
        self.training = FairQueue(window_tokens, self.quarantine)
        self.sampling = FairQueue(_SAMPLING_WINDOWS * window_tokens, self.quarantine)

    def shut(self) -> None:
        """Admit nothing until `reopen`. What is at the worker goes on."""
        self.quarantine.is_shut = True

    def reopen(self) -> None:
        if self.quarantine.is_shut:
            self.quarantine.is_shut = False
            self.training.fill()
            self.sampling.fill()

    def refill(self, queue: FairQueue, lane: FairLane) -> None:
        """After one of the lane's jobs has left. The other queue goes first, as a quarantine's room is shared."""
        other = self.sampling if queue is self.training else self.training
        other.fill()
        queue.offer(lane)
        other.fill()
