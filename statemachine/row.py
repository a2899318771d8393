"""Defines a row of the table, and the trigger names by which events find their rows."""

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
    """One rule of the table.

    It matches an event of a type in `on`, in a state in `at`, if every guard in `when` holds and none in `unless` does.
    Then it runs the action `do`, and moves to the state `to`. Without `to`, the state stays as it is.
    """

    id: str
    # A report's type names its effect too, as `Done[Attach]` does.
    on: Sequence[Any]
    at: Sequence[State]
    do: Action
    why: str
    when: Sequence[Guard] = ()
    unless: Sequence[Guard] = ()
    to: State | None = None

    @property
    def triggers(self) -> list[str]:
        return [_name(getattr(kind, "__origin__", kind), *getattr(kind, "__args__", ())) for kind in self.on]


def trigger_of(event: Event) -> str:
    """Returns the name under which an event's rows are registered, such as `Create` or `Done Attach`."""
    effect = getattr(event, "effect", None)
    return _name(type(event), type(effect)) if effect else _name(type(event))


def _name(*types: type) -> str:
    return " ".join(kind.__name__ for kind in types)
