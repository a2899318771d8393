"""Records every transition: as a log line, in a short history for the status page, and in counts for the metrics."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from statemachine.effects import Attach, Detach, Forget
from statemachine.events import Event
from statemachine.machine import Transition
from statemachine.row import trigger_of

_KEPT = 200

log = structlog.get_logger()


@dataclass(frozen=True)
class TransitionRecord:
    time: float
    event: str
    row: str
    source: str
    dest: str
    epoch: int
    tenant: str | None
    replica: int | None
    cause: str


class TransitionHistory:
    """One model's latest transitions, and the count of all of them by row, source and destination."""

    def __init__(self, owner_of: Callable[[str], str | None], model: str | None = None) -> None:
        """A server with several models gives `model`, which then labels each log line."""
        self._labels = {"model": model} if model else {}
        self._owner_of = owner_of
        self.recent: deque[TransitionRecord] = deque(maxlen=_KEPT)
        self.counts: Counter[tuple[str, str, str]] = Counter()

    def record(self, event: Event, transition: Transition) -> None:
        row, name = transition.row, trigger_of(event)
        entry = TransitionRecord(
            time=time.time(),
            event=name,
            row=row.id,
            source=transition.source.name,
            dest=transition.dest.name,
            epoch=transition.epoch,
            tenant=_tenant_of(event, transition),
            replica=_replica_of(event, transition),
            cause=event.cause if event.cause and name in row.triggers else row.why,
        )
        self.recent.append(entry)
        self.counts[entry.row, entry.source, entry.dest] += 1
        about: dict[str, object] = (
            {"tenant": entry.tenant, "user": self._owner_of(entry.tenant)} if entry.tenant else {}
        )
        about |= self._labels if entry.replica is None else {**self._labels, "replica": entry.replica}
        log.info(name, row=row.id, source=entry.source, dest=entry.dest, epoch=entry.epoch, **about, cause=entry.cause)


def _tenant_of(event: Event, transition: Transition) -> str | None:
    """Returns the tenant that a transition is about, which for a `Settle` row may not be the event's tenant."""
    for effect in transition.effects:
        if isinstance(effect, Attach | Detach | Forget):
            return effect.tenant
    return getattr(getattr(event, "effect", event), "tenant", None)


def _replica_of(event: Event, transition: Transition) -> int | None:
    """Returns the index of the replica that a transition is about, or that is the home of its run."""
    own = () if trigger_of(event) not in transition.row.triggers else (getattr(event, "effect", event),)
    for subject in (*own, *transition.effects):
        if replica := getattr(subject, "replica", None) or getattr(subject, "home", None):
            return int(replica.index)
    return None
