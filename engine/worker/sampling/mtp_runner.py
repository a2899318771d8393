"""Launches the MTP head's two kinds of work, from CUDA graphs if the model uses them. It never waits for the device.

After every forward pass, `store` writes the head's keys and values and keeps the last hidden states. `draft` starts
from one of those states for each sequence, and feeds each step's token and hidden state to the next.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.records.sampling import SamplingParams
from engine.worker.batch.packed import CacheView, Mode, PackedBatch, Segment
from engine.worker.kernels.interface import DoesNotFitGraphError, Noise, PassContext, Tables
from engine.worker.kernels.lora import LoraBatch
from engine.worker.kernels.tables import FreshTables, PrefixedTables, StaticTables, counted
from engine.worker.memory.kv_cache import KvCache
from engine.worker.model.graphs import bucket_sizes, record_in_one_pool
from engine.worker.model.model import Model
from engine.worker.model.mtp_head import MtpHead
from engine.worker.sampling.token_sampler import TokenSampler

# Larger forward passes take long enough to hide the launches.
_MOST_STORED_ROWS = 2048
# The graphs keep their logits for good.
_MOST_DRAFTED_ROWS = 256


class MtpCacheWrites(NamedTuple):
    """Says which KV slots `store` writes, and which hidden states it keeps.

    There is a slot for each row of the forward pass, and then one for each of `earlier_states`.
    """

    positions: Array
    pages: Array
    places: Array
    # Each slot takes its token from this row of the forward pass.
    token_rows: Array
    # These are the indices of states that earlier passes have kept.
    earlier_states: Array
    # These rows of the forward pass are kept under these indices.
    kept_rows: Array
    kept_states: Array


class Drafting(NamedTuple):
    """The sequences to draft for. Each starts from a kept state and the token that follows it."""

    states: Array
    tokens: Array
    # Each step has the KV slot of this position, and the noise of the next.
    positions: Array  # [steps, sequences]
    cache: CacheView
    # Their adapters count only in the output layer.
    segments: list[Segment]
    params: list[SamplingParams]
    noise_keys: Array


class _Draw(NamedTuple):
    """What stays the same for all steps of one draft."""

    lora: LoraBatch | None
    token_sampler: TokenSampler
    keys: Tensor


class _Graphs(NamedTuple):
    """One kind of work in buckets of sizes, with the tables and the inputs that its graphs read."""

    tables: StaticTables
    hidden: Tensor
    tokens: Tensor
    sizes: list[int]
    replays: dict[int, Callable[[], Tensor]]

    def bucket(self, rows: int) -> int | None:
        return self.sizes[bisect_left(self.sizes, rows)] if rows <= self.sizes[-1] else None


class MtpRunner:
    def __init__(self, model: Model, head: MtpHead, cache: KvCache, state_count: int) -> None:
        self._model, self._head, self._cache = model, head, cache
        self._fresh = FreshTables(model.device)
        self.layer_cache = cache.layers[head.spec.index]
        # Padding rows are kept in the last row, which nothing reads.
        self._states = self._new_hidden(state_count + 1)
        self._storing: _Graphs | None = None
        self._drafting: _Graphs | None = None

    def capture(self, max_sequences: int) -> None:
        """Captures the CUDA graphs, if the model uses graphs."""
        if self._model.graphs:
            self._storing = self._capture(bucket_sizes(Mode.PREFILL, _MOST_STORED_ROWS), self._store_example)
            sizes = bucket_sizes(Mode.DECODE, min(max_sequences, _MOST_DRAFTED_ROWS))
            self._drafting = self._capture(sizes, self._step_example)
            self._cache.clear_blank_page()

    def store(self, hidden: Tensor, tokens: Tensor, stored: MtpCacheWrites) -> None:
        """Writes the keys and values for a forward pass that had these tokens, and keeps some of its states."""
        graphs, slots = self._storing, len(stored.positions)
        if graphs and (size := graphs.bucket(slots)):
            self._store_tables(stored, size, size, graphs.tables)
            graphs.tables.flush()
            graphs.hidden[: len(hidden)] = hidden
            graphs.tokens[: len(tokens)] = tokens
            graphs.replays[size]()
        else:
            self._store(hidden, tokens, *self._store_tables(stored, slots, len(hidden), self._fresh))

    def draft(self, drafting: Drafting) -> Tensor:
        """Returns the draft tokens, as [steps, sequences]."""
        graphs, count = self._drafting, len(drafting.states)
        states, tokens = self._model.device.upload(np.stack([drafting.states, drafting.tokens]))
        hidden = self._states.index_select(0, states)
        drafts: Tensor = tokens.new_empty(drafting.positions.shape)
        batch = _decode_batch(tokens, drafting.positions[0], drafting.cache)
        if graphs and (size := graphs.bucket(count)):
            with suppress(DoesNotFitGraphError):
                self._draw_tables(drafting, size, graphs.tables)
                graphs.hidden[:count], graphs.tokens[:count] = hidden, tokens
                for step, positions in enumerate(drafting.positions):
                    self._step_tables(replace(batch, firsts=positions), size, graphs.tables)
                    graphs.tables.flush()
                    drafts[step] = graphs.replays[size]()[:count]
                return drafts
        draw = self._draw_tables(drafting, count, self._fresh)
        for step, positions in enumerate(drafting.positions):
            tables = self._step_tables(replace(batch, firsts=positions), count, self._fresh)
            drafts[step] = self._step(hidden, tokens, draw, *tables)
        return drafts

    def _store_tables(
        self, stored: MtpCacheWrites, size: int, hidden_rows: int, tables: Tables
    ) -> tuple[Tensor, Tensor]:
        """Writes the indices that `_store` reads, padded to `size`, and its KV slots."""
        earlier = len(stored.earlier_states)
        inputs = np.arange(len(stored.positions))
        inputs[len(inputs) - earlier :] = hidden_rows + np.arange(earlier)
        columns = (
            stored.earlier_states,
            inputs,
            stored.token_rows,
            stored.positions,
            stored.kept_rows,
            stored.kept_states,
        )
        indices = np.zeros((len(columns), size), np.int64)
        indices[-1] = len(self._states) - 1
        for padded, column in zip(indices, columns, strict=True):
            padded[: len(column)] = column
        uploaded = tables.put("indices", indices)[: indices.size].view(indices.shape)
        return uploaded, tables.put("kv slots", counted(stored.pages, stored.places))

    def _store(self, hidden: Tensor, tokens: Tensor, indices: Tensor, slots: Tensor) -> Tensor:
        earlier_states, inputs, token_rows, positions, kept_rows, kept_states = indices
        states = torch.cat([hidden, self._states.index_select(0, earlier_states)]).index_select(0, inputs)
        self._head.store_kv(states, tokens.index_select(0, token_rows), positions, self.layer_cache, slots)
        return self._states.index_copy_(0, kept_states, hidden.index_select(0, kept_rows))

    def _draw_tables(self, drafting: Drafting, rows: int, tables: Tables) -> _Draw:
        model, own = self._model, PrefixedTables(tables, "draw's ")
        segments = drafting.segments
        lora = model.kernels.graphed_lora(segments, rows, own) if tables.is_static else model.head.adapters(segments)
        params = drafting.params + drafting.params[-1:] * (rows - len(drafting.params))
        keys = own.put("noise keys", drafting.noise_keys)[: 2 * rows].view(rows, 2)
        return _Draw(lora, TokenSampler(model.kernels, params, own), keys)

    def _step_tables(self, batch: PackedBatch, rows: int, tables: Tables) -> tuple[PassContext, Tensor]:
        return self._head.context(batch, rows, tables), tables.put("positions", batch.firsts)[:rows]

    def _step(self, hidden: Tensor, tokens: Tensor, draw: _Draw, context: PassContext, positions: Tensor) -> Tensor:
        """Drafts one token for each row, and overwrites `hidden` and `tokens` with the next step's inputs."""
        hidden.copy_(self._head.forward(hidden, tokens, positions, context))
        logits, _ = self._model.head.raw_logits(hidden, draw.lora)
        # With the noise that the model will use for this token, the two draws agree far more often than by chance.
        return tokens.copy_(draw.token_sampler.choose(logits, Noise(draw.keys, positions + 1)))

    def _capture(self, sizes: list[int], example: Callable[[_Graphs, int], Callable[[], Tensor]]) -> _Graphs:
        hidden = self._new_hidden(sizes[-1])
        tokens = hidden.new_zeros(sizes[-1], dtype=torch.int64)
        graphs = _Graphs(StaticTables(self._model.device), hidden, tokens, sizes, {})
        runs = (example(graphs, size) for size in reversed(sizes))
        graphs.replays.update(zip(reversed(sizes), record_in_one_pool(runs), strict=True))
        return graphs

    def _store_example(self, graphs: _Graphs, size: int) -> Callable[[], Tensor]:
        nothing = MtpCacheWrites(*np.zeros((len(MtpCacheWrites._fields), 0), np.int64))
        tables = self._store_tables(nothing, size, size, graphs.tables)
        graphs.tables.flush()
        return partial(self._store, graphs.hidden[:size], graphs.tokens[:size], *tables)

    def _step_example(self, graphs: _Graphs, rows: int) -> Callable[[], Tensor]:
        """Writes the tables for sequences at position 0 of the blank page, and returns the function to capture."""
        cache, zeros = self._cache, np.zeros(rows, np.int64)
        pages = cache.addresses(np.full((len(cache.windows), 1), cache.blank_page))
        view = CacheView(cache.layers, pages, zeros, zeros, [], [])
        params = [SamplingParams(max_tokens=1, seed=0)]
        drafting = Drafting(zeros, zeros, zeros[None], view, [Segment(0, rows, None)], params, np.zeros(2 * rows))
        hidden, tokens = graphs.hidden[:rows], graphs.tokens[:rows]
        draw = self._draw_tables(drafting, rows, graphs.tables)
        tables = self._step_tables(_decode_batch(tokens, zeros, view), rows, graphs.tables)
        graphs.tables.flush()
        return partial(self._step, hidden, tokens, draw, *tables)

    def _new_hidden(self, rows: int) -> Tensor:
        device = self._model.device
        return torch.zeros(rows, self._model.config.hidden_size, dtype=device.dtype, device=device.where)


def _decode_batch(tokens: Tensor, positions: Array, cache: CacheView) -> PackedBatch:
    """Returns a batch without adapters. Its sequences each read their own prompt, so one graph serves each size."""
    unshared = cache._replace(shared=np.zeros_like(positions))
    return PackedBatch(
        Mode.DECODE, tokens, np.ones_like(positions), positions, [Segment(0, len(tokens), None)], unshared
    )
