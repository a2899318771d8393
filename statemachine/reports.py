"""The events by which the world reports back: a slow effect has ended, or the runtime is lost."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from statemachine.effects import SlowEffect
from statemachine.events import Event
from statemachine.terms import RuntimeInfo

EffectT = TypeVar("EffectT", bound=SlowEffect, covariant=True)


@dataclass(frozen=True, eq=False)
class Done(Event, Generic[EffectT]):
    effect: EffectT
    runtime: RuntimeInfo | None = None  # what a `StartRuntime` made


@dataclass(frozen=True, eq=False)
class Failed(Event, Generic[EffectT]):
    effect: EffectT


@dataclass(frozen=True, eq=False)
class RuntimeLost(Event):
    """A process or the placement group of this epoch went away unasked."""

    epoch: int
