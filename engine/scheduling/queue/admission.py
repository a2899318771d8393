"""Decides which queued job goes to the worker next.

The worker may hold a window of so many tokens. While the window has room, users are served by weighted fair queueing on
tokens, and each user's lanes are served in rotation. A user's own share of the window stays open to them even when
others have filled it. Admitting a job never walks over all the lanes or jobs.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from engine.scheduling.queue.job import Job
from engine.scheduling.queue.quarantine import Quarantine
from engine.system.fair_queue import WeightedFairQueue

# Sampling's window is this many times as large as training's.
_SAMPLING_WINDOWS = 4


class FairLane(Protocol):
    """What admission needs to know of a lane."""

    @property
    def owner(self) -> str: ...

    @property
    def weight(self) -> float:
        """The weight of the lane's owner."""

    @property
    def is_running(self) -> bool:
        """Whether any of its jobs is at the worker."""

    def head(self) -> Job | None:
        """Returns the job that the lane would send now, if there is one."""

    def send_head(self) -> None: ...


@dataclass(eq=False)
class _User:
    name: str
    jobs_in_flight: int = 0
    tokens_in_flight: int = 0
    # These lanes had a job to send when they were last offered. The one that has waited longest comes first.
    lanes: OrderedDict[FairLane, None] = field(default_factory=OrderedDict)


class AdmissionWindow:
    """Admits the jobs of one kind of work, training or sampling, while its window of tokens has room."""

    def __init__(self, window_tokens: int, quarantine: Quarantine) -> None:
        self._window_tokens = window_tokens
        self._quarantine = quarantine
        self._tokens_in_flight = 0
        self.jobs_released = 0
        # Only the users who have jobs waiting or in flight are kept, with their weights and the sum of those.
        self._users: dict[str, _User] = {}
        self._weights: dict[str, float] = {}
        self._total_weight = 0.0
        self._queue = WeightedFairQueue(self._weights)

    @property
    def user_count(self) -> int:
        return len(self._users)

    def widen(self, factor: int) -> None:
        self._window_tokens *= factor

    def offer(self, lane: FairLane) -> None:
        """Sends what may be sent. A lane calls this whenever it may have a new head."""
        user = self._user_of(lane)
        if lane.head():
            user.lanes[lane] = None
            self._queue.join(user.name)
        self.fill()
        # Even when the window is full, each user may have their share of it, or one job, in flight.
        while not self._quarantine.is_full and self._next_fits_share(user):
            self._serve(user)
        # A job without tokens takes no room, and a user who is alone may have one job in flight in each lane.
        job = lane.head()
        if job and (not job.entry.tokens or (len(self._users) == 1 and not lane.is_running)):
            self._admit(user, lane)
        if not lane.head():
            user.lanes.pop(lane, None)
        self._withdraw_if_done(user)

    def fill(self) -> None:
        """Serves users in fair order until the window is full."""
        while self._tokens_in_flight < self._window_tokens and not self._quarantine.is_full:
            name = self._queue.choose()
            if name is None:
                return
            user = self._users[name]
            self._serve(user)
            self._withdraw_if_done(user)

    def release(self, job: Job) -> None:
        """Gives back the room of a job that has left the worker. The caller must then offer its lane."""
        self._tokens_in_flight -= job.entry.tokens
        user = self._users[job.lane.owner]
        user.jobs_in_flight -= 1
        user.tokens_in_flight -= job.entry.tokens
        self._quarantine.in_flight.remove(job)
        self.jobs_released += 1

    def waiting(self) -> list[FairLane]:
        """Returns the lanes that wait for room, in about the order in which they will get it."""
        users = [self._users[name] for name in self._queue.waiting]
        places = [(place, lane) for user in users for place, lane in enumerate(user.lanes) if lane.head()]
        return [lane for _, lane in sorted(places, key=lambda pair: pair[0])]

    def _user_of(self, lane: FairLane) -> _User:
        """Returns the lane's owner, who is added if new. Their weight is read each time, because it can change."""
        name, weight = lane.owner, lane.weight
        if name not in self._users:
            self._users[name] = _User(name)
        self._total_weight += weight - self._weights.get(name, 0.0)
        self._weights[name] = weight
        return self._users[name]

    def _next_fits_share(self, user: _User) -> bool:
        while user.lanes:
            if job := next(iter(user.lanes)).head():
                wanted = (user.tokens_in_flight + job.entry.tokens) / self._window_tokens
                return not user.jobs_in_flight or wanted * self._total_weight <= self._weights[user.name]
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
        """Sends the lane's head, and any jobs without tokens that are right behind it."""
        job = lane.head()
        while job and not self._quarantine.is_full:
            self._queue.charge(user.name, job.entry.tokens)
            user.jobs_in_flight += 1
            user.tokens_in_flight += job.entry.tokens
            self._tokens_in_flight += job.entry.tokens
            self._quarantine.in_flight.add(job)
            lane.send_head()
            job = lane.head()
            if job and job.entry.tokens:
                return

    def _withdraw_if_done(self, user: _User) -> None:
        """Takes a user with nothing to send out of line, and forgets them if they have nothing in flight either."""
        if user.lanes or self._users.get(user.name) is not user:
            return
        self._queue.leave(user.name)
        if not user.jobs_in_flight:
            self._queue.forget(user.name)
            del self._users[user.name]
            weight = self._weights.pop(user.name)
            # The sum is reset when it can be, so that rounding errors do not add up.
            self._total_weight = self._total_weight - weight if self._users else 0.0


class Admission:
    """One model's admission. Training and sampling each have a window, because the worker alternates between them."""

    def __init__(self, window_tokens: int) -> None:
        # This tells waiting clients which other model this one is waiting for, or giving its device to.
        self.obstacle: str | None = None
        self.quarantine = Quarantine()
        self.training = AdmissionWindow(window_tokens, self.quarantine)
        self.sampling = AdmissionWindow(_SAMPLING_WINDOWS * window_tokens, self.quarantine)

    def set_replicas(self, count: int) -> None:
        """Makes the windows large enough to keep this many replicas busy. It is called once, before any job is sent."""
        self.training.widen(count)
        self.sampling.widen(count)

    def shut(self) -> None:
        """Stops admitting jobs until `reopen`. Those that are already at the worker go on."""
        self.quarantine.is_shut = True

    def reopen(self) -> None:
        if self.quarantine.is_shut:
            self.quarantine.is_shut = False
            self.training.fill()
            self.sampling.fill()

    def stop_waiting_for(self, run_id: str) -> None:
        """Sends the jobs that the quarantine has held back for this run, which has got its slot or will get none."""
        if run_id in self.quarantine.waiting_runs:
            self.quarantine.waiting_runs.remove(run_id)
            self.training.fill()
            self.sampling.fill()

    def refill(self, window: AdmissionWindow, lane: FairLane) -> None:
        """Uses the room that one of the lane's jobs has left.

        The other kind of work goes first. A quarantine's limit covers both kinds, so one could otherwise starve.
        """
        other = self.sampling if window is self.training else self.training
        other.fill()
        window.offer(lane)
        other.fill()
        self.offer_isolated()

    def offer_isolated(self) -> None:
        """Offers the lanes whose jobs may have been waiting for their turn in isolation."""
        for lane in {job.lane for job in self.quarantine.isolation.jobs}:
            lane.offer()
