"""Cuts one request's data into units, in which a shared prefix is computed once.

A unit is never split between micro-batches, and its gradient is summed by itself. Units follow from the data and
the settings alone, so the gradient has the same bits however they are then packed with other tenants' units.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.records.base import Array
from engine.worker.batch.images import SequenceImages
from engine.worker.batch.packed import NO_PARENT
from engine.worker.memory.plan import MemoryPlan
from engine.worker.training.job import Datum, TrainingJob

# A prefix is shared only if it is this fraction of a datum. A shorter one saves less than keeping data together costs.
_LEAST_SHARED = 1 / 8


@dataclass(frozen=True, eq=False)
class Unit:
    """Data that run together, laid out as a forest of spans in depth-first order. Each shared prefix is one span."""

    data: list[Datum]
    tokens: Array
    # These give each span's length, first position and parent span, as in `PackedBatch`.
    lengths: Array
    firsts: Array
    parents: Array
    # For each datum, this gives the row of each of its tokens.
    sources: list[Array]
    # For each span, this gives the images of a datum that the span is part of.
    images: list[SequenceImages | None]

    @property
    def job(self) -> TrainingJob:
        return self.data[0].job

    @property
    def tenant(self) -> str:
        return self.job.command.tenant


def plan_units(data: Sequence[Datum], sharing_tokens: int | None, plan: MemoryPlan) -> list[Unit]:
    """Returns the data's units, largest first, so that one which cannot fit fails before any gradient is added.

    Shared prefixes are cut to a multiple of `sharing_tokens`. If that is None, each datum is a unit of its own.
    """
    # A group lists a unit's data, each with the number of tokens that it shares with the one before it.
    groups: list[list[tuple[Datum, int]]] = []
    rows = 0
    # In sorted order, each datum shares its longest prefix with the one before it.
    for datum in sorted(data, key=lambda datum: datum.content_ids.tobytes()):
        length = len(datum.tokens)
        shared = limit = 0
        if groups and sharing_tokens:
            previous, _ = groups[-1][-1]
            shared = _common_prefix(previous.content_ids, datum.content_ids) // sharing_tokens * sharing_tokens
            if shared < length * _LEAST_SHARED:
                shared = 0
            limit = _most_rows(length, shared, plan.micro_batch_tokens)
        if rows + length - shared > min(limit, plan.longest_sequence):
            groups.append([])
            rows = shared = 0
        groups[-1].append((datum, shared))
        rows += length - shared
    return sorted(map(_unit, groups), key=lambda unit: -len(unit.tokens))


def _most_rows(length: int, shared: int, micro_batch_tokens: int) -> int:
    """Returns how large a unit may grow by taking in a datum. The more the datum shares, the larger it may be.

    Small units pack better with other tenants' units, but each new unit computes its prefix again.
    """
    if not shared:
        return micro_batch_tokens // 8
    limit = micro_batch_tokens * 3 // 4
    if 2 * shared <= length:
        return limit
    return max(limit, length * 2 if length < 4 * micro_batch_tokens else length * 5 // 4)


def _common_prefix(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _unit(group: list[tuple[Datum, int]]) -> Unit:
    sources: list[Array] = []
    # This maps each row at which a datum's own tokens start to the row of the token before them.
    before: dict[int, int] = {}
    rows = 0
    for datum, shared in group:
        own = np.arange(rows, rows + len(datum.tokens) - shared)
        sources.append(np.concatenate([sources[-1][:shared], own]) if shared else own)
        if len(own):
            before[rows] = int(sources[-1][shared - 1]) if shared else NO_PARENT
        rows += len(own)
    # A span ends where a datum's own tokens do, and wherever another datum branches off.
    edges = np.unique([*before, *(row + 1 for row in before.values()), rows])
    previous = np.array([before.get(start, start - 1) for start in edges[:-1].tolist()])
    tokens = np.concatenate([datum.tokens[shared:] for datum, shared in group])
    positions = np.concatenate([np.arange(shared, len(datum.tokens)) for datum, shared in group])
    parents = np.searchsorted(edges, previous, "right") - 1
    data = [datum for datum, _ in group]
    ends = np.cumsum([len(datum.tokens) - shared for datum, shared in group])
    images = [data[owner].images for owner in np.searchsorted(ends, edges[:-1], "right").tolist()]
    return Unit(data, tokens, np.diff(edges), positions[edges[:-1]], parents, sources, images)
