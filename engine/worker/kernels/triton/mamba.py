"""Launches Mamba-2's kernels."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import MambaSpec
from engine.worker.kernels.triton import mamba_chunks
from engine.worker.kernels.triton.recurrence import VALUE_BLOCK, ChunkedRecurrence, SpanGroup
from engine.worker.kernels.triton.sizes import cdiv, next_power_of_2

_CONV_BLOCK = 128


class MambaShape(NamedTuple):
    """The sizes that the kernels are compiled for."""

    heads: int
    groups: int
    # A group has this many heads.
    group: int
    head_size: int
    # A head's values are cut into this many blocks.
    blocks: int
    state_size: int
    value_width: int
    key_width: int
    least_dt: float
    most_dt: float
    norm_size: int
    norm_eps: float
    # The remaining fields are for the convolution, in which one program takes `size` columns.
    size: int
    taps: int
    conv_width: int
    ring_rows: int
    ring_width: int
    ring_bytes: int
    # This is the width of the fused projection.
    width: int
    # The convolution normalizes this many heads.
    key_heads: int = 0


class ChunkedMamba(ChunkedRecurrence[MambaSpec]):
    def forward(self, projected: Tensor, spec: MambaSpec) -> Tensor:
        inputs = projected[:, spec.value_width :]
        out = inputs.new_empty(len(inputs), spec.value_width)
        for group in self._groups:
            self._scan(inputs, out, group, spec)
        self._remember(inputs, spec, _shape(spec))
        return self.gated_norm(out, out, projected, spec)

    def scan_for_backward(self, projected: Tensor, spec: MambaSpec) -> tuple[Tensor, ...]:
        out = projected.new_empty(len(projected), spec.value_width)
        states = projected.new_empty(self._chunk_capacity, spec.matrix_floats)
        return out, states, *self._scan(projected[:, spec.value_width :], out, self._groups[0], spec, states)

    def gated_norm(self, x: Tensor, out: Tensor, projected: Tensor, spec: MambaSpec) -> Tensor:
        shape = _shape(spec)
        mamba_chunks.gated_norm[len(x), shape.groups](
            x,
            out,
            projected,
            spec.norm.weight,
            None,
            None,
            shape,
        )
        return out

    def backward(self, dy: Tensor, projected: Tensor, scanned: Sequence[Tensor], spec: MambaSpec) -> Tensor:
        shape = _shape(spec)
        inputs = projected[:, spec.value_width :]
        block = _block(spec)
        d_out, states, mixed, gates, squares = scanned
        d_projected, d_states, d_mixed = map(torch.empty_like, (projected, states, mixed))
        d_inputs = d_projected[:, spec.value_width :]
        mamba_chunks.gated_norm[len(dy), shape.groups](
            d_out,
            d_out,
            projected,
            spec.norm.weight,
            dy,
            d_projected,
            shape,
        )
        for spans, programs in reversed(self._levels):
            mamba_chunks.scan_backward[shape.heads * shape.blocks, programs](
                mixed,
                gates,
                squares,
                spec.skip,
                d_out,
                d_states,
                d_mixed,
                self._chunks,
                spans,
                self._children,
                shape,
                block,
                num_stages=2,
            )
        mamba_chunks.chunk_backward[self._chunk_capacity, shape.groups](
            inputs,
            mixed,
            spec.a_log,
            spec.dt_bias,
            gates,
            d_out,
            states,
            d_states,
            d_mixed,
            d_inputs,
            self._chunks,
            shape,
            block,
            num_warps=8,
            num_stages=1,
        )
        self._convolve_backward(inputs, d_mixed, None, d_inputs, spec, shape)
        return d_projected

    def _scan(
        self, inputs: Tensor, out: Tensor, group: SpanGroup, spec: MambaSpec, states: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Writes the group's rows of `out`, and returns what a backward pass needs."""
        shape = _shape(spec)
        count = group.chunk_capacity
        ring_offset = self._ring_offset(spec)
        mixed = self._convolve(inputs, group, spec, shape)
        open_offset = -1
        # In decoding, the kernels use only the dtype of `mixed`.
        if mixed is None:
            mixed = out
            open_offset = ring_offset + shape.ring_bytes
        gates = inputs.new_empty(count, shape.heads, 2, CHUNK_TOKENS, dtype=torch.float32)
        squares = gates.new_empty(count, shape.groups, CHUNK_TOKENS, CHUNK_TOKENS)
        mamba_chunks.prepare[count, shape.groups](
            inputs,
            mixed,
            spec.a_log,
            spec.dt_bias,
            gates,
            squares,
            group.chunks,
            ring_offset,
            open_offset,
            shape,
        )
        for spans, programs in group.levels:
            mamba_chunks.scan[shape.heads * shape.blocks, programs](
                mixed,
                gates,
                squares,
                spec.skip,
                out,
                states,
                group.chunks,
                spans,
                self._state_offset(spec),
                open_offset,
                shape,
                _block(spec),
                num_stages=2,
                enable_fp_fusion=False,
            )
        return mixed, gates, squares


def _block(spec: MambaSpec) -> int:
    return min(VALUE_BLOCK, int(next_power_of_2(spec.value_size)))


@lru_cache(maxsize=1 << 10)
def _shape(spec: MambaSpec) -> MambaShape:
    ring_rows, ring_width = spec.ring_shape
    least_dt, most_dt = spec.dt_limits
    return MambaShape(
        heads=spec.value_heads,
        groups=spec.key_heads,
        group=spec.value_heads // spec.key_heads,
        head_size=spec.value_size,
        blocks=int(cdiv(spec.value_size, _block(spec))),
        state_size=spec.key_size,
        value_width=spec.value_width,
        key_width=spec.key_heads * spec.key_size,
        least_dt=least_dt,
        most_dt=most_dt,
        norm_size=spec.value_width // spec.key_heads,
        norm_eps=spec.norm.eps,
        size=gcd(spec.conv_width, _CONV_BLOCK),
        taps=spec.taps,
        conv_width=spec.conv_width,
        ring_rows=ring_rows,
        ring_width=ring_width,
        ring_bytes=spec.ring_floats * 4,
        width=spec.value_width + ring_width,
    )
