"""Chooses how many tokens each sequence drafts, so that a batch is expected to yield the most tokens a second.

The costs are fixed when the worker starts, so that every shard makes the same choice. With CUDA graphs they are timed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from engine.records.base import Array
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model

# Without timings, a pass with so many rows is taken to last twice as long as one with a single row. Each row brings
# experts of its own.
_DOUBLING_ROWS_ON_GPU = 128
_DOUBLING_ROWS_ON_CPU = 14
_DOUBLING_ROWS_WITH_EXPERTS = 10
# After a verification, the host takes this long to launch the next.
_HOST_S = 0.0016
_HOST_S_PER_SEQUENCE = 0.00002
# Drafts must promise to be this many times as fast as plain decoding.
_LEAST_GAIN = 1.05


class PassCosts(NamedTuple):
    """The time of a forward pass and of what surrounds it, each as a share of a decode step for one sequence."""

    # A pass with each of these numbers of rows takes so long, and those between them are interpolated.
    rows: tuple[int, ...]
    times: tuple[float, ...]
    # Each sequence adds this, however many rows it has.
    per_sequence: float = 0.0
    # Plain decoding hides the host's work behind the device's. Verifying hides only as much as drafting takes.
    host: float = 0.0
    host_per_sequence: float = 0.0

    @classmethod
    def estimated(cls, model: Model, plan: MemoryPlan) -> "PassCosts":
        rows = _DOUBLING_ROWS_ON_GPU if model.device.is_gpu else _DOUBLING_ROWS_ON_CPU
        if model.layout.whole.has_experts:
            rows = _DOUBLING_ROWS_WITH_EXPERTS
        return cls((1, 1 + plan.max_sequences), (1, 1 + plan.max_sequences / rows))

    @classmethod
    def measured(cls, durations_s: Mapping[int, float], state_share: float) -> "PassCosts":
        """Returns the costs, given the seconds of passes by their rows, and a recurrent state's share of the weights.

        The timed sequences all had one state, so reading it cost them nothing.
        """
        # More rows never take less time, so a longer time before a shorter one was disturbed.
        least_s = np.minimum.accumulate(list(durations_s.values())[::-1])[::-1]
        step_s = float(least_s[0])
        times = tuple((least_s / step_s).tolist())
        return cls(tuple(durations_s), times, state_share, _HOST_S / step_s, _HOST_S_PER_SEQUENCE / step_s)


def best_depths(
    acceptances: Array, most_tokens: Array, drafter_costs: Array, sequences: int, spare_rows: int, costs: PassCosts
) -> Array:
    """Returns a depth for each offer, in a batch of so many sequences. They are all 0 if plain decoding is faster.

    Draft tokens are taken in the order of their chances to be kept, for as long as that raises the batch's rate.
    """
    depths = np.arange(1, most_tokens.max() + 1)
    owners, columns = np.nonzero(depths <= most_tokens[:, None])
    chances = acceptances[owners] ** depths[columns]
    order = np.argsort(-chances, kind="stable")[:spare_rows]
    owners, columns, chances = owners[order], columns[order], chances[order]

    by_rows = np.interp(sequences + np.arange(len(order) + 1), costs.rows, costs.times)
    times = by_rows + sequences * costs.per_sequence
    drafting = np.maximum.accumulate(drafter_costs[owners] * depths[columns]) * by_rows[0]
    # The host lays out the pass while the device drafts.
    waiting = np.maximum(drafting, costs.host + sequences * costs.host_per_sequence)
    gains = (1 + chances.cumsum() / sequences) * times[0] / (times[1:] + waiting)
    taken = gains.argmax() + 1 if gains.max(initial=0) >= _LEAST_GAIN else 0
    return np.bincount(owners[:taken], minlength=len(acceptances))
