"""How a request wants to be sampled, whichever protocol brought it, and the samples that follow from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from msgspec.structs import replace

from engine.api.chat.tokenizer import Prompt, Truncation
from engine.api.common import checks
from engine.records.launch import ModelInfo
from engine.records.sampling import PromptScoring, Sample, SamplingParams

# Logprobs have lower limits than in the SDK, because writing each as JSON takes far longer than sending an array.
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**20


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's sampling settings. Its protocol has checked their ranges, and None stands for the default."""

    stream: bool = False
    count: int = 1
    # By default, a reply may take all the room that the context has, or that its logprobs have.
    max_tokens: int | None = None
    # If this is set, a `max_tokens` beyond that room is lowered instead of refused.
    lowers_max_tokens: bool = False
    min_tokens: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # This many of the likeliest tokens come with each logprob. None asks for no logprobs.
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    # -1 keeps as much of the prompt as leaves room for `max_tokens`.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    def truncation(self, model: ModelInfo) -> Truncation | None:
        length = self.truncate_prompt_tokens
        if length == -1:
            length = max(model.context_length - (self.max_tokens or 1), 1)
        return Truncation(length, self.truncation_side) if length else None

    def samples(self, prompts: Sequence[Prompt], model: ModelInfo) -> list[Sample]:
        """Returns a sample for each prompt, once the settings are known to fit the model."""
        shared = self.params(model)
        prompt_logprobs = sum(len(prompt.ids) for prompt in prompts) * self._logprobs_per_position(self.prompt_logprobs)
        per_token = self._logprobs_per_position(self.top_logprobs)
        default_length = model.context_length
        if per_token:
            # A long context holds more logprobs than a reply may, which must not refuse a request that sets no length.
            default_length = max((MAX_LOGPROBS - prompt_logprobs) // (per_token * len(prompts)), 1)
        samples = [self._sample(prompt, shared, default_length, model) for prompt in prompts]
        logprobs = prompt_logprobs + per_token * sum(one.params.max_tokens for one in samples)
        checks.check_at_most(logprobs, MAX_LOGPROBS, "the number of logprobs asked for", "lower n or max_tokens")
        return samples

    def params(self, model: ModelInfo) -> SamplingParams:
        """Returns the parameters that all prompts share. Each then gets its own `max_tokens` and `seed`."""
        biased = _token_set(list(self.logit_bias), "logit_bias", model)
        return SamplingParams(
            max_tokens=1,
            seed=0,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=checks.checked_top_k(self.top_k or -1, model),
            top_p=self.top_p or 1.0,
            min_p=self.min_p or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            stop_strings=checks.checked_stop_strings(self.stop or ()),
            stop_tokens=_token_set(self.stop_token_ids, "stop_token_ids", model),
            stop_at_eos=not self.ignore_eos,
            repetition_penalty=self.repetition_penalty or 1.0,
            logit_bias=tuple((token, self.logit_bias[token]) for token in biased),
            min_tokens=self.min_tokens or 0,
            allowed_tokens=_token_set(self.allowed_token_ids, "allowed_token_ids", model),
        )

    def _logprobs_per_position(self, top_k: int | None) -> int:
        return 0 if top_k is None else self.count * (top_k + 1)

    def _sample(self, prompt: Prompt, shared: SamplingParams, default_length: int, model: ModelInfo) -> Sample:
        scoring = None if self.prompt_logprobs is None else PromptScoring(top_k=self.prompt_logprobs)
        tokens = checks.checked_prompt(prompt.ids, model, only_scored=scoring is not None and self.max_tokens in (0, 1))
        asked = default_length if self.max_tokens is None else self.max_tokens
        if self.max_tokens is None or self.lowers_max_tokens:
            asked = min(asked, checks.checked_max_tokens(None, tokens, model))
        most = checks.checked_max_tokens(asked, tokens, model)
        checks.check_at_most(self.min_tokens or 0, most, "min_tokens", "max_tokens, or the room in the context")
        return Sample(
            tenant="",
            version=None,
            prompt=tokens,
            # A sampler draws at least one token. The reply to a request for none leaves it out.
            params=replace(shared, seed=checks.seed_or_random(self.seed), max_tokens=max(most, 1)),
            num_samples=self.count,
            top_logprobs=self.top_logprobs or 0,
            scoring=scoring,
            stream=self.stream,
            images=prompt.images,
        )


def _token_set(ids: Sequence[int], name: str, model: ModelInfo) -> tuple[int, ...]:
    tokens = np.array(ids, np.int64)
    checks.check_token_ids(tokens, name, model)
    return tuple(np.unique(tokens).tolist())
