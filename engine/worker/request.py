"""A command as the worker holds it, together with who sent it and the function that answers it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from engine.records.errors import Failure, WarmloopError
from engine.records.sampling import Progress
from engine.records.weights import Stored
from engine.records.wire import Command, Ok, Result

# An answer may be given from any thread.
Answer: TypeAlias = Callable[[Result | Progress | Failure], None]


class Account(NamedTuple):
    """The user and the tenant to whom work is charged."""

    user: str
    tenant: str


@dataclass(frozen=True, eq=False)
class Request:
    """A command that has reached the worker, and awaits its answer."""

    # The id is unique within this worker, and is what a `Cancel` names.
    id: int
    user: str
    command: Command
    answer: Answer


def answer_when_done(answer: Answer, work: Future[Stored] | Future[None]) -> None:
    """Answers with the outcome of background work once it ends, on the thread that ran it."""

    def deliver(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            answer(done.result() or Ok())
        else:
            answer(Failure.of(error) if isinstance(error, WarmloopError) else Failure("server", repr(error)))

    work.add_done_callback(deliver)
