"""The checks that every protocol's requests share. They run before queueing, as the worker trusts its input."""

import secrets
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from engine.api.common.bodies import brief
from engine.records.base import Array
from engine.records.errors import ContextLengthError, UserError
from engine.records.launch import ModelInfo

# This bounds every table of shape [positions, k], since a few bytes of a request can ask for a huge one.
MAX_ELEMENTS = 2**25
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
# A lower temperature counts as 0. Dividing logits by it could overflow, and it picks the likeliest token anyway.
_COLDEST = 1e-5

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda seed: (seed + 2**63) % 2**64 - 2**63)]
Temperature = Annotated[float, Field(ge=0, le=1e6), AfterValidator(lambda value: value if value >= _COLDEST else 0.0)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
MinP = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else seed


def check_token_ids(tokens: Array, field: str, model: ModelInfo, lowest: int = 0) -> None:
    # On a GPU, one bad index breaks the worker that all tenants share.
    if tokens.size and (tokens.min() < lowest or tokens.max() >= model.vocab_size):
        place = np.argwhere((tokens < lowest) | (tokens >= model.vocab_size))[0]
        raise UserError(
            f"{field}{place.tolist()} is {tokens[tuple(place)]}, "
            f"but this model's token ids run from 0 to {model.vocab_size - 1}"
        )


def check_elements(elements: int, what: str) -> None:
    if elements > MAX_ELEMENTS:
        raise UserError(f"{what} is {elements:,} values, and one request may hold {MAX_ELEMENTS:,}")


def check_at_most(value: int, limit: int, field: str, why: str) -> None:
    if value > limit:
        raise UserError(f"{field} is {value}, but may be at most {limit} ({why})")


def check_top(k: int, positions: int, field: str, model: ModelInfo) -> None:
    check_at_most(k, model.vocab_size, field, "the size of the vocabulary")
    check_elements(k * positions, f"{field}, for up to {positions:,} positions,")


def checked_prompt(ids: Sequence[int], model: ModelInfo, *, only_scored: bool = False) -> Array:
    """Returns the prompt's tokens.

    A prompt that is `only_scored` may fill the context. The one token that comes with its logprobs is never read back.
    """
    if not ids:
        raise UserError("the prompt is empty; it needs at least one token")
    if len(ids) > model.context_length - (0 if only_scored else 1):
        cause = f"the prompt has {len(ids)} tokens, which leaves no room to sample"
        raise ContextLengthError(cause, model.context_length)
    tokens = np.array(ids, np.int64)
    check_token_ids(tokens, "prompt", model)
    return tokens.astype(np.int32)


def checked_max_tokens(max_tokens: int | None, prompt: Array, model: ModelInfo) -> int:
    # Only a prompt that is scored can fill the context, and it still gets one token.
    room = max(model.context_length - len(prompt), 1)
    if max_tokens is None:
        return room
    if max_tokens > room:
        cause = f"max_tokens is {max_tokens}, but may be at most {room}, since the prompt has {len(prompt)} tokens"
        raise ContextLengthError(cause, model.context_length)
    return max_tokens


def checked_top_k(top_k: int, model: ModelInfo) -> int:
    """Returns `top_k`, or -1 if it would not leave out any token."""
    return top_k if 0 < top_k < model.vocab_size else -1


def checked_stop_strings(stop: str | Sequence[str]) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(stop)
    check_at_most(len(strings), MAX_STOPS, "the number of stop strings", "each is looked for after every token")
    for string in strings:
        if not 0 < len(string) <= MAX_STOP_LENGTH:
            raise UserError(f"the stop string {brief(string)} must have 1 to {MAX_STOP_LENGTH} characters")
    return strings
