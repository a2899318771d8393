"""Launches Mamba-2's kernels."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import MambaSpec
from engine.worker.kernels.triton import mamba_chunks
from engine.worker.kernels.triton.recurrence import VALUE_BLOCK, ChunkedRecurrence
from engine.worker.kernels.triton.sizes import cdiv, next_power_of_2

_CONV_BLOCK = 128


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    heads: int
    groups: int
    group: int  # its heads
    head_size: int
    blocks: int  # of a head's values
    state_size: int
    value_width: int
    key_width: int
    least_dt: float
    most_dt: float
    norm_size: int
    norm_eps: float
    # For the convolution.
    size: int  # a program's columns
    taps: int
    conv_width: int
    ring_rows: int
    ring_width: int
    ring_bytes: int
    width: int  # of the fused projection
    key_heads: int = 0  # that it normalizes


class ChunkedMamba(ChunkedRecurrence[MambaSpec]):
    def forward(self, projected: Tensor, spec: MambaSpec) -> Tensor:
        shape, inputs = _shape(spec), projected[:, spec.value_width :]
        out = self._scan(inputs, spec)[0]
        self._remember(inputs, spec, shape)
        mamba_chunks.gated_norm[len(out), shape.groups](out, projected, spec.norm.weight, None, None, shape)
        return out

    def backward(self, dy: Tensor, projected: Tensor, spec: MambaSpec) -> Tensor:
        shape, inputs, block = _shape(spec), projected[:, spec.value_width :], _block(spec)
        states = projected.new_empty(self._chunks_room, spec.matrix_floats)
        d_out, mixed, gates, squares = self._scan(inputs, spec, states)
        d_projected, d_states, d_mixed = map(torch.empty_like, (projected, states, mixed))
        d_inputs = d_projected[:, spec.value_width :]
        mamba_chunks.gated_norm[len(dy), shape.groups](d_out, projected, spec.norm.weight, dy, d_projected, shape)
        for spans, programs in reversed(self._levels):
            mamba_chunks.scan_backward[shape.heads * shape.blocks, programs](
                *(mixed, gates, squares, spec.skip, d_out, d_states, d_mixed, self._chunks, spans, self._children),
                *(shape, block),
                num_stages=2,
            )
        mamba_chunks.chunk_backward[self._chunks_room, shape.groups](
            *(inputs, mixed, spec.a_log, spec.dt_bias, gates, d_out, states, d_states, d_mixed, d_inputs),
            *(self._chunks, shape, block),
            num_warps=8,
            num_stages=1,
        )
        self._convolve_backward(inputs, d_mixed, None, d_inputs, spec, shape)
        return d_projected

    def _scan(self, inputs: Tensor, spec: MambaSpec, states: Tensor | None = None) -> tuple[Tensor, ...]:
        shape, count, ring_offset = _shape(spec), self._chunks_room, self._ring_offset(spec)
        out, mixed, open_offset = (
            inputs.new_empty(len(inputs), spec.value_width),
            self._convolve(inputs, spec, shape),
            -1,
        )
        if mixed is None:  # the kernels then take only its type
            mixed, open_offset = out, ring_offset + shape.ring_bytes
        gates = inputs.new_empty(count, shape.heads, 2, CHUNK_TOKENS, dtype=torch.float32)
        squares = gates.new_empty(count, shape.groups, CHUNK_TOKENS, CHUNK_TOKENS)
        mamba_chunks.prepare[count, shape.groups](
            inputs, mixed, spec.a_log, spec.dt_bias, gates, squares, self._chunks, ring_offset, open_offset, shape
        )
        for spans, programs in self._levels:
            mamba_chunks.scan[shape.heads * shape.blocks, programs](
                *(mixed, gates, squares, spec.skip, out, states, self._chunks, spans, self._state_offset(spec)),
                *(open_offset, shape, _block(spec)),
                num_stages=2,
            )
        return out, mixed, gates, squares


def _block(spec: MambaSpec) -> int:
    return min(VALUE_BLOCK, int(next_power_of_2(spec.value_size)))


@lru_cache(maxsize=1 << 10)
def _shape(spec: MambaSpec) -> Shape:
    heads, groups, width = spec.value_heads, spec.key_heads, spec.value_width
    return Shape(
        *(heads, groups, heads // groups, spec.value_size, int(cdiv(spec.value_size, _block(spec))), spec.key_size),
        *(width, groups * spec.key_size, *spec.dt_limits, width // groups, spec.norm.eps),
        *(gcd(spec.conv_width, _CONV_BLOCK), spec.taps, spec.conv_width, *spec.ring_shape, spec.ring_floats * 4),
        width=width + spec.ring_shape[1],
    )
