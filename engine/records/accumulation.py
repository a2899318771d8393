"""These records say whether a run's gradient is made of whole batches. They are stored with the run.

The SDK cuts a large batch into several requests, its parts. `scheduling/training/accumulation.py` has the rules.
"""

from dataclasses import dataclass

from engine.records.base import Record


@dataclass(frozen=True)
class BatchPart:
    """The facts that show whether a `forward` or `forward_backward` request is a piece of a larger batch."""

    # This is the loss with its settings, which all parts of a batch share.
    objective: str
    forward_only: bool
    datums: int = 1
    # This is the size of its first datum, as the SDK counts it.
    first_bytes: int = 0
    # This much room was left for a further datum. It is None if the client never cuts batches.
    room_bytes: int | None = None
    # This is when its upload began, on the monotonic clock.
    started_at: float = 0.0


class Cuts(Record, frozen=True):
    """The places at which the latest batch has been cut so far."""

    objective: str = ""
    forward_only: bool = False
    last_seq: int = 0
    # This is the number of data in each part.
    datums: tuple[int, ...] = ()
    # The last part had this much room left.
    room_bytes: int | None = None
    # The last part had little room for more data like its own.
    looks_full: bool = False
    # `forward_backward_custom` cuts its backward pass where it cut its forward pass, whatever the sizes are by then.
    forward_datums: tuple[int, ...] = ()

    @property
    def is_continuation(self) -> bool:
        return len(self.datums) > 1


class Accumulation(Record, frozen=True):
    """What a run's gradient will hold once every request that it has accepted has run."""

    cuts: Cuts = Cuts()
    # The gradient holds whole batches from before the latest one.
    has_earlier_batches: bool = False
    # This is the number of the latest batch's first request.
    latest_from: int = 0
    # The gradient holds some or all of the latest batch.
    has_latest: bool = False
    # This is the number of the last request that continued a batch.
    cut_through: int = 0
    # This is why the latest batch failed. A good batch after it clears this.
    failure: str | None = None
    # This is why the gradient is wrong in a way that only dropping it mends.
    spoilage: str | None = None

    @property
    def has_only_failed_parts(self) -> bool:
        """Whether dropping the gradient takes out the accepted parts of a failed batch, and nothing else."""
        return bool(self.failure) and self.has_latest and not (self.has_earlier_batches or self.spoilage)
