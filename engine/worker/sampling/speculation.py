"""Speculative decoding: a sequence's last token and a draft of its next ones go through the model in one span.

A token depends only on its logits, its noise key and its position. So each row is drawn from as usual, and a row counts
if every draft token up to it equals what the row before drew. The other rows leave only keys and recurrent inputs
beyond the sequence's computed tokens, which later passes overwrite and the prefix cache never sees.

The host must read a verification before it can lay out the next. So it plans each pass's drafts while the pass before
still runs, and launches their work behind that pass, which keeps the device busy meanwhile. `settle` and `with_drafts`
are what the device may wait for, so they do little for each sequence. While drafts are not expected to pay, the sampler
stays with its multi-step decodes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.worker.batch.packed import PackedBatch
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model
from engine.worker.sampling.acceptance import AcceptanceEstimator
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.draft_depth import PassCosts, best_depths
from engine.worker.sampling.drafter import MOST_DRAFT_TOKENS, Drafter, UnreadDraws
from engine.worker.sampling.passes import ForwardPass, Span
from engine.worker.sampling.sequences import Sequence

# Asking for offers takes the host time for each sequence, so a batch that had no use for them asks again only later.
_SEQUENCES_PER_QUIET_STEP = 4
_MOST_QUIET_STEPS = 16
# For the same reason, a large batch follows one plan for several passes, and asks nothing that it has not planned.
_SEQUENCES_PER_REPEAT = 8
_MOST_REPEATS = 3
_MOST_UNPLANNED = 16
# With a logit processor, the host works for each row of a draft, accepted or not, and all other sequences wait for it.
_MOST_PROCESSED_TOKENS = 3


class _Draft(NamedTuple):
    drafter: Drafter
    depth: int
    # The first is the drafter's own estimate, and the second is corrected by how its earlier ones turned out.
    estimate: float
    acceptance: float


class Speculator:
    """Decides which sequences draft, how far and with which drafter, and measures what they accept."""

    def __init__(self, model: Model, plan: MemoryPlan, cache_manager: CacheManager, drafters: list[Drafter]) -> None:
        self.drafters = drafters
        self._plan = plan
        self._cache_manager = cache_manager
        self._costs = PassCosts.estimated(model, plan)
        self._acceptance = AcceptanceEstimator()
        # A draft is planned, then launched, and then verified until it is recorded. A sequence can have one of each.
        self._planned: dict[Sequence, _Draft] = {}
        self._unverified: dict[Sequence, _Draft] = {}
        self._verified: dict[Sequence, _Draft] = {}
        # The latest plan is followed again for so many passes, unless there are sequences that it does not know.
        self._latest_plan: dict[Sequence, _Draft | None] = {}
        self._repeats = 0
        self._quiet_steps = 0
        # These count by the drafter's name.
        self.drafts = Counter[str]()
        self.drafted_tokens = Counter[str]()
        self.accepted_tokens = Counter[str]()

    def calibrate(self, durations_s: Mapping[int, float]) -> None:
        """Replaces the estimated costs, given the seconds of any passes that have been timed, by their rows."""
        if durations_s:
            state_share = self._cache_manager.states.size_bytes / self._plan.base_bytes
            self._costs = PassCosts.measured(durations_s, state_share)

    def is_promising(self, decoding: Collection[Sequence]) -> bool:
        """Returns whether the next step should draft, as far as can be told without the tokens that are in flight."""
        self._acceptance.step += 1
        if not (self.drafters and decoding):
            self._quiet_steps = 0
            return False
        if self._planned:
            return True
        if self._quiet_steps:
            self._quiet_steps -= 1
            return False
        if self._choose(decoding):
            return True
        # New forks have been in no pass, so the drafters know nothing of them yet.
        known = sum(bool(sequence.tokens) for sequence in decoding)
        self._quiet_steps = min(known // _SEQUENCES_PER_QUIET_STEP, _MOST_QUIET_STEPS)
        return False

    def may_finish(self, sequence: Sequence) -> bool:
        """Returns whether the pass in flight takes the sequence to its length, if all of its draft is accepted."""
        draft = self._unverified.get(sequence)
        return sequence.remaining_tokens <= sequence.in_flight_tokens + (draft.depth if draft else 0)

    def with_drafts(self, scheduled: ForwardPass) -> ForwardPass:
        """Returns the pass with its drafts, once the tokens in flight have been read.

        The scheduler counted on one token in flight for each sequence, so its span moves on past any others.
        """
        manager = self._cache_manager
        # A fork takes its parent's pages and state as they are after this pass, so a new prompt has no draft.
        decoding = [
            sequence
            for sequence, start, end, sampled, _ in scheduled.spans
            if sampled and end - start == 1 and (sequence.read_tokens or sequence.tokens or not scheduled.has_prefill)
        ]
        drafts = self._drafts_for(decoding, sum(len(span.sampled) for span in scheduled.spans))
        spans = {span.sequence: span for span in scheduled.spans}
        depths = defaultdict[Drafter, dict[Sequence, int]](dict)
        for sequence in decoding:
            draft = drafts.get(sequence)
            depth = manager.fit_to_chunk(sequence, draft.depth if draft else 0)
            if draft and depth:
                self._unverified[sequence] = draft if depth == draft.depth else draft._replace(depth=depth)
                depths[draft.drafter][sequence] = depth
            start = sequence.computed_tokens + sequence.in_flight_tokens
            spans[sequence] = Span(sequence, start, start + 1 + depth, spans[sequence].sampled, depth)
        proposals = [(list(own), drafter.propose(list(own), list(own.values()))) for drafter, own in depths.items()]
        return scheduled._replace(spans=list(spans.values()), drafts=proposals)

    def plan(self, draws: UnreadDraws) -> None:
        """Chooses the drafts that are to follow a pass that has just been launched, and has them prepared."""
        running = [sequence for sequence in draws.sequences if sequence.in_flight_tokens]
        if self._repeats and all(map(self._latest_plan.__contains__, running)):
            self._repeats -= 1
        else:
            self._latest_plan = dict.fromkeys(running) | self._choose(running)
            self._repeats = min(len(running) // _SEQUENCES_PER_REPEAT, _MOST_REPEATS)
        chosen = {index: draft for index, each in enumerate(draws.sequences) if (draft := self._latest_plan.get(each))}
        lengths = draws.lengths.tolist()
        for drafter in self.drafters:
            own = {index: draft for index, draft in chosen.items() if draft.drafter is drafter}
            depth = max((draft.depth for draft in own.values()), default=0)
            own = {index: own[index] for index in own if self._reserve(draws.sequences[index], lengths[index] + depth)}
            self._planned |= {draws.sequences[index]: draft for index, draft in own.items()}
            if own and drafter.drafts_ahead:
                drafter.prepare(draws.take(list(own)), depth)
        if chosen and not self._planned:
            # The KV cache is full, and no sequence is preempted for the sake of a draft.
            self._quiet_steps = _MOST_QUIET_STEPS

    def observe(self, sequences: list[Sequence], batch: PackedBatch, hidden: Tensor) -> None:
        for drafter in self.drafters:
            drafter.observe(sequences, batch, hidden)

    def settle(self) -> None:
        """Undoes what rejected drafts have done to recurrent states, once the verifications have been read."""
        for sequence, draft in self._unverified.items():
            if sequence.state_backup is not None:
                self._cache_manager.settle_draft(sequence, is_accepted=sequence.in_flight_tokens > draft.depth)
        self._verified |= self._unverified
        self._unverified.clear()

    def record(self, sequences: list[Sequence], token_counts: list[int]) -> None:
        """Takes in how many tokens a verification gave each sequence, which is one more than it accepted."""
        for sequence, count in zip(sequences, token_counts, strict=True):
            if draft := self._verified.pop(sequence, None):
                name = draft.drafter.name
                self._acceptance.record(sequence, name, draft.estimate, draft.depth, accepted=count - 1)
                self.drafts[name] += 1
                self.drafted_tokens[name] += draft.depth
                self.accepted_tokens[name] += count - 1

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.forget(sequence)
        for drafts in (self._planned, self._unverified, self._verified, self._latest_plan):
            drafts.pop(sequence, None)
        for drafter in self.drafters:
            drafter.forget(sequence)

    @property
    def _host_drafters(self) -> list[Drafter]:
        """The drafters that propose from the tokens that the host has read."""
        return [drafter for drafter in self.drafters if not drafter.drafts_ahead]

    def _most_tokens(self, sequence: Sequence) -> int:
        """Returns the longest draft that is of use."""
        group = sequence.group
        if group.has_costly_reports:
            return 0
        room = min(sequence.remaining_tokens - 1, self._plan.longest_prompt - len(sequence))
        return min(
            room - sequence.in_flight_tokens, _MOST_PROCESSED_TOKENS if group.is_processed else MOST_DRAFT_TOKENS
        )

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives the sequence pages for so many tokens after its last, and for the input of the pass that follows."""
        return self._cache_manager.reserve(sequence, len(sequence) + tokens + 1)

    def _drafts_for(self, decoding: list[Sequence], sequences: int) -> dict[Sequence, _Draft]:
        """Returns the drafts that have been prepared, and those that the other drafters offer now.

        The pass has so many sequences in all, which may be more than were planned for.
        """
        drafts, asked = {}, []
        spare_rows = self._plan.max_sequences - sequences
        for sequence in decoding:
            planned = self._planned.pop(sequence, None)
            if planned and planned.drafter.drafts_ahead:
                if planned.depth <= spare_rows:
                    drafts[sequence] = planned
                    spare_rows -= planned.depth
            elif planned or sequences <= _MOST_UNPLANNED:
                asked.append(sequence)
        # The host is waiting in any case, so these drafts need not pay for that.
        costs = self._costs._replace(host=0.0, host_per_sequence=0.0)
        offers = self._offers(asked, self._host_drafters)
        for sequence, draft in _at_best_depths(offers, sequences, spare_rows, costs).items():
            if self._reserve(sequence, sequence.in_flight_tokens + draft.depth):
                drafts[sequence] = draft
        return drafts

    def _choose(self, sequences: Collection[Sequence]) -> dict[Sequence, _Draft]:
        """Returns the drafts that are expected to pay in a batch of these sequences, after their tokens in flight."""
        offers, count = self._offers(sequences, self.drafters), len(sequences)
        spare_rows = self._plan.max_sequences - count
        drafts = _at_best_depths(offers, count, spare_rows, self._costs)
        if drafts or count > _MOST_UNPLANNED or not any(offer.drafter.drafts_ahead for offer in offers.values()):
            return drafts
        # On a small model, the head's few tokens may not make up for the host's pause, while a longer draft does.
        return _at_best_depths(self._offers(sequences, self._host_drafters), count, spare_rows, self._costs)

    def _offers(self, sequences: Collection[Sequence], drafters: list[Drafter]) -> dict[Sequence, _Draft]:
        """Returns the likeliest offer for each sequence that has any, at its full depth."""
        best: dict[Sequence, _Draft] = {}
        for sequence in sequences:
            most_tokens = self._most_tokens(sequence)
            for drafter in drafters if most_tokens > 0 else ():
                if offer := drafter.offer(sequence):
                    acceptance = self._acceptance.corrected(sequence, drafter.name, offer)
                    if sequence not in best or acceptance > best[sequence].acceptance:
                        depth = min(offer.most_tokens, most_tokens)
                        best[sequence] = _Draft(drafter, depth, offer.acceptance, acceptance)
        return best


def _at_best_depths(
    offers: dict[Sequence, _Draft], sequences: int, spare_rows: int, costs: PassCosts
) -> dict[Sequence, _Draft]:
    """Returns the offers that pay in a batch of so many sequences, each at its best depth."""
    if not offers:
        return {}
    drafts = offers.values()
    depths = best_depths(
        acceptances=np.array([draft.acceptance for draft in drafts]),
        most_tokens=np.array([draft.depth for draft in drafts]),
        drafter_costs=np.array([draft.drafter.cost for draft in drafts]),
        sequences=sequences,
        spare_rows=spare_rows,
        costs=costs,
    )
    chosen = zip(offers.items(), depths.tolist(), strict=True)
    return {sequence: draft._replace(depth=depth) for (sequence, draft), depth in chosen if depth}
