"""Orders to the world. Effects are the machine's only output, and are carried out in the order given."""

from dataclasses import dataclass
from typing import TypeAlias

from statemachine.events import Request
from statemachine.terms import Outcome, RuntimeInfo


@dataclass(frozen=True)
class SlowEffect:
    """Runs in the background, and ends in `Done` or `Failed`. Its ticket tells it from every other, however alike."""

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
    """`StartTrainer`, for samples alone. Its failure is no fault of the runtime, whose sampler carries on."""


@dataclass(frozen=True)
class StopTrainer(SlowEffect):
    """Free all that training holds. Inference, the placement group and the proxy URL stay."""


@dataclass(frozen=True)
class Attach(SlowEffect):
    """Give a tenant a slot and open its lane. The slot holds the tenant's own stored state, or else is pristine."""

    tenant: str


@dataclass(frozen=True)
class Detach(SlowEffect):
    """Close a tenant's lane, drop its slot, and take its adapters out of the sampler."""

    tenant: str
    save: bool


@dataclass(frozen=True)
class Release(SlowEffect):
    """Close every lane and free the runtime. It never fails: past a deadline it kills."""

    save: bool


@dataclass(frozen=True)
class IdleTimer(SlowEffect):
    delay_s: float


@dataclass(frozen=True)
class Backoff(SlowEffect):
    delay_s: float


@dataclass(frozen=True)
class Cancel:
    """Stop a slow effect. It may finish all the same."""

    effect: SlowEffect


@dataclass(frozen=True)
class Discard:
    """Free whatever a late start allocated, once any `Release` of that epoch has ended."""

    epoch: int


@dataclass(frozen=True)
class PublishUrl:
    runtime: RuntimeInfo


@dataclass(frozen=True)
class RetractUrl:
    epoch: int


@dataclass(frozen=True)
class Forget:
    """Remove a tenant's stored state."""

    tenant: str


@dataclass(frozen=True)
class Reply:
    request: Request
    outcome: Outcome
    detail: str = ""
    rival: str | None = None  # the full fine-tune that keeps a tenant out


@dataclass(frozen=True)
class Exit:
    pass


Effect: TypeAlias = SlowEffect | Cancel | Discard | PublishUrl | RetractUrl | Forget | Reply | Exit
