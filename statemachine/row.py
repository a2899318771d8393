"""The shape of one row of the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from statemachine.data import Data
from statemachine.events import Event
from statemachine.terms import State

Guard: TypeAlias = Callable[[Data, Any], bool]
Action: TypeAlias = Callable[[Data, Any], None]


@dataclass(frozen=True)
class Row:
    """In a state of `at`, an event of `on` for which all of `when` and none of `unless` hold does `do`."""

    id: str
    on: Sequence[Any]  # event types; a report names its effect, as in `Done[Attach]`
    at: Sequence[State]
    do: Action
    why: str
    when: Sequence[Guard] = ()
    unless: Sequence[Guard] = ()
    to: State | None = None  # None stays

    @property
    def triggers(self) -> list[str]:
        return [_name(getattr(kind, "__origin__", kind), *getattr(kind, "__args__", ())) for kind in self.on]


def trigger_of(event: Event) -> str:
    effect = getattr(event, "effect", None)
    return _name(type(event), type(effect)) if effect else _name(type(event))


def _name(*types: type) -> str:
    return " ".join(kind.__name__ for kind in types)
