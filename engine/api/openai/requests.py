"""What completion and chat requests share, and the former's body. Beside OpenAI's fields they take vLLM's."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from engine.api import checks
from engine.api.bodies import Body, Integers, brief
from engine.api.openai.unused_fields import check_unused
from engine.records.base import Array
from engine.records.launch import ModelInfo
from engine.records.sampling import SamplingParams

NO_GRAMMAR = "this server cannot hold sampling to a grammar"

NonNegative = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Strings = Annotated[list[str], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which changes no result


def _only_text(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    if response_format and response_format.get("type") != "text":
        raise ValueError(f"the type {brief(response_format.get('type'))} is not supported: {NO_GRAMMAR}")
    return response_format


class GenerationRequest(Body):
    """A null is the field's default, as at OpenAI."""

    model: str
    n: Positive | None = None
    seed: checks.Seed | None = None
    temperature: checks.Temperature | None = None
    top_p: checks.TopP | None = None
    top_k: checks.TopK | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    stop: str | Strings | None = None
    stop_token_ids: Integers | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: Annotated[dict[str, Any] | None, AfterValidator(_only_text)] = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: Positive | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_logprobs: NonNegative | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @classmethod
    def check_unknown(cls, name: str, value: Any) -> None:
        check_unused(name, value)

    @model_validator(mode="after")
    def _refuse_streamed_scores(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs is not supported in a stream")
        return self

    @property
    def token_limit(self) -> int | None:
        """None is all the room that the context has."""
        raise NotImplementedError

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens each logprob comes with; None without logprobs."""
        raise NotImplementedError

    @property
    def prompt_top(self) -> int | None:
        """The same for the prompt."""
        return self.prompt_logprobs

    @property
    def samples_per_prompt(self) -> int:
        return self.n or 1

    def prompt_limit(self, model: ModelInfo) -> int | None:
        """The length that a prompt is truncated to."""
        if self.truncate_prompt_tokens == -1:
            return max(model.context_length - (self.token_limit or 1), 1)
        return self.truncate_prompt_tokens

    def params(self, prompt: Array, model: ModelInfo) -> SamplingParams:
        stop_tokens = np.array(self.stop_token_ids or [], np.int64)
        checks.check_token_ids(stop_tokens, "stop_token_ids", model)
        return SamplingParams(
            # A sampler draws at least one token. The reply to a request for none leaves it out.
            max_tokens=max(checks.checked_max_tokens(self.token_limit, prompt, model), 1),
            seed=checks.seed_or_random(self.seed),
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=checks.checked_top_k(self.top_k or -1, model),
            top_p=self.top_p or 1.0,
            min_p=self.min_p or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            stop_strings=checks.checked_stop_strings(self.stop or ()),
            stop_tokens=tuple(np.unique(stop_tokens).tolist()),
            stop_at_eos=not self.ignore_eos,
        )


class CompletionRequest(GenerationRequest):
    prompt: str | Integers | Strings | Annotated[list[Integers], Field(fail_fast=True)]
    max_tokens: NonNegative | None = 16
    logprobs: NonNegative | None = None
    echo: bool | None = None
    best_of: Positive | None = None

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.stream and self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported in a stream")
        if self.stream and self.samples_per_prompt > (self.n or 1):
            raise ValueError("best_of above n is not supported in a stream")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def top(self) -> int | None:
        return self.logprobs

    @property
    def prompt_top(self) -> int | None:
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((top for top in asked if top is not None), default=None)

    @property
    def samples_per_prompt(self) -> int:
        return max(self.n or 1, self.best_of or 1)

    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)
