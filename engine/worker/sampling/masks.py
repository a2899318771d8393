"""Computes which tokens a sequence may take next, from its grammar, its allowed tokens and its minimum length.

A mask follows from the sequence's tokens alone, so preempting the sequence changes nothing. It is an int32 array with
a bit for each token, the lowest bit first.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.records.base import Array
from engine.records.errors import UserError
from engine.worker.sampling.sequences import Sequence, SequenceGroup, SharedGrammar

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# So many compiled grammars are kept, of all users together.
_KEPT_GRAMMARS = 32


class TokenMasks:
    """Makes the masks of one model's vocabulary, and keeps the grammars that have been compiled lately."""

    def __init__(self, vocabulary: int, tokenizer: Any | None, ends: set[int]) -> None:
        self._eos_tokens = sorted(ends)
        # A grammar's masks cover all of the tokenizer's tokens, even those that the model lacks.
        self._bits = vocabulary if tokenizer is None else max(vocabulary, len(tokenizer))
        self.words = -(-self._bits // 32)
        self._everything = self._mask_of(range(vocabulary))
        # The keys are a user and a grammar, oldest first. A cache shared among users would reveal, by its speed, which
        # schemas the others use.
        self._grammars: dict[tuple[str, str], SharedGrammar] = {}
        # Indexing a large vocabulary takes a second and holds the GIL, so it would stall decoding from any thread.
        # It is therefore done while the worker starts.
        indexer = ThreadPoolExecutor(1, "grammar-tokens")
        self._tokens = indexer.submit(self._indexed_tokens, tokenizer)
        indexer.shutdown(wait=False)

    def grammar_for(self, group: SequenceGroup) -> SharedGrammar | None:
        """Returns the request's grammar, which it shares with any that its user has sent lately with the same text."""
        if not (text := group.command.params.grammar):
            return None
        key = group.account.user, text
        if key not in self._grammars:
            if len(self._grammars) >= _KEPT_GRAMMARS:
                del self._grammars[next(iter(self._grammars))]
            self._grammars[key] = SharedGrammar(text)
        return self._grammars[key]

    def next_masks(self, sequences: list[Sequence]) -> dict[Sequence, Array | UserError | None]:
        """Returns each sequence's mask, or None if all tokens are allowed, or the reason why it cannot go on."""
        by_grammar = self._by_grammar([sequence for sequence in sequences if sequence.group.grammar])
        masks: dict[Sequence, Array | UserError | None] = {}
        for sequence in sequences:
            group, params = sequence.group, sequence.group.command.params
            if params.allowed_tokens and group.allowed_mask is None:
                group.allowed_mask = self._mask_of(params.allowed_tokens)
            mask = masks[sequence] = by_grammar.get(sequence, group.allowed_mask)
            if len(sequence.tokens) < params.min_tokens and not isinstance(mask, UserError):
                if group.non_stop_mask is None:
                    group.non_stop_mask = self._everything & ~self._mask_of(group.stop_tokens)
                non_stop = group.non_stop_mask if mask is None else group.non_stop_mask & mask
                # A grammar that is complete allows only stop tokens, and then it overrules the minimum length.
                if non_stop.any():
                    masks[sequence] = non_stop
        return masks

    def _mask_of(self, tokens: Collection[int]) -> Array:
        flags = np.zeros(self.words * 32, np.bool_)
        flags[np.fromiter(tokens, np.int64, len(tokens))] = True
        return np.packbits(flags, bitorder="little").view(np.int32)

    def _by_grammar(self, sequences: list[Sequence]) -> dict[Sequence, Array | UserError]:
        """Advances the sequences' matchers, and has llguidance's threads compute all their masks."""
        if not sequences:
            return {}
        from llguidance.numpy import fill_next_token_bitmask_par

        try:
            matchers = [self._advanced(sequence) for sequence in sequences]
        except UserError as error:
            return dict.fromkeys(sequences, error)
        masks = np.empty((len(matchers), self.words), np.int32)
        fill_next_token_bitmask_par(self._executor, [(each, row) for row, each in enumerate(matchers)], masks)
        return {
            sequence: _refusal(matcher) if matcher.is_error() else mask
            for sequence, matcher, mask in zip(sequences, matchers, masks, strict=True)
        }

    def _advanced(self, sequence: Sequence) -> "LLMatcher":
        if sequence.matcher is None:
            assert sequence.group.grammar
            sequence.matcher = self._compiled(sequence.group.grammar).deep_copy()
        sequence.matcher.consume_tokens(sequence.tokens[sequence.matched_tokens :])
        sequence.matched_tokens = len(sequence.tokens)
        return sequence.matcher

    def _compiled(self, grammar: SharedGrammar) -> "LLMatcher":
        """Returns the matcher at the grammar's start. The server has checked that compiling takes at most a turn."""
        from llguidance import LLMatcher, LLParserLimits

        if grammar.matcher is None:
            limits = LLParserLimits(verbose_errors=False)
            grammar.matcher = LLMatcher(self._tokens.result(), grammar.text, log_level=0, limits=limits)
        return grammar.matcher

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor()

    def _indexed_tokens(self, tokenizer: Any | None) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if tokenizer is None or not tokenizer.is_fast:
            raise UserError("a schema needs a tokenizer, and this model has none")
        # llguidance's `from_tokenizer` changes these settings in a copy, and copying takes a third of its time.
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        try:
            return LLTokenizer(backend.to_str(), n_vocab=self._bits, eos_token=self._eos_tokens)
        except ValueError as error:
            raise UserError(f"a schema cannot be followed with this model's tokenizer: {error}") from error


def _refusal(matcher: "LLMatcher") -> UserError:
    return UserError(f"sampling cannot follow this schema: {matcher.get_error().splitlines()[0][:300]}")
