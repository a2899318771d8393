"""Estimates how likely a draft token is to be accepted, by correcting its drafter's own estimate with measurements.

A sequence starts from what its tenant's other sequences have accepted, and its own drafts count for more as they come
in. So a new sequence need not find out again that a drafter is of no use, nor gives up a good one after one rejection.
"""

from collections import defaultdict
from dataclasses import dataclass

from engine.worker.request import Account
from engine.worker.sampling.drafter import Offer
from engine.worker.sampling.sequences import Sequence

_HIGHEST_ACCEPTANCE = 0.97
# A tenant's record counts for each of its sequences as much as so many tokens of their own.
_TENANT_WEIGHT = 4
# Measurements keep this much of their weight after each further draft of the same sequence, or of the same tenant.
_KEPT_PER_OWN_DRAFT = 0.9
_KEPT_PER_TENANT_DRAFT = 0.97
# They also fade with each step of the sampler, which gives another try to a drafter that has been given up.
_KEPT_PER_STEP = 0.997
_MOST_TENANT_RECORDS = 1 << 14


@dataclass
class _Record:
    """How many of one drafter's recent tokens were accepted, and how many the drafter had expected."""

    accepted: float = 0.0
    expected: float = 0.0
    # These were last updated in this step.
    step: int = 0

    def ratio(self, step: int, prior: float, prior_weight: float) -> float:
        """Returns the ratio of the two, which is near `prior` for as long as there are few measurements."""
        weight = _KEPT_PER_STEP ** (step - self.step)
        return (prior_weight * prior + weight * self.accepted) / (prior_weight + weight * self.expected)

    def add(self, step: int, accepted: int, expected: float, kept: float) -> None:
        weight = kept * _KEPT_PER_STEP ** (step - self.step)
        self.accepted = weight * self.accepted + accepted
        self.expected = weight * self.expected + expected
        self.step = step


class AcceptanceEstimator:
    """Keeps a record of each drafter, by its name, for each running sequence and for each tenant."""

    def __init__(self) -> None:
        # The sampler's steps stand in for a clock, because all shards must make the same estimates.
        self.step = 0
        self._by_sequence = defaultdict[Sequence, dict[str, _Record]](lambda: defaultdict(_Record))
        self._by_tenant: dict[tuple[Account, bool, str, int], _Record] = {}

    def corrected(self, sequence: Sequence, drafter: str, offer: Offer) -> float:
        """Returns the drafter's estimate, scaled by how its earlier ones turned out."""
        shared = self._by_tenant.get(_tenant_key(sequence, drafter, offer.acceptance))
        prior = shared.ratio(self.step, prior=1, prior_weight=offer.weight) if shared else 1
        ratio = self._by_sequence[sequence][drafter].ratio(self.step, prior, _TENANT_WEIGHT)
        return min(offer.acceptance * ratio, _HIGHEST_ACCEPTANCE)

    def record(self, sequence: Sequence, drafter: str, estimate: float, depth: int, accepted: int) -> None:
        """Takes in one draft. The tokens after its first rejected one were never put to the test."""
        expected = estimate * min(accepted + 1, depth)
        self._by_sequence[sequence][drafter].add(self.step, accepted, expected, _KEPT_PER_OWN_DRAFT)
        key = _tenant_key(sequence, drafter, estimate)
        shared = self._by_tenant[key] = self._by_tenant.pop(key, _Record())
        shared.add(self.step, accepted, expected, _KEPT_PER_TENANT_DRAFT)
        if len(self._by_tenant) > _MOST_TENANT_RECORDS:
            del self._by_tenant[next(iter(self._by_tenant))]

    def forget(self, sequence: Sequence) -> None:
        self._by_sequence.pop(sequence, None)


def _tenant_key(sequence: Sequence, drafter: str, estimate: float) -> tuple[Account, bool, str, int]:
    """Returns the key of a tenant's record.

    Short matches that fail say little of long ones, so they are kept apart. So are sequences with a grammar or another
    logit processor, which rejects drafts that the model alone would have accepted.
    """
    return sequence.group.account, sequence.group.is_processed, drafter, int(10 * estimate)
