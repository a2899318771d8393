"""The recorder turns a run's results into the steps of its history.

A step is stored together with its request's outcome, so a replay never adds it again. The totals of the batches before
it are not stored one by one, because they are rebuilt as the gradient is: from the snapshot, and by the replay.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from engine.records.history import BatchTotals, Step
from engine.records.requests import LoadCheckpoint, Request
from engine.records.training import ForwardBackward, Logprobs, OptimStep, Stepped
from engine.records.wire import Result
from engine.scheduling.queue.commands import ends_gradient
from engine.store.history import Histories

_RECENT_BATCHES = 200
# A moderate rise is judged by the median of this many losses, so that one hard batch does not count as divergence.
_JUDGED_STEPS = 3


def totals_of(request: ForwardBackward, result: Logprobs) -> BatchTotals:
    tokens, inputs = len(request.batch.tokens), request.batch.inputs
    if request.loss == "cross_entropy":
        weights = inputs["weights"]
        weight = float(np.abs(weights).sum(dtype=np.float64))
        return BatchTotals(tokens, result.loss, weight, unbounded_batches=int(weights.min() < 0))
    # A token without an advantage may have a placeholder for its sampler's logprob.
    has_advantage = inputs["advantages"] != 0
    count = int(np.count_nonzero(has_advantage))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = float(np.abs(result.logprobs - inputs["logprobs"]).sum(where=has_advantage, dtype=np.float64))
    return BatchTotals(tokens, result.loss, float(count), gap, gap_tokens=count, unbounded_batches=1)


class HistoryRecorder:
    """Follows one run's results, by their positions in the journal, since answers can overtake each other."""

    def __init__(self, run_id: str, history: Histories) -> None:
        self._run_id = run_id
        self._history = history
        progress = history.progress(run_id)
        self._first_loss = progress.first_loss
        self._latest = deque(history.latest(run_id, _JUDGED_STEPS - 1), maxlen=_JUDGED_STEPS - 1)
        # These are the totals of the batches that no step has taken yet, by position.
        self._batches = {progress.snapshot_position: progress.totals}
        self._ended_through = 0
        # These are the losses for each weighted token of the batches since the server started, and may include NaN.
        self.batch_losses: deque[float] = deque(maxlen=_RECENT_BATCHES)

    @property
    def step(self) -> int | None:
        return self._latest[-1].step if self._latest else None

    def record(self, request: Request, position: int, result: Result) -> Callable[[], None] | None:
        """Takes in a request's first result, and returns a function that writes what it adds to the history."""
        if isinstance(request, OptimStep) and isinstance(result, Stepped):
            return self._record_step(request, position, result)
        self.record_replay(request, position, result)
        if isinstance(result, Logprobs) and (totals := self._batches.get(position)) and totals.weight:
            self.batch_losses.append(totals.loss / totals.weight)
        if isinstance(request, LoadCheckpoint) and not self._latest:
            return partial(self._history.set_started_from, self._run_id, request.path)
        return None

    def record_replay(self, request: Request, position: int, result: Result) -> None:
        """Keeps the totals in line with the gradient. Seeing a request a second time changes nothing."""
        if ends_gradient(request):
            self._take_totals(position)
        elif isinstance(request, ForwardBackward) and not request.forward_only and position > self._ended_through:
            assert isinstance(result, Logprobs)
            self._batches[position] = totals_of(request, result)

    def store_with_snapshot(self, position: int) -> None:
        """Stores the totals of the batches through `position`, which a snapshot takes out of the journal."""
        self._history.set_snapshot_totals(self._run_id, position, self._totals_through(position))

    def _record_step(self, request: OptimStep, position: int, result: Stepped) -> Callable[[], None]:
        totals = self._take_totals(position)
        loss = _finite_mean(totals.loss, totals.weight)
        skipped = result.overflows or not math.isfinite(result.grad_norm)
        likelihood_loss = None if totals.unbounded_batches else loss
        first_loss = likelihood_loss if self._first_loss is None else None
        if first_loss is not None:
            self._first_loss = first_loss
        now = time.time()
        step = Step(
            # A run that resumes with an optimizer's state goes on from that optimizer's count.
            step=max((self.step or 0) + 1, result.step + skipped),
            loss=loss,
            learning_rate=request.params.learning_rate,
            grad_norm=_finite_mean(result.grad_norm, 1),
            tokens=totals.tokens,
            time=now,
            duration_s=max(now - self._latest[-1].time, 0) if self._latest else None,
            sampler_gap=_finite_mean(totals.gap, totals.gap_tokens),
            skipped=skipped,
            diverged=skipped or not math.isfinite(totals.loss) or self._has_blown_up(likelihood_loss),
        )
        self._latest.append(step)

        def write() -> None:
            self._history.add(self._run_id, step, position)
            if first_loss is not None:
                self._history.set_first_loss(self._run_id, first_loss)

        return write

    def _has_blown_up(self, loss: float | None) -> bool:
        """Returns whether the loss is far above where it began, or has stayed well above that."""
        first = self._first_loss
        if loss is None or first is None:
            return False
        losses = [loss, *(step.loss for step in self._latest if step.loss is not None)]
        return loss > first + max(first, 3) or statistics.median_low(losses) > first + max(first / 2, 1)

    def _totals_through(self, position: int) -> BatchTotals:
        return sum((totals for at, totals in self._batches.items() if at <= position), BatchTotals())

    def _take_totals(self, position: int) -> BatchTotals:
        totals = self._totals_through(position)
        self._batches = {at: later for at, later in self._batches.items() if at > position}
        self._ended_through = max(self._ended_through, position)
        return totals


def _finite_mean(total: float, count: float) -> float | None:
    return total / count if count and math.isfinite(total) else None
