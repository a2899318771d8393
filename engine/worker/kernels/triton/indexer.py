"""Selects the blocks of keys that each row of sparse attention reads.

The selection has a bit for each row and block, in int32 words with the lowest bit first. It starts as all ones, and
only the rows that lie past the budget are scored. Scores are sums in one order, and of equal ones the earlier block
wins, so a row selects the same blocks in any batch.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import PAGE_TOKENS, Mode, PackedBatch
from engine.worker.kernels.interface import DoesNotFitGraphError, Tables
from engine.worker.kernels.look_back import keys_with_angles
from engine.worker.kernels.specs import INDEX_BLOCK_TOKENS, IndexerSpec, Rotation
from engine.worker.kernels.tables import counted, cut
from engine.worker.kernels.triton.attention_tables import AttentionTables
from engine.worker.kernels.triton.flash import WORD_TOKENS, load_heads
from engine.worker.kernels.triton.look_back import TiledLookBack, earlier_row, position_of, span_of
from engine.worker.kernels.triton.rotary import rotate_heads
from engine.worker.kernels.triton.sizes import cdiv, next_power_of_2

_BLOCK_TOKENS = tl.constexpr(INDEX_BLOCK_TOKENS)
_PAGE_BLOCKS = tl.constexpr(PAGE_TOKENS // INDEX_BLOCK_TOKENS)
_TILE_ROWS = tl.constexpr(16)
# So many blocks are scored at a time, and so many scores are compared at a time.
_SCORED = tl.constexpr(64)
_COMPARED = tl.constexpr(512)
# A batch with more scores than this, which take 64 MB, is scored in several rounds.
_ROUND_SCORES = 1 << 24
# The sampler's graphs have room for sequences of this length.
_LONGEST_IN_GRAPH = 1 << 18
_BUSY_PROGRAMS = 1024
_MOST_SPLITS = 32


class _Tiles(NamedTuple):
    """Consecutive rows of a span that lie past the budget. Each field is a column of the kernels' table."""

    first_rows: Array
    row_counts: Array
    positions: Array
    page_tables: Array
    # The tile's scores start here, and each of its rows has room for this many.
    score_starts: Array
    widths: Array


_TILE_FIELDS = tl.constexpr(len(_Tiles._fields))


class IndexerShape(NamedTuple):
    """The sizes that the kernels are compiled for, under the names that attention's helpers read."""

    heads: int
    size: int
    padded_size: int
    half: int
    norm_eps: float
    norm_offset: float


@triton.jit(do_not_specialize=["offset"])
def _prepare(
    projected: tl.tensor,
    unpooled: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    queries: tl.tensor,
    means: tl.tensor,
    keys: tl.tensor,
    kv_slots: tl.tensor,
    page_stride: tl.tensor,
    owners: tl.tensor,
    spans: tl.tensor,
    offset: tl.tensor,
    RING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Writes a row's rotated queries, and the key of its block if it is that block's last row."""
    SIZE: tl.constexpr = SHAPE.size
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(owners):
        cos = unpooled + row * RING.width + SIZE
        own = projected + row * (SHAPE.heads + 1) * SIZE
        rotated, heads, within, inside = rotate_heads(
            own, SIZE, None, q_weight, cos, cos + SHAPE.half, SHAPE.heads, SHAPE
        )
        tl.store(queries + (row * SHAPE.heads + heads) * SIZE + within, rotated, inside)
        span = span_of(owners, spans, row)
        position = position_of(span, row)
        if (position + 1) % _BLOCK_TOKENS == 0:
            columns = tl.arange(0, SHAPE.padded_size)
            total = tl.zeros_like(columns).to(tl.float32)
            for back in tl.static_range(_BLOCK_TOKENS):
                first, _exists = earlier_row(unpooled, span, row, back, offset, RING)
                total += tl.load(first + columns, columns < SIZE, 0.0)
            # The rotation pairs columns that other threads hold, so the mean goes through memory.
            mean = means + row * SIZE
            tl.store(mean + columns, total / _BLOCK_TOKENS, columns < SIZE)
            tl.debug_barrier()
            angles = first + SIZE
            key, _head, within_key, is_key = rotate_heads(
                mean, SIZE, None, k_weight, angles, angles + SHAPE.half, 1, SHAPE
            )
            place = tl.load(kv_slots + 1 + 2 * row) * page_stride
            if RING.is_cached:
                place += position // _BLOCK_TOKENS % _PAGE_BLOCKS * SIZE
            else:
                # Each row is its own KV slot here, and a page's address is its first row.
                place -= (position % (_PAGE_BLOCKS * _BLOCK_TOKENS) - position // _BLOCK_TOKENS % _PAGE_BLOCKS) * SIZE
            tl.store(keys + place + within_key, key, is_key)


@triton.jit
def _score(
    queries: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Scores each tile's rows against its sequence's blocks. The grid is (any for the tiles, any for the blocks)."""
    for index in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        tile = tiles + 1 + index * _TILE_FIELDS
        within = tl.arange(0, _TILE_ROWS)
        rows, real = tl.load(tile) + within, within < tl.load(tile + 1)
        page_table, width = pages + tl.load(tile + 3), tl.load(tile + 5).to(tl.int32)
        own_scores = scores + tl.load(tile + 4) + within[:, None] * width
        for at in range(tl.program_id(1) * _SCORED, width, tl.num_programs(1) * _SCORED):
            blocks = at + tl.arange(0, _SCORED)
            exists = blocks < width
            offsets = tl.load(page_table + blocks // _PAGE_BLOCKS, exists, 0) * page_stride
            seen = tl.trans(load_heads(keys, offsets + blocks % _PAGE_BLOCKS * SHAPE.size, exists, SHAPE))
            total = tl.zeros((_TILE_ROWS, _SCORED), tl.float32)
            for head in tl.static_range(tl.constexpr(SHAPE.heads)):
                own = load_heads(queries, (rows * SHAPE.heads + head) * SHAPE.size, real, SHAPE)
                total += tl.maximum(tl.dot(own, seen), 0.0)
            tl.store(own_scores + blocks[None, :], total, real[:, None] & exists[None, :])


@triton.jit
def _ranks(scores: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns some scores as integers in the same order, with -1 beyond their end. No score is negative."""
    blocks = at + tl.arange(0, _COMPARED)
    bits = tl.load(scores + blocks, blocks < count, 0.0).to(tl.int32, bitcast=True)
    return tl.where(blocks < count, bits & 0x7FFFFFFF, -1)


@triton.jit(do_not_specialize=["words"])
def _select(scores: tl.tensor, selection: tl.tensor, tiles: tl.tensor, words: tl.tensor, BUDGET: tl.constexpr) -> None:
    """Sets the bits of each row's best blocks, and of its open one. The grid is (any for the tiles, any for rows)."""
    for index in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        tile = tiles + 1 + index * _TILE_FIELDS
        for within in range(tl.program_id(1), tl.load(tile + 1).to(tl.int32), tl.num_programs(1)):
            own = scores + tl.load(tile + 4) + within * tl.load(tile + 5)
            count = ((tl.load(tile + 2) + within + 1) // _BLOCK_TOKENS).to(tl.int32)
            # The least score that is selected is found four bits at a time, with the number of greater ones.
            least, greater = count * 0, count * 0
            for digit in range(8):
                candidates = least | (tl.arange(0, 16) << (28 - 4 * digit))
                reached = tl.zeros((16, _COMPARED), tl.int32)
                for at in range(0, count, _COMPARED):
                    reached += (_ranks(own, at, count)[None, :] >= candidates[:, None]).to(tl.int32)
                counts = tl.sum(reached, 1)
                least = tl.max(tl.where(counts >= BUDGET, candidates, 0))
                greater = tl.maximum(greater, tl.max(tl.where(counts < BUDGET, counts, 0)))
            ties_left = BUDGET - greater
            for at in range(0, count + 1, _COMPARED):
                ranks = _ranks(own, at, count)
                ties = (ranks == least).to(tl.int32)
                is_selected = (ranks > least) | ((ties > 0) & (tl.cumsum(ties) <= ties_left)) | (ranks < 0)
                ties_left -= tl.sum(ties)
                bits = tl.reshape(is_selected.to(tl.int32), (_COMPARED // 32, 32)) << tl.arange(0, 32)[None, :]
                places = at // 32 + tl.arange(0, _COMPARED // 32)
                tl.store(selection + (tl.load(tile) + within) * words + places, tl.sum(bits, 1), places < words)


class TiledIndexer:
    """One batch's selection of blocks, for all the layers that have the budget of `spec`."""

    def __init__(
        self,
        batch: PackedBatch,
        rows: int,
        spec: IndexerSpec,
        attention: AttentionTables,
        look_back: TiledLookBack,
        tables: Tables,
    ) -> None:
        self._cache, self._attention, self._look_back = batch.cache, attention, look_back
        longest = int((batch.firsts + batch.lengths).max())
        room = (_LONGEST_IN_GRAPH if batch.cache else rows) if tables.is_static else longest
        # The backward pass reads one word ahead.
        self._words = cdiv(room, WORD_TOKENS.value) + 1

        first_sparse = (spec.budget_blocks + 1) * INDEX_BLOCK_TOKENS - 1
        skipped = np.clip(first_sparse - batch.firsts, 0, batch.lengths)
        spans, within = cut(batch.lengths - skipped, _TILE_ROWS.value)
        within += skipped[spans]
        counts, positions = np.minimum(batch.lengths[spans] - within, _TILE_ROWS.value), batch.firsts[spans] + within
        widths = (positions + counts) // INDEX_BLOCK_TOKENS
        rounds, starts = np.divmod((counts * widths).cumsum() - counts * widths, _ROUND_SCORES)
        self._scores = int((starts + counts * widths).max(initial=1))
        if tables.is_static:
            most_scores = min(_ROUND_SCORES, rows * cdiv(room, INDEX_BLOCK_TOKENS))
            if longest > room or self._scores > most_scores or rounds.any():
                raise DoesNotFitGraphError
            self._scores = most_scores
        tiles = _Tiles(batch.starts[spans] + within, counts, positions, attention.table_starts[spans], starts, widths)
        self._rounds = [
            tables.put("indexer's tiles", counted(*(column[rounds == number] for column in tiles)))
            for number in range(rounds.max(initial=0) + 1)
        ]
        is_decoding = batch.mode is Mode.DECODE
        graph_tiles = rows if is_decoding else cdiv(rows, _TILE_ROWS.value) + _MOST_SPLITS
        self._programs = max(1, min(graph_tiles if tables.is_static else len(spans), _BUSY_PROGRAMS))
        self._row_programs = 4 if is_decoding else _TILE_ROWS.value

    @torch.no_grad()
    def __call__(self, projected: Tensor, spec: IndexerSpec, rotation: Rotation) -> Tensor:
        rows, size = len(projected), spec.head_size
        padded_size = max(16, next_power_of_2(size))
        shape = IndexerShape(spec.heads, size, padded_size, rotation.cos.shape[1], spec.q_norm.eps, spec.q_norm.offset)
        layer = self._cache.layers[spec.index] if self._cache else None
        keys = layer.index_keys if layer else projected.new_empty(rows, size, dtype=spec.dtype)
        assert keys is not None
        group = layer.group if layer else 0
        pages, kv_slots = self._attention.pages[group], self._attention.kv_slots[group]
        unpooled = keys_with_angles(projected, spec, rotation)
        queries = keys.new_empty(rows, spec.heads * size)
        _prepare[(rows,)](
            projected=projected,
            unpooled=unpooled,
            q_weight=spec.q_norm.weight,
            k_weight=spec.k_norm.weight,
            queries=queries,
            means=projected.new_empty(rows, size),
            keys=keys,
            kv_slots=kv_slots,
            page_stride=keys.stride(0),
            SHAPE=shape,
            enable_fp_fusion=False,
            **self._look_back.history(spec.ring)._asdict(),
        )
        self._look_back.remember(unpooled, spec.ring)
        selection = torch.full((rows, self._words), -1, dtype=torch.int32, device=projected.device)
        scores = projected.new_empty(self._scores)
        splits = min(_MOST_SPLITS, cdiv(_BUSY_PROGRAMS, self._programs), cdiv(self._scores, _COMPARED.value))
        for tiles in self._rounds:
            _score[self._programs, splits](
                queries=queries,
                keys=keys,
                scores=scores,
                tiles=tiles,
                pages=pages,
                page_stride=keys.stride(0),
                SHAPE=shape,
                num_stages=2,
            )
            _select[self._programs, self._row_programs](
                scores=scores, selection=selection, tiles=tiles, words=self._words, BUDGET=spec.budget_blocks
            )
        return selection
