"""Which tokens a sequence may take next, by its grammar, its allowed tokens and its least length.

A mask follows from the sequence's tokens alone, so preempting one changes nothing.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.records.base import Array
from engine.records.errors import UserError
from engine.worker.sampling.sequences import Group, Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 32


class Masks:
    def __init__(self, vocabulary: int, tokenizer: Any | None, ends: set[int]) -> None:
        self._vocabulary, self._tokenizer, self._ends = vocabulary, tokenizer, sorted(ends)
        # By user and grammar, the oldest first. A shared one would tell a user, by its speed, which schemas others use.
        self._compiled: dict[tuple[str, str | None], LLMatcher] = {}

    def compiled(self, group: Group) -> "LLMatcher | None":
        """Returns the matcher at the start of the request's grammar, if its user has sent that grammar lately."""
        return self._compiled.get((group.account.user, group.command.params.grammar))

    def next_mask(self, sequence: Sequence) -> Array | None:
        """uint8, with a bit for each token, the lowest first. None allows all."""
        group, params = sequence.group, sequence.group.command.params
        mask = None
        if params.grammar:
            mask = self._by_grammar(sequence, params.grammar)
        elif params.allowed_tokens:
            mask = self._bits(group.allowed_tokens)
        if len(sequence.tokens) >= params.min_tokens:
            return mask
        going_on = ~self._bits(np.fromiter(group.stop_tokens, np.int64))
        going_on &= self._bits(slice(None)) if mask is None else mask
        return going_on if going_on.any() else mask  # a grammar may have nothing more to say

    def _bits(self, tokens: Array | slice) -> Array:
        flags = np.zeros(self._vocabulary, np.bool_)
        flags[tokens] = True
        return np.packbits(flags, bitorder="little")

    def _by_grammar(self, sequence: Sequence, grammar: str) -> Array:
        group = sequence.group
        group.matcher = group.matcher or self.compiled(group) or self._compile(group.account.user, grammar)
        matcher = sequence.matcher = sequence.matcher or group.matcher.deep_copy()
        matcher.consume_tokens(sequence.tokens[sequence.matched :])
        sequence.matched = len(sequence.tokens)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise UserError(f"sampling cannot follow this schema: {matcher.get_error().splitlines()[0][:300]}")
        return np.frombuffer(mask, np.uint8, count=-(-self._vocabulary // 8))

    def _compile(self, user: str, grammar: str) -> "LLMatcher":
        """The server has seen that this takes no longer than a turn."""
        from llguidance import LLMatcher, LLParserLimits

        if len(self._compiled) >= _KEPT_GRAMMARS:
            del self._compiled[next(iter(self._compiled))]
        limits = LLParserLimits(verbose_errors=False)
        matcher = self._compiled[user, grammar] = LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        return matcher

    @cached_property
    def _tokens(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        if self._tokenizer is None:
            raise UserError("a schema needs a tokenizer, and this model has none")
        try:
            return from_tokenizer(self._tokenizer, max(self._vocabulary, len(self._tokenizer)), self._ends)
        except ValueError as error:
            raise UserError(f"a schema cannot be followed with this model's tokenizer: {error}") from error
