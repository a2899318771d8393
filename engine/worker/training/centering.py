"""Score centering (arXiv 2609.20807): the part of `stable_reinforce` that needs the sampler's likeliest tokens.

It takes from each score its mean under the sampler, so that a stale sampler does not pull the learner towards itself.
Those tokens join the backward pass as further targets of their row. They exist only where the advantage is not zero.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.kernels.interface import Targets
from engine.worker.layers.head import Logits
from engine.worker.training.units import Unit

_LEAST_TAIL = 1e-6  # below this, one minus a sum of probabilities is rounding error


class Centering:
    """For one pass. A row that several data share has a top for each, so tops are sorted by row."""

    def __init__(self, units: Sequence[Unit], upload: Callable[[Array], Tensor]) -> None:
        parts, first_row, first_target = [], 0, 0
        for unit in units:
            for datum, source in zip(unit.data, unit.sources, strict=True):
                if top := datum.sampler_top:
                    advantages = datum.job.command.batch.inputs["advantages"][datum.rows, 0]
                    at = np.flatnonzero(advantages)
                    learns = np.full(len(at), not datum.job.command.forward_only)
                    parts.append(
                        (source[at] + first_row, at + first_target, top.tokens, top.logprobs, advantages[at], learns)
                    )
                first_target += datum.targets.size
            first_row += len(unit.tokens)
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        self._row_starts = np.searchsorted(columns[0][order], np.arange(first_row + 1))
        self._starts_on_device = upload(self._row_starts)
        self._columns = [upload(column[order]) for column in columns]
        self.losses = torch.zeros(first_target, device=self._starts_on_device.device)  # of each datum's each target

    def score(self, logits: Logits, start: int, targets: Targets, d_logprobs: Tensor) -> tuple[Targets, Tensor]:
        """Notes the losses of the rows from `start` on. Returns `targets` and their gradient, with the tops' added."""
        end = start + len(logits.values)
        first, last = self._row_starts[[start, end]].tolist()
        if first == last:
            return targets, d_logprobs
        rows, places, tokens, sampler_logprobs, advantages, learns = (each[first:last] for each in self._columns)
        rows, tokens, width = rows - start, tokens.long(), tokens.shape[1]
        logprobs = logits.values[rows[:, None], tokens].float() - logits.logsumexp[rows, None]
        weights = advantages[:, None] * _surplus(sampler_logprobs.exp(), logprobs.exp())
        self.losses[places] = _row_sums(weights * logprobs)[:, 0]
        all_rows, order = torch.cat([targets.rows, rows[:, None].expand(-1, width).flatten()]).sort(stable=True)
        row_starts = targets.row_starts + (self._starts_on_device[start : end + 1] - first) * width
        return (
            Targets(all_rows, torch.cat([targets.tokens, tokens.flatten()])[order], row_starts),
            torch.cat([d_logprobs, (weights * learns[:, None]).flatten()])[order],
        )


def _surplus(q: Tensor, p: Tensor) -> Tensor:
    """Beyond its top, the sampler `q` is taken to be the learner `p`, rescaled. Zero where the two are equal."""
    q_tail, p_tail = ((1 - _row_sums(top)).clamp(min=_LEAST_TAIL) for top in (q, p))
    return q - q_tail / p_tail * p


def _row_sums(values: Tensor) -> Tensor:
    """[rows, 1], of a width that is a power of two. `sum` may choose its order by the number of rows."""
    while values.shape[1] > 1:
        values = torch.add(*values.chunk(2, dim=1))
    return values
