"""These are the command for a sampler and its results.

Logprobs are the model's own, before top-k or top-p, and before the temperature too unless the command `is_tempered`.
"""

from typing import Literal

from engine.records.base import Array, Record
from engine.records.images import Images
from engine.records.weights import Peer, Version

# `stable_reinforce` has this many of the likeliest tokens recorded at each position. It is a power of two, and part of
# the stored format.
RECORDED_TOP = 8


class SamplingParams(Record, frozen=True):
    # This is at least 1, and fits the context together with the prompt.
    max_tokens: int
    # This is any int64. If the client gave none, one is chosen when the request is accepted.
    seed: int
    # A temperature of 0 is greedy.
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_strings: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    stop_at_eos: bool = True
    # This penalty applies to the prompt's tokens too.
    repetition_penalty: float = 1.0
    # Each token is listed at most once.
    logit_bias: tuple[tuple[int, float], ...] = ()
    # This many tokens come before any stop token.
    min_tokens: int = 0
    # If this is empty, all tokens are allowed.
    allowed_tokens: tuple[int, ...] = ()
    # A grammar is in llguidance's Lark, and is known to compile quickly. It never comes with `allowed_tokens`.
    grammar: str | None = None


class PromptScoring(Record, frozen=True):
    """What to report about the prompt's tokens from position `first` on. Results have a row for each of them."""

    first: int = 1
    top_k: int = 0
    # These further token ids are scored too. An id of -1 scores 0.
    targets: Array | None = None  # int32 [rows, width]
    # This many tokens are drawn independently at each position, at the request's temperature.
    draws: int = 0


class Sample(Record, frozen=True):
    """Asks for completions of a prompt. The answer is `Samples`, and with `stream`, `Progress` comes first.

    The scheduler sets `tenant`, `epoch`, `user_weight` and `is_tempered` when it sends the command. The runtime of
    another epoch refuses it.
    """

    tenant: str
    # Without a version, the base model is sampled.
    version: Version | None
    prompt: Array  # int32 [tokens >= 1]
    params: SamplingParams
    num_samples: int = 1
    top_logprobs: int = 0
    scoring: PromptScoring | None = None
    stream: bool = False
    epoch: int = 0
    # This weights the user's share of the device.
    user_weight: float = 1.0
    images: Images | None = None
    # The server is to keep a `SamplingRecord` of each completion. The worker ignores this.
    is_recorded: bool = False
    # The new tokens' logprobs are to be given under the request's temperature.
    is_tempered: bool = False
    # If another replica has published the version, the router names it here, and the version is copied from there.
    source: Peer | None = None
    # If the router has cut a request into pieces, this is the place of this piece's first sample in the request.
    first_index: int = 0
    # The sample may have crashed a replica, so the router gives it to only one, and to this one if it is named.
    is_suspect: bool = False
    isolated_on: int | None = None


class Candidates(Record, frozen=True):
    """Some tokens for each position, with their logprobs."""

    tokens: Array  # int32 [rows, k]
    logprobs: Array  # float32 [rows, k]


class Completion(Record, frozen=True):
    """The tokens sampled for one sequence, including the token that stopped it."""

    tokens: Array  # int32
    logprobs: Array  # float32
    # This is None only in a `Progress`.
    stop_reason: Literal["stop", "length"] | None
    top: Candidates | None = None
    # This is true where a grammar, the allowed tokens or the minimum length changed the token that was drawn. It is
    # None if the request has none of those, and in a `Progress`.
    overridden: Array | None = None  # bool


class SamplingRecord(Record, frozen=True):
    """What `stable_reinforce` needs to know of a sampled sequence."""

    tokens: Array  # int32
    top: Candidates


class PromptScores(Record, frozen=True):
    first: int
    logprobs: Array  # float32 [rows]
    top: Candidates | None = None
    targets: Array | None = None  # float32 [rows, width]
    draws: Candidates | None = None


class Progress(Record, frozen=True):
    """The tokens that one sample gained since its last `Progress`. Its last one has a stop reason."""

    index: int
    gained: Completion


class Samples(Record, frozen=True):
    completions: tuple[Completion, ...]
    scores: PromptScores | None = None
    cached_tokens: int = 0
    # There is one record for each completion. The server adds them, and stores them apart.
    records: tuple[SamplingRecord, ...] = ()
