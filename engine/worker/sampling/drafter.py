"""The interface of drafters, which guess a sequence's next tokens for speculative decoding.

A draft token is kept only if the model draws that very token, so no result depends on what a drafter proposes.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import PackedBatch
from engine.worker.sampling.sequences import Sequence

# A draft has at most this many tokens.
MOST_DRAFT_TOKENS = 15


class Offer(NamedTuple):
    """What a drafter could propose for one sequence."""

    most_tokens: int
    # This is the drafter's own estimate that a token is accepted if those before it are. Measurements correct it.
    acceptance: float
    # The estimate counts for as much as so many of a tenant's measured tokens.
    weight: float = 1


class UnreadDraws(NamedTuple):
    """The tokens that a forward pass draws, which the host has yet to read. Each sequence has consecutive rows."""

    sequences: list[Sequence]
    # Each sequence has so many rows from this one on: one for its last token, and one for each token of its draft.
    starts: Array
    lengths: Array
    # Each row has the first of these as its input, and draws the second.
    inputs: Tensor  # int64 [rows]
    drawn: Tensor  # int64 [rows]

    def take(self, chosen: list[int]) -> "UnreadDraws":
        sequences = [self.sequences[index] for index in chosen]
        return self._replace(sequences=sequences, starts=self.starts[chosen], lengths=self.lengths[chosen])


class Drafter(Protocol):
    """A source of drafts. Its choices may not depend on timing, because all shards must make the same ones."""

    # This labels its counts in the metrics.
    name: str
    # This says whether it makes a draft on the device, in `prepare`, before the host has read the tokens before it.
    drafts_ahead: bool
    # Each token of depth takes this share of the time of the model's own decode step.
    cost: float

    def observe(self, sequences: list[Sequence], batch: PackedBatch, hidden: Tensor) -> None:
        """Takes in a forward pass that has just been launched, in which each of the sequences has one span.

        It sees every prefill, decode step and verification, but not what a prefix cache or a fork has saved computing.
        The steps of a multi-step decode come together, as one pass with a row for each step.
        `hidden` has each row's final hidden state, and is valid only during the call. The rows of rejected drafts are
        among them, and a later pass computes those positions again.
        """

    def offer(self, sequence: Sequence) -> Offer | None:
        """Returns what it could propose for a sequence that decodes, and that may have tokens in flight."""

    def prepare(self, draws: UnreadDraws, depth: int) -> None:
        """Launches the drafts that follow the pass that it has just observed, if it `drafts_ahead`.

        The sequences have pages for so many tokens after that pass.
        """

    def propose(self, sequences: list[Sequence], depths: list[int]) -> Tensor:
        """Returns so many tokens to follow each sequence's last token, end to end, as int64 on the device.

        Any tokens in flight are in their `read_tokens`. Each draft has been prepared, or else has just been offered.
        """

    def forget(self, sequence: Sequence) -> None:
        """Frees what it keeps for a sequence that has stopped, failed or been preempted."""
