"""Launches the gated delta net's kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import DeltaRuleSpec
from engine.worker.kernels.triton import delta_chunks, delta_step
from engine.worker.kernels.triton.recurrence import VALUE_BLOCK, ChunkedRecurrence, SpanGroup

# `chunk_backward` takes this many of a head's keys at a time.
_KEY_BLOCK = 64
# With at most this many registers for each thread, four of the step's programs share a multiprocessor.
_STEP_REGISTERS = 128


class DeltaRuleShape(NamedTuple):
    """The sizes that the kernels are compiled for. `group` value heads share each key head."""

    key_heads: int
    value_heads: int
    group: int
    # Keys and values have the same head size.
    size: int
    taps: int
    conv_width: int
    ring_rows: int
    ring_width: int
    # This is the width of the fused projection.
    width: int
    norm_eps: float
    ring_bytes: int
    has_sigmoid_gate: bool


class ChunkedDeltaRule(ChunkedRecurrence[DeltaRuleSpec]):
    def forward(self, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        out = projected.new_empty(len(projected), spec.value_width)
        first, last = self._groups[0], self._groups[-1]
        if not first.is_decoding:
            self._scan(projected, out, first, spec)
            self._remember(projected, spec, _shape(spec))
            self.gated_norm(out, out, projected, spec)
        # This comes last, because the norm above also passes over the rows that decode.
        if last.is_decoding:
            self._step(projected, out, last, spec)
        return out

    def scan_for_backward(self, projected: Tensor, spec: DeltaRuleSpec) -> tuple[Any, ...]:
        out = projected.new_empty(len(projected), spec.value_width)
        states = projected.new_empty(self._chunk_capacity, spec.matrix_floats)
        updates = projected.new_empty(self._chunk_capacity * CHUNK_TOKENS, spec.value_width)
        return out, states, updates, *self._scan(projected, out, self._groups[0], spec, states, updates)

    def gated_norm(self, x: Tensor, out: Tensor, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        delta_chunks.gated_norm[(len(x),)](
            x,
            out,
            projected,
            spec.norm.weight,
            None,
            None,
            _shape(spec),
            num_warps=8,
            enable_fp_fusion=False,
        )
        return out

    def backward(self, dy: Tensor, projected: Tensor, scanned: Sequence[Tensor], spec: DeltaRuleSpec) -> Tensor:
        shape = _shape(spec)
        width = spec.value_width
        tokens = self._chunk_capacity * CHUNK_TOKENS
        block = min(VALUE_BLOCK, shape.size)
        d_out, states, updates, mixed, gates, squares = scanned
        d_projected, d_states, d_errors = map(torch.empty_like, (projected, states, updates))
        delta_chunks.gated_norm[(len(dy),)](
            d_out,
            d_out,
            projected,
            spec.norm.weight,
            dy,
            d_projected,
            shape,
            num_warps=8,
        )
        for spans, programs in reversed(self._levels):
            delta_chunks.scan_backward[width // block, programs](
                mixed,
                gates,
                squares,
                d_out,
                d_states,
                d_errors,
                self._chunks,
                spans,
                self._children,
                shape,
                block,
                num_stages=2,
            )
        d_qk = projected.new_empty(tokens, 2, width)
        delta_chunks.chunk_backward[(self._chunk_capacity * spec.value_heads,)](
            projected,
            mixed,
            spec.a_log,
            spec.dt_bias,
            gates,
            d_out,
            states,
            d_states,
            updates,
            d_errors,
            d_qk,
            d_projected,
            self._chunks,
            shape,
            min(_KEY_BLOCK, shape.size),
            num_stages=1,
        )
        self._convolve_backward(projected, mixed, d_qk, d_projected, spec, shape)
        return d_projected

    def _scan(
        self,
        projected: Tensor,
        out: Tensor,
        group: SpanGroup,
        spec: DeltaRuleSpec,
        states: Tensor | None = None,
        updates: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Writes the group's rows of `out`, and returns what a backward pass needs."""
        shape = _shape(spec)
        count = group.chunk_capacity
        width = spec.value_width
        mixed = self._convolve(projected, group, spec, shape)
        gates = projected.new_empty(count, spec.value_heads, 2, CHUNK_TOKENS, dtype=torch.float32)
        squares = projected.new_empty(*gates.shape, CHUNK_TOKENS)
        delta_chunks.prepare[(count * spec.value_heads,)](
            projected,
            mixed,
            spec.a_log,
            spec.dt_bias,
            gates,
            squares,
            group.chunks,
            self._ring_offset(spec),
            shape,
            num_warps=1,
            enable_fp_fusion=False,
        )
        block = min(VALUE_BLOCK, shape.size)
        for spans, programs in group.levels:
            delta_chunks.scan[width // block, programs](
                mixed,
                gates,
                squares,
                out,
                states,
                updates,
                group.chunks,
                spans,
                self._state_offset(spec),
                shape,
                block,
                num_stages=2,
                enable_fp_fusion=False,
            )
        return mixed, gates, squares

    def _step(self, projected: Tensor, out: Tensor, group: SpanGroup, spec: DeltaRuleSpec) -> None:
        """Writes the decoding group's rows of `out`, with their gated norm, and updates its sequences' states."""
        delta_step.step[spec.value_heads, group.chunk_capacity](
            projected,
            spec.conv_weight,
            spec.a_log,
            spec.dt_bias,
            spec.norm.weight,
            out,
            group.chunks,
            self._state_offset(spec),
            _shape(spec),
            maxnreg=_STEP_REGISTERS,
            num_stages=1,
            enable_fp_fusion=False,
        )


@lru_cache(maxsize=1 << 10)
def _shape(spec: DeltaRuleSpec) -> DeltaRuleShape:
    ring_rows, ring_width = spec.ring_shape
    return DeltaRuleShape(
        key_heads=spec.key_heads,
        value_heads=spec.value_heads,
        group=spec.value_heads // spec.key_heads,
        size=spec.key_size,
        taps=spec.taps,
        conv_width=spec.conv_width,
        ring_rows=ring_rows,
        ring_width=ring_width,
        width=ring_width + spec.value_width,
        norm_eps=spec.norm.eps,
        ring_bytes=spec.ring_floats * 4,
        has_sigmoid_gate=spec.has_sigmoid_gate,
    )
