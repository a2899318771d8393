"""Drafts with the checkpoint's own MTP head, which draws its tokens with the noise that the model will use.

The head's KV slot at a position depends on the token after it, which a span's last row does not know yet. That slot is
written with the row's own token, so that a cached page never holds leftovers, and the sequence's next span rewrites it.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.worker.batch.packed import PackedBatch, segments_of
from engine.worker.kernels.tables import cut
from engine.worker.model.model import Model
from engine.worker.model.mtp_head import MtpHead
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.drafter import MOST_DRAFT_TOKENS, Offer
from engine.worker.sampling.mtp_runner import Drafting, MtpCacheWrites, MtpRunner
from engine.worker.sampling.sequences import Sequence

# Rates have been published for Qwen3.5's head up to this depth, and they are a little higher than this estimate.
_OFFER = Offer(most_tokens=3, acceptance=0.8)
# A sequence may go on from any row of a verification, whichever drafter it was for.
_KEPT_STATES = MOST_DRAFT_TOKENS + 1


class _Kept(NamedTuple):
    """The final hidden states of a sequence's positions from `first` up to `end`, which lie from `start` on."""

    start: int
    first: int
    end: int


class MtpDrafter:
    """Implements `Drafter`. It has no drafts for a fully fine-tuned model, which the head was not made for."""

    name = "mtp"

    def __init__(self, model: Model, head: MtpHead, cache_manager: CacheManager, max_sequences: int) -> None:
        self.cost = head.cost
        self._cache_manager = cache_manager
        self._upload = model.device.upload
        self._runner = MtpRunner(model, head, cache_manager.cache, max_sequences * _KEPT_STATES)
        self._runner.capture(max_sequences)
        self._kept: dict[Sequence, _Kept] = {}
        self._free = list(range(0, max_sequences * _KEPT_STATES, _KEPT_STATES))

    def observe(self, sequences: list[Sequence], batch: PackedBatch, hidden: Tensor) -> None:
        if batch.full_weights:
            return
        assert batch.cache
        firsts, lengths = batch.firsts, batch.lengths
        earlier = np.array(list(map(self._state_before, sequences, firsts.tolist())))
        continuing = np.flatnonzero(earlier >= 0)
        spans = np.concatenate([np.repeat(np.arange(len(lengths)), lengths), continuing])
        positions = np.concatenate([batch.positions, firsts[continuing] - 1])
        pages, places = batch.cache.locate(self._runner.layer_cache.group, spans, positions)
        token_rows = np.concatenate([np.arange(len(hidden)) + 1, batch.starts[continuing]])
        token_rows[batch.ends - 1] -= 1

        counts, ends = np.minimum(lengths, _KEPT_STATES), firsts + lengths
        indices = np.array(list(map(self._keep, sequences, (ends - counts).tolist(), ends.tolist())))
        owners, within = cut(counts, 1)
        stored = MtpCacheWrites(
            positions=positions,
            pages=pages,
            places=places,
            token_rows=token_rows,
            earlier_states=earlier[continuing],
            kept_rows=(batch.ends - counts)[owners] + within,
            kept_states=indices[owners] + within,
        )
        self._runner.store(hidden, batch.tokens, stored)

    def offer(self, sequence: Sequence) -> Offer | None:
        position = len(sequence) - 1 + sequence.in_flight_tokens
        return _OFFER if self._state_before(sequence, position) >= 0 else None

    def propose(self, sequences: list[Sequence], depths: list[int]) -> Tensor:
        lasts = [len(sequence) - 1 for sequence in sequences]
        drafting = Drafting(
            # A fork's parent may have been preempted since the offer. Any state then gives a valid, if poor, draft.
            states=np.maximum(list(map(self._state_before, sequences, lasts)), 0),
            tokens=np.array([sequence.last_token for sequence in sequences]),
            # A sequence that has its whole draft stays at the next position, for which it still has a page.
            positions=np.array(lasts) - 1 + np.minimum(np.arange(max(depths))[:, None], depths),
            cache=self._cache_manager.view(sequences),
            segments=segments_of((sequence.group.weights, 1) for sequence in sequences),
            params=[sequence.group.command.params for sequence in sequences],
            noise_keys=np.array([sequence.noise_key for sequence in sequences]),
        )
        drafts = self._runner.draft(drafting)
        columns, steps = cut(np.array(depths), 1)
        return drafts.take(self._upload(steps * len(sequences) + columns))

    def forget(self, sequence: Sequence) -> None:
        if kept := self._kept.pop(sequence, None):
            self._free.append(kept.start)

    def _state_before(self, sequence: Sequence, position: int) -> int:
        """Returns the index of the kept state before this position, or -1. A new fork can use its parent's."""
        kept, group = self._kept.get(sequence), sequence.group
        if kept is None and group.fork_parent is not None and position <= len(group.command.prompt):
            kept = self._kept.get(group.fork_parent)
        return kept.start + position - 1 - kept.first if kept and kept.first < position <= kept.end else -1

    def _keep(self, sequence: Sequence, first: int, end: int) -> int:
        """Notes that these positions' states replace those that the sequence had, and returns where they lie."""
        index = self._kept[sequence].start if sequence in self._kept else self._free.pop()
        self._kept[sequence] = _Kept(index, first, end)
        return index
