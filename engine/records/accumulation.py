"""Keeps track of whether a run's gradient is made of whole batches, so that no step applies part of one.

The SDK cuts a large batch into several requests, its parts, and marks none of them. The server sets the limits at which
it cuts, so a request is taken to continue the one before it if the SDK would have had to cut between them.

These records are stored with the run.
"""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from engine.records.base import Record

_DATUM_INDEX = re.compile(r"\bdata\[(\d+)\]")
_NEVER_ARRIVED = "a request never reached the server"


@dataclass(frozen=True)
class Part:
    """What shows whether a `forward` or `forward_backward` request is a piece of a larger batch."""

    objective: str  # the loss and its settings, which all parts of a batch share
    forward_only: bool
    datums: int = 1
    first_bytes: int = 0  # of its first datum, as the SDK counts them
    room_bytes: int | None = None  # left for a further datum, or None if its client never cuts
    started_at: float = 0.0  # when its upload began, on the monotonic clock


class Cuts(Record, frozen=True):
    """Where the latest batch has been cut so far."""

    objective: str = ""
    forward_only: bool = False
    last_seq: int = 0
    datums: tuple[int, ...] = ()  # in each part
    room_bytes: int | None = None  # in the last part
    looks_full: bool = False  # whether the last part had little room for more data like its own
    # `forward_backward_custom` cuts its backward pass where it cut its forward pass, whatever the sizes are by then.
    forward_datums: tuple[int, ...] = ()

    @property
    def is_continuation(self) -> bool:
        return len(self.datums) > 1

    def after(self, seq: int, part: Part) -> "Cuts":
        datums, forward_datums = (*self.datums, part.datums), self.forward_datums
        is_adjacent = seq == self.last_seq + 1
        is_alike = (part.objective, part.forward_only) == (self.objective, self.forward_only)
        was_cut = self.room_bytes is not None and part.first_bytes > self.room_bytes
        if not (is_adjacent and is_alike and (was_cut or datums == forward_datums[: len(datums)])):
            datums = (part.datums,)
            forward_datums = self.datums if is_adjacent and self.forward_only and not part.forward_only else ()
        looks_full = part.room_bytes is not None and part.room_bytes < 2 * part.first_bytes
        return Cuts(part.objective, part.forward_only, seq, datums, part.room_bytes, looks_full, forward_datums)

    def renumbered(self, message: str) -> str:
        """Returns an error about the last part with its data numbered as in the whole batch."""
        before = sum(self.datums[:-1])
        if not before:
            return message
        message = _DATUM_INDEX.sub(lambda found: f"data[{before + int(found[1])}]", message)
        return f"{message} (the {before} data sent just before this request are taken to be part of the failed batch)"


class Accumulation(Record, frozen=True):
    """What a run's gradient will hold once every request that it has accepted has run."""

    cuts: Cuts = Cuts()
    has_earlier_batches: bool = False  # whole ones, before the latest
    latest_from: int = 0  # the number of the latest batch's first request
    has_latest: bool = False  # some of the latest batch, or all of it
    cut_through: int = 0  # the number of the last request that continued a batch
    failure: str | None = None  # why the latest batch failed; a good batch after it clears this
    spoilage: str | None = None  # why the gradient is wrong in a way that only dropping it mends

    @property
    def step_refusal(self) -> str | None:
        cause = self.spoilage or self.failure
        return refusal_of_step(cause) if cause else None

    @property
    def has_only_failed_parts(self) -> bool:
        """Whether dropping the gradient takes out the accepted parts of a failed batch, and nothing else."""
        return bool(self.failure) and self.has_latest and not (self.has_earlier_batches or self.spoilage)

    def may_get_more_failed_parts(self, last_seq: int) -> bool:
        return bool(self.failure) and self.cuts.looks_full and self.cuts.last_seq == last_seq

    def emptied(self) -> "Accumulation":
        return Accumulation(cuts=self.cuts, latest_from=self.latest_from, cut_through=self.cut_through)

    def with_part(self, seq: int, part: Part) -> "Accumulation":
        """Returns the state in which a request has arrived, and is yet to be accepted or refused."""
        state = replace(self, cuts=self.cuts.after(seq, part))
        if part.forward_only:
            return state
        return replace(state, cut_through=seq) if state.cuts.is_continuation else state._with_new_batch(seq)

    def with_accepted_part(self) -> "Accumulation":
        state = self.emptied() if self.has_only_failed_parts else self
        return replace(state, has_latest=True, failure=None)

    def with_refused_part(self, cause: str) -> "Accumulation":
        return replace(self, failure=self.failure if self.cuts.is_continuation and self.failure else cause)

    def with_gap(self, seq: int) -> "Accumulation":
        """Returns the state after numbers from `seq` on never arrived. They may have been a batch, or part of one."""
        if self.has_latest and self.cuts.last_seq == seq - 1 and self.cuts.looks_full:
            return self.spoiled(_NEVER_ARRIVED)
        return replace(self._with_new_batch(seq), failure=_NEVER_ARRIVED)

    def with_late_failure(self, seq: int, cause: str) -> "Accumulation":
        """Returns the state after an accepted part has failed, with no step behind it yet."""
        may_be_cut, is_latest = seq <= self.cut_through, seq >= self.latest_from
        if may_be_cut and not (is_latest and self.has_latest):
            return self.spoiled(cause)
        return replace(self, has_latest=may_be_cut, failure=cause) if is_latest else self

    def spoiled(self, cause: str) -> "Accumulation":
        return replace(self, spoilage=self.spoilage or cause)

    def _with_new_batch(self, seq: int) -> "Accumulation":
        if self.has_only_failed_parts:  # They stay until a part is accepted, and are dropped ahead of it.
            return replace(self, latest_from=seq)
        return replace(
            self,
            has_earlier_batches=self.has_earlier_batches or self.has_latest,
            latest_from=seq,
            has_latest=False,
            failure=None,
            spoilage=self.spoilage or (self.failure if self.has_latest else None),
        )


def refusal_of_step(cause: str) -> str:
    return (
        f"optim_step was not applied, because a request before it failed: {cause}. The gradient since the last step is "
        "dropped, so send all of its batches again; the weights and the optimizer's state are as they were"
    )
