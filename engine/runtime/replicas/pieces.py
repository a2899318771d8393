"""A routed sample runs as one or more pieces, each with some of its sequences, and their answers are joined again.

A sequence's tokens depend on its place in the request and not on its piece, so cutting a request changes no result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from engine.records.errors import WarmloopError, WorkerLostError
from engine.records.sampling import Progress, Sample, Samples
from engine.records.wire import Result
from engine.runtime.processes.link import PendingCall
from engine.runtime.replicas.replica import Replica


@dataclass(eq=False, slots=True)
class SamplePiece:
    """Consecutive sequences of a request. They run on one replica, and on a second if the first stalls."""

    request: "RoutedSample"
    command: Sample
    # This is what the piece adds to its replica's load.
    work: int
    calls: dict[Replica, PendingCall] = field(default_factory=dict)
    # The first replica to stream or to answer is the one whose result counts.
    winner: Replica | None = None
    outcome: Result | WarmloopError | None = None

    def choose(self, replica: Replica) -> bool:
        """Makes the replica the winner unless there is one, and returns whether it is."""
        if self.winner is None:
            self.winner = replica
            for other, call in self.calls.items():
                if other is not replica:
                    call.cancel()
        return self.winner is replica


class RoutedSample:
    """A sample in flight. Its caller waits on `pending`."""

    def __init__(self, on_progress: Callable[[Progress], None] | None, user: str) -> None:
        self.user = user
        self.pieces: list[SamplePiece] = []
        self.pending = PendingCall(on_progress, self._cancel)
        self.is_cancelled = False
        self._error: WarmloopError | None = None
        self._has_ended = False

    def send(self, piece: SamplePiece, replica: Replica, command: Sample) -> PendingCall:
        on_progress = partial(self._pass_on, piece, replica) if self.pending.on_progress else None
        piece.calls[replica] = replica.link.send(command, on_progress, user=self.user)
        if self.is_cancelled:
            piece.calls[replica].cancel()
        return piece.calls[replica]

    def take(self, piece: SamplePiece, replica: Replica, outcome: Result | WarmloopError) -> None:
        """Takes one replica's answer to a piece, and ends the request if that decides it."""
        is_lost = isinstance(outcome, WorkerLostError)
        if is_lost and piece.winner is None and not all(call.is_lost for call in piece.calls.values()):
            return
        if not piece.choose(replica) or self._has_ended:
            return
        piece.outcome = outcome
        self.pending.device_s += piece.calls[replica].device_s
        if isinstance(outcome, WarmloopError) and self._error is None:
            self._error = outcome
            self._cancel()
        # After any other error the remaining pieces are waited for, so that their device time is charged.
        if is_lost or all(each.outcome is not None for each in self.pieces):
            self._has_ended = True
            self.pending.settle(self._error or self._joined())

    def _joined(self) -> Samples:
        answers = [piece.outcome for piece in self.pieces if isinstance(piece.outcome, Samples)]
        return replace(answers[0], completions=tuple(each for answer in answers for each in answer.completions))

    def _pass_on(self, piece: SamplePiece, replica: Replica, progress: Progress) -> None:
        if piece.choose(replica) and not self._has_ended and self.pending.on_progress:
            self.pending.on_progress(Progress(piece.command.first_index + progress.index, progress.gained))

    def _cancel(self) -> None:
        self.is_cancelled = True
        for piece in self.pieces:
            for call in piece.calls.values():
                call.cancel()
