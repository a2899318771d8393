"""All that the machine knows. Guards read it, and only actions change it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from statemachine.effects import Cancel, Effect, SlowEffect, StartRuntime
from statemachine.events import NeedFallback, Prewarm, Request
from statemachine.tenants import Tenants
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
    policy: Policy
    tenants: Tenants = field(default_factory=Tenants)
    epoch: int = 0  # of the latest start, whether or not it succeeded

    state: State = State.COLD
    service: ServicePhase = ServicePhase.OPEN
    runtime: RuntimeInfo | None = None  # set by C1, cleared by a drain, and written by nothing else
    trainer: TrainerPhase = TrainerPhase.OFF
    pinned: bool = False  # the service itself wants inference up
    lingering: bool = False  # keep-warm is on, and the idle timer has not fired
    dedicated: bool = False  # this runtime was given to a full fine-tune, and ends with it
    faults: int = 0  # since a tenant was last attached

    prewarms: dict[Prewarm, int] = field(default_factory=dict)  # each with its strikes
    unloads: list[Request] = field(default_factory=list)  # shutdowns too: all are answered in COLD
    fallbacks: list[NeedFallback] = field(default_factory=list)  # answered once the trainer is up
    # By ticket. A completion counts only if its effect is here.
    awaited: dict[int, SlowEffect] = field(default_factory=dict)
    tickets: int = 0
    outbox: list[Effect] = field(default_factory=list)

    @property
    def starting(self) -> bool:
        return any(isinstance(effect, StartRuntime) for effect in self.awaited.values())

    def emit(self, effect: Effect) -> None:
        self.outbox.append(effect)

    def begin(self, kind: type[SlowEffect], /, **details: Any) -> None:
        self.tickets += 1
        effect = self.awaited[self.tickets] = kind(self.tickets, self.epoch, **details)
        self.emit(effect)

    def end(self, effect: SlowEffect) -> None:
        del self.awaited[effect.ticket]

    def cancel(self, kind: type[SlowEffect]) -> None:
        for effect in [effect for effect in self.awaited.values() if isinstance(effect, kind)]:
            self.end(effect)
            self.emit(Cancel(effect))
