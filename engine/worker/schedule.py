"""Who runs next. Users share the device's time by weight: each turn belongs to the one who is furthest behind.

That user decides the kind of work, and those who are not far ahead join in. The time is measured as the device gets
there, without waiting for it. Only the leader's clock counts: the other ranks are told each `Turn`.
"""

import math
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from engine.records.sampling import Sample
from engine.records.training import ForwardBackward
from engine.worker.device import Device
from engine.worker.request import Account, Request

# Of sampling's time, when a user has both. RL tenants then queue less for training, and decode in larger batches.
_TRAINING_TIMES = 2
_SLACK_S = 0.1  # a user who is no further ahead joins the turn, so that users still share batches
_CREDIT_S = 0.3  # saved up while idle, for small requests only. It is over the slack, so they run alone.
_COUNTED_NEW_TOKENS = 256  # at most, in a sample's size: `max_tokens` is often the whole context
_CONTROL_TOKENS = 16  # the size of a step, save or load
_SHARED_PASS_S = 0.25  # passes are cut to about this while users share the device, but to no less than a quarter
_SHARED_FOR_S = 60  # after a second user was last seen
_MOST_TENANTS = 4096


class WorkKind(Enum):
    CONTROL = auto()  # commands that need no pass: steps, saves, loads
    TRAINING = auto()
    SAMPLING = auto()


class Turn(NamedTuple):
    kind: WorkKind
    users: tuple[str, ...]  # who may take part, furthest behind first
    token_budget: int  # of a training pass or a prefill
    is_on_credit: bool = False  # its owner was idle until a moment ago
    is_shared: bool = False  # more than one user has had work lately

    @property
    def owner(self) -> str:
        return self.users[0]


class Schedule:
    """Weighted fair queuing. A user's virtual time is the device time that they were charged, over their weight."""

    def __init__(self, device: Device, micro_batch_tokens: int) -> None:
        self._device, self._most_tokens = device, micro_batch_tokens
        self._token_s: dict[str, float] = {}  # by kind of work, as of its last large pass
        self._asked_tokens: dict[str, int] = {}  # by user, since they last had no work
        self._seen_at_s: dict[str, float] = {}  # by user
        self.weights: dict[str, float] = {}
        self._virtual_s: dict[str, float] = {}
        self._clock_s = 0.0
        self._training_lead_s: dict[str, float] = {}  # by user
        self._unreported_s: dict[str, float] = {}  # by tenant
        self._lock = threading.Lock()  # charges come from the device's thread

    def arrive(self, request: Request) -> None:
        user, command = request.user, request.command
        weighted = command.user_weight if isinstance(command, Sample | ForwardBackward) else None
        self.weights[user] = weighted or self.weights.get(user, 1.0)
        self._asked_tokens[user] = self._asked_tokens.get(user, 0) + _size(request)

    def rest(self) -> None:
        """Nobody waits, so nobody is in anyone's debt."""
        with self._lock:
            self._virtual_s = dict.fromkeys(self._virtual_s, -math.inf)
        self._asked_tokens.clear()

    def next_turn(self, control: Collection[str], training: Collection[str], sampling: Collection[str]) -> Turn | None:
        """Given the users for whom each kind of work waits."""
        if not (users := self._behind({*control, *training, *sampling})):
            return None
        if any(user in control for user in users):
            return Turn(WorkKind.CONTROL, users, 0)
        owner = users[0]
        if not (owner in training and owner in sampling):
            self._training_lead_s[owner] = 0.0
        trains = owner in training and self._training_lead_s.get(owner, 0.0) <= 0
        kind, work = (WorkKind.TRAINING, "train") if trains else (WorkKind.SAMPLING, "prefill")
        return Turn(kind, users, self._token_budget(work), self._virtual_s[owner] < self._clock_s, self._is_shared)

    def took(self, turn: Turn, duration_s: float) -> None:
        lead_s = duration_s / _TRAINING_TIMES if turn.kind is WorkKind.TRAINING else -duration_s
        self._training_lead_s[turn.owner] = self._training_lead_s.get(turn.owner, 0.0) + lead_s

    def charging(
        self, kind: str, turn: Turn, costs: Mapping[Account, float], *, owner_pays: bool = False
    ) -> AbstractContextManager[None]:
        """Splits the time of the work launched inside by `costs`, which may be filled in there.

        With `owner_pays` it is reported like that, but counts against the share of the turn's owner alone.
        """
        return self._device.timing(kind, partial(self._charge, kind, costs, turn.owner, owner_pays))

    def take_device_s(self, tenant: str) -> float:
        """What the tenant has been charged since this was last asked."""
        with self._lock:
            return self._unreported_s.pop(tenant, 0.0)

    @property
    def _is_shared(self) -> bool:
        return len(self._seen_at_s) > 1

    def _token_budget(self, kind: str) -> int:
        most = self._most_tokens
        if not self._is_shared or kind not in self._token_s:
            return most
        return max(most // 4, min(most, int(_SHARED_PASS_S / self._token_s[kind])))

    def _note_seen(self, users: set[str]) -> None:
        now_s = time.perf_counter()
        self._seen_at_s = {user: at_s for user, at_s in self._seen_at_s.items() if now_s - at_s < _SHARED_FOR_S}
        self._seen_at_s |= dict.fromkeys(users - {""}, now_s)  # that one is the server itself

    def _behind(self, waiting: set[str]) -> tuple[str, ...]:
        if not waiting:
            return ()
        self._note_seen(waiting)
        weights, times_s = self.weights, self._virtual_s
        self._asked_tokens = asked = {user: self._asked_tokens.get(user, 0) for user in waiting}
        with self._lock:
            for user in waiting:
                is_small = asked[user] <= self._most_tokens // 2
                floor_s = self._clock_s - is_small * _CREDIT_S / weights[user]
                times_s[user] = max(times_s.get(user, floor_s), floor_s)
            order = sorted((times_s[user], user) for user in waiting)
        least_s, owner = order[0]
        self._clock_s = max(self._clock_s, least_s)
        return tuple(
            user for time_s, user in order if (time_s - least_s) * max(weights[user], weights[owner]) <= _SLACK_S
        )

    def _charge(
        self, kind: str, costs: Mapping[Account, float], owner: str, owner_pays: bool, duration_s: float
    ) -> None:
        total, unreported_s = sum(costs.values()), self._unreported_s
        if total >= self._most_tokens // 8 and duration_s > 0:
            self._token_s[kind] = duration_s / total
        with self._lock:
            if owner_pays or not total:
                self._virtual_s[owner] += duration_s / self.weights[owner]
            for (user, tenant), cost in costs.items() if total else ():
                unreported_s[tenant] = unreported_s.get(tenant, 0.0) + (part_s := duration_s * cost / total)
                if not owner_pays:
                    self._virtual_s[user] = self._virtual_s.get(user, self._clock_s) + part_s / self.weights[user]
            while len(unreported_s) > _MOST_TENANTS:  # nobody asks for the last turn of one that has left
                del unreported_s[next(iter(unreported_s))]


def _size(request: Request) -> int:
    """Roughly, in tokens."""
    match command := request.command:
        case ForwardBackward():
            return len(command.batch.tokens)
        case Sample():
            draws = command.scoring.draws if command.scoring else 0
            new = min(command.params.max_tokens, _COUNTED_NEW_TOKENS)
            return len(command.prompt) * (1 + draws) + command.num_samples * new
    return _CONTROL_TOKENS
