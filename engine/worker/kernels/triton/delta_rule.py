"""Builds a pass's tables of chunks and spans, and launches the gated delta net's kernels."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from engine.records.base import Array
from engine.worker.batch.packed import CHUNK_TOKENS, NO_PARENT, Mode, PackedBatch
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.interface import DoesNotFitGraphError, Tables
from engine.worker.kernels.specs import DeltaRuleSpec
from engine.worker.kernels.tables import counted, cut
from engine.worker.kernels.triton import delta_chunks, delta_inputs

_VALUE_BLOCK = 64
_RING_BLOCK = 1024


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    key_heads: int
    value_heads: int
    group: int
    size: int  # of every head
    taps: int
    conv_width: int
    ring_rows: int
    ring_width: int
    width: int  # of the fused projection
    norm_eps: float
    ring_bytes: int


class _Level(NamedTuple):
    """The spans with the same number of ancestors, which one launch scans."""

    spans: Tensor
    programs: int


class ChunkedDeltaRule:
    def __init__(self, batch: PackedBatch, rows: int, spec: DeltaRuleSpec, tables: Tables) -> None:
        lengths, firsts, self._is_cached = batch.lengths, batch.firsts, batch.cache is not None
        self._is_decoding = batch.mode is Mode.DECODE
        parents = np.full(len(lengths), NO_PARENT) if batch.parents is None else batch.parents
        has_parent, open_tokens = parents != NO_PARENT, firsts % CHUNK_TOKENS
        spans, within = cut(open_tokens + lengths, CHUNK_TOKENS)
        chunk_edges = np.searchsorted(spans, np.arange(len(lengths) + 1))
        self._chunks_room, most_spans = len(spans), len(lengths)
        if tables.is_static:
            most_spans = rows if batch.mode is Mode.DECODE else rows // 64 + 8
            self._chunks_room = rows if batch.mode is Mode.DECODE else rows // CHUNK_TOKENS + most_spans
            if len(spans) > self._chunks_room or has_parent.any():
                raise DoesNotFitGraphError

        if batch.cache:
            earlier = np.array([state.data_ptr() for state in batch.cache.states])
            sources = np.where(firsts >= CHUNK_TOKENS, earlier, 0)
            targets = np.where(open_tokens + lengths >= CHUNK_TOKENS, earlier, 0)
            owners, back = cut(np.minimum(lengths, spec.ring_shape[0]), 1)
            latest = counted(batch.ends[owners] - 1 - back, earlier[owners], (firsts + lengths)[owners] - 1 - back)
            self._latest, self._latest_programs = tables.put("latest inputs", latest), min(rows, 1024)
        else:
            # A span in a tree has a state for its children to start from, which later holds a gradient for its parent.
            is_related = has_parent | np.isin(np.arange(len(lengths)), parents)
            self._handed_on = batch.tokens.new_empty(is_related.sum(), spec.matrix_floats, dtype=torch.float32)
            places = self._handed_on.data_ptr() + (is_related.cumsum() - 1) * spec.matrix_floats * 4
            earlier, targets = batch.ends[parents], np.where(is_related, places, 0)
            sources = np.where(has_parent, targets[parents], 0)

        predecessors = np.arange(len(spans)) - 1
        predecessors[chunk_edges[:-1]] = np.where(has_parent, chunk_edges[1:][parents] - 1, NO_PARENT)
        successors, *successor_ranges = _grouped(predecessors)
        children, *child_ranges = _grouped(parents)
        first_new = open_tokens[spans] - within
        chunks = counted(
            *(batch.starts[spans] - first_new, first_new, np.minimum(first_new + lengths[spans], CHUNK_TOKENS)),
            *(firsts[spans] - first_new, earlier[spans], *successor_ranges),
        )
        self._chunks = tables.put("chunks", chunks)
        if batch.mode is Mode.TRAIN:
            self._successors, self._children = (
                tables.put("successors", successors),
                tables.put("children", targets[children]),
            )
        columns = np.stack([chunk_edges[:-1], chunk_edges[1:], sources, targets, *child_ranges])
        depths = np.array([len(path) - 1 for path in batch.ancestry]) if has_parent.any() else 0 * lengths
        self._levels = [
            _Level(tables.put("spans", counted(*columns[:, depths == depth])), min(most_spans, 65535))
            for depth in range(depths.max() + 1)
        ]

    def __call__(self, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        if torch.is_grad_enabled():
            return _DeltaRule.apply(projected, self, spec)  # type: ignore[no-any-return]
        shape, out = _shape(spec), self._scan(projected, spec)[0]
        if self._is_cached:
            grid = cdiv(shape.ring_width, _RING_BLOCK), self._latest_programs
            delta_inputs.remember[grid](projected, self._latest, self._ring_offset(spec), shape, _RING_BLOCK)
        delta_inputs.gated_norm[(len(out),)](out, projected, spec.norm.weight, None, None, shape, num_warps=8)
        return out

    def backward(self, dy: Tensor, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        """Scans again first: the states of all chunks are too large to keep for every layer."""
        shape, grid = _shape(spec), (self._chunks_room, spec.conv_width // spec.key_size)
        width, block, tokens = (
            spec.value_heads * shape.size,
            min(_VALUE_BLOCK, shape.size),
            self._chunks_room * CHUNK_TOKENS,
        )
        states, updates = projected.new_empty(self._chunks_room, spec.matrix_floats), projected.new_empty(tokens, width)
        d_out, mixed, gates, squares = self._scan(projected, spec, states, updates)
        d_projected, d_states, d_errors = map(torch.empty_like, (projected, states, updates))
        delta_inputs.gated_norm[(len(dy),)](d_out, projected, spec.norm.weight, dy, d_projected, shape, num_warps=8)
        for spans, programs in reversed(self._levels):
            delta_chunks.scan_backward[width // block, programs](
                *(mixed, gates, squares, d_out, d_states, d_errors, self._chunks, spans, self._children, shape, block),
                num_stages=2,
            )
        d_qk = projected.new_empty(tokens, 2, width)
        delta_chunks.chunk_backward[self._chunks_room, spec.value_heads](
            *(projected, mixed, spec.a_log, spec.dt_bias, gates, d_out, states, d_states, updates, d_errors, d_qk),
            *(d_projected, self._chunks, shape, shape.size),
            num_warps=8,
            num_stages=1,
        )
        delta_inputs.convolve[grid](projected, spec.conv_weight, mixed, d_qk, self._chunks, -1, shape)
        delta_inputs.convolve_backward[grid](
            mixed, spec.conv_weight, d_projected, self._chunks, self._successors, shape
        )
        return d_projected

    def _scan(
        self, projected: Tensor, spec: DeltaRuleSpec, states: Tensor | None = None, updates: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        shape, count, ring_offset = _shape(spec), self._chunks_room, self._ring_offset(spec)
        width, block = spec.value_heads * shape.size, min(_VALUE_BLOCK, shape.size)
        out = projected.new_empty(len(projected), width)
        mixed = None if self._is_decoding else projected.new_empty(count * CHUNK_TOKENS, shape.conv_width)
        gates = projected.new_empty(count, spec.value_heads, 2, CHUNK_TOKENS, dtype=torch.float32)
        squares = projected.new_empty(*gates.shape, CHUNK_TOKENS)
        delta_inputs.convolve[
            cdiv(count, CHUNK_TOKENS) if self._is_decoding else count, shape.conv_width // shape.size
        ](projected, spec.conv_weight, mixed, None, self._chunks, ring_offset, shape, enable_fp_fusion=False)
        delta_chunks.prepare[count, spec.value_heads](
            projected,
            mixed,
            spec.a_log,
            spec.dt_bias,
            gates,
            squares,
            self._chunks,
            ring_offset,
            shape,
            num_warps=1,
            enable_fp_fusion=False,
        )
        state_offset = spec.index * spec.state_floats * 4 if self._is_cached else 0
        for spans, programs in self._levels:
            grid, where = (width // block, programs), (self._chunks, spans, state_offset, shape, block)
            if self._is_decoding:
                delta_chunks.step[grid](gates, squares, out, *where, enable_fp_fusion=False)
            else:
                delta_chunks.scan[grid](
                    mixed, gates, squares, out, states, updates, *where, num_stages=2, enable_fp_fusion=False
                )
        return out, mixed, gates, squares

    def _ring_offset(self, spec: DeltaRuleSpec) -> int:
        """In bytes from the start of a sequence's state."""
        return (spec.index * spec.state_floats + spec.matrix_floats) * 4 if self._is_cached else -1


class _DeltaRule(Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, rule: ChunkedDeltaRule, spec: DeltaRuleSpec) -> Tensor:
        ctx.rule, ctx.spec = rule, spec
        ctx.save_for_backward(projected)
        return rule(projected, spec)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.rule.backward(dy.contiguous(), *ctx.saved_tensors, ctx.spec), None, None


def _grouped(parents: Array) -> tuple[Array, Array, Array]:
    """The indices sorted by parent, and the range of them that each index has as children."""
    order = np.argsort(parents, kind="stable")
    edges = np.searchsorted(parents[order], np.arange(len(parents) + 1))
    return order, edges[:-1], edges[1:]


@lru_cache(maxsize=1 << 10)
def _shape(spec: DeltaRuleSpec) -> Shape:
    return Shape(
        *(spec.key_heads, spec.value_heads, spec.value_heads // spec.key_heads, spec.key_size, spec.taps),
        *(spec.conv_width, *spec.ring_shape, spec.ring_shape[1] + spec.value_heads * spec.value_size, spec.norm.eps),
        ring_bytes=spec.ring_floats * 4,
    )
