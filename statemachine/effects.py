"""Effects are the machine's only output. Each is an order, and they are carried out in the order given."""

from dataclasses import dataclass
from typing import TypeAlias

from statemachine.events import RequestEvent
from statemachine.terms import Outcome, ReplicaId, RuntimeInfo


@dataclass(frozen=True)
class SlowEffect:
    """An effect that runs in the background, and ends in a `Done` or `Failed` event.

    Its `ticket` is a serial number that tells it apart from every other effect, however alike the two are.
    """

    ticket: int
    epoch: int


@dataclass(frozen=True)
class StartRuntime(SlowEffect):
    """Reserve a placement group and start base inference in it."""


@dataclass(frozen=True)
class StartTrainer(SlowEffect):
    """Start the trainer inside this epoch's placement group."""


@dataclass(frozen=True)
class StartFallback(SlowEffect):
    """Start the trainer only to take the samples that vLLM declined.

    If this fails, the runtime is not at fault, and vLLM carries on.
    """


@dataclass(frozen=True)
class StopTrainer(SlowEffect):
    """Free all that training holds. Inference, the placement group and the proxy URL stay."""


@dataclass(frozen=True)
class Attach(SlowEffect):
    """Give a tenant a slot and open its lane. The slot holds the tenant's stored state, or else new weights."""

    tenant: str
    # A run's slot is on this replica. A sampling tenant has no home, since any replica may take its samples.
    home: ReplicaId | None


@dataclass(frozen=True)
class Detach(SlowEffect):
    """Close a tenant's lane, drop its slot, and take its adapters out of the sampler."""

    tenant: str
    home: ReplicaId | None
    save: bool


@dataclass(frozen=True)
class ReleaseReplica(SlowEffect):
    """Close the lanes of the runs that live on a lost replica, and end what is left of its processes."""

    replica: ReplicaId
    runs: tuple[str, ...]


@dataclass(frozen=True)
class ReplicaBackoff(SlowEffect):
    """Wait before a replica that has failed is started again."""

    replica: ReplicaId
    delay_s: float


@dataclass(frozen=True)
class StartReplica(SlowEffect):
    """Start a released replica again, in its bundle of this epoch's placement group."""

    replica: ReplicaId


@dataclass(frozen=True)
class BalanceTimer(SlowEffect):
    """Wait before a run is moved to an emptier replica, since runs that come and go may even things out."""

    delay_s: float


@dataclass(frozen=True)
class Release(SlowEffect):
    """Close every lane and free the runtime. It never fails, because it kills what outlasts a deadline."""

    save: bool


@dataclass(frozen=True)
class IdleTimer(SlowEffect):
    """Wait for the idle timeout, after which an idle runtime is not kept warm any longer."""

    delay_s: float


@dataclass(frozen=True)
class Backoff(SlowEffect):
    """Wait after a failure. No new runtime starts meanwhile."""

    delay_s: float


@dataclass(frozen=True)
class CancelEffect:
    """Stop a slow effect. It may finish all the same."""

    effect: SlowEffect


@dataclass(frozen=True)
class Discard:
    """Free whatever a late start allocated, once any `Release` of that epoch has ended."""

    epoch: int


@dataclass(frozen=True)
class PublishUrl:
    """Store the runtime's proxy URL, and send samples to it."""

    runtime: RuntimeInfo


@dataclass(frozen=True)
class RetractUrl:
    """Stop sending samples to this epoch's proxy URL, and remove it from the store."""

    epoch: int


@dataclass(frozen=True)
class Forget:
    """Remove a tenant's stored state."""

    tenant: str


@dataclass(frozen=True)
class Answer:
    """Tell the sender of a request how it ended."""

    request: RequestEvent
    outcome: Outcome
    detail: str = ""
    # In a conflict, this names the full fine-tune that keeps the tenant out.
    rival: str | None = None


@dataclass(frozen=True)
class Exit:
    """Stop taking events."""


Effect: TypeAlias = SlowEffect | CancelEffect | Discard | PublishUrl | RetractUrl | Forget | Answer | Exit
