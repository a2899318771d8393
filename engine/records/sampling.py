"""The command for a sampler and its results. Logprobs are the model's own, nothing cut off, unless `is_tempered`."""

from typing import Literal

from engine.records.base import Array, Record
from engine.records.images import Images
from engine.records.weights import Version

# Of the likeliest tokens at each position, for `stable_reinforce`. A power of two, and part of the stored format.
RECORDED_TOP = 8


class SamplingParams(Record, frozen=True):
    max_tokens: int  # at least 1, and fits the context together with the prompt
    seed: int  # any int64; chosen on acceptance if the client gave none
    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_strings: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    stop_at_eos: bool = True
    repetition_penalty: float = 1.0  # on the prompt's tokens too
    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    min_tokens: int = 0  # that come before any stop token
    allowed_tokens: tuple[int, ...] = ()  # none allows all
    grammar: str | None = None  # in llguidance's Lark, and known to compile quickly; never with `allowed_tokens`


class PromptScoring(Record, frozen=True):
    """What to report about the prompt's tokens from position `first` on. Results have a row for each of them."""

    first: int = 1
    top_k: int = 0
    targets: Array | None = None  # int32 [rows, width], further ids to score; -1 scores 0
    draws: int = 0  # independent draws at the request's temperature


class Sample(Record, frozen=True):
    """Answered with `Samples`; with `stream`, `Progress` comes first. Another epoch's runtime refuses it."""

    tenant: str
    version: Version | None  # None is the base model
    prompt: Array  # int32 [tokens], not empty
    params: SamplingParams
    num_samples: int = 1
    top_logprobs: int = 0
    scoring: PromptScoring | None = None
    stream: bool = False
    epoch: int = 0
    user_weight: float = 1.0  # of its user's share of the device; set when it is sent
    images: Images | None = None
    is_recorded: bool = False  # for the server to act on
    is_tempered: bool = False  # the new tokens' logprobs are under its temperature; set when it is sent


class Candidates(Record, frozen=True):
    tokens: Array  # int32 [rows, k]
    logprobs: Array  # float32 [rows, k]


class Completion(Record, frozen=True):
    """The token that stops a sequence is part of it."""

    tokens: Array  # int32
    logprobs: Array  # float32
    stop_reason: Literal["stop", "length"] | None  # None only in `Progress`
    top: Candidates | None = None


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
    records: tuple[SamplingRecord, ...] = ()  # for each completion; the server adds them, and stores them apart
