"""These figures tell the status page how a run's training is going. None of them is stored."""

from collections import deque

from engine.records.training import Logprobs, Stepped
from engine.records.wire import Result

_RECENT_LOSSES = 200


class RunStats:
    """A run's last optimizer step, and the loss per token of its recent batches."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.losses: deque[float] = deque(maxlen=_RECENT_LOSSES)

    def record(self, result: Result, tokens: int) -> None:
        if isinstance(result, Logprobs):
            self.losses.append(result.loss / tokens)
        elif isinstance(result, Stepped):
            self.step = result.step
