"""Uploads the attention tables of a forward pass, and launches the kernels for each layer."""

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
from engine.worker.kernels.tables import counted
from engine.worker.kernels.triton import flash, flash_backward, key_tiles, query_tiles, rotary
from engine.worker.kernels.triton.attention_tiling import WIDE_TILE, tiling_for
from engine.worker.kernels.triton.key_tiles import KeyTiles
from engine.worker.kernels.triton.query_tiles import QueryTiles
from engine.worker.kernels.triton.sizes import MOST_PROGRAMS, cdiv, next_power_of_2

# A decoding tile has this many pairs of a token and a head.
_DECODING_TILE = 16
# About this many programs keep a large GPU busy.
_BUSY_PROGRAMS = 792
# At Qwen3.5-9B, so many partial results take 68 MB.
_MOST_PARTIALS = 4096
# Each pool of the sampler's graphs holds them for good, so a model with many large heads gets fewer than that.
_MOST_PARTIALS_BYTES = 100 << 20
_MOST_PARTIALS_PER_ROW = 256
_MERGING_PROGRAMS = 64
_MERGED_AT_ONCE = 16


class AttentionShape(NamedTuple):
    """The sizes and constants that the kernels are compiled for."""

    heads: int
    kv_heads: int
    # This many query heads share a KV head.
    group: int
    # A decoding tile has at most this many tokens.
    decoding_tokens: int
    size: int
    padded_size: int
    # The rotary embedding turns twice this many of a head's dimensions.
    half: int
    # In the fused projection, which is `width` wide, query heads start this far apart.
    q_stride: int
    kv_width: int
    width: int
    scale: float
    softcap: float
    norm_eps: float
    norm_offset: float
    normalizes_values: bool


class _Launch(NamedTuple):
    """A counted table on the device, and the number of programs that share its rows."""

    table: Tensor
    programs: int


class TiledAttention:
    """One batch's attention, for all the layers that have the window of `spec`."""

    def __init__(self, batch: PackedBatch, rows: int, spec: AttentionSpec, tables: Tables) -> None:
        self._cache, self._rows, self._tables, self._window = batch.cache, rows, tables, spec.window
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
        self._pages: dict[int, Tensor] = {}
        self._kv_slots: dict[int, Tensor] = {}
        for group, (pages, kv_slots) in by_group.items():
            self._pages[group] = self._put(f"pages of group {group}", pages)
            self._kv_slots[group] = self._put(f"kv slots of group {group}", counted(*kv_slots))

        query_heads = spec.heads // spec.kv_heads
        tiling = tiling_for(spec.head_size)
        self._tiling = tiling._replace(query_tile=max(tiling.query_tile, _decoding_tile(query_heads)))
        self._least_wide_tile = min(self._tiling.query_tile, WIDE_TILE)
        if batch.mode is Mode.DECODE:
            # Here a wide tile has only the few rows that share a prompt.
            self._tiling = self._tiling._replace(query_tile=self._least_wide_tile, forward=self._tiling.prompts)
        tile_tokens = self._tiling.query_tile // query_heads
        # A draft is cut into decoding tiles, because a decoding step's graph may launch no others.
        own_tokens = _decoding_tile(query_heads) // query_heads if batch.mode is Mode.DECODE else tile_tokens
        tiles = query_tiles.whole_tiles(batch, table_starts, own_tokens, spec.window)
        self._wide: _Launch | None = None
        self._decoding: _Launch | None = None
        self._merging: _Launch | None = None
        if batch.cache:
            self._divide(batch, batch.cache.shared, tiles, tile_tokens, spec)
        else:
            self._wide = self._launch("query tiles", tiles, _most_tiles(rows, tile_tokens))
        if batch.mode is Mode.TRAIN:
            self._prepare_backward(batch)

    @property
    def has_wide_tiles(self) -> bool:
        """Whether that launch is made. A decoding step makes it only for prompts that its sequences share."""
        return self._wide is not None

    def tables_of(self, group: int) -> tuple[Tensor, Tensor]:
        """Returns a group's page tables, and the counted table of its rows' KV slots."""
        return self._pages[group], self._kv_slots[group]

    def __call__(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, keeps_little: bool, selection: Tensor | None = None
    ) -> Tensor:
        if torch.is_grad_enabled():
            return _Attend.apply(qkv, self, spec, rotation, keeps_little, selection)  # type: ignore[no-any-return]
        return self.forward(qkv, spec, rotation, selection)[0]

    def forward(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, selection: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Returns the output, followed by the other tensors that `backward` needs."""
        rows = len(qkv)
        shape = _shape(spec, rotation.cos.shape[1])
        dtype, _, value_scale = spec.kv_format
        q, keys, values, group = self._rotate(qkv, spec, rotation)
        out = torch.empty_like(q)
        logsumexp = qkv.new_empty(rows, spec.heads, dtype=torch.float32)
        partials = None
        if self._cache:
            partials = logsumexp.new_empty(self._partial_count, spec.heads, spec.head_size + flash.PARTIAL_EXTRAS.value)
        wide = self._tiling.forward | {"TILE": self._tiling.query_tile}
        # Triton orders the terms of a small tile's matmul differently when it widens them from FP8.
        decoding = (self._tiling.prompts if spec.head_size > 256 else {}) | {"TILE": self._least_wide_tile}
        if dtype == qkv.dtype:
            decoding = self._tiling.decoding | {"TILE": _decoding_tile(shape.group)}
        for launch, is_decoding, options in ((self._wide, False, wide), (self._decoding, True, decoding)):
            if launch:
                flash.forward[spec.kv_heads, launch.programs](
                    q,
                    keys,
                    values,
                    qkv,
                    spec.sinks,
                    out,
                    logsumexp,
                    partials,
                    launch.table,
                    self._partial_table if self._cache else None,
                    self._pages[group],
                    keys.stride(0),
                    spec.window,
                    value_scale,
                    **_selection_arguments(selection),
                    SHAPE=shape,
                    STEP=self._tiling.step,
                    SPLIT=query_tiles.SPLIT_TOKENS,
                    IS_DECODING=is_decoding,
                    FOLLOWS_WIDE=is_decoding and self._wide is not None,
                    enable_fp_fusion=False,
                    **options,
                )
        if self._merging:
            flash.merge[spec.heads, self._merging.programs](
                partials,
                qkv,
                spec.sinks,
                out,
                self._merging.table,
                value_scale,
                SHAPE=shape,
                UNROLL=_MERGED_AT_ONCE,
                num_warps=2 if shape.padded_size <= 128 else 4,
                enable_fp_fusion=False,
            )
        return out, logsumexp, q, keys, values

    def _rotate(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor, int]:
        """Returns the rotated queries, the buffers to which it has written the keys and values, and their group."""
        if self._cache:
            keys, values, group, *_ = self._cache.layers[spec.index]
        else:
            group = 0
            keys, values = qkv.new_empty(2, len(qkv), spec.kv_heads * spec.head_size, dtype=spec.kv_format.dtype)
        return rotate_and_store(qkv, spec, rotation, keys, values, self._kv_slots[group]), keys, values, group

    def backward(
        self,
        d_out: Tensor,
        saved: tuple[Tensor, ...],
        spec: AttentionSpec,
        rotation: Rotation,
        selection: Tensor | None = None,
    ) -> Tensor:
        """Returns the gradient of the fused projection."""
        assert self._wide
        qkv, out, logsumexp, *rotated = saved
        q, keys, values = rotated or self._rotate(qkv, spec, rotation)[:3]
        shape = _shape(spec, rotation.cos.shape[1])
        _, key_scale, value_scale = spec.kv_format
        d_qkv, d_q, delta = map(torch.empty_like, (qkv, q, logsumexp))
        d_k = torch.empty_like(keys, dtype=q.dtype)
        d_ungated = torch.empty_like(q) if spec.gated else d_out
        tiling = self._tiling
        flash_backward.backward_outputs[(len(qkv),)](
            qkv,
            out,
            d_out,
            d_ungated,
            delta,
            d_qkv,
            value_scale,
            SHAPE=shape,
            PADDED_HEADS=next_power_of_2(spec.heads),
            num_warps=8,
        )
        flash_backward.backward_queries[spec.kv_heads, self._wide.programs](
            q,
            keys,
            values,
            d_ungated,
            logsumexp,
            delta,
            d_q,
            self._wide.table,
            self._pages[0],
            keys.stride(0),
            spec.window,
            **_selection_arguments(selection),
            SHAPE=shape,
            TILE=tiling.query_tile,
            **tiling.by_queries,
        )
        pieces = logsumexp.new_empty(self._piece_count, tiling.key_tile, 2, shape.kv_width)
        programs = self._key_tiles.programs * (2 if tiling.by_keys["VALUES_APART"] else 1)
        flash_backward.backward_keys[spec.kv_heads, min(programs, MOST_PROGRAMS)](
            q,
            keys,
            values,
            d_ungated,
            logsumexp,
            delta,
            d_k,
            d_qkv,
            pieces,
            self._key_tiles.table,
            self._positions,
            spec.window,
            **_selection_arguments(selection),
            SHAPE=shape,
            TILE=tiling.key_tile,
            **tiling.by_keys,
        )
        flash_backward.sum_pieces[spec.kv_heads, cdiv(self._piece_count, 2)](
            pieces=pieces,
            d_k=d_k,
            d_qkv=d_qkv,
            tiles=self._split_key_tiles,
            SHAPE=shape,
            TILE=tiling.key_tile,
            num_warps=8,
        )
        rotary.backward[(len(qkv),)](
            qkv,
            spec.q_norm and spec.q_norm.weight,
            spec.k_norm and spec.k_norm.weight,
            rotation.cos,
            rotation.sin,
            rotation.query_scales,
            d_q,
            d_k,
            d_qkv,
            key_scale,
            value_scale,
            shape,
            num_warps=_rotary_warps(spec, 4),
        )
        return d_qkv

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
        is_decoding = work.tiles.row_counts * group <= _decoding_tile(group)
        wide = QueryTiles(*map(np.concatenate, zip(work.prompts, work.tiles.take(~is_decoding), strict=True)))
        if len(wide.ends) or (is_graph and batch.mode is not Mode.DECODE):
            most_tiles = _most_tiles(self._rows, tile_tokens) + programs
            # In a decoding step, all these programs must have started before the decoding tiles can.
            self._wide = self._launch(
                "query tiles", wide, cdiv(programs, 3) if batch.mode is Mode.DECODE else most_tiles
            )
        if is_graph or is_decoding.any():
            most_spans = self._rows if batch.mode is Mode.DECODE else 0
            self._decoding = self._launch("decoding tiles", work.tiles.take(is_decoding), most_spans + 2 * programs)
        self._partial_table = self._put("partial results", counted(*work.partials))
        self._partial_count = most_partials if is_graph else max(work.partial_count, 1)
        if is_graph or work.partials.counts.any():
            self._merging = _Launch(self._partial_table, min(self._rows, _MERGING_PROGRAMS))

    def _prepare_backward(self, batch: PackedBatch) -> None:
        tile_keys = self._tiling.key_tile
        tiles, split = key_tiles.key_tiles(batch, tile_keys)
        self._key_tiles = self._launch("key tiles", tiles, _most_tiles(self._rows, tile_keys))
        self._split_key_tiles = self._put("split key tiles", counted(*split))
        self._positions = self._put("key positions", batch.positions)
        needed = int(split.end_pieces.max(initial=0))
        self._piece_count = max(1, key_tiles.most_pieces(self._rows, tile_keys) if self._tables.is_static else needed)
        if needed > self._piece_count:
            raise DoesNotFitGraphError

    def _launch(self, name: str, tiles: QueryTiles | KeyTiles, graph_programs: int) -> _Launch:
        # The longest tiles go first, so that none of them is left to run alone at the end. The lengths of query tiles
        # are compared only by their power of two. A sequence's tiles thus stay together, and find its keys in the L2
        # cache.
        lengths = tiles.ends - tiles.begins
        order = np.argsort(lengths if isinstance(tiles, KeyTiles) else np.frexp(lengths)[1], kind="stable")[::-1]
        table = self._put(name, counted(*(column[order] for column in tiles)))
        return _Launch(table, min(graph_programs if self._tables.is_static else len(order), MOST_PROGRAMS))

    def _put(self, name: str, values: Array) -> Tensor:
        return self._tables.put(f"{name} in a window of {self._window}", values)


def rotate_and_store(
    qkv: Tensor, spec: AttentionSpec, rotation: Rotation, keys: Tensor, values: Tensor, kv_slots: Tensor
) -> Tensor:
    """Returns the rotated queries, and writes the keys and values, if `qkv` has any, to their KV slots."""
    _, key_scale, value_scale = spec.kv_format
    q = qkv.new_empty(len(qkv), spec.heads * spec.head_size)
    rotary.forward[(len(qkv),)](
        qkv,
        spec.q_norm and spec.q_norm.weight,
        spec.k_norm and spec.k_norm.weight,
        rotation.cos,
        rotation.sin,
        rotation.query_scales,
        q,
        keys,
        values,
        kv_slots,
        keys.stride(0),
        key_scale,
        value_scale,
        _shape(spec, rotation.cos.shape[1])._replace(width=qkv.shape[1]),
        num_warps=_rotary_warps(spec, 8),
    )
    return q


class _Attend(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        attention: TiledAttention,
        spec: AttentionSpec,
        rotation: Rotation,
        keeps_little: bool,
        selection: Tensor | None,
    ) -> Tensor:
        out, logsumexp, *rotated = attention.forward(qkv, spec, rotation, selection)
        ctx.attention, ctx.spec, ctx.rotation = attention, spec, rotation
        ctx.save_for_backward(selection, qkv, out, logsumexp, *([] if keeps_little else rotated))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        selection, *saved = ctx.saved_tensors
        d_qkv = ctx.attention.backward(d_out.contiguous(), saved, ctx.spec, ctx.rotation, selection)
        return d_qkv, None, None, None, None, None


def _selection_arguments(selection: Tensor | None) -> dict[str, Any]:
    return {"selection": selection, "words": None if selection is None else selection.shape[1]}


def _pages_in_batch(batch: PackedBatch) -> tuple[Array, Array]:
    """Returns page tables in which a page's address is its first row. A span with children fills whole pages."""
    own = [np.arange(start, end, PAGE_TOKENS) for start, end in zip(batch.starts, batch.ends, strict=True)]
    counts = -(-(batch.firsts + batch.lengths) // PAGE_TOKENS)
    return np.concatenate([own[span] for path in batch.ancestry for span in path]), np.cumsum(counts) - counts


def _most_tiles(rows: int, tile_tokens: int) -> int:
    """Returns how many programs a graph launches for so many rows, with some to spare for spans' short last tiles."""
    return min(rows, cdiv(rows, tile_tokens) * 9 // 8 + 8)


def _rotary_warps(spec: AttentionSpec, usual: int) -> int:
    """Returns how many warps take a row's heads. The widest rows need more, to stay in the registers."""
    return 16 if spec.head_size > 256 else usual


def _decoding_tile(group: int) -> int:
    return max(_DECODING_TILE, next_power_of_2(group))


@lru_cache(maxsize=1 << 10)
def _shape(spec: AttentionSpec, half: int) -> AttentionShape:
    kv_width = spec.kv_heads * spec.head_size
    q_stride = spec.head_size * (2 if spec.gated else 1)
    return AttentionShape(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        group=spec.heads // spec.kv_heads,
        decoding_tokens=_decoding_tile(spec.heads // spec.kv_heads) // (spec.heads // spec.kv_heads),
        size=spec.head_size,
        padded_size=max(16, next_power_of_2(spec.head_size)),
        half=half,
        q_stride=q_stride,
        kv_width=kv_width,
        width=spec.heads * q_stride + 2 * kv_width,
        scale=spec.scale,
        softcap=spec.softcap,
        norm_eps=spec.q_norm.eps if spec.q_norm else 0.0,
        norm_offset=spec.q_norm.offset if spec.q_norm else 0.0,
        normalizes_values=spec.normalizes_values,
    )
