"""These records make up a run's history."""

import msgspec
from msgspec.structs import astuple

from engine.records.base import Record


class Step(msgspec.Struct, frozen=True, gc=False):
    """One optimizer step, as the history route returns it. A number that is not finite is None."""

    step: int
    # This is the loss for each weighted token, over all the batches whose gradient the step took.
    loss: float | None = None
    learning_rate: float = 0.0
    grad_norm: float | None = None
    # This counts the batches' tokens, with or without weight.
    tokens: int = 0
    time: float = 0.0
    # This is the time since the run's previous step.
    duration_s: float | None = None
    # This is the mean absolute difference between the trainer's logprobs and the sampler's, for an RL loss.
    sampler_gap: float | None = None
    # The weights stayed as they were, because the gradient or the update was not finite.
    skipped: bool = False
    diverged: bool = False


class BatchTotals(Record, frozen=True):
    """Sums over the batches that a gradient holds. They are stored with a snapshot, which holds that gradient."""

    tokens: int = 0
    loss: float = 0.0
    # This sums the magnitudes of cross-entropy's weights, and counts each token that has an advantage as 1.
    weight: float = 0.0
    gap: float = 0.0
    gap_tokens: int = 0
    # This counts the batches whose loss is no log-likelihood, so that its size says nothing about divergence.
    unbounded_batches: int = 0

    def __add__(self, other: "BatchTotals") -> "BatchTotals":
        return BatchTotals(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))
