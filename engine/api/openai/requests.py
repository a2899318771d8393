"""The body of a completion request, and the fields that chat requests share with it, OpenAI's and vLLM's."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.api.chat.sampling import MAX_TOP_LOGPROBS, Sampling
from engine.api.common import checks
from engine.api.common.bodies import Body, Integers, Positive, Strings
from engine.api.openai.unused_fields import check_unused

NonNegative = Annotated[int, Field(ge=0)]
TokenKey = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,9})$")]
LogitBias = Annotated[dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    # This only pads a stream's chunks, so ignoring it changes no result.
    include_obfuscation: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    # The schema is enforced whether or not this is set.
    strict: bool | None = None
    schema_: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type 'json_schema', and only with that")
        return self

    @property
    def enforced(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(Body):
    """The fields that both kinds of request have. As at OpenAI, a null means the field's default."""

    model: str
    n: Positive | None = None
    seed: checks.Seed | None = None
    temperature: checks.Temperature | None = None
    top_p: checks.TopP | None = None
    top_k: checks.TopK | None = None
    min_p: checks.MinP | None = None
    presence_penalty: checks.Penalty | None = None
    frequency_penalty: checks.Penalty | None = None
    repetition_penalty: checks.RepetitionPenalty | None = None
    logit_bias: LogitBias | None = None
    allowed_token_ids: Annotated[Integers, Field(min_length=1)] | None = None
    min_tokens: NonNegative | None = None
    stop: str | Strings | None = None
    stop_token_ids: Integers | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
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
    def _refuse_shared_clashes(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs is not supported in a stream")
        if self.min_tokens and self.stop:
            raise ValueError("min_tokens is not supported with stop strings; use stop_token_ids")
        if self.grammar_field and (self.ignore_eos or self.allowed_token_ids):
            raise ValueError(f"{self.grammar_field} is not supported with ignore_eos or allowed_token_ids")
        return self

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return self.response_format.enforced if self.response_format else None

    @property
    def grammar_field(self) -> str | None:
        """The field of the request that constrains sampling to a grammar, if any does."""
        return None if self.json_schema is None else "response_format"

    @property
    def token_limit(self) -> int | None:
        """The most tokens to sample. None means all the room that the context has."""
        raise NotImplementedError

    @property
    def logprobs_top_k(self) -> int | None:
        """The number of likeliest tokens that come with each logprob, or None if no logprobs are asked for."""
        raise NotImplementedError

    @property
    def prompt_logprobs_top_k(self) -> int | None:
        """The number of likeliest tokens that come with each logprob of the prompt, or None."""
        return self.prompt_logprobs

    @property
    def samples_per_prompt(self) -> int:
        return self.n or 1

    def sampling(self, top_field: str) -> Sampling:
        """Returns the request's sampling settings. `top_field` is its name for the number of likeliest tokens."""
        for field, top in ((top_field, self.logprobs_top_k), ("prompt_logprobs", self.prompt_logprobs)):
            checks.check_at_most(top or 0, MAX_TOP_LOGPROBS, field, "as at OpenAI")
        return Sampling(
            stream=bool(self.stream),
            count=self.samples_per_prompt,
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            allowed_token_ids=self.allowed_token_ids or (),
            stop=self.stop or (),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            top_logprobs=self.logprobs_top_k,
            prompt_logprobs=self.prompt_logprobs_top_k,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side or "left",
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
    def logprobs_top_k(self) -> int | None:
        return self.logprobs

    @property
    def prompt_logprobs_top_k(self) -> int | None:
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((top for top in asked if top is not None), default=None)

    @property
    def samples_per_prompt(self) -> int:
        return max(self.n or 1, self.best_of or 1)

    def prompts(self) -> list[Any]:
        """Returns the prompts, each of which is text or token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)
