"""What the machine did: one log line for each transition, the latest for the status page, and counts for metrics."""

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
class Entry:
    time: float
    event: str
    row: str
    source: str
    dest: str
    epoch: int
    tenant: str | None
    cause: str


class History:
    def __init__(self, owner_of: Callable[[str], str | None], model: str | None = None) -> None:
        """`model` is for the log of a server that has several."""
        self._labels = {"model": model} if model else {}
        self._owner_of = owner_of
        self.recent: deque[Entry] = deque(maxlen=_KEPT)
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by row, source and destination

    def record(self, event: Event, transition: Transition) -> None:
        row, name = transition.row, trigger_of(event)
        entry = Entry(
            time=time.time(),
            event=name,
            row=row.id,
            source=transition.source.name,
            dest=transition.dest.name,
            epoch=transition.epoch,
            tenant=_tenant_of(event, transition),
            cause=event.cause if event.cause and name in row.triggers else row.why,
        )
        self.recent.append(entry)
        self.counts[entry.row, entry.source, entry.dest] += 1
        about = {"tenant": entry.tenant, "user": self._owner_of(entry.tenant)} if entry.tenant else {}
        about |= self._labels
        log.info(name, row=row.id, source=entry.source, dest=entry.dest, epoch=entry.epoch, **about, cause=entry.cause)


def _tenant_of(event: Event, transition: Transition) -> str | None:
    """A settling row can be about another tenant than the event that set it off."""
    for effect in transition.effects:
        if isinstance(effect, Attach | Detach | Forget):
            return effect.tenant
    return getattr(getattr(event, "effect", event), "tenant", None)
