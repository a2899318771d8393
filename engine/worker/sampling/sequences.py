"""A sampling request and its sequences, as plain data.

A sequence's last token never counts as computed, because it is the input of the next decode step.
"""

from collections import Counter, deque
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from engine.records.base import Array
from engine.records.sampling import Candidates, Completion, PromptScores, Sample
from engine.worker import noise
from engine.worker.batch.images import SequenceImages
from engine.worker.layout import Weights
from engine.worker.memory.page_tables import PageTables
from engine.worker.memory.pages import PageKeys
from engine.worker.memory.states import StateKey
from engine.worker.request import Account, Request
from engine.worker.weights.versions import CachedVersion

if TYPE_CHECKING:
    from llguidance import LLMatcher

DIVERGED = "these weights give logits that are not finite: the run has diverged"

# Reporting more top logprobs than this costs a row more than its share of the forward pass.
_MANY_TOP_LOGPROBS = 256
# So do stop strings whose `stop_string_cost` is over this.
_HIGH_STOP_STRING_COST = 128


@dataclass(eq=False)
class SharedGrammar:
    """A grammar that one user's requests share, and that is compiled when a sequence first needs it."""

    text: str
    # This matcher stays at the start of the grammar, and each sequence advances a copy of it.
    matcher: "LLMatcher | None" = None


@dataclass(eq=False)
class SequenceGroup:
    """One sampling request, with a sequence for each of its samples. They share a prompt and all options."""

    request: Request
    command: Sample
    # The version is None for the base model.
    version: CachedVersion | None
    page_keys: PageKeys
    # The hash covers the prompt's tokens and its images.
    prompt_hash: int
    stop_tokens: frozenset[int]
    sequences: list["Sequence"] = field(default_factory=list)
    # These count the sequences that have yet to stop, and those that are admitted.
    unfinished: int = 0
    running: int = 0
    # A prompt is scored from its start, a part at a time. `scores` has the finished parts, which cover `scored_rows`.
    scores: list[PromptScores] = field(default_factory=list)
    scored_rows: int = 0
    # Prefill leaves the hidden states of the following parts here, each [rows, hidden].
    unscored_hidden: deque[Tensor] = field(default_factory=deque)
    # These draws have been made for the next part, which still needs more.
    partial_draws: list[Candidates] = field(default_factory=list)
    # The client is told how many of the prompt's tokens were found in the prefix cache at the first admission.
    cached_tokens: int | None = None
    # This admitted sequence has the whole prompt in its pages, so the other samples can fork from it.
    fork_parent: "Sequence | None" = None
    grammar: SharedGrammar | None = None
    # `TokenMasks` makes these when they are first needed.
    allowed_mask: Array | None = None
    non_stop_mask: Array | None = None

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
        return self.version.on_device if self.version else None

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
        """Whether it uses a logit processor, which gives the host work to do between one token and the next."""
        return self.is_penalised or self.is_masked or bool(self.command.params.logit_bias)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the head has only to draw each token and give its logprob, on the base model's weights."""
        command = self.command
        is_full = command.version is not None and command.version.spec.rank == 0
        return not (self.is_processed or command.top_logprobs or command.is_tempered or is_full)

    @cached_property
    def first_adjustments(self) -> Array:
        """The biases and penalties for a first token, sorted by token, in the format of `LogitProcessors`."""
        params = self.command.params
        biased, biases = np.array(params.logit_bias).reshape(-1, 2).T
        seen = np.unique(self.command.prompt if params.repetition_penalty != 1 else self.command.prompt[:0])
        tokens = np.union1d(biased, seen)
        table = np.zeros((len(tokens), 4), np.float32)
        table[:, 0], table[:, 2] = tokens, 1
        table[tokens.searchsorted(biased), 1] = biases
        table[tokens.searchsorted(seen), 2] = params.repetition_penalty
        return table

    @cached_property
    def stop_string_cost(self) -> int:
        """The host's work for each token to look for stop strings, where reporting one top logprob counts as 1."""
        strings = self.command.params.stop_strings
        return len(strings) * max(map(len, strings), default=0) // 32

    @cached_property
    def has_costly_reports(self) -> bool:
        """Whether its top logprobs or stop strings would slow a whole batch down, so that it decodes apart."""
        return self.command.top_logprobs > _MANY_TOP_LOGPROBS or self.stop_string_cost > _HIGH_STOP_STRING_COST

    @cached_property
    def needs_host_step(self) -> bool:
        """Whether each of its tokens gives the host so much work that it takes only one pass in a turn."""
        return self.is_processed or self.has_costly_reports

    @property
    def must_compile(self) -> bool:
        return self.grammar is not None and self.grammar.matcher is None

    @property
    def first_unscored(self) -> int:
        """The first position whose hidden state is still needed for scoring. Position i scores token i + 1."""
        if self.command.scoring is None:
            return len(self.command.prompt) - 1
        return self.command.scoring.first - 1 + self.scored_rows + sum(map(len, self.unscored_hidden))


class Sequence:
    """One sample of a request: the tokens that it has generated, and the memory that it holds while it is admitted."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group = group
        self.index = index
        self.noise_key = group.noise_key("sample", group.command.first_index + index)
        # These are the generated tokens, without the prompt.
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        # Each multi-step decode adds one pair of top tokens and their logprobs.
        self.top: list[tuple[Array, Array]] = []
        # With a mask, this says of each token whether another would have been drawn without that mask.
        self.overridden: list[bool] = []
        self.stop_reason: Literal["stop", "length"] | None = None

        # It gets its pages when it is admitted.
        self.pages: PageTables
        # These hashes continue those of the prompt's pages into the reply, as far as they have been needed.
        self.page_hashes: list[bytes] = []
        # So many leading tokens have their keys and values in those pages.
        self.computed_tokens = 0
        # So many further tokens are being decoded by the device, and have not been read back yet.
        self.in_flight_tokens = 0
        # Drafts make that number a lower bound, until their pass is read. This then has the tokens, for the next pass
        # to be launched before they are appended.
        self.read_tokens: list[int] = []
        # Another prompt branches off at this position, so what is needed to start there is cached. Zero means nowhere.
        self.branch_position = 0
        self.state: Tensor | None = None
        # The state at the prompt's end is worth a copy only from this position on.
        self.least_state_position = 0
        # Decoding may have advanced the state to this chunk's end. In case it stopped earlier, a copy has this key.
        self.state_position = 0
        self.possible_stop: StateKey | None = None
        # While a draft that fills a chunk is verified, this has the state's matrices from before it.
        self.state_backup: Tensor | None = None
        # The transformers backend keeps its own cache for the sequence here.
        self.backend_cache: dict[str, Any] = {}

        # The penalties and the matcher have each taken in so many of the generated tokens.
        self.adjustments: Array | None = None
        self.token_counts = Counter[int]()
        self.adjusted_tokens = 0
        self.matcher: LLMatcher | None = None
        self.matched_tokens = 0

    def __len__(self) -> int:
        return len(self.group.command.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.group.command.prompt[-1])

    @property
    def remaining_tokens(self) -> int:
        return self.group.command.params.max_tokens - len(self.tokens)

    def all_tokens(self) -> Array:
        return np.concatenate([self.group.command.prompt, np.array(self.tokens, np.int64)])

    def lookahead(self) -> "Sequence":
        """Returns a copy whose tokens, penalties and grammar can go on without changing this sequence's."""
        ahead = copy(self)
        ahead.tokens, ahead.token_counts = self.tokens.copy(), self.token_counts.copy()
        ahead.matcher = self.matcher and self.matcher.deep_copy()
        return ahead

    def completion(self, start: int = 0) -> Completion:
        """Returns the result from token `start` on, which is 0 or where the latest multi-step decode began."""
        top = None
        if self.top:
            top = Candidates(*map(np.concatenate, zip(*(self.top[-1:] if start else self.top), strict=True)))
        return Completion(
            np.array(self.tokens[start:], np.int32), np.array(self.logprobs[start:], np.float32), self.stop_reason, top
        )

    def final_completion(self) -> Completion:
        """Returns the whole result, with what only the answer to a request reports."""
        overridden = np.array(self.overridden, np.bool_) if self.group.is_masked else None
        return replace(self.completion(), overridden=overridden)
