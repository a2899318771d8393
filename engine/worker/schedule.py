"""Decides whose work the device runs next, so that users share its time by weight.

Each turn belongs to the user who is furthest behind on their share. That user's work decides the kind of turn, and
users who are not far ahead join it. A turn is timed when the device finishes it, so the worker never waits in order to
measure. Only the leading rank's decisions count: it sends each `Turn` to the other ranks.
"""

import threading
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from engine.records.sampling import Sample
from engine.records.training import ForwardBackward
from engine.system.fair_queue import WeightedFairQueue
from engine.worker.device import Device
from engine.worker.request import Account, Request

# A user who is at most this far ahead of a turn's owner joins the turn, so that users still share batches.
_SLACK_S = 0.1
# A user who asks for little may start this far behind the others. It exceeds the slack, so they run alone at first.
_CREDIT_S = 0.3
# A sample's size counts at most this many new tokens, because `max_tokens` is often the whole context.
_COUNTED_NEW_TOKENS = 256
# A step, a save or a load counts as a request of this many tokens.
_CONTROL_TOKENS = 16
# While users share the device, micro-batches and prefills are cut to about this long, so that nobody waits long.
_SHARED_PASS_S = 0.25
# The device counts as shared for this long after a second user last had work.
_SHARED_FOR_S = 60
# Nobody collects the last charge of a tenant that has left, so only this many tenants' charges are kept.
_MOST_TENANTS = 4096
# The server sends its own commands under this name.
_SERVER = ""


class WorkKind(Enum):
    """What a turn runs. Control commands are those that need no forward pass, such as steps, saves and loads."""

    CONTROL = auto()
    TRAINING = auto()
    SAMPLING = auto()


class Turn(NamedTuple):
    """The work that the device runs between two scheduling decisions."""

    kind: WorkKind
    # These users may take part. The one who is furthest behind comes first, and owns the turn.
    users: tuple[str, ...]
    # A micro-batch or a prefill may have this many tokens.
    token_budget: int
    # The owner was idle until a moment ago, and asks for little.
    is_on_credit: bool = False
    # More than one user has had work lately.
    is_shared: bool = False

    @property
    def owner(self) -> str:
        return self.users[0]


class Schedule:
    """Gives out turns by weighted fair queueing, in which the cost is measured device time."""

    def __init__(self, device: Device, micro_batch_tokens: int) -> None:
        self._device = device
        self._most_tokens = micro_batch_tokens
        self.weights: dict[str, float] = {}
        self._queue = WeightedFairQueue(self.weights)
        # This is the time per token of each kind of work, as measured on its last large batch.
        self._token_s: dict[str, float] = {}
        # This is how much each user has asked for since they last had no work.
        self._asked_tokens: dict[str, int] = {}
        self._user_seen_at_s: dict[str, float] = {}
        # This is how much longer each user has trained than sampled, while they have had both kinds of work.
        self._training_excess_s: dict[str, float] = {}
        self._unreported_s_by_tenant: dict[str, float] = {}
        # Charges come from the device's callback thread, so this guards the queue and the unreported times.
        self._lock = threading.Lock()

    def arrive(self, request: Request) -> None:
        """Notes a new request's size, and its user's weight if it carries one."""
        user, command = request.user, request.command
        weight = command.user_weight if isinstance(command, Sample | ForwardBackward) else None
        self.weights[user] = weight or self.weights.get(user, 1.0)
        self._asked_tokens[user] = self._asked_tokens.get(user, 0) + _estimated_tokens(request)

    def rest(self) -> None:
        """Notes that the worker has no work. Nobody is waiting for their share, so no earlier request counts."""
        self._asked_tokens.clear()
        with self._lock:
            self._queue.forgive()

    def next_turn(self, control: Collection[str], training: Collection[str], sampling: Collection[str]) -> Turn | None:
        """Returns the next turn, given the users who have each kind of work ready, or None if nobody has any."""
        waiting = {*control, *training, *sampling}
        if not waiting:
            return None
        self._note_seen(waiting)
        self._asked_tokens = {user: self._asked_tokens.get(user, 0) for user in waiting}
        with self._lock:
            users = self._choose_users(waiting)
            owner = users[0]
            is_on_credit = self._queue.has_credit(owner)
        if any(user in control for user in users):
            return Turn(WorkKind.CONTROL, users, token_budget=0)
        if not (owner in training and owner in sampling):
            self._training_excess_s[owner] = 0.0
        if owner in training and self._training_excess_s.get(owner, 0.0) <= 0:
            return Turn(WorkKind.TRAINING, users, self._token_budget("train"), is_on_credit, self._is_shared)
        return Turn(WorkKind.SAMPLING, users, self._token_budget("prefill"), is_on_credit, self._is_shared)

    def took(self, turn: Turn, duration_s: float) -> None:
        """Notes how long a turn took, so that a user who both trains and samples gets equal time for each."""
        change_s = duration_s if turn.kind is WorkKind.TRAINING else -duration_s
        self._training_excess_s[turn.owner] = self._training_excess_s.get(turn.owner, 0.0) + change_s

    def charging(
        self, kind: str, turn: Turn, costs: Mapping[Account, float], *, owner_pays: bool = False
    ) -> AbstractContextManager[None]:
        """Returns a context that times the work launched inside it, and divides that time in proportion to `costs`.

        The caller may fill in `costs` inside the context. With `owner_pays`, usage is still reported by `costs`, but
        all of the time counts against the share of the turn's owner.
        """
        return self._device.timing(kind, partial(self._charge, kind, costs, turn.owner, owner_pays))

    def add_device_s(self, tenant: str, duration_s: float) -> None:
        """Adds time that another replica has spent on the tenant. It is reported, but is no share of this device."""
        with self._lock:
            self._unreported_s_by_tenant[tenant] = self._unreported_s_by_tenant.get(tenant, 0.0) + duration_s

    def take_device_s(self, tenant: str) -> float:
        """Returns the device time that the tenant has used since the last call."""
        with self._lock:
            return self._unreported_s_by_tenant.pop(tenant, 0.0)

    @property
    def _is_shared(self) -> bool:
        return len(self._user_seen_at_s) > 1

    def _token_budget(self, kind: str) -> int:
        most = self._most_tokens
        if not self._is_shared or kind not in self._token_s:
            return most
        return max(most // 4, min(most, int(_SHARED_PASS_S / self._token_s[kind])))

    def _note_seen(self, users: set[str]) -> None:
        now_s = time.perf_counter()
        recent = {user: at_s for user, at_s in self._user_seen_at_s.items() if now_s - at_s < _SHARED_FOR_S}
        self._user_seen_at_s = recent | dict.fromkeys(users - {_SERVER}, now_s)

    def _choose_users(self, waiting: set[str]) -> tuple[str, ...]:
        """Returns the user who is furthest behind, followed by those who are within the slack of them."""
        queue = self._queue
        for user in set(queue.waiting) - waiting:
            queue.leave(user)
        for user in sorted(waiting):
            asks_for_little = self._asked_tokens[user] <= self._most_tokens // 2
            queue.join(user, credit=_CREDIT_S if asks_for_little else 0.0)
        owner = queue.choose()
        assert owner is not None
        return tuple(user for user in queue.waiting if queue.lead(user, owner) <= _SLACK_S)

    def _charge(
        self, kind: str, costs: Mapping[Account, float], owner: str, owner_pays: bool, duration_s: float
    ) -> None:
        total = sum(costs.values())
        if total >= self._most_tokens // 8 and duration_s > 0:
            self._token_s[kind] = duration_s / total
        unreported_s = self._unreported_s_by_tenant
        with self._lock:
            if owner_pays or not total:
                self._queue.charge(owner, duration_s)
            if not total:
                return
            for (user, tenant), cost in costs.items():
                part_s = duration_s * cost / total
                unreported_s[tenant] = unreported_s.get(tenant, 0.0) + part_s
                if not owner_pays:
                    self._queue.charge(user, part_s)
            while len(unreported_s) > _MOST_TENANTS:
                del unreported_s[next(iter(unreported_s))]


def _estimated_tokens(request: Request) -> int:
    match command := request.command:
        case ForwardBackward():
            return len(command.batch.tokens)
        case Sample():
            draws = command.scoring.draws if command.scoring else 0
            new = min(command.params.max_tokens, _COUNTED_NEW_TOKENS)
            return len(command.prompt) * (1 + draws) + command.num_samples * new
    return _CONTROL_TOKENS
