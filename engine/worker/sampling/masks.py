"""Computes which tokens a sequence may take next, from its grammar, its allowed tokens and its minimum length.

A mask follows from the sequence's tokens alone, so preempting the sequence changes nothing.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.records.base import Array
from engine.records.errors import UserError
from engine.worker.sampling.sequences import Sequence, SequenceGroup

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 32


class TokenMasks:
    def __init__(self, vocabulary: int, tokenizer: Any | None, ends: set[int]) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._eos_tokens = sorted(ends)
        # The keys are a user and a grammar, oldest first. A cache shared among users would reveal, by its speed, which
        # schemas the others use.
        self._compiled: dict[tuple[str, str | None], LLMatcher] = {}

    def compiled(self, group: SequenceGroup) -> "LLMatcher | None":
        """Returns the matcher at the start of the request's grammar, if its user has sent that grammar lately."""
        return self._compiled.get((group.account.user, group.command.params.grammar))

    def next_mask(self, sequence: Sequence) -> Array | None:
        """Returns a uint8 array with a bit for each token, the lowest bit first, or None if all are allowed."""
        group, params = sequence.group, sequence.group.command.params
        mask = None
        if params.grammar:
            mask = self._by_grammar(sequence, params.grammar)
        elif params.allowed_tokens:
            mask = self._bits(group.allowed_tokens)
        if len(sequence.tokens) >= params.min_tokens:
            return mask
        non_stop = ~self._bits(np.fromiter(group.stop_tokens, np.int64))
        non_stop &= self._bits(slice(None)) if mask is None else mask
        # A grammar that is complete allows only stop tokens, and then it overrules the minimum length.
        return non_stop if non_stop.any() else mask

    def _bits(self, tokens: Array | slice) -> Array:
        flags = np.zeros(self._vocabulary, np.bool_)
        flags[tokens] = True
        return np.packbits(flags, bitorder="little")

    def _by_grammar(self, sequence: Sequence, grammar: str) -> Array:
        group = sequence.group
        group.matcher = group.matcher or self.compiled(group) or self._compile(group.account.user, grammar)
        matcher = sequence.matcher = sequence.matcher or group.matcher.deep_copy()
        matcher.consume_tokens(sequence.tokens[sequence.matched_tokens :])
        sequence.matched_tokens = len(sequence.tokens)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise UserError(f"sampling cannot follow this schema: {matcher.get_error().splitlines()[0][:300]}")
        return np.frombuffer(mask, np.uint8, count=-(-self._vocabulary // 8))

    def _compile(self, user: str, grammar: str) -> "LLMatcher":
        """Compiles the grammar and caches it. The server has already checked that this takes no longer than a turn."""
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
            return from_tokenizer(self._tokenizer, max(self._vocabulary, len(self._tokenizer)), self._eos_tokens)
        except ValueError as error:
            raise UserError(f"a schema cannot be followed with this model's tokenizer: {error}") from error
