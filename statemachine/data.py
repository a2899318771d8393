"""Everything that the machine knows. Guards read it, and only actions change it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from statemachine.effects import CancelEffect, Effect, SlowEffect, StartRuntime
from statemachine.events import NeedFallback, Prewarm, RequestEvent
from statemachine.replicas import ReplicaPhase, ReplicaState
from statemachine.tenants import TenantStates
from statemachine.terms import Policy, RuntimeInfo, State


class ServicePhase(StrEnum):
    OPEN = auto()
    CLOSING = auto()
    CLOSED = auto()


class TrainerPhase(StrEnum):
    OFF = auto()
    STARTING = auto()
    UP = auto()
    STOPPING = auto()


@dataclass
class Data:
    """The state of one base model's machine.

    A runtime is *pinned* while a prewarm keeps inference up without any tenant. It is *lingering* while it is idle but
    kept warm, until the idle timer fires. It is *dedicated* once it has been given to a full fine-tune, and it ends
    when that leaves. A *strike* is a runtime that failed while a request waited for it.
    """

    policy: Policy
    tenants: TenantStates = field(default_factory=TenantStates)
    # This is the epoch of the latest start, whether or not that succeeded.
    epoch: int = 0

    state: State = State.COLD
    service: ServicePhase = ServicePhase.OPEN
    # Only `publish` sets this, and only a drain clears it.
    runtime: RuntimeInfo | None = None
    # These are the live runtime's replicas, by index.
    replicas: list[ReplicaState] = field(default_factory=list)
    trainer: TrainerPhase = TrainerPhase.OFF
    pinned: bool = False
    lingering: bool = False
    dedicated: bool = False
    # A balance timer is running.
    balancing: bool = False
    # This counts the runtimes that have failed since a tenant was last attached, and lengthens the backoff.
    faults: int = 0

    # Each waiting prewarm is mapped to its strikes.
    prewarms: dict[Prewarm, int] = field(default_factory=dict)
    # Unloads and shutdowns wait here until the state is COLD.
    unloads: list[RequestEvent] = field(default_factory=list)
    # These requests wait until the trainer is up.
    fallbacks: list[NeedFallback] = field(default_factory=list)
    # These are the slow effects in flight, by ticket. A completion counts only if its effect is here.
    awaited: dict[int, SlowEffect] = field(default_factory=dict)
    tickets: int = 0
    outbox: list[Effect] = field(default_factory=list)

    @property
    def starting(self) -> bool:
        return any(isinstance(effect, StartRuntime) for effect in self.awaited.values())

    def up_replicas(self) -> list[ReplicaState]:
        """Returns the replicas that are up. The one with the fewest runs comes first, and the fullest last."""
        up = [replica for replica in self.replicas if replica.phase is ReplicaPhase.UP]
        return sorted(up, key=lambda replica: len(self.tenants.living_on(replica.id.index)))

    def emit(self, effect: Effect) -> None:
        self.outbox.append(effect)

    def begin(self, kind: type[SlowEffect], /, **details: Any) -> None:
        """Emits a slow effect with a new ticket, and awaits its completion."""
        self.tickets += 1
        effect = self.awaited[self.tickets] = kind(self.tickets, self.epoch, **details)
        self.emit(effect)

    def end(self, effect: SlowEffect) -> None:
        del self.awaited[effect.ticket]

    def cancel(self, kind: type[SlowEffect], /, **details: Any) -> None:
        """Cancels the awaited effects of this kind whose fields have these values."""
        of_kind = [effect for effect in self.awaited.values() if isinstance(effect, kind)]
        for effect in [effect for effect in of_kind if details.items() <= vars(effect).items()]:
            self.end(effect)
            self.emit(CancelEffect(effect))
