"""These records are what the store keeps of a rollout's calls. Their names are part of the stored format."""

from typing import Literal

from engine.records.base import Array, Record
from engine.records.images import ImageSpan


class PromptImages(Record, frozen=True):
    """The images that one call added to its sequence. Their positions count from the sequence's start."""

    spans: tuple[ImageSpan, ...]


class RecordedCall(Record, frozen=True):
    """What a trainer reads of one call, apart from its tokens."""

    # The call's messages are those of the call with this number, that call's reply, and then its own `messages`.
    follows: int | None
    # Each message and the reply is JSON, as the trainer gets it.
    messages: tuple[bytes, ...]
    reply: bytes
    ending: Literal["stop_token", "stop_string", "length"]
    # These two have an entry for each sampled token.
    logprobs: Array  # float32
    overridden: Array | None  # bool
    cached_tokens: int
    created_at: float
