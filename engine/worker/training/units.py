"""Cuts one tenant's data into units, in which a shared prefix is computed once.

A unit is never split between passes, and its gradient is summed by itself. Units follow from the data and the
settings alone, so the gradient has the same bits however they are then packed with other tenants' units.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.records.base import Array
from engine.worker.batch.images import SequenceImages
from engine.worker.batch.packed import NO_PARENT
from engine.worker.memory.plan import MemoryPlan
from engine.worker.training.job import Datum, TrainingJob

_LEAST_SHARED = 1 / 8  # of a datum; a shorter prefix saves less than it costs to keep data together


@dataclass(frozen=True, eq=False)
class Unit:
    """A forest of spans, in depth-first order."""

    data: list[Datum]
    tokens: Array
    lengths: Array  # these three as in `PackedBatch`
    firsts: Array
    parents: Array
    sources: list[Array]  # for each datum, the row of each of its tokens
    images: list[SequenceImages | None]  # for each span, those of a datum that it is part of

    @property
    def job(self) -> TrainingJob:
        """Any of its jobs: they have one tenant and one objective."""
        return self.data[0].job

    @property
    def tenant(self) -> str:
        return self.job.command.tenant


def plan_units(data: Sequence[Datum], sharing_tokens: int | None, plan: MemoryPlan) -> list[Unit]:
    """Largest first, so that one which cannot fit fails before any gradient is added. With None, one for each datum."""
    groups: list[list[tuple[Datum, int]]] = []
    rows, micro_batch_tokens = 0, plan.micro_batch_tokens
    # Sorted, each datum shares its longest prefix with the one before it.
    for datum in sorted(data, key=lambda datum: datum.content_ids.tobytes()):
        length, shared, limit = len(datum.tokens), 0, 0
        if groups and sharing_tokens:
            shared = _common_prefix(groups[-1][-1][0].content_ids, datum.content_ids) // sharing_tokens * sharing_tokens
            shared *= shared >= length * _LEAST_SHARED
            limit = micro_batch_tokens * 3 // 4 if shared else micro_batch_tokens // 8
            if 2 * shared > length:
                limit = max(limit, length * 2 if length < 4 * micro_batch_tokens else length * 5 // 4)
        if rows + length - shared > min(limit, plan.longest_sequence):
            groups.append([])
            rows = shared = 0
        groups[-1].append((datum, shared))
        rows += length - shared
    return sorted(map(_unit, groups), key=lambda unit: -len(unit.tokens))


def _common_prefix(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _unit(group: list[tuple[Datum, int]]) -> Unit:
    sources: list[Array] = []
    before: dict[int, int] = {}  # for a row where a datum's own tokens start, the row of the token before
    rows = 0
    for datum, shared in group:
        own = np.arange(rows, rows + len(datum.tokens) - shared)
        sources.append(np.concatenate([sources[-1][:shared], own]) if shared else own)
        if len(own):
            before[rows] = int(sources[-1][shared - 1]) if shared else NO_PARENT
        rows += len(own)
    edges = np.unique([*before, *(row + 1 for row in before.values()), rows])
    previous = np.array([before.get(start, start - 1) for start in edges[:-1].tolist()])
    tokens = np.concatenate([datum.tokens[shared:] for datum, shared in group])
    positions = np.concatenate([np.arange(shared, len(datum.tokens)) for datum, shared in group])
    parents = np.searchsorted(edges, previous, "right") - 1
    data, ends = [datum for datum, _ in group], np.cumsum([len(datum.tokens) - shared for datum, shared in group])
    images = [data[owner].images for owner in np.searchsorted(ends, edges[:-1], "right").tolist()]
    return Unit(data, tokens, np.diff(edges), positions[edges[:-1]], parents, sources, images)
