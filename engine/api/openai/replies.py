"""Holds what OpenAI's two reply formats share. A whole reply and a chunk of a stream are built the same way."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import numpy as np

from engine.api.chat.generation import event_bytes
from engine.api.chat.text import Piece, TextStream
from engine.api.chat.tokenizer import Prompt, Tokenizer
from engine.api.common.bodies import LOWEST_LOGPROB
from engine.api.common.errors import openai_error, status_of
from engine.api.openai.requests import GenerationRequest
from engine.records.base import Array
from engine.records.errors import WarmloopError
from engine.records.sampling import Candidates, Completion, Progress, PromptScores, Sample, Samples

_NO_TOKENS = Completion(np.empty(0, np.int32), np.empty(0, np.float32), "length")
_DONE = b"data: [DONE]\n\n"

R = TypeVar("R", bound=GenerationRequest)


class TokenLogprobs(NamedTuple):
    """A token with its logprob, and the likeliest tokens at its position with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def scored(tokens: Array, logprobs: Array, top: Candidates | None, width: int) -> list[TokenLogprobs]:
    def pairs(ids: Array, values: Array) -> list[tuple[int, float]]:
        return list(zip(ids.tolist(), values.clip(min=LOWEST_LOGPROB).tolist(), strict=True))

    return [
        TokenLogprobs(token, logprob, [] if top is None else pairs(top.tokens[row, :width], top.logprobs[row, :width]))
        for row, (token, logprob) in enumerate(pairs(tokens, logprobs))
    ]


@dataclass
class ChoiceState:
    """One of a reply's choices, and how much of it the client has been sent."""

    index: int
    prompt: int
    text: TextStream
    has_begun: bool = False
    # This counts the tokens that have been sent so far.
    tokens: int = 0


class ChoicesWriter(ABC, Generic[R]):
    """Writes the reply to one request as a list of choices. That request has a `Sample` for each of its prompts."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: R, prompts: Sequence[Prompt], samples: Sequence[Sample], tokenizer: Tokenizer) -> None:
        self.samples = samples
        self._request = request
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._skip_special_tokens = request.skip_special_tokens is not False
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
        self._choices: dict[int, ChoiceState] = {}

    async def whole(self, results: Sequence[Samples]) -> dict[str, Any]:
        # The reply is built in a thread, as the text of a thousand samples would hold up everyone else's requests.
        return await anyio.to_thread.run_sync(self._whole, results)

    def progress(self, prompt: int, progress: Progress) -> bytes:
        return event_bytes(self._chunk(prompt, progress.index, progress.gained))

    async def closing(self, results: Sequence[Samples]) -> bytes:
        if not (self._request.stream_options and self._request.stream_options.include_usage):
            return _DONE
        chunk = self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage(results)}
        return event_bytes(chunk) + _DONE

    def failure(self, error: WarmloopError) -> bytes:
        return event_bytes(openai_error(status_of(error), str(error))) + _DONE

    def _whole(self, results: Sequence[Samples]) -> dict[str, Any]:
        choices = [
            self._advance(self._choice(prompt, index), completion, result.scores)
            for prompt, result in enumerate(results)
            for index, completion in enumerate(self._best(result.completions))
        ]
        reply = self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage(results)}
        return reply | self._opening(results[0].scores)

    def _chunk(self, prompt: int, index: int, gained: Completion) -> dict[str, Any]:
        opening = {} if self._choices else self._opening(None)
        choice = self._choice(prompt, index)
        chunk = self._head | {"object": self.chunk_object, "choices": [self._advance(choice, gained, None)]} | opening
        if self._request.stream_options and self._request.stream_options.continuous_usage_stats:
            return chunk | {"usage": _token_counts(len(self.samples[prompt].prompt), choice.tokens)}
        return chunk

    @abstractmethod
    def _content(
        self, choice: ChoiceState, gained: Completion, pieces: list[Piece], scores: PromptScores | None
    ) -> dict[str, Any]:
        """Returns the fields of a choice that differ between the formats."""

    def _opening(self, scores: PromptScores | None) -> dict[str, Any]:
        """Returns further fields for a whole reply, or for a stream's first chunk."""
        return {}

    def _best(self, completions: Sequence[Completion]) -> Sequence[Completion]:
        """Returns the completions to send. With `best_of`, they are those with the highest mean logprob."""
        count = self._request.n or 1
        if len(completions) == count:
            return completions
        return sorted(completions, key=lambda completion: -completion.logprobs.mean())[:count]

    def _choice(self, prompt: int, index: int) -> ChoiceState:
        index += prompt * (self._request.n or 1)
        if index not in self._choices:
            text = TextStream(
                self._tokenizer,
                self._prompts[prompt].ids,
                self.samples[prompt].params.stop_strings,
                skip_special_tokens=self._skip_special_tokens,
                include_stop=bool(self._request.include_stop_str_in_output),
            )
            self._choices[index] = ChoiceState(index, prompt, text)
        return self._choices[index]

    def _advance(self, choice: ChoiceState, gained: Completion, scores: PromptScores | None) -> dict[str, Any]:
        """Adds newly sampled tokens to a choice, and returns the JSON for them."""
        gained = _NO_TOKENS if self._request.token_limit == 0 else gained
        pieces = choice.text.add(gained.tokens.tolist(), gained.stop_reason)
        reason = "stop" if gained.stop_reason and choice.text.has_stopped else gained.stop_reason
        fields: dict[str, Any] = {"index": choice.index, "finish_reason": reason, "logprobs": None}
        if self._request.return_token_ids:
            fields["token_ids"] = gained.tokens.tolist()
        fields |= self._content(choice, gained, pieces, scores)
        choice.has_begun = True
        choice.tokens += len(gained.tokens)
        return fields

    def _spell(self, token: int) -> str:
        if self._request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        data = self._tokenizer.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            # This is how OpenAI writes a token that is part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _about_prompt(self, prompt: int, scores: PromptScores | None) -> dict[str, Any]:
        """Returns the fields about the prompt that vLLM adds to OpenAI's."""
        fields: dict[str, Any] = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = list(self._prompts[prompt].ids)
        if scores is not None and self._request.prompt_logprobs is not None:
            rows = scored(self.samples[prompt].prompt[1:], scores.logprobs, scores.top, self._request.prompt_logprobs)
            fields["prompt_logprobs"] = [None, *map(self._by_id, rows)]
        return fields

    def _by_id(self, row: TokenLogprobs) -> dict[int, dict[str, Any]]:
        """Returns one position's prompt logprobs in vLLM's format. A token outside the top ones has no known rank."""
        ranked = [(row.token, row.logprob, None), *((*pair, rank) for rank, pair in enumerate(row.top, 1))]
        return {
            token: {"logprob": logprob, "rank": rank, "decoded_token": self._spell(token)}
            for token, logprob, rank in ranked
        }

    def _usage(self, results: Sequence[Samples]) -> dict[str, Any]:
        prompt = sum(len(sample.prompt) for sample in self.samples)
        sampled = sum(len(completion.tokens) for result in results for completion in result.completions)
        details = {"prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)}}
        return _token_counts(prompt, 0 if self._request.token_limit == 0 else sampled) | details


def _token_counts(prompt: int, sampled: int) -> dict[str, Any]:
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
