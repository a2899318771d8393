"""Translates a `Sample` into a request to vLLM's `/v1/completions`, and the responses into `Samples`."""

import hashlib
from itertools import chain
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash

from engine.records.base import Array
from engine.records.errors import ServerError
from engine.records.sampling import Candidates, Completion, Progress, Sample, Samples

# This prefix is followed by the kind of cause and, after another colon, by any details.
DECLINED = "vLLM cannot serve this: "
REFUSED_ADAPTER = "an adapter that it refuses"

# vLLM silently raises any lower temperature to this one.
_LOWEST_TEMPERATURE = 0.01


class DeclinedError(ServerError):
    """vLLM cannot serve a sample, which a worker is to take instead. On the wire, its prefix identifies it."""

    def __init__(self, reason: str) -> None:
        super().__init__(DECLINED + reason)


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None]]


class _Choice(msgspec.Struct):
    index: int
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int = 0


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Error(msgspec.Struct):
    message: str


class Response(msgspec.Struct):
    """A whole reply, or one event of a stream."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Error | None = None


def check_supported(sample: Sample) -> None:
    """Raises `DeclinedError` for a sample that vLLM would silently get wrong, or that we cannot express.

    A sample that vLLM itself rejects is declined later, when that happens.
    """
    if sample.images:
        raise DeclinedError("images")
    if sample.scoring:
        # vLLM does not apply an `lm_head` adapter to prompt logprobs.
        raise DeclinedError("prompt logprobs")
    if sample.version and sample.version.spec.rank == 0:
        raise DeclinedError("fully fine-tuned weights")
    if sample.params.grammar:
        raise DeclinedError("a schema")
    if sample.params.logit_bias or sample.params.allowed_tokens or sample.params.min_tokens:
        raise DeclinedError("logit_bias, allowed_token_ids or min_tokens")
    if sample.is_tempered:
        # vLLM has one kind of logprobs for all requests, and its tempered kind includes top-k and top-p.
        raise DeclinedError("tempered logprobs")
    if 0 < sample.params.temperature < _LOWEST_TEMPERATURE:
        raise DeclinedError(f"a temperature between 0 and {_LOWEST_TEMPERATURE}")


def _is_greedy(sample: Sample) -> bool:
    """Returns whether to send temperature 0. A `top_k` of 1 counts, because vLLM's top-k draws among ties."""
    return sample.params.temperature == 0 or sample.params.top_k == 1


def request_body(sample: Sample, model: str, user: str) -> dict[str, Any]:
    params = sample.params
    return {
        "model": model,
        "prompt": sample.prompt.tolist(),
        # vLLM refuses more than one greedy sample.
        "n": 1 if _is_greedy(sample) else sample.num_samples,
        "max_tokens": params.max_tokens,
        # vLLM seeds sample i with seed + i alone, so neighbouring seeds and different prompts would share their noise.
        "seed": xxhash.xxh3_64_intdigest(f"{params.seed} ".encode() + sample.prompt.tobytes()) >> 2,
        # vLLM shares cached prefixes only among requests with the same salt.
        "cache_salt": hashlib.sha256(user.encode()).hexdigest(),
        "temperature": 0 if _is_greedy(sample) else params.temperature,
        "top_k": max(params.top_k, 0),
        "top_p": params.top_p,
        "min_p": params.min_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "stop": params.stop_strings,
        "stop_token_ids": params.stop_tokens,
        "ignore_eos": not params.stop_at_eos,
        "skip_special_tokens": False,  # A stop string may be a special token's text.
        "spaces_between_special_tokens": False,
        "logprobs": sample.top_logprobs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "stream": sample.stream,
        "stream_options": {"include_usage": True} if sample.stream else None,
    }


class Transcript:
    """Gathers the responses to one request."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._pieces: list[list[Completion]] = [[] for _ in range(sample.num_samples)]
        self._cached_tokens = 0

    def add(self, response: Response) -> list[Progress]:
        if response.error:
            raise ServerError(f"vLLM failed: {response.error.message}")
        if response.usage and response.usage.prompt_tokens_details:
            self._cached_tokens = response.usage.prompt_tokens_details.cached_tokens
        progress = []
        for choice in response.choices:
            gained = _completion(choice, self._sample.top_logprobs)
            for index in range(self._sample.num_samples) if _is_greedy(self._sample) else [choice.index]:
                self._pieces[index].append(gained)
                progress.append(Progress(index, gained))
        return progress

    def samples(self) -> Samples:
        if not all(pieces and pieces[-1].stop_reason for pieces in self._pieces):
            raise ServerError("vLLM ended its reply before every sample had finished")
        return Samples(tuple(map(_joined, self._pieces)), cached_tokens=self._cached_tokens)


def _completion(choice: _Choice, width: int) -> Completion:
    reasons: dict[str | None, Literal["stop", "length"] | None] = {"stop": "stop", "length": "length", None: None}
    if choice.finish_reason not in reasons:
        raise ServerError(f"vLLM ended a sample early: {choice.finish_reason}")
    return Completion(
        tokens=np.array(choice.token_ids, np.int32),
        logprobs=_finite(choice.logprobs.token_logprobs),
        stop_reason=reasons[choice.finish_reason],
        top=_top(choice.logprobs.top_logprobs, width) if width else None,
    )


def _finite(listed: list[float | None]) -> Array:
    # JSON's null becomes NaN here.
    logprobs = np.array(listed, np.float32)
    if not np.isfinite(logprobs).all():
        raise ServerError("vLLM gave logprobs that are not finite")
    return logprobs


def _top(rows: list[dict[str, float | None]], width: int) -> Candidates:
    """Returns the `width` likeliest tokens at each position.

    Each of vLLM's rows maps `token_id:N` to a logprob, and includes the sampled token even if that is not among the
    best.
    """
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    is_listed = np.arange(counts.max(initial=width)) < counts[:, None]
    tokens, logprobs = np.zeros(is_listed.shape, np.int32), np.full(is_listed.shape, -np.inf, np.float32)
    tokens[is_listed] = np.fromstring("".join(chain(*rows)).replace("token_id:", " "), np.int32, sep=" ")
    logprobs[is_listed] = _finite(list(chain(*map(dict.values, rows))))
    best = np.argsort(-logprobs, kind="stable")[:, :width]
    return Candidates(np.take_along_axis(tokens, best, 1), np.take_along_axis(logprobs, best, 1))


def _joined(pieces: list[Completion]) -> Completion:
    tops = [piece.top for piece in pieces if piece.top]
    return Completion(
        tokens=np.concatenate([piece.tokens for piece in pieces]),
        logprobs=np.concatenate([piece.logprobs for piece in pieces]),
        stop_reason=pieces[-1].stop_reason,
        top=Candidates(np.concatenate([top.tokens for top in tops]), np.concatenate([top.logprobs for top in tops]))
        if tops
        else None,
    )
