"""Launches the gated delta net's kernels."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import DeltaRuleSpec
from engine.worker.kernels.triton import delta_chunks
from engine.worker.kernels.triton.recurrence import VALUE_BLOCK, ChunkedRecurrence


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


class ChunkedDeltaRule(ChunkedRecurrence[DeltaRuleSpec]):
    def forward(self, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        shape, out = _shape(spec), self._scan(projected, spec)[0]
        self._remember(projected, spec, shape)
        delta_chunks.gated_norm[(len(out),)](out, projected, spec.norm.weight, None, None, shape, num_warps=8)
        return out

    def backward(self, dy: Tensor, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        shape, width, tokens = _shape(spec), spec.value_width, self._chunks_room * CHUNK_TOKENS
        block = min(VALUE_BLOCK, shape.size)
        states, updates = projected.new_empty(self._chunks_room, spec.matrix_floats), projected.new_empty(tokens, width)
        d_out, mixed, gates, squares = self._scan(projected, spec, states, updates)
        d_projected, d_states, d_errors = map(torch.empty_like, (projected, states, updates))
        delta_chunks.gated_norm[(len(dy),)](d_out, projected, spec.norm.weight, dy, d_projected, shape, num_warps=8)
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
        self._convolve_backward(projected, mixed, d_qk, d_projected, spec, shape)
        return d_projected

    def _scan(
        self, projected: Tensor, spec: DeltaRuleSpec, states: Tensor | None = None, updates: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        shape, count, width = _shape(spec), self._chunks_room, spec.value_width
        out, mixed = projected.new_empty(len(projected), width), self._convolve(projected, spec, shape)
        gates = projected.new_empty(count, spec.value_heads, 2, CHUNK_TOKENS, dtype=torch.float32)
        squares = projected.new_empty(*gates.shape, CHUNK_TOKENS)
        delta_chunks.prepare[count, spec.value_heads](
            *(projected, mixed, spec.a_log, spec.dt_bias, gates, squares, self._chunks, self._ring_offset(spec), shape),
            num_warps=1,
            enable_fp_fusion=False,
        )
        block, state_offset = min(VALUE_BLOCK, shape.size), self._state_offset(spec)
        for spans, programs in self._levels:
            grid, where = (width // block, programs), (self._chunks, spans, state_offset, shape, block)
            if self._is_decoding:
                delta_chunks.step[grid](gates, squares, out, *where, enable_fp_fusion=False)
            else:
                delta_chunks.scan[grid](
                    mixed, gates, squares, out, states, updates, *where, num_stages=2, enable_fp_fusion=False
                )
        return out, mixed, gates, squares


@lru_cache(maxsize=1 << 10)
def _shape(spec: DeltaRuleSpec) -> Shape:
    return Shape(
        *(spec.key_heads, spec.value_heads, spec.value_heads // spec.key_heads, spec.key_size, spec.taps),
        *(spec.conv_width, *spec.ring_shape, spec.ring_shape[1] + spec.value_width, spec.norm.eps),
        ring_bytes=spec.ring_floats * 4,
    )
