"""Finds the rows that precede a token, in the batch or in a ring buffer, and runs the n-gram layer's kernels on them.

A program takes one row, so no sum depends on the batch. Two tables describe the batch: a counted one with each row's
span, and one with the fields of `_Spans` for each span.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import NO_PARENT, Mode, PackedBatch
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.interface import Tables
from engine.worker.kernels.look_back import ConvolutionSpec, NgramSpec, ring_rows
from engine.worker.kernels.specs import Ring
from engine.worker.kernels.tables import counted
from engine.worker.kernels.triton.recurrence import grouped_by_parent
from engine.worker.kernels.triton.sizes import cdiv, next_power_of_2

_MOST_COLUMNS = 1024


class _Spans(NamedTuple):
    starts: Array
    ends: Array
    firsts: Array
    # This is the address of the sequence's state. Without a cache, it is the row at which the span's parent ends.
    earlier: Array
    # The span's children are this range of the table of children.
    first_children: Array
    children_ends: Array


_SPAN_FIELDS = tl.constexpr(len(_Spans._fields))


class RingShape(NamedTuple):
    """The sizes that the kernels are compiled for."""

    width: int
    rows: int
    is_cached: bool


class EarlierRows(NamedTuple):
    """The arguments with which a kernel finds earlier rows. `offset` is the ring buffer's in a state, in bytes."""

    owners: Tensor
    spans: Tensor
    offset: int
    RING: RingShape


@triton.jit
def span_of(owners: tl.tensor, spans: tl.tensor, row: tl.tensor) -> tl.tensor:
    return spans + tl.load(owners + 1 + row) * _SPAN_FIELDS


@triton.jit
def position_of(span: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(span + 2) + row - tl.load(span)


@triton.jit
def _ring_row(x: tl.tensor, span: tl.tensor, position: tl.tensor, offset: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    return (tl.load(span + 3) + offset).to(x.dtype) + position % RING.rows * RING.width


@triton.jit
def earlier_row(
    x: tl.tensor, span: tl.tensor, row: tl.tensor, back: tl.constexpr, offset: tl.tensor, RING: tl.constexpr
) -> tuple:
    """Returns a pointer to the values of the token that lies `back` positions before a row, and whether it exists."""
    position = position_of(span, row) - back
    within = row - back - tl.load(span)
    if RING.is_cached:
        before_span = _ring_row(x, span, position, offset, RING)
    else:
        before_span = x + (tl.load(span + 3) + within) * RING.width
    pointer = tl.where(within >= 0, x + (row - back) * RING.width, before_span)
    if RING.width % 8 == 0:
        pointer = tl.multiple_of(pointer, 16)
    return pointer, position >= 0


@triton.jit(do_not_specialize=["offset"])
def _remember(
    x: tl.tensor, owners: tl.tensor, spans: tl.tensor, offset: tl.tensor, RING: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copies each span's last rows to its ring buffer. The grid is (rows, blocks of columns)."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(owners):
        span = span_of(owners, spans, row)
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        wanted = (columns < RING.width) & (tl.load(span + 1) - row <= RING.rows)
        values = tl.load(x + row * RING.width + columns, wanted)
        tl.store(_ring_row(x, span, position_of(span, row), offset, RING) + columns, values, wanted)


@triton.jit(do_not_specialize=["offset"])
def _embed_ngrams(
    tokens: tl.tensor,
    table: tl.tensor,
    multipliers: tl.tensor,
    head_rows: tl.tensor,
    first_rows: tl.tensor,
    out: tl.tensor,
    owners: tl.tensor,
    spans: tl.tensor,
    offset: tl.tensor,
    RING: tl.constexpr,
    LONGEST: tl.constexpr,
    HEADS_PER_LENGTH: tl.constexpr,
    END_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Hashes a row's n-grams, and fetches all its heads' rows of the table at once, over the bus."""
    HEADS: tl.constexpr = (LONGEST - 1) * HEADS_PER_LENGTH
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(owners):
        span = span_of(owners, spans, row)
        heads = tl.arange(0, triton.next_power_of_2(HEADS))
        hashes = tl.load(tokens + row) * tl.load(multipliers) + 0 * heads
        is_open = row >= 0
        for back in tl.static_range(1, LONGEST):
            pointer, exists = earlier_row(tokens, span, row, back, offset, RING)
            token = tl.load(pointer, exists & is_open, END_TOKEN)
            is_open = token != END_TOKEN
            hashes ^= tl.where(back <= 1 + heads // HEADS_PER_LENGTH, token * tl.load(multipliers + back), 0)
        rows = hashes % tl.load(head_rows + heads, heads < HEADS, 1) + tl.load(first_rows + heads, heads < HEADS, 0)
        columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
        inside = (heads < HEADS)[:, None] & (columns < SIZE)
        values = tl.load(table + rows[:, None] * SIZE + columns, inside)
        tl.store(out + (row * HEADS + heads[:, None]) * SIZE + columns, values, inside)


@triton.jit(do_not_specialize=["offset"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    owners: tl.tensor,
    spans: tl.tensor,
    offset: tl.tensor,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolves a block of one row. Given `dy`, it writes the gradient of the sum over the taps instead."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < RING.width
    total = tl.zeros((BLOCK,), tl.float32)
    if row < tl.load(owners):
        span = span_of(owners, spans, row)
        for tap in tl.static_range(TAPS):
            pointer, exists = earlier_row(x, span, row, (TAPS - 1 - tap) * DILATION, offset, RING)
            weights = tl.load(weight + columns * TAPS + tap, inside, 0.0).to(tl.float32)
            total = tl.fma(tl.load(pointer + columns, inside & exists, 0.0).to(tl.float32), weights, total)
    gate = tl.sigmoid(total)
    if dy is None:
        result = total * gate
    else:
        result = tl.load(dy + row * RING.width + columns, inside).to(tl.float32) * gate * (1 + total * (1 - gate))
    tl.store(out + row * RING.width + columns, result, inside)


@triton.jit
def _convolve_backward(
    d_totals: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    owners: tl.tensor,
    spans: tl.tensor,
    children: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the gradients from the rows that read this one, in its own span or else in each child in turn."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    if row < tl.load(owners):
        span = span_of(owners, spans, row)
        for tap in tl.static_range(TAPS):
            weights = tl.load(weight + columns * TAPS + tap, inside, 0.0).to(tl.float32)
            reader = row + (TAPS - 1 - tap) * DILATION
            beyond = reader - tl.load(span + 1)
            total += weights * tl.load(d_totals + reader * WIDTH + columns, inside & (beyond < 0), 0.0).to(tl.float32)
            if beyond >= 0:
                for index in range(tl.load(span + 4), tl.load(span + 5)):
                    child = spans + tl.load(children + index) * _SPAN_FIELDS
                    later = tl.load(child) + beyond
                    exists = inside & (later < tl.load(child + 1))
                    total += weights * tl.load(d_totals + later * WIDTH + columns, exists, 0.0).to(tl.float32)
    tl.store(dx + row * WIDTH + columns, total, inside)


class TiledLookBack:
    """One batch's tables. `rings` says where each ring buffer starts in a sequence's state, in float32s."""

    def __init__(self, batch: PackedBatch, rings: Mapping[Ring, int], tables: Tables) -> None:
        self._rings, self._is_cached = rings, batch.cache is not None
        parents = np.full(len(batch.lengths), NO_PARENT) if batch.parents is None else batch.parents
        earlier = np.array([state.data_ptr() for state in batch.cache.states]) if batch.cache else batch.ends[parents]
        children, first_children, children_ends = grouped_by_parent(parents)
        spans = _Spans(batch.starts, batch.ends, batch.firsts, earlier, first_children, children_ends)
        self._owners = tables.put("look-back owners", counted(batch.owners))
        self._spans = tables.put("look-back spans", np.transpose(spans))
        if batch.mode is Mode.TRAIN:
            self._children = tables.put("look-back children", children)

    def history(self, ring: Ring) -> EarlierRows:
        shape = RingShape(ring.width, ring_rows(ring), self._is_cached)
        return EarlierRows(self._owners, self._spans, self._rings[ring] * 4, shape)

    def remember(self, x: Tensor, ring: Ring) -> None:
        """Updates any ring buffers. It must follow the kernel that reads them, since it overwrites older rows."""
        if self._is_cached:
            block, blocks = _column_blocks(ring.width)
            _remember[len(x), blocks](x=x, BLOCK=block, **self.history(ring)._asdict())

    def embed_ngrams(self, tokens: Tensor, spec: NgramSpec) -> Tensor:
        tokens, size = tokens.contiguous(), spec.table.shape[1]
        out = tokens.new_zeros(len(tokens), len(spec.head_rows) * size, dtype=spec.table.dtype)
        _embed_ngrams[(len(tokens),)](
            tokens=tokens,
            table=spec.table,
            multipliers=spec.multipliers,
            head_rows=spec.head_rows,
            first_rows=spec.first_rows,
            out=out,
            LONGEST=len(spec.multipliers),
            HEADS_PER_LENGTH=spec.heads_per_length,
            END_TOKEN=spec.end_token,
            SIZE=size,
            **self.history(spec.ring)._asdict(),
        )
        self.remember(tokens, spec.ring)
        return out

    def convolve(self, x: Tensor, spec: ConvolutionSpec) -> Tensor:
        out: Tensor = _Convolve.apply(x, self, spec)
        self.remember(x, spec.ring)
        return out

    def launch_convolution(self, x: Tensor, spec: ConvolutionSpec, dy: Tensor | None) -> Tensor:
        """Returns the convolution of `x`, or given `dy` the gradient of `x`."""
        block, blocks = _column_blocks(spec.ring.width)
        sizes = {"TAPS": spec.weight.shape[-1], "DILATION": spec.dilation, "BLOCK": block}
        out = torch.empty_like(x)
        history = self.history(spec.ring)._asdict()
        _convolve[len(x), blocks](x=x, weight=spec.weight, dy=dy, out=out, enable_fp_fusion=False, **history, **sizes)
        if dy is None:
            return out
        dx = torch.empty_like(x)
        _convolve_backward[len(x), blocks](
            d_totals=out,
            weight=spec.weight,
            dx=dx,
            owners=self._owners,
            spans=self._spans,
            children=self._children,
            WIDTH=spec.ring.width,
            **sizes,
        )
        return dx


class _Convolve(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, look_back: TiledLookBack, spec: ConvolutionSpec) -> Tensor:
        ctx.look_back, ctx.spec = look_back, spec
        ctx.save_for_backward(x)
        return look_back.launch_convolution(x, spec, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.look_back.launch_convolution(ctx.saved_tensors[0], ctx.spec, dy.contiguous()), None, None


def _column_blocks(width: int) -> tuple[int, int]:
    """Returns how many columns a program takes, and how many programs a row has."""
    block = min(next_power_of_2(width), _MOST_COLUMNS)
    return block, cdiv(width, block)
