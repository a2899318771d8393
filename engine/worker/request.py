"""A command inside the worker, with the way to answer it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from engine.records.errors import Failure, WarmloopError
from engine.records.sampling import Progress
from engine.records.weights import Stored
from engine.records.wire import Command, Ok, Result

Answer: TypeAlias = Callable[[Result | Progress | Failure], None]  # may be called from any thread


class Account(NamedTuple):
    """Whom work is charged to."""

    user: str
    tenant: str


@dataclass(frozen=True, eq=False)
class Request:
    id: int  # unique in this worker; a `Cancel` names it
    user: str
    command: Command
    answer: Answer


def answer_when_done(answer: Answer, work: Future[Stored] | Future[None]) -> None:
    def deliver(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            answer(done.result() or Ok())
        else:
            answer(Failure.of(error) if isinstance(error, WarmloopError) else Failure("server", repr(error)))

    work.add_done_callback(deliver)
