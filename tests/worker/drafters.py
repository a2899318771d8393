"""Drafters of any quality, which know the replies in advance and spoil some of their tokens."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from engine.worker.sampling import speculation
from engine.worker.sampling.drafter import MOST_DRAFT_TOKENS, Offer


class ScriptedDrafter:
    """A share `quality` of its tokens is right. The others are spread evenly over a reply."""

    cost = 0.0

    def __init__(self, rig, commands, outcomes, quality, name="scripted", drafts_ahead=True):
        self.drafts_ahead = drafts_ahead
        self.name, self._quality, self._rng = name, quality, np.random.default_rng(0)
        self._upload = rig.worker.device.upload
        self._replies = {id(command): samples.completions for command, samples in zip(commands, outcomes, strict=True)}

    def observe(self, sequences, batch, hidden):
        assert len(sequences) == len(batch.lengths) and len(hidden) == len(batch.tokens)

    def offer(self, sequence):
        return Offer(MOST_DRAFT_TOKENS, self._rng.uniform(0.8, 0.9))

    def prepare(self, draws, depth):
        assert draws.starts[-1] + draws.lengths[-1] <= len(draws.drawn) == len(draws.inputs)

    def propose(self, sequences, depths):
        drafts = []
        for sequence, depth in zip(sequences, depths, strict=True):
            reply = np.pad(
                self._replies[id(sequence.group.command)][sequence.index].tokens, (0, 2 * MOST_DRAFT_TOKENS + 1)
            )
            is_right = np.arange(len(reply)) * 0.618 % 1 < self._quality
            drafts.append(
                np.where(is_right, reply, (reply + 1) % 256)[len(sequence.tokens + sequence.read_tokens) :][:depth]
            )
        return self._upload(np.concatenate(drafts, dtype=np.int64))

    def forget(self, sequence):
        pass


@contextmanager
def drafting(rig, *drafters, least_depth=1):
    """The rig has only these drafters, and drafts to random depths whether that pays or not."""
    rng = np.random.default_rng(0)

    def any_depths(most_tokens, spare_rows, **_):
        depths = rng.integers(np.minimum(least_depth, most_tokens), most_tokens + 1)
        return depths * (depths.cumsum() <= spare_rows)

    with (
        patch.object(rig.worker.sampler.speculator, "drafters", list(drafters)),
        patch.object(speculation, "best_depths", any_depths),
    ):
        yield
