"""Score centering (arXiv 2609.20807): the part of `stable_reinforce` that needs the sampler's likeliest tokens.

It subtracts from each score its mean under the sampler, so that a stale sampler does not pull the learner towards
itself. The sampler's top tokens join the backward pass as further targets of their row. They are recorded only for
positions whose advantage is not zero.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.kernels.interface import Targets
from engine.worker.layers.head import Logits
from engine.worker.training.units import Unit

# Below this, one minus a sum of probabilities is only rounding error.
_LEAST_TAIL = 1e-6


class Centering:
    """The centering term of one micro-batch.

    A row that several data share has a list of top tokens for each of them, so the lists are sorted by row.
    `row_places` gives the place of each of the batch's rows among the rows of logits.
    """

    def __init__(self, units: Sequence[Unit], row_places: Array, upload: Callable[[Array], Tensor]) -> None:
        parts = []
        first_row = first_target = 0
        for unit in units:
            for datum, source in zip(unit.data, unit.sources, strict=True):
                if top := datum.sampler_top:
                    advantages = datum.job.command.batch.inputs["advantages"][datum.rows, 0]
                    at = np.flatnonzero(advantages)
                    rows = row_places[source[at] + first_row]
                    parts.append((rows, at + first_target, top.tokens, top.logprobs, advantages[at]))
                first_target += datum.targets.size
            first_row += len(unit.tokens)
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        self._row_starts = np.searchsorted(columns[0][order], np.arange(first_row + 1))
        self._starts_on_device = upload(self._row_starts)
        self._columns = [upload(column[order]) for column in columns]
        # This has one loss for each target of each datum, in the order of the data.
        self.losses = torch.zeros(first_target, device=self._starts_on_device.device)
        # This is the gradient of the top tokens' logprobs, for the chunk that was scored last.
        self._weights = torch.zeros(0)

    def score(self, logits: Logits, start: int) -> None:
        """Writes the part of `losses` that belongs to the chunk of rows which begins at `start`."""
        first, last = self._row_starts[[start, start + len(logits.values)]].tolist()
        if first == last:
            return
        rows, places, tokens, sampler_logprobs, advantages = (each[first:last] for each in self._columns)
        rows = rows - start
        logprobs = logits.values[rows[:, None], tokens.long()].float() - logits.logsumexp[rows, None]
        self._weights = advantages[:, None] * _surplus(sampler_logprobs.exp(), logprobs.exp())
        self.losses[places] = _row_sums(self._weights * logprobs)[:, 0]

    def extend(self, start: int, end: int, targets: Targets, d_logprobs: Tensor) -> tuple[Targets, Tensor]:
        """Returns `targets` and their gradient, extended by the top tokens of the rows from `start` to `end`.

        Those must be the first rows of the chunk that was scored last.
        """
        first, last = self._row_starts[[start, end]].tolist()
        if first == last:
            return targets, d_logprobs
        rows, _, tokens, *_ = (each[first:last] for each in self._columns)
        width = tokens.shape[1]
        all_rows, order = torch.cat([targets.rows, (rows - start)[:, None].expand(-1, width).flatten()]).sort(
            stable=True
        )
        row_starts = targets.row_starts + (self._starts_on_device[start : end + 1] - first) * width
        return (
            Targets(all_rows, torch.cat([targets.tokens, tokens.long().flatten()])[order], row_starts),
            torch.cat([d_logprobs, self._weights[: last - first].flatten()])[order],
        )


def _surplus(q: Tensor, p: Tensor) -> Tensor:
    """Returns by how much the sampler's probabilities `q` of its top tokens exceed the learner's `p`, rescaled.

    Outside those tokens the sampler is taken to be the learner, rescaled to the mass that is left. The result is zero
    where the two are equal.
    """
    q_tail, p_tail = ((1 - _row_sums(top)).clamp(min=_LEAST_TAIL) for top in (q, p))
    return q - q_tail / p_tail * p


def _row_sums(values: Tensor) -> Tensor:
    """Returns each row's sum as [rows, 1], added in a fixed order. The width must be a power of two.

    `torch.sum` may choose its order by the number of rows, which would make the bits depend on the batch.
    """
    while values.shape[1] > 1:
        values = torch.add(*values.chunk(2, dim=1))
    return values
