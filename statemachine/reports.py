"""The events that report back to the machine that a slow effect has ended, or that processes are lost."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from statemachine.effects import SlowEffect
from statemachine.events import Event
from statemachine.terms import ReplicaId, RuntimeInfo

EffectT = TypeVar("EffectT", bound=SlowEffect, covariant=True)


@dataclass(frozen=True, eq=False)
class Done(Event, Generic[EffectT]):
    effect: EffectT
    # Only a `StartRuntime` fills this in.
    runtime: RuntimeInfo | None = None


@dataclass(frozen=True, eq=False)
class Failed(Event, Generic[EffectT]):
    effect: EffectT


@dataclass(frozen=True, eq=False)
class RuntimeLost(Event):
    """Something that this epoch's whole runtime needs, such as vLLM, has crashed, hung or gone away."""

    epoch: int


@dataclass(frozen=True, eq=False)
class ReplicaLost(Event):
    """One replica has crashed or hung, or its part of the placement group has gone away."""

    epoch: int
    replica: ReplicaId
