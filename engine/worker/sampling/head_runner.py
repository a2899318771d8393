"""Runs the LM head, and draws tokens with their logprobs from it, in a CUDA graph if the batch allows it.

These graphs are apart from the decoder's, so that they serve prefills too.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.sampling import SamplingParams
from engine.worker.batch.packed import Mode, Segment
from engine.worker.kernels.interface import LogitProcessors, Noise
from engine.worker.kernels.lora import LoraBatch
from engine.worker.kernels.tables import FreshTables, PrefixedTables, StaticTables
from engine.worker.model.graphs import bucket_sizes, record_in_one_pool
from engine.worker.model.model import Model
from engine.worker.sampling.logprobs import TemperedLogprobs, top_tokens
from engine.worker.sampling.sequences import Sequence
from engine.worker.sampling.token_sampler import TokenSampler

# The graphs keep their logits for good, and a larger batch's steps are long enough to hide these few launches.
_MOST_GRAPH_ROWS = 128
_PADDING_PARAMS = SamplingParams(max_tokens=1, seed=0)


class Drawn(NamedTuple):
    """One step's results. Each row has the chosen token, and then the likeliest k."""

    tokens: Tensor  # int64 [rows, 1 + k]
    logprobs: Tensor  # float32 [rows, 1 + k]
    # If any row has a mask, this says where the same noise would have drawn another token without it.
    overridden: Tensor | None = None  # bool [rows]


class EagerHead:
    """The head for one batch of sequences with any options, over any number of steps."""

    def __init__(
        self, model: Model, sequences: list[Sequence], segments: list[Segment], processors: LogitProcessors | None
    ) -> None:
        self._model = model
        self._processors = processors
        upload = model.device.upload
        commands = [sequence.group.command for sequence in sequences]
        self._lora = model.head.adapters(segments)
        self._token_sampler = TokenSampler(model.kernels, [each.params for each in commands], FreshTables(model.device))
        self._keys = upload(np.array([sequence.noise_key for sequence in sequences]))
        self._tempered = TemperedLogprobs(model, commands) if any(each.is_tempered for each in commands) else None
        self._top = max(command.top_logprobs for command in commands)
        self._top_rows = upload(np.flatnonzero([command.top_logprobs for command in commands])) if self._top else None

    def move_to(self, positions: Array) -> None:
        """Sets the position of each row's input token for the next `draw`."""
        self._noise = Noise(self._keys, self._model.device.upload(positions))

    def draw(self, hidden: Tensor) -> Drawn:
        logits = self._model.head.logits(hidden, self._lora)
        chosen = self._choose(logits.values, self._processors)
        overridden = None
        if self._processors and len(self._processors.masks) > 1:
            # The first mask allows every token.
            rows = self._processors.rows.clone()
            rows[:, 0].clamp_(max=0)
            overridden = self._choose(logits.values, self._processors._replace(rows=rows)) != chosen
        tokens = chosen[:, None]
        if self._top_rows is not None:
            tokens = _with_top(tokens, logits.values, self._top_rows, self._top)
        logprobs = self._tempered.logprobs(logits, tokens) if self._tempered else logits.logprobs(tokens)
        return Drawn(tokens, logprobs, overridden)

    def _choose(self, logits: Tensor, processors: LogitProcessors | None) -> Tensor:
        scores = self._model.kernels.process_logits(logits, processors) if processors else logits
        return self._token_sampler.choose(scores, self._noise)


class GraphedHead:
    """The head in CUDA graphs, for sequences that need only a token and its logprob. It serves one batch at a time."""

    def __init__(self, model: Model, tables: StaticTables, most_rows: int) -> None:
        self._model = model
        self._flush = tables.flush
        self._tables = PrefixedTables(tables, "head's ")
        self._sizes = bucket_sizes(Mode.DECODE, min(most_rows, _MOST_GRAPH_ROWS))
        device = model.device
        self._hidden = torch.zeros(self._sizes[-1], model.config.hidden_size, dtype=device.dtype, device=device.where)
        self._tokens = torch.zeros(self._sizes[-1], 1, dtype=torch.int64, device=device.where)
        largest_first = self._sizes[::-1]
        self._replays = dict(zip(largest_first, record_in_one_pool(map(self._example, largest_first)), strict=True))

    def accepts(self, sequences: list[Sequence]) -> bool:
        return len(sequences) <= self._sizes[-1] and all(sequence.group.is_plain for sequence in sequences)

    def start(self, sequences: list[Sequence], segments: list[Segment]) -> "GraphedHead":
        """Writes the tables that stay the same for all of this batch's steps."""
        self._rows = self._sizes[bisect_left(self._sizes, len(sequences))]
        params = [sequence.group.command.params for sequence in sequences]
        self._prepare(self._rows, params, segments)
        self._tables.put("noise keys", np.array([sequence.noise_key for sequence in sequences]))
        return self

    def move_to(self, positions: Array) -> None:
        """Does what `EagerHead.move_to` does. Called before a forward pass, it shares that pass's upload."""
        self._tables.put("noise positions", positions)

    def draw(self, hidden: Tensor) -> Drawn:
        count = len(hidden)
        self._flush()
        self._hidden[:count] = hidden
        logprobs = self._replays[self._rows]()
        return Drawn(self._tokens[:count].clone(), logprobs[:count].clone())

    def _prepare(
        self, rows: int, params: list[SamplingParams], segments: list[Segment]
    ) -> tuple[TokenSampler, LoraBatch]:
        kernels = self._model.kernels
        padded = params + [_PADDING_PARAMS] * (rows - len(params))
        return TokenSampler(kernels, padded, self._tables), kernels.graphed_lora(segments, rows, self._tables)

    def _example(self, rows: int) -> Callable[[], Tensor]:
        """Writes the tables for a batch of the base model, and returns the function that its bucket's graph runs."""
        token_sampler, lora = self._prepare(rows, [], [Segment(0, rows, None)])
        keys = self._tables.put("noise keys", np.zeros(2 * rows))[: 2 * rows].view(rows, 2)
        positions = self._tables.put("noise positions", np.zeros(rows))[:rows]
        self._flush()
        return partial(self._run, rows, lora, token_sampler, Noise(keys, positions))

    def _run(self, rows: int, lora: LoraBatch, token_sampler: TokenSampler, noise: Noise) -> Tensor:
        logits = self._model.head.logits(self._hidden[:rows], lora)
        tokens = self._tokens[:rows].copy_(token_sampler.choose(logits.values, noise)[:, None])
        return logits.logprobs(tokens)


def _with_top(chosen: Tensor, logits: Tensor, rows: Tensor, top: int) -> Tensor:
    """Returns [rows, 1 + top]: each chosen token, then the likeliest, which are sought only in the `rows` given."""
    if len(rows) == len(logits):
        return torch.cat([chosen, top_tokens(logits, top)], 1)
    tokens = chosen.repeat(1, 1 + top)
    tokens[rows, 1:] = top_tokens(logits[rows], top)
    return tokens
