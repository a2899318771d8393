"""Builds a pass's attention tables, and launches the kernels."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import PAGE_TOKENS, Mode, PackedBatch
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.interface import DoesNotFitGraphError, Tables
from engine.worker.kernels.specs import NO_WINDOW, AttentionSpec, Rotation
from engine.worker.kernels.tables import counted, cut
from engine.worker.kernels.triton import flash, rotary
from engine.worker.kernels.triton.sizes import SHARED_MEMORY_BYTES, cdiv, next_power_of_2

_TILE = 64
_STEP = 64  # of the forward pass, whose bits depend on it
_DECODING_STAGES = 5  # with two steps' keys on their way, where heads are narrow enough for that
_USUAL_GROUP = 8  # samples of one prompt
_FEWEST_SHARED_TOKENS = 128
_FEWEST_SAVED_TOKENS = 2048  # for a launch of its own to pay
# A short prompt has few tiles of keys, which a whole group's rows can see. So each is shared out among programs.
_LONGEST_SPLIT_SPAN = 512
_PIECE = 2048  # rows
_ROWS_A_PIECE = _PIECE * _TILE // _LONGEST_SPLIT_SPAN  # of a graph; only prompts within prompts can need more pieces

# For the queries' kernel, then the keys', by the width of a head.
_NARROW_BACKWARD = ({"STEP": 64, "num_warps": 4, "num_stages": 2},) * 2
_WIDE_BACKWARD = {"STEP": 64, "num_warps": 8, "num_stages": 2}, {"STEP": 32, "num_warps": 8, "num_stages": 3}
if SHARED_MEMORY_BYTES < 160 << 10:
    _WIDE_BACKWARD = ({"STEP": 16, "num_warps": 8, "num_stages": 2},) * 2


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    heads: int
    kv_heads: int
    group: int
    size: int
    wide: int  # `size` up to a power of two
    half: int  # of the dimensions that are rotated
    q_stride: int  # between heads in the fused projection
    kv_width: int
    width: int  # of the fused projection
    scale: float
    softcap: float
    norm_eps: float
    norm_offset: float


class _Tiles(NamedTuple):
    table: Tensor
    programs: int


class TiledAttention:
    def __init__(self, batch: PackedBatch, rows: int, spec: AttentionSpec, tables: Tables) -> None:
        self._cache, self._is_decoding = batch.cache, batch.mode is Mode.DECODE
        pages, table_starts = (batch.cache.pages, batch.cache.table_starts) if batch.cache else _pages_in_batch(batch)
        self._pages = tables.put("pages", pages)
        own_rows = np.arange(len(batch.tokens))
        self._kv_slots = tables.put("kv slots", counted(*(batch.kv_slots if batch.cache else (own_rows, 0 * own_rows))))

        def put(name: str, tokens: int, work: Array, *columns: Array) -> _Tiles:
            # Longest work first, so that no long tile is left to run alone at the end.
            order = np.argsort(-work, kind="stable")
            programs = min(rows, cdiv(rows, tokens) * 9 // 8 + 8) if tables.is_static else len(work)
            return _Tiles(tables.put(name, counted(*(column[order] for column in columns))), min(programs, 65535))

        tokens = _TILE // (spec.heads // spec.kv_heads)
        spans, within = cut(batch.lengths, tokens)
        starts, positions = batch.starts[spans] + within, batch.firsts[spans] + within
        counts, begins = np.minimum(batch.lengths[spans] - within, tokens), np.zeros_like(spans)
        self.shared: _Tiles | None = None
        if self._is_decoding and batch.cache and (groups := _shared_prompts(batch.cache.shared, tokens)):
            for first, count, length in groups:
                begins[first : first + count] = length
            firsts, sizes, lengths = np.array(groups).T
            columns = firsts, sizes, lengths, table_starts[firsts], 0 * firsts, lengths
            self.shared = put("shared prompts", min(tokens, _USUAL_GROUP), lengths, *columns)
        ends = positions + counts
        columns = starts, counts, positions, table_starts[spans], begins, ends
        self._queries = put("query tiles", 1 if self._is_decoding else tokens, ends - begins, *columns)
        if batch.mode is Mode.TRAIN:
            tiles, split, pieces = _key_tiles(batch)
            self._keys = put("key tiles", _TILE, tiles[3] - tiles[2], *tiles)
            self._split = tables.put("split key tiles", counted(*split))
            self._pieces = max(1, rows // _ROWS_A_PIECE if tables.is_static else pieces)
            if pieces > self._pieces:
                raise DoesNotFitGraphError
            self._positions = tables.put("key positions", batch.positions)

    def __call__(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        if torch.is_grad_enabled():
            return _Attend.apply(qkv, self, spec, rotation)  # type: ignore[no-any-return]
        return self.forward(qkv, spec, rotation)[0]

    def forward(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation) -> tuple[Tensor, ...]:
        rows, shape = len(qkv), _shape(spec, rotation.cos.shape[1])
        dtype, key_scale, value_scale = spec.kv_format
        if self._cache:
            keys, values = self._cache.layers[spec.index]
        else:
            keys, values = qkv.new_empty(2, rows, shape.kv_width, dtype=dtype).unbind()
        q, out = qkv.new_empty(rows, spec.heads * spec.head_size), qkv.new_empty(rows, spec.heads * spec.head_size)
        logsumexp, carry = qkv.new_empty(rows, spec.heads, dtype=torch.float32), None
        rotary.forward[(rows,)](
            qkv,
            *_norm_weights(spec),
            *rotation,
            q,
            keys,
            values,
            self._kv_slots,
            keys.stride(0),
            key_scale,
            value_scale,
            shape,
            num_warps=8,
        )

        def launch(tiles: _Tiles, out: Tensor | None) -> None:
            flash.forward[spec.kv_heads, tiles.programs](
                *(q, keys, values, qkv, spec.sinks, out, logsumexp, carry, tiles.table, self._pages, keys.stride(0)),
                *(
                    spec.window,
                    value_scale,
                    shape,
                    _TILE,
                    _STEP if shape.wide <= 128 else _STEP // 2,
                    self._is_decoding,
                ),
                num_stages=_DECODING_STAGES if self._is_decoding and shape.wide <= 128 else 3,
                enable_fp_fusion=False,
            )

        if self.shared and spec.window == NO_WINDOW:
            carry = logsumexp.new_empty(rows, spec.heads, spec.head_size + 4)
            launch(self.shared, None)
        launch(self._queries, out)
        return out, q, keys, values, logsumexp

    def backward(self, d_out: Tensor, saved: tuple[Tensor, ...], spec: AttentionSpec, rotation: Rotation) -> Tensor:
        (qkv, out, q, keys, values, logsumexp), shape = saved, _shape(spec, rotation.cos.shape[1])
        d_qkv, d_q, delta = map(torch.empty_like, (qkv, q, logsumexp))
        d_k, d_ungated = torch.empty_like(keys, dtype=q.dtype), torch.empty_like(q) if spec.gated else d_out
        _, key_scale, value_scale = spec.kv_format
        by_queries, by_keys = _NARROW_BACKWARD if shape.wide <= 128 else _WIDE_BACKWARD
        flash.backward_queries[spec.kv_heads, self._queries.programs](
            *(q, keys, values, qkv, out, d_out, d_ungated, logsumexp, delta, d_q, d_qkv, self._queries.table),
            *(self._pages, keys.stride(0), spec.window, value_scale, shape, _TILE),
            **by_queries,
        )
        partials = logsumexp.new_empty(self._pieces, _TILE, 2, shape.kv_width)
        flash.backward_keys[spec.kv_heads, self._keys.programs](
            *(q, keys, values, d_ungated, logsumexp, delta, d_k, d_qkv, partials, self._keys.table, self._positions),
            *(spec.window, shape, _TILE),
            **by_keys,
        )
        flash.sum_pieces[spec.kv_heads, cdiv(self._pieces, 2)](
            partials, d_k, d_qkv, self._split, shape, _TILE, num_warps=8
        )
        rotary.backward[(len(qkv),)](
            qkv, *_norm_weights(spec), *rotation, d_q, d_k, d_qkv, key_scale, value_scale, shape
        )
        return d_qkv


class _Attend(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, attention: TiledAttention, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        results = attention.forward(qkv, spec, rotation)
        ctx.attention, ctx.spec, ctx.rotation = attention, spec, rotation
        ctx.save_for_backward(qkv, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.attention.backward(d_out.contiguous(), ctx.saved_tensors, ctx.spec, ctx.rotation), None, None, None


def _pages_in_batch(batch: PackedBatch) -> tuple[Array, Array]:
    """Returns page tables in which a page's address is its first row. A span with children fills whole pages."""
    own = [np.arange(start, end, PAGE_TOKENS) for start, end in zip(batch.starts, batch.ends, strict=True)]
    counts = -(-(batch.firsts + batch.lengths) // PAGE_TOKENS)
    return np.concatenate([own[span] for path in batch.ancestry for span in path]), np.cumsum(counts) - counts


def _key_tiles(batch: PackedBatch) -> tuple[tuple[Array, ...], tuple[Array, ...], int]:
    """The columns of two tables, and the number of pieces. The cuts follow from a tile's own tree, since they round.

    A program's work is (first row, keys, the range of rows to visit counted from the first, whether the span has
    children, its piece or -1). A split tile is (first row, keys, its range of pieces).
    """
    spans, within = cut(batch.lengths, _TILE)
    starts, keys = batch.starts[spans] + within, np.minimum(batch.lengths[spans] - within, _TILE)
    seen_by, has_children = batch.subtree_ends[spans] - starts, (batch.subtree_ends > batch.ends)[spans]
    counts = np.where(has_children & (batch.lengths[spans] <= _LONGEST_SPLIT_SPAN), (seen_by // _PIECE).clip(1), 1)
    tiles, which = cut(counts, 1)
    ends = np.where(which + 1 == counts[tiles], seen_by[tiles], (which + 1) * _PIECE)
    is_piece, split = counts[tiles] > 1, np.flatnonzero(counts > 1)
    pieces, last = np.where(is_piece, is_piece.cumsum() - 1, -1), counts[split].cumsum()
    work = starts[tiles], keys[tiles], which * _PIECE, ends, has_children[tiles], pieces
    return work, (starts[split], keys[split], last - counts[split], last), int(is_piece.sum())


def _shared_prompts(shared: Array, most: int) -> list[tuple[int, int, int]]:
    """Runs of sequences that read the same pages: the first, their number, and how many tokens they share."""
    groups: list[tuple[int, int, int]] = []
    for row in np.flatnonzero(shared >= _FEWEST_SHARED_TOKENS).tolist():
        length = int(shared[row]) // _STEP * _STEP
        first, count, least = groups[-1] if groups else (0, 0, 0)
        if first + count < row or not groups:
            groups.append((row - 1, 2, length))
        elif count < most:
            groups[-1] = first, count + 1, min(least, length)
    return groups if sum((count - 1) * length for _, count, length in groups) >= _FEWEST_SAVED_TOKENS else []


@lru_cache(maxsize=1 << 10)
def _shape(spec: AttentionSpec, half: int) -> Shape:
    size, kv_width = spec.head_size, spec.kv_heads * spec.head_size
    q_stride = size * (1 + spec.gated)
    eps, offset = (spec.q_norm.eps, spec.q_norm.offset) if spec.q_norm else (0.0, 0.0)
    heads = spec.heads, spec.kv_heads, spec.heads // spec.kv_heads, size, max(16, next_power_of_2(size)), half
    return Shape(
        *heads, q_stride, kv_width, spec.heads * q_stride + 2 * kv_width, spec.scale, spec.softcap, eps, offset
    )


def _norm_weights(spec: AttentionSpec) -> tuple[Tensor | None, ...]:
    return tuple(norm.weight if norm else None for norm in (spec.q_norm, spec.k_norm))
