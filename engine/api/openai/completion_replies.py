"""Writes samples in the format of OpenAI's completions."""

from functools import cached_property
from typing import Any

from engine.api.chat.text import Piece, echo_of, joined
from engine.api.openai.replies import ChoiceState, ChoicesWriter, TokenLogprobs, scored
from engine.api.openai.requests import CompletionRequest
from engine.records.sampling import Completion, PromptScores


class CompletionWriter(ChoicesWriter[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    @cached_property
    def _echoes(self) -> list[tuple[str, list[int]]]:
        """The text that comes before each prompt's completions, with the offsets of its tokens."""
        if not self._request.echo:
            return [("", [])] * len(self._prompts)
        return [echo_of(one, self._tokenizer, skip_special_tokens=self._skip_special_tokens) for one in self._prompts]

    def _content(
        self, choice: ChoiceState, gained: Completion, pieces: list[Piece], scores: PromptScores | None
    ) -> dict[str, Any]:
        text = joined(pieces, skip_special_tokens=self._skip_special_tokens)
        fields: dict[str, Any] = {"text": text}
        if not choice.has_begun:
            fields = {"text": self._echoes[choice.prompt][0] + text} | self._about_prompt(choice.prompt, scores)
        if self._request.logprobs is not None:
            fields["logprobs"] = self._logprobs(choice, gained, scores, self._request.logprobs)
        return fields

    def _logprobs(
        self, choice: ChoiceState, gained: Completion, scores: PromptScores | None, width: int
    ) -> dict[str, Any]:
        echo, echo_offsets = self._echoes[choice.prompt]
        rows = scored(gained.tokens, gained.logprobs, gained.top, width)
        unscored = []
        offsets = [len(echo) + offset for offset in choice.text.offsets[choice.tokens :]]
        if scores is not None and self._request.echo:
            prompt = self.samples[choice.prompt].prompt
            rows = scored(prompt[1:], scores.logprobs, scores.top, width) + rows
            unscored = prompt[:1].tolist()
            offsets = echo_offsets + offsets
        return {
            "tokens": [self._spell(token) for token in (*unscored, *(row.token for row in rows))],
            "token_logprobs": [None] * len(unscored) + [row.logprob for row in rows],
            "top_logprobs": [None] * len(unscored) + [self._by_text(row) for row in rows],
            "text_offset": offsets,
        }

    def _by_text(self, row: TokenLogprobs) -> dict[str, float]:
        """Returns the logprobs of the top tokens and the chosen one, by text. If two read alike, the likelier stays."""
        table: dict[str, float] = {}
        for token, logprob in (*row.top, (row.token, row.logprob)):
            table.setdefault(self._spell(token), logprob)
        return table
