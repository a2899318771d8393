"""Cuts one request's data into units, in which a shared prefix is computed once.

A unit is never split between micro-batches, and its gradient is summed by itself. Units follow from the data and
the settings alone, so the gradient has the same bits however they are then packed with other tenants' units.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from engine.records.base import Array
from engine.records.replicas import UnitShape
from engine.worker.batch.images import SequenceImages
from engine.worker.batch.packed import NO_PARENT
from engine.worker.training.job import Datum, TrainingJob

# A prefix is shared only if it is this fraction of a datum. A shorter one saves less than keeping data together costs.
_LEAST_SHARED = 1 / 8
# Parts are joined only by a prefix that is this share of a micro-batch, because it takes a pass of its own.
_LEAST_JOINING = 1 / 12
# A unit has at most this many parts, since other long units wait for it to end.
_MOST_PARTS = 8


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
    # For each row, this says whether any of its targets can have a gradient.
    has_gradient: Array
    # If the unit is too large for one pass, these are its data again as smaller units, which run one after another.
    parts: Sequence["Unit"] = ()
    # All parts begin with this many rows, which go through the layers only once.
    prefix_tokens: int = 0
    # In a part, this many leading rows have no gradient and the targets of the first part's first datum. Their logprobs
    # are therefore known.
    known_rows: int = 0

    @cached_property
    def learns(self) -> bool:
        """Whether the unit needs a backward pass."""
        return bool(self.has_gradient.any())

    @property
    def job(self) -> TrainingJob:
        return self.data[0].job

    @property
    def tenant(self) -> str:
        return self.job.command.tenant


class UnitLimits(NamedTuple):
    """The sizes that units are planned by, in tokens. None of them depends on what else is running."""

    # Shared prefixes are cut to a multiple of this. If it is None, each datum is a unit of its own.
    sharing_tokens: int | None
    micro_batch_tokens: int
    # A part and its prefix may be this large together, which needs no recomputation. At 0, units have no parts.
    kept_tokens: int
    longest_sequence: int


def plan_units(data: Sequence[Datum], limits: UnitLimits) -> list[Unit]:
    """Returns the data's units: those that need no backward pass, and then the others, largest first.

    So a unit that cannot fit fails before any gradient is added.
    """
    # In sorted order, each datum shares its longest prefix with the one before it.
    ordered = sorted(data, key=lambda datum: datum.content_ids.tobytes())
    scored, differentiated = _split_by_gradient(ordered, limits)
    units = [*map(_unit, _groups(scored, limits)), *_joined(list(map(_unit, _groups(differentiated, limits))), limits)]
    return sorted(units, key=lambda unit: (unit.learns, -len(unit.tokens)))


def shape_of(unit: Unit) -> UnitShape:
    return UnitShape(tuple(len(part.data) for part in unit.parts or [unit]), unit.prefix_tokens)


def units_of(data: Sequence[Datum], shapes: Sequence[UnitShape], limits: UnitLimits) -> list[Unit]:
    """Returns the units that another replica has planned, given their shapes and their data in order."""
    remaining = iter(data)
    units = []
    for shape in shapes:
        parts = [_unit_of(list(islice(remaining, count)), limits) for count in shape.data]
        units.append(_whole(parts, shape.prefix_tokens, limits) if len(parts) > 1 else parts[0])
    return units


def _split_by_gradient(data: list[Datum], limits: UnitLimits) -> tuple[list[Datum], list[Datum]]:
    """Returns the sorted data that are only scored, and those that go through a backward pass.

    Data without a gradient stay with those that share their prefix if that is less work than computing the prefix
    again. A backward pass counts as much as a forward pass.
    """
    learns = [bool(datum.has_gradient.any()) for datum in data]
    if all(learns) or not any(learns):
        return ([], data) if all(learns) else (data, [])

    def rows(part: list[Datum]) -> int:
        return sum(len(datum.tokens) for datum in part) - sum(_shared_lengths(part, limits))

    scored: list[Datum] = []
    differentiated: list[Datum] = []
    starts = [index for index, shared in enumerate(_shared_lengths(data, limits)) if not shared]
    for start, end in pairwise([*starts, len(data)]):
        learning = [data[index] for index in range(start, end) if learns[index]]
        idle = [data[index] for index in range(start, end) if not learns[index]]
        if rows(idle) + 2 * rows(learning) > 2 * rows(data[start:end]):
            learning, idle = data[start:end], []
        scored += idle
        differentiated += learning
    return scored, differentiated


def _shared_lengths(data: list[Datum], limits: UnitLimits) -> list[int]:
    """Returns how many tokens each of the sorted data would share with the one before it."""
    lengths = [0] * len(data)
    if multiple := limits.sharing_tokens:
        for index, (previous, datum) in enumerate(pairwise(data), 1):
            shared = _common_prefix(previous.content_ids, datum.content_ids) // multiple * multiple
            lengths[index] = shared if shared >= len(datum.tokens) * _LEAST_SHARED else 0
    return lengths


def _groups(data: list[Datum], limits: UnitLimits) -> list[list[tuple[Datum, int]]]:
    """Returns the data of each unit, each with the number of tokens that it shares with the one before it."""
    groups: list[list[tuple[Datum, int]]] = []
    rows = longest = 0
    for datum, shared in zip(data, _shared_lengths(data, limits), strict=True):
        length = len(datum.tokens)
        longest = max(longest, length)
        if groups and rows + length - shared <= min(
            _most_rows(length, shared, longest, limits), limits.longest_sequence
        ):
            groups[-1].append((datum, shared))
            rows += length - shared
        else:
            groups.append([(datum, 0)])
            rows = longest = length
    return groups


def _joined(units: list[Unit], limits: UnitLimits) -> list[Unit]:
    """Returns the units, which are in the data's order, with those that share a long prefix as the parts of one."""
    runs: list[list[Unit]] = []
    for unit in units:
        if runs and len(runs[-1]) < _MOST_PARTS and _joining_prefix([*runs[-1], unit], limits):
            runs[-1].append(unit)
        else:
            runs.append([unit])
    joined = []
    for parts in runs:
        if len(parts) > 1 and any(part.learns for part in parts):
            joined.append(_whole(parts, _joining_prefix(parts, limits), limits))
        else:
            joined += parts
    return joined


def _whole(parts: list[Unit], prefix_tokens: int, limits: UnitLimits) -> Unit:
    whole = _unit_of([datum for part in parts for datum in part.data], limits)
    scored = parts[0].data[0].targets[:prefix_tokens]
    later = [replace(part, known_rows=_known_rows(part, scored)) for part in parts[1:]]
    return replace(whole, parts=[parts[0], *later], prefix_tokens=prefix_tokens)


def _known_rows(part: Unit, scored: Array) -> int:
    """Returns how many of the part's leading rows need no logits, given the targets that the prefix was scored on."""
    count = len(scored)
    is_known = ~part.has_gradient[:count]
    for datum, source in zip(part.data, part.sources, strict=True):
        is_known &= (datum.targets[:count] == scored).all(1) & (source[:count] == np.arange(count))
    return count if is_known.all() else int(is_known.argmin())


def _unit_of(data: list[Datum], limits: UnitLimits) -> Unit:
    return _unit(list(zip(data, _shared_lengths(data, limits), strict=True)))


def _joining_prefix(parts: list[Unit], limits: UnitLimits) -> int:
    """Returns the length of the prefix that these units would share as parts, or 0 if it is too short to pay."""
    if not limits.sharing_tokens:
        return 0
    sizes = [len(part.tokens) for part in parts]
    common = _common_prefix(parts[0].data[0].content_ids, parts[-1].data[-1].content_ids)
    length = min(common, min(sizes) - 1, limits.kept_tokens - max(sizes))
    length -= length % limits.sharing_tokens
    return length if length >= limits.micro_batch_tokens * _LEAST_JOINING else 0


def _most_rows(length: int, shared: int, longest: int, limits: UnitLimits) -> int:
    """Returns how large a unit may grow by taking in a datum. The more the datum shares, the larger it may be.

    Small units pack better with other tenants' units, but each new unit computes its prefix again. `longest` is
    the length of the unit's longest datum, which needs a large pass anyway.
    """
    micro_batch_tokens = limits.micro_batch_tokens
    if not shared:
        return micro_batch_tokens // 8 if limits.sharing_tokens else 0
    limit = micro_batch_tokens * 3 // 4
    if 2 * shared <= length:
        return limit
    return max(limit, min(longest * 2, max(8 * micro_batch_tokens, longest * 5 // 4)))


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
    has_gradient = np.zeros(rows, bool)
    for datum, source in zip(data, sources, strict=True):
        has_gradient[source[datum.has_gradient]] = True
    return Unit(data, tokens, np.diff(edges), positions[edges[:-1]], parents, sources, images, has_gradient)
