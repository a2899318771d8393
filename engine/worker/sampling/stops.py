"""Finds where a sequence ends: at a stop token, at the token that completes a stop string, or at the end of text."""

from functools import cache, partial
from typing import Any

from engine.base_model.token_bytes import token_bytes
from engine.records.errors import UserError
from engine.records.sampling import SamplingParams
from engine.worker.model.model import Model
from engine.worker.sampling.sequences import Sequence


class StopChecker:
    """Knows one model's end-of-text tokens, and the bytes of each token."""

    def __init__(self, model: Model, tokenizer: Any | None) -> None:
        self._has_tokenizer = tokenizer is not None
        if tokenizer is not None:
            decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            self._bytes_of = cache(partial(token_bytes, decode, tokenizer.convert_ids_to_tokens))
        sources = (model.config, model.module.generation_config, tokenizer)
        named = [getattr(source, "eos_token_id", None) for source in sources]
        # These are the end-of-text tokens. Checkpoints name them in any of three places.
        self.ends = {token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])}

    def tokens_for(self, params: SamplingParams) -> frozenset[int]:
        """Returns a request's stop tokens, and refuses stop strings if the model has no tokenizer."""
        if params.stop_strings and not self._has_tokenizer:
            raise UserError("stop strings need a tokenizer, and this model has none: pass token ids as `stop`")
        return frozenset(params.stop_tokens) | (self.ends if params.stop_at_eos else set())

    def first_stop(self, sequence: Sequence, new: list[int]) -> int | None:
        """Returns how many of the new tokens to keep if one of them stops the sequence, and otherwise None."""
        group = sequence.group
        kept = None
        if not group.stop_tokens.isdisjoint(new):
            kept = next(count for count, token in enumerate(new, 1) if token in group.stop_tokens)
            new = new[:kept]
        if strings := [string.encode() for string in group.command.params.stop_strings]:
            # A token has at least one byte, so a match that ends in a new token starts within this window.
            text = b"".join(map(self._bytes_of, sequence.tokens[-max(map(len, strings)) :]))
            for count, token in enumerate(new, 1):
                text += self._bytes_of(token)
                if any(string in text for string in strings):
                    return count
        return kept
