"""Speculative decoding: a sequence's last token and a draft of its next ones go through the model in one span.

A token depends only on its logits, its noise key and its position. So each row is drawn from as usual, and a row counts
if every draft token up to it equals what the row before drew. The other rows leave only keys and recurrent inputs
beyond the sequence's computed tokens, which later passes overwrite and the prefix cache never sees.

The host must read a verification before it can lay out the next. While drafts are not expected to pay for that, the
sampler stays with its multi-step decodes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.worker.batch.packed import PackedBatch
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.draft_depth import AcceptanceRecord, PassCosts, best_depths
from engine.worker.sampling.drafter import MOST_DRAFT_TOKENS, Drafter
from engine.worker.sampling.passes import ForwardPass
from engine.worker.sampling.sequences import Sequence

# Asking for offers takes the host time for each sequence, so a batch that had no use for them asks again only later.
_SEQUENCES_PER_QUIET_STEP = 4
_MOST_QUIET_STEPS = 16


class _Draft(NamedTuple):
    drafter: Drafter
    depth: int
    # This is the drafter's own estimate.
    acceptance: float


class Speculator:
    """Decides which sequences draft, how far and with which drafter, and measures what they accept."""

    def __init__(self, model: Model, plan: MemoryPlan, cache_manager: CacheManager, drafters: list[Drafter]) -> None:
        self.drafters = drafters
        self._plan = plan
        self._cache_manager = cache_manager
        self._costs = PassCosts.of(model, plan)
        self._records = defaultdict[Sequence, dict[str, AcceptanceRecord]](dict)
        self._unverified: dict[Sequence, _Draft] = {}
        self._has_drafted = False
        self._quiet_steps = 0
        # These count by the drafter's name.
        self.drafts = Counter[str]()
        self.drafted_tokens = Counter[str]()
        self.accepted_tokens = Counter[str]()

    def is_promising(self, decoding: Collection[Sequence]) -> bool:
        """Returns whether the next step should draft, as far as can be told without the tokens that are in flight."""
        has_drafted, self._has_drafted = self._has_drafted, False
        if not (self.drafters and decoding):
            self._quiet_steps = 0
            return False
        if self._quiet_steps:
            self._quiet_steps -= 1
            return False
        if has_drafted or self._choose({sequence: self._most_tokens(sequence) for sequence in decoding}):
            return True
        self._quiet_steps = min(len(decoding) // _SEQUENCES_PER_QUIET_STEP, _MOST_QUIET_STEPS)
        return False

    def with_drafts(self, scheduled: ForwardPass) -> ForwardPass:
        """Returns the pass with the drafts that are worth verifying. Its sequences must have no tokens in flight."""
        manager = self._cache_manager
        sequences = [span.sequence for span in scheduled.spans]
        chosen = self._choose({each: manager.draft_room(each, self._most_tokens(each)) for each in sequences})
        drafts = {each: draft for each, draft in chosen.items() if manager.extend(each, 1 + draft.depth)}
        if not drafts:
            if chosen:
                # The KV cache is full, and no sequence is preempted for the sake of a draft.
                self._quiet_steps = _MOST_QUIET_STEPS
            return scheduled
        self._has_drafted = True
        self._unverified |= drafts
        proposals = []
        for drafter in self.drafters:
            if own := [sequence for sequence, draft in drafts.items() if draft.drafter is drafter]:
                proposals.append((own, drafter.propose(own, [drafts[sequence].depth for sequence in own])))
        spans = [
            span._replace(end=span.end + drafts[span.sequence].depth) if span.sequence in drafts else span
            for span in scheduled.spans
        ]
        return scheduled._replace(spans=spans, drafts=proposals)

    def observe(self, sequences: list[Sequence], batch: PackedBatch, hidden: Tensor) -> None:
        for drafter in self.drafters:
            drafter.observe(sequences, batch, hidden)

    def record(self, sequences: list[Sequence], token_counts: list[int]) -> None:
        """Takes in how many tokens a verification gave each sequence, which is one more than it accepted."""
        for sequence, count in zip(sequences, token_counts, strict=True):
            if draft := self._unverified.pop(sequence, None):
                name = draft.drafter.name
                record = self._records[sequence].setdefault(name, AcceptanceRecord())
                record.add(draft.acceptance, draft.depth, count - 1, len(sequence.tokens))
                self.drafts[name] += 1
                self.drafted_tokens[name] += draft.depth
                self.accepted_tokens[name] += count - 1

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._unverified.pop(sequence, None)
        for drafter in self.drafters:
            drafter.forget(sequence)

    def _most_tokens(self, sequence: Sequence) -> int:
        """Returns the longest draft that is of use. A logit processor needs each token before it prepares the next."""
        if sequence.group.needs_host_step:
            return 0
        room = min(sequence.remaining_tokens - 1, self._plan.longest_prompt - len(sequence))
        return min(room - sequence.in_flight_tokens, MOST_DRAFT_TOKENS)

    def _choose(self, most_tokens: dict[Sequence, int]) -> dict[Sequence, _Draft]:
        """Returns the drafts for a batch of these sequences, each of which may draft up to so many tokens."""
        offers = {each: best for each, most in most_tokens.items() if most > 0 and (best := self._offer(each, most))}
        if not offers:
            return {}
        acceptances, drafts = zip(*offers.values(), strict=True)
        depths = best_depths(
            acceptances=np.array(acceptances),
            most_tokens=np.array([draft.depth for draft in drafts]),
            drafter_costs=np.array([draft.drafter.cost for draft in drafts]),
            sequences=len(most_tokens),
            spare_rows=self._plan.max_sequences - len(most_tokens),
            costs=self._costs,
        )
        chosen = zip(offers, drafts, depths.tolist(), strict=True)
        return {sequence: draft._replace(depth=depth) for sequence, draft, depth in chosen if depth}

    def _offer(self, sequence: Sequence, most_tokens: int) -> tuple[float, _Draft] | None:
        """Returns the likeliest offer for the sequence at its full depth, after the acceptance that it should have."""
        best = None
        for drafter in self.drafters:
            if offer := drafter.offer(sequence):
                record = self._records[sequence].get(drafter.name) or AcceptanceRecord()
                acceptance = record.corrected(offer.acceptance, len(sequence.tokens))
                if best is None or acceptance > best[0]:
                    best = acceptance, _Draft(drafter, min(offer.most_tokens, most_tokens), offer.acceptance)
        return best
