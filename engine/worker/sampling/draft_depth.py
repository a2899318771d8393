"""Chooses how many tokens each sequence drafts, so that a batch is expected to yield the most tokens a second.

The costs are estimated from the model and the device, and never timed, so every shard makes the same choice.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.records.base import Array
from engine.worker.layers.experts import MixtureOfExperts
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model

# A forward pass with so many rows takes twice as long as one with a single row. Each row brings experts of its own.
_DOUBLING_ROWS_ON_GPU = 128
_DOUBLING_ROWS_ON_CPU = 20
_DOUBLING_ROWS_WITH_EXPERTS = 10
# A GPU's decode step takes this long to run its kernels, and reads the weights at this rate.
_KERNELS_S = 0.0015
_BYTES_PER_S = 3e12
# The device idles for this long after a verification, while the host prepares the next.
_HOST_S = 0.0008
_HOST_S_PER_SEQUENCE = 0.00003
# Drafts must promise to be this many times as fast as plain decoding.
_LEAST_GAIN = 1.05

_HIGHEST_ACCEPTANCE = 0.97
# Measurements keep this much of their weight after each further draft, and after each generated token. The latter
# gives another try to a sequence that has stopped drafting.
_KEPT_PER_DRAFT = 0.9
_KEPT_PER_TOKEN = 0.995


@dataclass
class AcceptanceRecord:
    """How many of one drafter's recent tokens a sequence has accepted, and how many the drafter had expected."""

    accepted: float = 0.0
    expected: float = 0.0
    # The sequence had generated so many tokens when these were last updated.
    tokens: int = 0

    def corrected(self, acceptance: float, tokens: int) -> float:
        """Returns the drafter's estimate, scaled by how its earlier ones turned out."""
        weight = _KEPT_PER_TOKEN ** (tokens - self.tokens)
        return min(acceptance * (1 + weight * self.accepted) / (1 + weight * self.expected), _HIGHEST_ACCEPTANCE)

    def add(self, acceptance: float, depth: int, accepted: int, tokens: int) -> None:
        """Takes in one draft. The tokens after its first rejected one were never put to the test."""
        weight = _KEPT_PER_DRAFT * _KEPT_PER_TOKEN ** (tokens - self.tokens)
        self.accepted = weight * self.accepted + accepted
        self.expected = weight * self.expected + acceptance * min(accepted + 1, depth)
        self.tokens = tokens


class PassCosts(NamedTuple):
    """What adds to the time of a forward pass, each as a share of a decode step for one sequence."""

    per_row: float
    # Plain decoding hides the host's work behind the device's, and verifying does not.
    host: float
    host_per_sequence: float

    @classmethod
    def of(cls, model: Model, plan: MemoryPlan) -> "PassCosts":
        rows = _DOUBLING_ROWS_ON_GPU if model.device.is_gpu else _DOUBLING_ROWS_ON_CPU
        if model.native and any(isinstance(layer.feed_forward, MixtureOfExperts) for layer in model.native.layers):
            rows = _DOUBLING_ROWS_WITH_EXPERTS
        if not plan.async_decode:
            return cls(1 / rows, 0.0, 0.0)
        step_s = _KERNELS_S + plan.base_bytes / _BYTES_PER_S
        return cls(1 / rows, _HOST_S / step_s, _HOST_S_PER_SEQUENCE / step_s)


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

    plain_time = 1 + (sequences - 1) * costs.per_row
    drafting = np.maximum.accumulate(drafter_costs[owners] * depths[columns])
    verifying = np.arange(1, len(order) + 1) * costs.per_row + costs.host + sequences * costs.host_per_sequence
    gains = (1 + chances.cumsum() / sequences) * plain_time / (plain_time + drafting + verifying)
    taken = gains.argmax() + 1 if gains.max(initial=0) >= _LEAST_GAIN else 0
    return np.bincount(owners[:taken], minlength=len(acceptances))
