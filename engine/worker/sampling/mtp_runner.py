"""Launches the MTP head's two kinds of work, from CUDA graphs if the model uses them. It never waits for the device.

After every forward pass, `store` writes the head's keys and values and keeps the last hidden states. `draft` starts
from the last of those states that a sequence accepted, and feeds each step's token and hidden state to the next.

Only the device knows which state that is, but the attention tables are written by the host. So every step of a draft
runs the head's layer over all positions at which it could be, with the same tables, and a cursor on the device picks
out the row that counts. The other rows cost little, because reading the weights takes most of the time.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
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
from engine.worker.kernels.tables import FreshTables, PrefixedTables, StaticTables, counted, cut
from engine.worker.layers.head import Head
from engine.worker.memory.example_batches import example_batches
from engine.worker.memory.kv_cache import KvCache
from engine.worker.model.graphs import bucket_sizes, record_in_one_pool
from engine.worker.model.model import Model
from engine.worker.model.mtp_head import MtpHead
from engine.worker.sampling.drafter import MOST_DRAFT_TOKENS, UnreadDraws
from engine.worker.sampling.token_sampler import TokenSampler

# Larger forward passes take long enough to hide the launches.
_MOST_STORED_ROWS = 2048
# A sequence may go on from any row of a verification, whichever drafter it was for.
KEPT_STATES = MOST_DRAFT_TOKENS + 1


class MtpCacheWrites(NamedTuple):
    """Says which KV slots `store` writes, and which hidden states it keeps.

    There is a KV slot for each row of the forward pass, and then one for each of `earlier_states`.
    """

    positions: Array
    pages: Array
    places: Array
    # Each KV slot takes its token from this row of the forward pass.
    token_rows: Array
    # These are the indices of states that earlier passes have kept.
    earlier_states: Array
    # These rows of the forward pass are kept under these indices.
    kept_rows: Array
    kept_states: Array


class DraftBatch(NamedTuple):
    """The sequences to draft for, and the draws that their drafts follow."""

    draws: UnreadDraws
    depth: int
    # Each sequence's first row of the draws has this position, and its hidden state is kept under this index.
    firsts: Array
    first_states: Array
    cache: CacheView
    # Their adapters count only in the output layer.
    segments: list[Segment]
    params: list[SamplingParams]
    noise_keys: Array


class _Work(NamedTuple):
    """Work whose tables have been written. It may only be replaced by a graph of its own size and variant."""

    launch: Callable[[], Tensor]
    variant: Hashable = None


class _Graphs(NamedTuple):
    """One kind of work in buckets of sizes. Without CUDA graphs it has no sizes."""

    sizes: list[int]
    # The key is a size and a variant.
    replays: dict[tuple[int, Hashable], Callable[[], Tensor]]

    def bucket(self, rows: int) -> int | None:
        index = bisect_left(self.sizes, rows)
        return self.sizes[index] if index < len(self.sizes) else None


class MtpRunner:
    """Owns the head's graphs, and the buffers that pass rows from one of them to the next."""

    def __init__(
        self, model: Model, head: MtpHead, output: Head, cache: KvCache, max_sequences: int, most_depth: int
    ) -> None:
        self._model, self._head, self._cache, self._max_sequences = model, head, cache, max_sequences
        self._fresh, self._static = FreshTables(model.device), StaticTables(model.device)
        self._output = output
        self.layer_cache = cache.layers[head.spec.index]
        # Padding rows are kept in the last row, which nothing reads.
        self._states = self._new_hidden(max_sequences * KEPT_STATES + 1)
        # The cursors of padding sequences move through the rows from this one on.
        self._padding_row = max(max_sequences * (1 + most_depth), _MOST_STORED_ROWS)
        self._inputs = self._new_hidden(self._padding_row + most_depth + 1)
        self._outputs = torch.zeros_like(self._inputs)
        self._tokens, self._positions = self._inputs.new_zeros(2, len(self._inputs), dtype=torch.int64)
        self._cursors = self._tokens.new_zeros(max_sequences)
        self._storing = self._layers = self._draws = _Graphs([], {})

    def capture(self) -> None:
        """Captures the CUDA graphs, if the model uses graphs."""
        if self._model.graphs:
            most = self._max_sequences
            self._storing = self._capture(bucket_sizes(Mode.PREFILL, _MOST_STORED_ROWS), self._store_examples)
            self._layers = self._capture(bucket_sizes(Mode.DECODE, 2 * most), self._layer_examples)
            # A sequence that drafts takes at least two of a pass's rows.
            self._draws = self._capture(bucket_sizes(Mode.DECODE, most // 2), self._draw_examples)
            self._cache.clear_blank_page()

    def store(self, hidden: Tensor, tokens: Tensor, stored: MtpCacheWrites) -> None:
        """Writes the keys and values for a forward pass that had these tokens, and keeps some of its states."""
        slots = len(stored.positions)
        if size := self._storing.bucket(slots):
            self._store_tables(stored, size, size, self._static)
            self._static.flush()
            self._inputs[: len(hidden)] = hidden
            self._tokens[: len(tokens)] = tokens
            self._storing.replays[size, None]()
        else:
            self._store(hidden, tokens, *self._store_tables(stored, slots, len(hidden), self._fresh))

    def draft(self, drafting: DraftBatch) -> Tensor:
        """Returns the draft tokens, as [sequences, depth]."""
        draws, count = drafting.draws, len(drafting.firsts)
        lengths = draws.lengths + drafting.depth - 1
        rows = int(lengths.sum())
        no_adapters = [Segment(0, rows, None)]
        batch = PackedBatch(Mode.DECODE, self._tokens[:rows], lengths, drafting.firsts, no_adapters, drafting.cache)
        run_layer = self._launcher(self._layers, rows, partial(self._prepare_layer, batch))
        prepare_draw = partial(self._prepare_draw, drafting.segments, drafting.params, drafting.noise_keys)
        draw = self._launcher(self._draws, count, prepare_draw)
        self._static.flush()
        self._fill_inputs(drafting, batch)
        drafts: Tensor = self._tokens.new_empty(count, drafting.depth)
        for step in range(drafting.depth):
            run_layer()
            drafts[:, step] = draw()[:count]
        return drafts

    def _launcher(self, graphs: _Graphs, rows: int, prepare: Callable[[int, Tables], _Work]) -> Callable[[], Tensor]:
        """Writes the tables for so many rows, and returns what launches the work, as a graph if it fits."""
        if size := graphs.bucket(rows):
            with suppress(DoesNotFitGraphError):
                if replay := graphs.replays.get((size, prepare(size, self._static).variant)):
                    return replay
        return prepare(rows, self._fresh).launch

    def _fill_inputs(self, drafting: DraftBatch, batch: PackedBatch) -> None:
        """Gives each row its state and its next token, and puts each cursor on its sequence's last accepted row."""
        draws, rows, count = drafting.draws, len(batch.tokens), len(drafting.firsts)
        # The rows beyond the draws repeat the last one, until the draft reaches them.
        owners, within = cut(batch.lengths, 1)
        within = np.minimum(within, draws.lengths[owners] - 1)
        depths = np.arange(draws.lengths.max())
        drafted = draws.starts[:, None] + np.minimum(depths, draws.lengths[:, None] - 1)
        cursors = np.full(len(self._cursors), self._padding_row)
        cursors[:count] = batch.starts
        columns = (
            drafting.first_states[owners] + within,
            draws.starts[owners] + within,
            batch.positions,
            cursors,
            drafted.ravel(),
        )
        uploaded = self._model.device.upload(np.concatenate(columns))
        states, sources, positions, first_rows, checked = uploaded.split_with_sizes([len(each) for each in columns])
        torch.index_select(self._states, 0, states, out=self._inputs[:rows])
        torch.index_select(draws.drawn, 0, sources, out=self._tokens[:rows])
        self._positions[:rows] = positions
        self._cursors.copy_(first_rows)
        if len(depths) > 1:
            earlier, later = checked.view(count, -1)[:, :-1], checked.view(count, -1)[:, 1:]
            is_accepted = (draws.drawn.take(earlier) == draws.inputs.take(later)) & (later > earlier)
            self._cursors[:count] += is_accepted.cumprod(1).sum(1)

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

    def _prepare_layer(self, batch: PackedBatch, rows: int, tables: Tables) -> _Work:
        context = self._head.context(batch, rows, tables)
        return _Work(partial(self._run_layer, rows, context), context.variant)

    def _run_layer(self, rows: int, context: PassContext) -> Tensor:
        outputs = self._head.forward(self._inputs[:rows], self._tokens[:rows], self._positions[:rows], context)
        return self._outputs[:rows].copy_(outputs)

    def _prepare_draw(
        self, segments: list[Segment], params: list[SamplingParams], noise_keys: Array, rows: int, tables: Tables
    ) -> _Work:
        model, own = self._model, PrefixedTables(tables, "draw's ")
        lora = model.kernels.graphed_lora(segments, rows, own) if tables.is_static else model.head.adapters(segments)
        params = params + params[-1:] * (rows - len(params))
        keys = own.put("noise keys", noise_keys)[: 2 * rows].view(rows, 2)
        return _Work(partial(self._draw, lora, TokenSampler(model.kernels, params, own), keys))

    def _draw(self, lora: LoraBatch | None, token_sampler: TokenSampler, keys: Tensor) -> Tensor:
        """Drafts a token at each cursor, and moves the cursor on to the next row, whose inputs it writes.

        After a draft's last step that row may be the next sequence's, which is then no longer read.
        """
        cursors = self._cursors[: len(keys)]
        hidden = self._outputs.index_select(0, cursors)
        logits, _ = self._output.raw_logits(hidden[:, : self._model.config.hidden_size].contiguous(), lora)
        # With the noise that the model will use for this token, the two draws agree far more often than by chance.
        tokens = token_sampler.choose(logits, Noise(keys, self._positions.take(cursors) + 1))
        cursors += 1
        self._inputs.index_copy_(0, cursors, hidden)
        self._tokens.index_copy_(0, cursors, tokens)
        return tokens

    def _capture(self, sizes: list[int], examples: Callable[[int], Iterable[_Work]]) -> _Graphs:
        """Captures a graph of each size for each variant that `examples` yields."""
        keys: list[tuple[int, Hashable]] = []

        def launches() -> Iterator[Callable[[], Tensor]]:
            for size in reversed(sizes):
                for work in examples(size):
                    self._static.flush()
                    keys.append((size, work.variant))
                    yield work.launch

        replays = record_in_one_pool(launches())
        return _Graphs(sizes, dict(zip(keys, replays, strict=True)))

    def _store_examples(self, size: int) -> Iterator[_Work]:
        nothing = MtpCacheWrites(*np.zeros((len(MtpCacheWrites._fields), 0), np.int64))
        tables = self._store_tables(nothing, size, size, self._static)
        yield _Work(partial(self._store, self._inputs[:size], self._tokens[:size], *tables))

    def _layer_examples(self, rows: int) -> Iterator[_Work]:
        for batch in example_batches(self._model, self._cache, Mode.DECODE, rows):
            yield self._prepare_layer(batch, rows, self._static)

    def _draw_examples(self, rows: int) -> Iterator[_Work]:
        params, keys = [SamplingParams(max_tokens=1, seed=0)], np.zeros(2 * rows)
        yield self._prepare_draw([Segment(0, rows, None)], params, keys, rows, self._static)

    def _new_hidden(self, rows: int) -> Tensor:
        device = self._model.device
        return torch.zeros(rows, self._head.state_width, dtype=device.dtype, device=device.where)
