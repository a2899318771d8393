"""Drafts with the checkpoint's own MTP head, which draws its tokens with the noise that the model will use.

The head's KV slot at a position depends on the token after it, which a span's last row does not know yet. That slot is
written with the row's own token, so that a cached page never holds leftovers, and the sequence's next span rewrites it.

A draft is launched right behind the pass that it follows, before the host knows how many tokens that pass accepted.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.worker.batch.packed import PackedBatch, segments_of
from engine.worker.kernels.tables import cut
from engine.worker.layers.head import Head
from engine.worker.model.model import Model
from engine.worker.model.mtp_head import MtpHead
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.drafter import Offer, UnreadDraws
from engine.worker.sampling.mtp_runner import KEPT_STATES, DraftBatch, MtpCacheWrites, MtpRunner
from engine.worker.sampling.sequences import Sequence

# Rates have been published for Qwen3.5's head up to this depth, and they are a little higher than this estimate.
# The weight keeps a tenant's first few rejections, which may be bad luck, from stopping a large batch's drafts.
# Without drafts there would be no measurements to correct the estimate.
_OFFER = Offer(most_tokens=3, acceptance=0.8, weight=12)


class _KeptStates(NamedTuple):
    """A sequence's place in the head's buffers, which has the final hidden states from `first` up to `end`."""

    place: int
    first: int
    end: int

    def state_index(self, position: int) -> int:
        return self.place * KEPT_STATES + position - self.first


class MtpDrafter:
    """Implements `Drafter`. It has no drafts for a fully fine-tuned model, which the head was not made for."""

    name = "mtp"
    drafts_ahead = True

    def __init__(
        self, model: Model, head: MtpHead, output: Head, cache_manager: CacheManager, max_sequences: int
    ) -> None:
        self.cost = head.cost
        self._cache_manager = cache_manager
        self._upload = model.device.upload
        self._runner = MtpRunner(model, head, output, cache_manager.cache, max_sequences, _OFFER.most_tokens)
        self._runner.capture()
        self._kept: dict[Sequence, _KeptStates] = {}
        self._free = list(range(max_sequences))
        # A sequence's prepared draft lies in the row of its place.
        self._drafts = torch.zeros(max_sequences, _OFFER.most_tokens, dtype=torch.int64, device=model.device.where)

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

        counts, ends = np.minimum(lengths, KEPT_STATES), firsts + lengths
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
        return _OFFER if sequence in self._kept else None

    def prepare(self, draws: UnreadDraws, depth: int) -> None:
        sequences = draws.sequences
        kept = [self._kept[sequence] for sequence in sequences]
        firsts = np.array([each.end for each in kept]) - draws.lengths
        drafting = DraftBatch(
            draws=draws,
            depth=depth,
            firsts=firsts,
            first_states=np.array(list(map(_KeptStates.state_index, kept, firsts.tolist()))),
            cache=self._cache_manager.view(sequences),
            segments=segments_of((sequence.group.weights, 1) for sequence in sequences),
            params=[sequence.group.command.params for sequence in sequences],
            noise_keys=np.array([sequence.noise_key for sequence in sequences]),
        )
        rows = self._upload(np.array([each.place for each in kept]))
        self._drafts[:, :depth].index_copy_(0, rows, self._runner.draft(drafting))

    def propose(self, sequences: list[Sequence], depths: list[int]) -> Tensor:
        rows = np.array([self._kept[sequence].place for sequence in sequences])
        owners, steps = cut(np.array(depths), 1)
        return self._drafts.take(self._upload(rows[owners] * _OFFER.most_tokens + steps))

    def forget(self, sequence: Sequence) -> None:
        if kept := self._kept.pop(sequence, None):
            self._free.append(kept.place)

    def _state_before(self, sequence: Sequence, position: int) -> int:
        """Returns the index of the kept state before this position, or -1. A new fork can use its parent's."""
        kept, group = self._kept.get(sequence), sequence.group
        if kept is None and group.fork_parent is not None and position <= len(group.command.prompt):
            kept = self._kept.get(group.fork_parent)
        return kept.state_index(position - 1) if kept and kept.first < position <= kept.end else -1

    def _keep(self, sequence: Sequence, first: int, end: int) -> int:
        """Notes that these positions' states replace those that the sequence had, and returns where they lie."""
        place = self._kept[sequence].place if sequence in self._kept else self._free.pop()
        self._kept[sequence] = _KeptStates(place, first, end)
        return place * KEPT_STATES
