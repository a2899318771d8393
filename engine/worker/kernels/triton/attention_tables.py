"""Divides a forward pass's attention into launches, and uploads the tables that their kernels read."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import PAGE_TOKENS, Mode, PackedBatch
from engine.worker.kernels.interface import DoesNotFitGraphError, Tables
from engine.worker.kernels.specs import NO_WINDOW, AttentionSpec
from engine.worker.kernels.tables import counted
from engine.worker.kernels.triton import flash, key_tiles, query_tiles
from engine.worker.kernels.triton.attention_tiling import WIDE_TILE, decoding_tile, tiling_for
from engine.worker.kernels.triton.key_tiles import KeyTiles
from engine.worker.kernels.triton.query_tiles import QueryTiles
from engine.worker.kernels.triton.sizes import MOST_PROGRAMS, cdiv

# About this many programs keep a large GPU busy.
_BUSY_PROGRAMS = 792
# At Qwen3.5-9B, so many partial results take 68 MB.
_MOST_PARTIALS = 4096
# Each pool of the sampler's graphs holds them for good, so a model with many large heads gets fewer than that.
_MOST_PARTIALS_BYTES = 100 << 20
_MOST_PARTIALS_PER_ROW = 256
_MERGING_PROGRAMS = 64


class _Launch(NamedTuple):
    """A counted table on the device, and the number of programs that share its rows."""

    table: Tensor
    programs: int


class AttentionTables:
    """One batch's tables, for all the layers that have the window of `spec`.

    The forward pass has up to three launches, each of which is None if the batch does not need it. `wide` takes tiles
    of many rows, `decoding` takes tiles of few, and `merging` joins the partial results that those two leave.
    """

    def __init__(self, batch: PackedBatch, rows: int, spec: AttentionSpec, tables: Tables) -> None:
        self._rows, self._tables, self._window = rows, tables, spec.window
        # The cache may divide these layers into several groups, which differ only in their pages.
        if batch.cache:
            table_starts = batch.cache.table_starts
            groups = {layer.group for layer in batch.cache.layers if layer.window == spec.window}
            by_group = {group: (batch.cache.pages[group], batch.kv_slots(group)) for group in groups}
        else:
            pages, table_starts = _pages_in_batch(batch)
            by_group = {0: (pages, (np.arange(len(batch.tokens)), np.zeros(len(batch.tokens), np.int64)))}
        # Each span's page table starts here.
        self.table_starts = table_starts
        # Each group has its page tables, and a counted table of its rows' KV slots.
        self.pages: dict[int, Tensor] = {}
        self.kv_slots: dict[int, Tensor] = {}
        for group, (pages, kv_slots) in by_group.items():
            self.pages[group] = self._put(f"pages of group {group}", pages)
            self.kv_slots[group] = self._put(f"kv slots of group {group}", counted(*kv_slots))

        query_heads = spec.heads // spec.kv_heads
        tiling = tiling_for(spec.head_size)
        self.tiling = tiling._replace(query_tile=max(tiling.query_tile, decoding_tile(query_heads)))
        self.least_wide_tile = min(self.tiling.query_tile, WIDE_TILE)
        if batch.mode is Mode.DECODE:
            # Here a wide tile has only the few rows that share a prompt.
            self.tiling = self.tiling._replace(query_tile=self.least_wide_tile, forward=self.tiling.prompts)
        tile_tokens = self.tiling.query_tile // query_heads
        # A draft is cut into decoding tiles, because a decoding step's graph may launch no others.
        own_tokens = decoding_tile(query_heads) // query_heads if batch.mode is Mode.DECODE else tile_tokens
        tiles = query_tiles.whole_tiles(batch, table_starts, own_tokens, spec.window)
        self.wide: _Launch | None = None
        self.decoding: _Launch | None = None
        self.merging: _Launch | None = None
        if batch.cache:
            self._divide(batch, batch.cache.shared, tiles, tile_tokens, spec)
        else:
            self.wide = self._launch("query tiles", tiles, _most_tiles(rows, tile_tokens))
        if batch.mode is Mode.TRAIN:
            self._prepare_backward(batch)

    def _divide(
        self, batch: PackedBatch, shared: Array, tiles: QueryTiles, tile_tokens: int, spec: AttentionSpec
    ) -> None:
        """Spreads the keys in the cache over the GPU. A graph makes each launch that a batch of its kind can need."""
        is_graph = self._tables.is_static
        programs = cdiv(_BUSY_PROGRAMS, spec.kv_heads)
        partial_bytes = spec.heads * (spec.head_size + flash.PARTIAL_EXTRAS.value) * torch.float32.itemsize
        most_partials = min(_MOST_PARTIALS, _MOST_PARTIALS_BYTES // partial_bytes, self._rows * _MOST_PARTIALS_PER_ROW)
        sharing = query_tiles.NO_SHARING
        if spec.window == NO_WINDOW:
            sharing = query_tiles.shared_prompts(batch, shared, tiles, tile_tokens)
        work = query_tiles.divide(tiles, sharing, programs, most_partials)

        group = spec.heads // spec.kv_heads
        is_decoding = work.tiles.row_counts * group <= decoding_tile(group)
        wide = QueryTiles(*map(np.concatenate, zip(work.prompts, work.tiles.take(~is_decoding), strict=True)))
        if len(wide.ends) or (is_graph and batch.mode is not Mode.DECODE):
            most_tiles = _most_tiles(self._rows, tile_tokens) + programs
            # In a decoding step, all these programs must have started before the decoding tiles can.
            wide_programs = cdiv(programs, 3) if batch.mode is Mode.DECODE else most_tiles
            self.wide = self._launch("query tiles", wide, wide_programs)
        if is_graph or is_decoding.any():
            most_spans = self._rows if batch.mode is Mode.DECODE else 0
            self.decoding = self._launch("decoding tiles", work.tiles.take(is_decoding), most_spans + 2 * programs)
        self.partial_table = self._put("partial results", counted(*work.partials))
        self.partial_count = most_partials if is_graph else max(work.partial_count, 1)
        if is_graph or work.partials.counts.any():
            self.merging = _Launch(self.partial_table, min(self._rows, _MERGING_PROGRAMS))

    def _prepare_backward(self, batch: PackedBatch) -> None:
        tile_keys = self.tiling.key_tile
        tiles, split = key_tiles.key_tiles(batch, tile_keys)
        self.key_tiles = self._launch("key tiles", tiles, _most_tiles(self._rows, tile_keys))
        self.split_key_tiles = self._put("split key tiles", counted(*split))
        self.positions = self._put("key positions", batch.positions)
        needed = int(split.end_pieces.max(initial=0))
        self.piece_count = max(1, key_tiles.most_pieces(self._rows, tile_keys) if self._tables.is_static else needed)
        if needed > self.piece_count:
            raise DoesNotFitGraphError

    def _launch(self, name: str, tiles: QueryTiles | KeyTiles, graph_programs: int) -> _Launch:
        """Uploads the tiles. A graph has `graph_programs` for them, and any other launch has one for each."""
        # The longest tiles go first, so that none of them is left to run alone at the end. The lengths of query tiles
        # are compared only by their power of two. A sequence's tiles thus stay together, and find its keys in the L2
        # cache.
        lengths = tiles.ends - tiles.begins
        order = np.argsort(lengths if isinstance(tiles, KeyTiles) else np.frexp(lengths)[1], kind="stable")[::-1]
        table = self._put(name, counted(*(column[order] for column in tiles)))
        return _Launch(table, min(graph_programs if self._tables.is_static else len(order), MOST_PROGRAMS))

    def _put(self, name: str, values: Array) -> Tensor:
        return self._tables.put(f"{name} in a window of {self._window}", values)


def _pages_in_batch(batch: PackedBatch) -> tuple[Array, Array]:
    """Returns page tables in which a page's address is its first row. A span with children fills whole pages."""
    own = [np.arange(start, end, PAGE_TOKENS) for start, end in zip(batch.starts, batch.ends, strict=True)]
    counts = -(-(batch.firsts + batch.lengths) // PAGE_TOKENS)
    return np.concatenate([own[span] for path in batch.ancestry for span in path]), np.cumsum(counts) - counts


def _most_tiles(rows: int, tile_tokens: int) -> int:
    """Returns how many programs a graph launches for so many rows, with some to spare for spans' short last tiles."""
    return min(rows, cdiv(rows, tile_tokens) * 9 // 8 + 8)
