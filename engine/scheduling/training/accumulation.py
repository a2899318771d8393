"""These rules track whether a run's gradient is made of whole batches, so that no step applies part of one.

The SDK cuts a large batch into several requests, its parts, and marks none of them. The server sets the limits at which
it cuts, so a request is taken to continue the one before it if the SDK would have had to cut between them.

Every function is pure. The state is an `Accumulation`, which is stored with the run.
"""

import re

from msgspec.structs import replace

from engine.records.accumulation import Accumulation, BatchPart, Cuts

_DATUM_INDEX = re.compile(r"\bdata\[(\d+)\]")
_NEVER_ARRIVED = "a request never reached the server"


def with_part(state: Accumulation, seq: int, part: BatchPart) -> Accumulation:
    """Returns the state in which a request has arrived, and is yet to be accepted or refused."""
    state = replace(state, cuts=_cuts_after(state.cuts, seq, part))
    if part.forward_only:
        return state
    return replace(state, cut_through=seq) if state.cuts.is_continuation else _with_new_batch(state, seq)


def with_accepted_part(state: Accumulation) -> Accumulation:
    """Returns the state in which the part that has arrived is queued, behind the drop of any failed parts."""
    if state.has_only_failed_parts:
        state = emptied(state)
    return replace(state, has_latest=True, failure=None)


def with_refused_part(state: Accumulation, cause: str) -> Accumulation:
    """Returns the state in which the latest batch has failed. A batch keeps the cause of its first failure."""
    return replace(state, failure=state.failure if state.cuts.is_continuation and state.failure else cause)


def with_gap(state: Accumulation, seq: int) -> Accumulation:
    """Returns the state after numbers from `seq` on never arrived. They may have been a batch, or part of one."""
    if state.has_latest and state.cuts.last_seq == seq - 1 and state.cuts.looks_full:
        return spoiled(state, _NEVER_ARRIVED)
    return replace(_with_new_batch(state, seq), failure=_NEVER_ARRIVED)


def with_late_failure(state: Accumulation, seq: int, cause: str) -> Accumulation:
    """Returns the state after an accepted part has failed, with no step behind it yet."""
    may_be_cut = seq <= state.cut_through
    is_latest = seq >= state.latest_from
    if may_be_cut and not (is_latest and state.has_latest):
        return spoiled(state, cause)
    return replace(state, has_latest=may_be_cut, failure=cause) if is_latest else state


def spoiled(state: Accumulation, cause: str) -> Accumulation:
    """Returns the state in which the next step must drop the gradient, whatever batches come before it."""
    return replace(state, spoilage=state.spoilage or cause)


def emptied(state: Accumulation) -> Accumulation:
    """Returns the state after the gradient has been applied or dropped."""
    return Accumulation(cuts=state.cuts, latest_from=state.latest_from, cut_through=state.cut_through)


def may_get_more_failed_parts(state: Accumulation, last_seq: int) -> bool:
    """Returns whether the run's last request was a full part of a failed batch, so that more parts may follow."""
    return bool(state.failure) and state.cuts.looks_full and state.cuts.last_seq == last_seq


def renumbered(cuts: Cuts, message: str) -> str:
    """Returns an error about the last part with its data numbered as in the whole batch."""
    before = sum(cuts.datums[:-1])
    if not before:
        return message
    message = _DATUM_INDEX.sub(lambda found: f"data[{before + int(found[1])}]", message)
    return f"{message} (the {before} data sent just before this request are taken to be part of the failed batch)"


def refusal_of_step(cause: str) -> str:
    return (
        f"optim_step was not applied, because a request before it failed: {cause}. The gradient since the last step is "
        "dropped, so send all of its batches again; the weights and the optimizer's state are as they were"
    )


def _cuts_after(cuts: Cuts, seq: int, part: BatchPart) -> Cuts:
    """Returns the cuts with the part added to the latest batch, if it continues that one, or else as a new batch."""
    datums = (*cuts.datums, part.datums)
    forward_datums = cuts.forward_datums
    is_adjacent = seq == cuts.last_seq + 1
    is_alike = (part.objective, part.forward_only) == (cuts.objective, cuts.forward_only)
    was_cut = cuts.room_bytes is not None and part.first_bytes > cuts.room_bytes
    if not (is_adjacent and is_alike and (was_cut or datums == forward_datums[: len(datums)])):
        datums = (part.datums,)
        forward_datums = cuts.datums if is_adjacent and cuts.forward_only and not part.forward_only else ()
    return Cuts(
        objective=part.objective,
        forward_only=part.forward_only,
        last_seq=seq,
        datums=datums,
        room_bytes=part.room_bytes,
        looks_full=part.room_bytes is not None and part.room_bytes < 2 * part.first_bytes,
        forward_datums=forward_datums,
    )


def _with_new_batch(state: Accumulation, seq: int) -> Accumulation:
    if state.has_only_failed_parts:  # They stay until a part is accepted, and are dropped ahead of it.
        return replace(state, latest_from=seq)
    return replace(
        state,
        has_earlier_batches=state.has_earlier_batches or state.has_latest,
        latest_from=seq,
        has_latest=False,
        failure=None,
        spoilage=state.spoilage or (state.failure if state.has_latest else None),
    )
