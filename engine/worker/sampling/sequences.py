"""A sampling request and its sequences, as plain data. The last token of a sequence is never in the cache yet."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import Tensor

from engine.records.base import Array
from engine.records.sampling import Candidates, Completion, PromptScores, Sample
from engine.worker import noise
from engine.worker.batch.images import SequenceImages
from engine.worker.layout import Weights
from engine.worker.memory.pages import Key
from engine.worker.request import Account, Request
from engine.worker.weights.versions import CachedVersion

if TYPE_CHECKING:
    from llguidance import LLMatcher

DIVERGED = "these weights give logits that are not finite: the run has diverged"

_WIDE_TOP = 256  # likeliest tokens; more than this cost a row more than its share of the pass
_MANY_STOP_CELLS = 128


@dataclass(eq=False)
class Group:
    """The samples of one request."""

    request: Request
    command: Sample
    held: CachedVersion | None
    keys: list[Key]
    prompt_hash: int  # of its tokens and images
    stop_tokens: frozenset[int]
    sequences: list["Sequence"] = field(default_factory=list)
    unfinished: int = 0
    running: int = 0  # admitted sequences
    scores: list[PromptScores] = field(default_factory=list)  # of consecutive parts of the prompt
    scored_rows: int = 0  # in those
    hidden: deque[Tensor] = field(default_factory=deque)  # [rows, hidden]: the parts after those, yet to be scored
    drawn: list[Candidates] = field(default_factory=list)  # so far, for the next part
    cached_tokens: int | None = None
    prefilled: "Sequence | None" = None  # an admitted sequence that has the whole prompt in its pages
    matcher: "LLMatcher | None" = None  # at its grammar's start

    @cached_property
    def account(self) -> Account:
        return Account(self.request.user, self.command.tenant)

    @cached_property
    def images(self) -> SequenceImages | None:
        images = self.command.images
        return SequenceImages(images.spans, images.files, self.request.user) if images else None

    def noise_key(self, purpose: Literal["sample", "draw"], index: int) -> Array:
        """Returns the key of one stream of noise. It includes the prompt, since clients use one seed for many."""
        return noise.key_of(purpose, self.command.params.seed, self.prompt_hash, index)

    @property
    def weights(self) -> Weights | None:
        return self.held.on_device if self.held else None

    @cached_property
    def is_penalised(self) -> bool:
        params = self.command.params
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    @cached_property
    def is_masked(self) -> bool:
        params = self.command.params
        return bool(params.grammar or params.allowed_tokens or params.min_tokens)

    @cached_property
    def is_processed(self) -> bool:
        """Then the host has work to do between one choice and the next."""
        return self.is_penalised or self.is_masked or bool(self.command.params.logit_bias)

    @cached_property
    def logit_bias(self) -> tuple[Array, Array]:
        tokens, biases = zip(*self.command.params.logit_bias, strict=True)
        return np.array(tokens), np.array(biases, np.float32)

    @cached_property
    def allowed_tokens(self) -> Array:
        return np.array(self.command.params.allowed_tokens)

    @cached_property
    def stop_cells(self) -> int:
        """What looking for its stop strings costs a token, counted like top tokens to report."""
        strings = self.command.params.stop_strings
        return len(strings) * max(map(len, strings), default=0) // 32

    @property
    def needs_host_step(self) -> bool:
        """Its options would slow a whole batch down, so it decodes in another pass."""
        return self.is_processed or self.command.top_logprobs > _WIDE_TOP or self.stop_cells > _MANY_STOP_CELLS

    @property
    def unscored(self) -> int:
        """The first position whose hidden state is still needed for scores. That of position i scores token i + 1."""
        if self.command.scoring is None:
            return len(self.command.prompt) - 1
        return self.command.scoring.first - 1 + self.scored_rows + sum(map(len, self.hidden))


class Sequence:
    def __init__(self, group: Group, index: int) -> None:
        self.group, self.index = group, index
        self.key = group.noise_key("sample", index)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top: list[tuple[Array, Array]] = []  # tokens and logprobs, a burst at a time
        self.stop_reason: Literal["stop", "length"] | None = None
        self.pages: list[int] = []
        self.cached = 0  # positions
        self.ahead = 0  # further positions, in a burst that has not been read yet
        self.fork = 0  # a position at which to take a snapshot of the recurrent state
        self.state: Tensor | None = None
        self.private: dict[str, Any] = {}
        self.mask: Array | None = None  # of its next token
        self.matcher: LLMatcher | None = None
        self.matched = 0  # tokens that the matcher has taken

    def __len__(self) -> int:
        return len(self.group.command.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.group.command.prompt[-1])

    @property
    def remaining(self) -> int:
        return self.group.command.params.max_tokens - len(self.tokens)

    def all_tokens(self) -> Array:
        return np.concatenate([self.group.command.prompt, np.array(self.tokens, np.int64)])

    def completion(self, start: int = 0) -> Completion:
        """`start` is 0, or where the last burst's tokens begin."""
        top = None
        if self.top:
            top = Candidates(*map(np.concatenate, zip(*(self.top[-1:] if start else self.top), strict=True)))
        return Completion(
            np.array(self.tokens[start:], np.int32), np.array(self.logprobs[start:], np.float32), self.stop_reason, top
        )
