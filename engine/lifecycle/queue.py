"""A model's queue of events. Only its one consumer touches the state machine, so nothing needs a lock."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from engine.lifecycle.history import TransitionHistory
from engine.records.errors import ConflictError, NotFoundError, OverloadedError, ServerError, WarmloopError
from statemachine.effects import Answer, Effect, Exit
from statemachine.events import Event, RequestEvent
from statemachine.machine import Machine
from statemachine.terms import Outcome

_ERRORS = {
    Outcome.GONE: NotFoundError,
    Outcome.CONFLICT: ConflictError,
    Outcome.UNAVAILABLE: OverloadedError,
    Outcome.FAILED: ServerError,
}


def error_of(reply: Answer) -> WarmloopError:
    return _ERRORS[reply.outcome](reply.detail)


class EventQueue:
    def __init__(self, machine: Machine, history: TransitionHistory) -> None:
        self.history = history
        self._machine = machine
        self._inbox, self._events = anyio.create_memory_object_stream[Event](math.inf)
        self._askers: dict[RequestEvent, MemoryObjectSendStream[Answer]] = {}

    def post(self, event: Event) -> None:
        """Adds an event without waiting for its outcome. An event that comes after the shutdown is dropped."""
        with suppress(anyio.ClosedResourceError):
            self._inbox.send_nowait(event)

    async def submit(self, request: RequestEvent) -> None:
        """Adds a request and returns once it has come true, or raises the reason why it will not.

        Cancelling the wait does not withdraw the request.
        """
        # Replies find their requests by identity, and a caller may submit one object twice.
        request = copy.copy(request)
        asker, replies = anyio.create_memory_object_stream[Answer](1)
        with asker, replies:
            self._askers[request] = asker
            try:
                self._inbox.send_nowait(request)
                reply = await replies.receive()
            except (anyio.ClosedResourceError, anyio.EndOfStream):
                raise OverloadedError("the server has shut down") from None
            finally:
                del self._askers[request]
        if reply.outcome is not Outcome.OK:
            raise error_of(reply)

    async def consume(self, carry_out: Callable[[Effect], None]) -> None:
        """Feeds events to the machine. It returns after `Exit`, once the events queued by then are answered."""
        try:
            async for event in self._events:
                for transition in self._machine.handle(event):
                    self.history.record(event, transition)
                    for effect in transition.effects:
                        self._dispatch(effect, carry_out)
        finally:
            self._events.close()
            self._inbox.close()
            for asker in self._askers.values():
                asker.close()

    def _dispatch(self, effect: Effect, carry_out: Callable[[Effect], None]) -> None:
        match effect:
            case Answer(request):
                carry_out(effect)
                if asker := self._askers.get(request):
                    asker.send_nowait(effect)
            case Exit():
                self._inbox.close()
            case _:
                carry_out(effect)
