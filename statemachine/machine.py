"""Runs the table with the `transitions` library. An event goes in, and the transitions that it caused come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import transitions

from statemachine.data import Data
from statemachine.effects import Effect
from statemachine.events import Event, Settle
from statemachine.row import Row, trigger_of
from statemachine.table import TABLE
from statemachine.terms import State


@dataclass(frozen=True)
class Transition:
    """One firing of a row, with the effects that it ordered."""

    row: Row
    source: State
    dest: State
    epoch: int
    effects: tuple[Effect, ...]


class Machine:
    def __init__(self, data: Data, table: Sequence[Row] = TABLE) -> None:
        self.data = data
        self._fired: list[Transition] = []
        self._machine = transitions.Machine(
            data, states=State, initial=data.state, auto_transitions=False, ignore_invalid_triggers=True
        )
        for row in table:
            for trigger in row.triggers:
                self._machine.add_transition(
                    trigger,
                    source=list(row.at),
                    dest=row.to,
                    conditions=list(row.when),
                    unless=list(row.unless),
                    before=partial(self._act, row),
                )

    def handle(self, event: Event) -> list[Transition]:
        """Returns the transitions that an event causes. A stale event matches no row, and so changes nothing."""
        self._fired = []
        self._fire(event)
        while self._fire(Settle()):
            pass
        return self._fired

    def _fire(self, event: Event) -> bool:
        rows = self._machine.events.get(trigger_of(event))
        if rows is None or self.data.state.name not in rows.transitions:
            # `transitions` would log a warning for a trigger that has no row in this state.
            return False
        return rows.trigger(self.data, self.data, event)

    def _act(self, row: Row, data: Data, event: Event) -> None:
        row.do(data, event)
        self._fired.append(Transition(row, data.state, row.to or data.state, data.epoch, tuple(data.outbox)))
        data.outbox.clear()
