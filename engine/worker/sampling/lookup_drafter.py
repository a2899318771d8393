"""Drafts without any weights, by looking up how a sequence's last tokens went on where they stood before.

It searches the sequence's own reply, its prompt and the replies of its request's other samples, and never another
request. Tokens are kept as the characters of a string, because searching one is quick and needs no index.

A reply that edits its prompt loses its match at every change. So where the last few tokens have left a long match with
the prompt, that match is resumed after the change, instead of waiting for a new one to grow.
"""

from collections.abc import Iterable
from itertools import chain, takewhile
from operator import eq
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from engine.worker.batch.packed import PackedBatch
from engine.worker.device import Device
from engine.worker.sampling.drafter import MOST_DRAFT_TOKENS, Offer, UnreadDraws
from engine.worker.sampling.sequences import Sequence, SequenceGroup

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 32
# A match of this length is expected to go on half of the time.
_EVEN_ODDS_MATCH = 3
# A request's samples search each other in sets of this size.
_MOST_SIBLINGS = 16
# A match is resumed if it had at least this length, and was left at most so many tokens ago.
_SHORTEST_RESUMED_MATCH = 6
_LONGEST_DETOUR = 5
# An edit may have dropped so many more tokens than it has put in.
_MOST_DROPPED_TOKENS = 3


class _Match(NamedTuple):
    """So many of a sequence's last tokens stood somewhere before, and were followed by `continuation`."""

    length: int
    continuation: str


class _Texts:
    """One request's prompt and replies. Each reply starts with the end of the prompt, so a match can span both."""

    def __init__(self, group: SequenceGroup) -> None:
        self.prompt = group.command.prompt.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        self._opening = self.prompt[-_LONGEST_MATCH:]
        self._replies = [self._opening] * len(group.sequences)

    def reply(self, sequence: Sequence) -> str:
        known = len(self._replies[sequence.index]) - len(self._opening)
        if known < len(sequence.tokens):
            self._replies[sequence.index] += "".join(map(chr, sequence.tokens[known:]))
        return self._replies[sequence.index]


class LookupDrafter:
    """A `Drafter` that proposes the continuation of the longest match, which pays where text is copied or edited."""

    name = "lookup"
    drafts_ahead = False
    cost = 0.0

    def __init__(self, device: Device) -> None:
        self._upload = device.upload
        self._texts = WeakKeyDictionary[SequenceGroup, _Texts]()
        self._offered: dict[Sequence, str] = {}

    def observe(self, sequences: list[Sequence], batch: PackedBatch, hidden: Tensor) -> None:
        """Does nothing, because the tokens are all that it needs."""

    def prepare(self, draws: UnreadDraws, depth: int) -> None:
        """Does nothing, because it can search only for tokens that the host has read."""

    def offer(self, sequence: Sequence) -> Offer | None:
        group = sequence.group
        if (texts := self._texts.get(group)) is None:
            texts = self._texts[group] = _Texts(group)
        first = sequence.index - sequence.index % _MOST_SIBLINGS
        siblings = (
            texts.reply(each) for each in group.sequences[first : first + _MOST_SIBLINGS] if each is not sequence
        )
        own = texts.reply(sequence) + "".join(map(chr, sequence.read_tokens))
        match = _longest_match(own, chain([texts.prompt], siblings))
        # A resumed match counts for half of its length, so it cannot beat a long one.
        if match is None or match.length < _LONGEST_MATCH // 2:
            match = max(filter(None, (match, _resumed_match(own, texts.prompt))), default=None)
        if match is None:
            return None
        self._offered[sequence] = match.continuation
        return Offer(len(match.continuation), match.length / (match.length + _EVEN_ODDS_MATCH))

    def propose(self, sequences: list[Sequence], depths: list[int]) -> Tensor:
        drafts = "".join(self._offered[sequence][:depth] for sequence, depth in zip(sequences, depths, strict=True))
        return self._upload(np.fromiter(map(ord, drafts), np.int64, len(drafts)))

    def forget(self, sequence: Sequence) -> None:
        self._offered.pop(sequence, None)


def _longest_match(own: str, others: Iterable[str]) -> _Match | None:
    """Returns the longest end of `own` that stands earlier in it or in another text, and is followed by something."""
    longest = min(len(own), _LONGEST_MATCH)
    length, continuation = _SHORTEST_MATCH - 1, ""
    for text in chain([own], others):
        end = len(text) - 1
        while length < longest and (start := text.rfind(own[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
            while length < min(longest, end) and text[end - length - 1] == own[-length - 1]:
                length += 1
            continuation = text[end : end + MOST_DRAFT_TOKENS]
            if text is own:
                # A text that repeats itself with a short period is expected to go on doing so.
                continuation = (continuation * MOST_DRAFT_TOKENS)[:MOST_DRAFT_TOKENS]
    return _Match(length, continuation) if continuation else None


def _resumed_match(own: str, text: str) -> _Match | None:
    """Returns the rest of a match that `own` has just left. What matched before the change counts for half."""
    before, detour = own[:-_LONGEST_DETOUR], own[-_LONGEST_DETOUR:]
    # The prompt's own end is left out, because every reply starts with that.
    if len(before) < _SHORTEST_MATCH or (start := text.rfind(before[-_SHORTEST_MATCH:], 0, -_LONGEST_DETOUR - 1)) < 0:
        return None
    end = start + _SHORTEST_MATCH
    shared = _common_length(detour, text[end : end + _LONGEST_DETOUR])
    length = shared + _common_length(reversed(before), reversed(text[max(0, end - _LONGEST_MATCH) : end]))
    detour, end = detour[shared:], end + shared
    if not detour or length < _SHORTEST_RESUMED_MATCH:
        return None
    rejoined = text.find(detour[-1], end, end + len(detour) + _MOST_DROPPED_TOKENS + 1)
    if rejoined < 0 and len(detour) > 1:
        return None
    # A single new token is taken to have replaced one.
    end = max(rejoined, end) + 1
    continuation = text[end : end + MOST_DRAFT_TOKENS]
    return _Match(length // 2, continuation) if continuation else None


def _common_length(first: Iterable[str], second: Iterable[str]) -> int:
    """Returns the number of leading tokens that the two have in common."""
    return sum(takewhile(bool, map(eq, first, second)))
