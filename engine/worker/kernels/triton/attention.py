"""Launches the attention kernels for each layer, forward and backward."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import PackedBatch
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.interface import Tables
from engine.worker.kernels.specs import AttentionSpec, Rotation
from engine.worker.kernels.triton import flash, flash_backward, query_tiles, rotary
from engine.worker.kernels.triton.attention_tables import AttentionTables
from engine.worker.kernels.triton.attention_tiling import decoding_tile
from engine.worker.kernels.triton.sizes import MOST_PROGRAMS, cdiv, next_power_of_2

# The merge kernel loads this many of a row's partial results at a time.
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


class TiledAttention:
    """One batch's attention, for all the layers that have the window of `spec`."""

    def __init__(self, batch: PackedBatch, rows: int, spec: AttentionSpec, tables: Tables) -> None:
        self._cache = batch.cache
        self.tables = AttentionTables(batch, rows, spec, tables)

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
        rows, tables = len(qkv), self.tables
        shape = _shape(spec, rotation.cos.shape[1])
        dtype, _, value_scale = spec.kv_format
        q, keys, values, group = self._rotate(qkv, spec, rotation)
        out = torch.empty_like(q)
        logsumexp = qkv.new_empty(rows, spec.heads, dtype=torch.float32)
        partials = None
        if self._cache:
            partials = logsumexp.new_empty(
                tables.partial_count, spec.heads, spec.head_size + flash.PARTIAL_EXTRAS.value
            )
        wide = tables.tiling.forward | {"TILE": tables.tiling.query_tile}
        # Triton orders the terms of a small tile's matmul differently when it widens them from FP8.
        decoding = (tables.tiling.prompts if spec.head_size > 256 else {}) | {"TILE": tables.least_wide_tile}
        if dtype == qkv.dtype:
            decoding = tables.tiling.decoding | {"TILE": decoding_tile(shape.group)}
        for launch, is_decoding, options in ((tables.wide, False, wide), (tables.decoding, True, decoding)):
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
                    tables.partial_table if self._cache else None,
                    tables.pages[group],
                    keys.stride(0),
                    spec.window,
                    value_scale,
                    **_selection_arguments(selection),
                    SHAPE=shape,
                    STEP=tables.tiling.step,
                    SPLIT=query_tiles.SPLIT_TOKENS,
                    IS_DECODING=is_decoding,
                    FOLLOWS_WIDE=is_decoding and tables.wide is not None,
                    enable_fp_fusion=False,
                    **options,
                )
        if tables.merging:
            flash.merge[spec.heads, tables.merging.programs](
                partials,
                qkv,
                spec.sinks,
                out,
                tables.merging.table,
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
        return rotate_and_store(qkv, spec, rotation, keys, values, self.tables.kv_slots[group]), keys, values, group

    def backward(
        self,
        d_out: Tensor,
        saved: tuple[Tensor, ...],
        spec: AttentionSpec,
        rotation: Rotation,
        selection: Tensor | None = None,
    ) -> Tensor:
        """Returns the gradient of the fused projection."""
        tables = self.tables
        assert tables.wide
        qkv, out, logsumexp, *rotated = saved
        q, keys, values = rotated or self._rotate(qkv, spec, rotation)[:3]
        shape = _shape(spec, rotation.cos.shape[1])
        _, key_scale, value_scale = spec.kv_format
        d_qkv, d_q, delta = map(torch.empty_like, (qkv, q, logsumexp))
        d_k = torch.empty_like(keys, dtype=q.dtype)
        d_ungated = torch.empty_like(q) if spec.gated else d_out
        tiling = tables.tiling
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
        flash_backward.backward_queries[spec.kv_heads, tables.wide.programs](
            q,
            keys,
            values,
            d_ungated,
            logsumexp,
            delta,
            d_q,
            tables.wide.table,
            tables.pages[0],
            keys.stride(0),
            spec.window,
            **_selection_arguments(selection),
            SHAPE=shape,
            TILE=tiling.query_tile,
            **tiling.by_queries,
        )
        pieces = logsumexp.new_empty(tables.piece_count, tiling.key_tile, 2, shape.kv_width)
        programs = tables.key_tiles.programs * (2 if tiling.by_keys["VALUES_APART"] else 1)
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
            tables.key_tiles.table,
            tables.positions,
            spec.window,
            **_selection_arguments(selection),
            SHAPE=shape,
            TILE=tiling.key_tile,
            **tiling.by_keys,
        )
        flash_backward.sum_pieces[spec.kv_heads, cdiv(tables.piece_count, 2)](
            pieces=pieces,
            d_k=d_k,
            d_qkv=d_qkv,
            tiles=tables.split_key_tiles,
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


def _rotary_warps(spec: AttentionSpec, usual: int) -> int:
    """Returns how many warps take a row's heads. The widest rows need more, to stay in the registers."""
    return 16 if spec.head_size > 256 else usual


@lru_cache(maxsize=1 << 10)
def _shape(spec: AttentionSpec, half: int) -> AttentionShape:
    kv_width = spec.kv_heads * spec.head_size
    q_stride = spec.head_size * (2 if spec.gated else 1)
    return AttentionShape(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        group=spec.heads // spec.kv_heads,
        decoding_tokens=decoding_tile(spec.heads // spec.kv_heads) // (spec.heads // spec.kv_heads),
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
