"""Puts a micro-batch's rows and targets in the order in which the output layer takes them.

The rows that have a gradient come first, so that the output layer's backward pass can leave out the others, such as
those of prompts and of tools' results. A row that several data share has the targets of them all. The rows whose
logprobs are known from an earlier part come last, and are in no segment.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import Segment, segments_of
from engine.worker.kernels.interface import Targets
from engine.worker.training.units import Unit


class SortedTargets:
    """A micro-batch's targets, sorted by row, with the `differentiated_rows` first.

    `order` sorts the data's targets, and `places` undoes that. Row numbers are those of the sorted rows.
    """

    def __init__(self, units: Sequence[Unit], segments: Sequence[Segment], upload: Callable[[Array], Tensor]) -> None:
        has_gradient = np.concatenate([unit.has_gradient for unit in units])
        # Only a part has known rows, and it runs alone.
        known = units[0].known_rows
        row_order = np.concatenate([known + np.argsort(~has_gradient[known:], kind="stable"), np.arange(known)])
        # This gives the sorted row of each of the batch's rows.
        self.row_places = np.argsort(row_order, kind="stable")
        before = np.concatenate([[0], np.cumsum(has_gradient)])
        self.differentiated_rows = int(before[-1])
        is_sorted = not known and has_gradient[: self.differentiated_rows].all()
        self._row_order = None if is_sorted else upload(row_order)

        # Each segment is cut in two. Its rows with a gradient are still summed by themselves.
        segments = [segment._replace(start=max(segment.start, known)) for segment in segments]
        with_gradient = [(weights, int(before[end] - before[start])) for start, end, weights in segments]
        without = [(weights, end - start - int(before[end] - before[start])) for start, end, weights in segments]
        self.segments = segments_of([each for each in (*with_gradient, *without) if each[1]], merges=False)

        starts = np.cumsum([0, *(len(unit.tokens) for unit in units)])
        rows = np.concatenate(
            [
                np.repeat(self.row_places[source + start], datum.targets.shape[1])
                for unit, start in zip(units, starts, strict=False)
                for datum, source in zip(unit.data, unit.sources, strict=True)
            ]
        )
        tokens = np.concatenate([datum.targets.ravel() for unit in units for datum in unit.data], dtype=np.int64)
        self.order = np.argsort(rows, kind="stable")
        self._row_starts = np.searchsorted(rows[self.order], np.arange(starts[-1] + 1))
        self._sorted = Targets(upload(rows[self.order]), upload(tokens[self.order]), upload(self._row_starts))
        self.places = upload(np.argsort(self.order, kind="stable"))
        # The targets of each unit's rows with a gradient lie between two of these edges.
        self.unit_edges: list[int] = self._row_starts[before[starts]].tolist()

        self._known_shape = known, len(units[0].data), units[0].data[0].targets.shape[1]

    def write_known(self, logprobs: Tensor, first_datum: Tensor) -> None:
        """Writes the known rows' sorted logprobs, given logprobs that begin with those of one datum in the prefix."""
        rows, data, width = self._known_shape
        known = logprobs[len(logprobs) - rows * data * width :]
        known.view(rows, data, width).copy_(first_datum[: rows * width].view(rows, 1, width))

    def of_rows(self, start: int, end: int) -> tuple[slice, Targets]:
        """Returns where the targets of these rows lie among all, and those targets with rows counted from `start`."""
        first, last = self._row_starts[[start, end]].tolist()
        own = slice(first, last)
        rows, tokens, row_starts = self._sorted
        return own, Targets(rows[own] - start, tokens[own].clone(), row_starts[start : end + 1] - own.start)

    def read_rows(self, hidden: Tensor, start: int, end: int) -> Tensor:
        """Returns the sorted rows from `start` to `end` of a tensor that is in the batch's order."""
        return hidden[start:end] if self._row_order is None else hidden.index_select(0, self._row_order[start:end])

    def write_rows(self, d_hidden: Tensor, start: int, values: Tensor) -> None:
        """Writes the sorted rows from `start` on into a tensor that is in the batch's order."""
        own = slice(start, start + len(values))
        d_hidden[own if self._row_order is None else self._row_order[own]] = values
