"""Where a sequence ends: at a stop token, at the token that completes a stop string, or at the end of text."""

from typing import Any

from engine.records.errors import UserError
from engine.records.sampling import SamplingParams
from engine.worker.model.model import Model
from engine.worker.sampling.sequences import Sequence

_MARGIN = 4  # tokens; decoding may garble or trim the start of a window


class Stops:
    def __init__(self, model: Model, tokenizer: Any | None) -> None:
        self._tokenizer = tokenizer
        sources = (model.config, model.module.generation_config, tokenizer)
        named = [getattr(source, "eos_token_id", None) for source in sources]
        self._ends = {token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])}

    def tokens_for(self, params: SamplingParams) -> frozenset[int]:
        if params.stop_strings and self._tokenizer is None:
            raise UserError("stop strings need a tokenizer, and this model has none: pass token ids as `stop`")
        return frozenset(params.stop_tokens) | (self._ends if params.stop_at_eos else set())

    def first_stop(self, sequence: Sequence, new: list[int]) -> int | None:
        """How many of the new tokens to keep, if one of them stops the sequence."""
        group, kept = sequence.group, None
        if not group.stop_tokens.isdisjoint(new):
            kept = next(count for count, token in enumerate(new, 1) if token in group.stop_tokens)
            new = new[:kept]
        if strings := group.command.params.stop_strings:
            # A token has at least one byte, so a match that ends in a new token starts within this window.
            window = sequence.tokens[-max(len(string.encode()) for string in strings) - _MARGIN :]
            if self._contains(window + new, strings):
                return next(count for count in range(1, len(new) + 1) if self._contains(window + new[:count], strings))
        return kept

    def _contains(self, tokens: list[int], strings: tuple[str, ...]) -> bool:
        assert self._tokenizer is not None
        text = self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return any(string in text for string in strings)
