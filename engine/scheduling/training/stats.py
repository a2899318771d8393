"""How a run's training is going, for the status page. None of it is stored."""

from collections import deque

from engine.records.training import Logprobs, Stepped
from engine.records.wire import Result

_RECENT_LOSSES = 200


class RunStats:
    def __init__(self) -> None:
        self.step: int | None = None
        self.losses: deque[float] = deque(maxlen=_RECENT_LOSSES)  # per token

    def record(self, result: Result, tokens: int) -> None:
        if isinstance(result, Logprobs):
            self.losses.append(result.loss / tokens)
        elif isinstance(result, Stepped):
            self.step = result.step
