"""What recurrent layers share: building a forward pass's tables of chunks and spans, and launching the convolution.

`chunk_tables` describes the tables.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import gcd
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import CHUNK_TOKENS, NO_PARENT, Mode, PackedBatch
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.interface import DoesNotFitGraphError, Tables
from engine.worker.kernels.specs import RecurrentSpec
from engine.worker.kernels.tables import counted, cut
from engine.worker.kernels.triton import convolution
from engine.worker.kernels.triton.sizes import MOST_PROGRAMS, cdiv

Spec = TypeVar("Spec", bound=RecurrentSpec)

# One program of a scan takes this many of a head's values.
VALUE_BLOCK = 64
_RING_BLOCK = 1024
# A program of the convolution takes at most this many heads, forward and backward, and loads this many tokens at once.
_CONVOLVE_HEADS, _CONVOLVE_BACKWARD_HEADS = 8, 4
_CONVOLVE_TOKENS = 4
# A prefill's graph has programs for this many spans that decode, each with at most this many rows.
_MOST_DECODING_SPANS = 512
_MOST_DECODING_ROWS = 16


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def chunk_decays(g: tl.tensor) -> tl.tensor:
    """Returns the decay from token j to token i, or 0 if j is later. `g` is the chunk's running sum of log decays."""
    tokens = tl.arange(0, g.shape[0])
    return tl.exp(tl.where(tokens[:, None] >= tokens[None, :], g[:, None] - g[None, :], float("-inf")))


class _Level(NamedTuple):
    """The spans with the same number of ancestors, which one launch scans."""

    spans: Tensor
    programs: int


class _Spans(NamedTuple):
    """Some of a batch's spans. `chunk_tables` explains `earlier`, `sources` and `targets`."""

    starts: Array
    lengths: Array
    firsts: Array
    parents: Array
    depths: Array
    earlier: Array
    sources: Array
    targets: Array

    def take(self, chosen: Array) -> "_Spans":
        return _Spans(*(column[chosen] for column in self))


class SpanGroup(NamedTuple):
    """The tables of the spans that share each launch."""

    # Each span continues a cached state within one chunk, for which there are cheaper kernels.
    is_decoding: bool
    chunks: Tensor
    chunk_capacity: int
    levels: list[_Level]


class ChunkedRecurrence(ABC, Generic[Spec]):
    """A `Recurrence` that scans each span in chunks. A subclass launches the kernels of its kind of layer.

    A prefill's short spans, such as a token with its draft, form a decoding group of their own, and
    every other batch is one group.
    """

    def __init__(self, batch: PackedBatch, rows: int, spec: Spec, tables: Tables) -> None:
        lengths = batch.lengths
        firsts = batch.firsts
        self._is_cached = batch.cache is not None
        self._hands_over = batch.hands_over
        parents = np.full(len(lengths), NO_PARENT) if batch.parents is None else batch.parents
        has_parent = parents != NO_PARENT
        if tables.is_static and has_parent.any():
            raise DoesNotFitGraphError

        if batch.cache:
            earlier = np.array([state.data_ptr() for state in batch.cache.states])
            sources = np.where(firsts >= CHUNK_TOKENS, earlier, 0)
            targets = np.where(firsts % CHUNK_TOKENS + lengths >= CHUNK_TOKENS, earlier, 0)
            owners, back = cut(np.minimum(lengths, spec.ring_shape[0]), 1)
            latest = counted(batch.ends[owners] - 1 - back, earlier[owners], (firsts + lengths)[owners] - 1 - back)
            self._latest = tables.put("latest inputs", latest)
            self._latest_programs = min(rows, 1024)
        else:
            # A span in a tree has a state for its children to start from, which later holds a gradient for its parent.
            is_related = has_parent | np.isin(np.arange(len(lengths)), parents)
            is_related[0] |= batch.hands_over
            # One further state, the last, is the caller's. It stands between the first span and its children.
            count = is_related.sum() + batch.hands_over
            self._handed_on = batch.tokens.new_empty(count, spec.matrix_floats, dtype=torch.float32)
            indices = is_related.cumsum() - 1
            places = self._handed_on.data_ptr() + indices * spec.matrix_floats * 4
            earlier = batch.ends[parents]
            targets = np.where(is_related, places, 0)
            sources = np.where(has_parent, targets[parents], 0)
            if batch.hands_over:
                sources[parents == 0] = self._handed_on[-1].data_ptr()
                self._heirs: list[int] = indices[parents == 0].tolist()

        depths = np.array([len(path) - 1 for path in batch.ancestry]) if has_parent.any() else np.zeros_like(lengths)
        spans = _Spans(batch.starts, lengths, firsts, parents, depths, earlier, sources, targets)
        is_short = (lengths <= _MOST_DECODING_ROWS) & (firsts % CHUNK_TOKENS + lengths <= CHUNK_TOKENS)
        self.is_mixed = bool(batch.mode is Mode.PREFILL and len(lengths) > 1 and is_short.any())
        if batch.mode is Mode.DECODE:
            self._groups = [_decoding_group(spans, rows, tables)]
        elif self.is_mixed:
            self._groups = [
                self._scanned_group(spans.take(~is_short), batch.mode, rows, tables),
                _decoding_group(spans.take(is_short), min(rows, _MOST_DECODING_SPANS), tables),
            ]
        else:
            self._groups = [self._scanned_group(spans, batch.mode, rows, tables)]
        # A batch with a backward pass has only this group.
        _, self._chunks, self._chunk_capacity, self._levels = self._groups[0]

    def _scanned_group(self, spans: _Spans, mode: Mode, rows: int, tables: Tables) -> SpanGroup:
        starts, lengths, firsts, parents, depths, earlier, sources, targets = spans
        open_tokens = firsts % CHUNK_TOKENS
        owners, within = cut(open_tokens + lengths, CHUNK_TOKENS)
        chunk_edges = np.searchsorted(owners, np.arange(len(lengths) + 1))
        most_spans = rows // 64 + 8 if tables.is_static else len(lengths)
        capacity = rows // CHUNK_TOKENS + most_spans if tables.is_static else len(owners)
        if len(owners) > capacity:
            raise DoesNotFitGraphError

        predecessors = np.arange(len(owners)) - 1
        predecessors[chunk_edges[:-1]] = np.where(parents != NO_PARENT, chunk_edges[1:][parents] - 1, NO_PARENT)
        successors, first_successors, successors_ends = grouped_by_parent(predecessors)
        children, first_children, children_ends = grouped_by_parent(parents)
        first_new = open_tokens[owners] - within
        chunks = counted(
            starts[owners] - first_new,
            first_new,
            np.minimum(first_new + lengths[owners], CHUNK_TOKENS),
            firsts[owners] - first_new,
            earlier[owners],
            first_successors,
            successors_ends,
        )
        if mode is Mode.TRAIN:
            self._successors = tables.put("successors", successors)
            child_targets = targets[children]
            if self._hands_over:
                first_children[0], children_ends[0] = len(children), len(children) + 1
                child_targets = np.append(child_targets, self._handed_on[-1].data_ptr())
            self._children = tables.put("children", child_targets)
        columns = np.stack([chunk_edges[:-1], chunk_edges[1:], sources, targets, first_children, children_ends])
        levels = [
            _Level(tables.put("spans", counted(*columns[:, depths == depth])), min(most_spans, MOST_PROGRAMS))
            for depth in range(depths.max(initial=0) + 1)
        ]
        return SpanGroup(False, tables.put("chunks", chunks), capacity, levels)

    def __call__(self, projected: Tensor, spec: Any, keeps_scan: bool) -> Tensor:
        if torch.is_grad_enabled():
            return _Recur.apply(projected, None, self, spec, keeps_scan)[0]  # type: ignore[no-any-return]
        return self.forward(projected, spec)

    def hand_over(self, projected: Tensor, state: Tensor | None, spec: Any, keeps_scan: bool) -> tuple[Tensor, Tensor]:
        return _Recur.apply(projected, state, self, spec, keeps_scan and torch.is_grad_enabled())  # type: ignore[no-any-return]

    def receive(self, given: Tensor | None) -> None:
        """Takes the caller's state before a scan, or the gradient of `last_state` before a backward scan."""
        if given is not None:
            self._handed_on[-1].copy_(given)

    def last_state(self) -> Tensor | None:
        """Returns the first span's last state after a scan, if the batch hands it over."""
        return self._handed_on[0].clone() if self._hands_over else None

    def state_gradient(self) -> Tensor:
        """Returns the gradient of the caller's state after a backward scan."""
        first, *others = (self._handed_on[index] for index in self._heirs)
        return sum(others, first) if others else first.clone()

    @abstractmethod
    def forward(self, projected: Tensor, spec: Spec) -> Tensor:
        """Returns the gated norm of the scan's outputs, and keeps nothing for a backward pass."""

    @abstractmethod
    def scan_for_backward(self, projected: Tensor, spec: Spec) -> tuple[Any, ...]:
        """Returns the scan's outputs, and then all else that `backward` needs, which includes every chunk's state."""

    @abstractmethod
    def gated_norm(self, x: Tensor, out: Tensor, projected: Tensor, spec: Spec) -> Tensor:
        """Writes the gated norm of the scan's outputs `x` to `out`, which may be `x`, and returns `out`."""

    @abstractmethod
    def backward(self, dy: Tensor, projected: Tensor, scanned: Sequence[Tensor], spec: Spec) -> Tensor:
        """Returns the gradient of `projected`. It overwrites `scanned`, which `scan_for_backward` returned."""

    def _convolve(self, inputs: Tensor, group: SpanGroup, spec: Spec, shape: Any) -> Tensor | None:
        """Returns the convolution's outputs, or None in decoding, where they go only to the sequences' states.

        `inputs` starts at the convolution's columns.
        """
        count = group.chunk_capacity
        mixed = None if group.is_decoding else inputs.new_empty(count * CHUNK_TOKENS, spec.conv_width)
        heads, blocks = _head_blocks(shape, _CONVOLVE_HEADS)
        convolution.convolve[(count * blocks,)](
            inputs,
            spec.conv_weight,
            spec.conv_bias,
            mixed,
            group.chunks,
            self._ring_offset(spec),
            shape,
            HEADS=heads,
            TOKENS=1 if group.is_decoding else _CONVOLVE_TOKENS,
            enable_fp_fusion=False,
        )
        return mixed

    def _convolve_backward(
        self, inputs: Tensor, d_mixed: Tensor | None, d_qk: Tensor | None, d_inputs: Tensor, spec: Spec, shape: Any
    ) -> None:
        heads, blocks = _head_blocks(shape, _CONVOLVE_BACKWARD_HEADS)
        convolution.convolve_backward[(self._chunk_capacity * blocks,)](
            inputs,
            spec.conv_weight,
            spec.conv_bias,
            d_mixed,
            d_qk,
            d_inputs,
            self._chunks,
            self._successors,
            shape,
            HEADS=heads,
            TOKENS=_CONVOLVE_TOKENS,
        )

    def _remember(self, inputs: Tensor, spec: Spec, shape: Any) -> None:
        """Copies each sequence's latest inputs to its ring buffer."""
        if self._is_cached:
            grid = cdiv(shape.ring_width, _RING_BLOCK), self._latest_programs
            convolution.remember[grid](inputs, self._latest, self._ring_offset(spec), shape, _RING_BLOCK)

    def _state_offset(self, spec: Spec) -> int:
        """Returns where this layer's state lies, in bytes from the start of a sequence's state."""
        return spec.index * spec.state_floats * 4 if self._is_cached else 0

    def _ring_offset(self, spec: Spec) -> int:
        return self._state_offset(spec) + spec.matrix_floats * 4 if self._is_cached else -1


class _Recur(Function):
    """Unless it keeps the scan's results, which are twice as large as its input, the backward pass scans again."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        state: Tensor | None,
        recurrence: ChunkedRecurrence[Spec],
        spec: Spec,
        keeps_scan: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.recurrence, ctx.spec = recurrence, spec
        recurrence.receive(state)
        if not keeps_scan:
            ctx.save_for_backward(projected, state)
            return recurrence.forward(projected, spec), recurrence.last_state()
        scanned = recurrence.scan_for_backward(projected, spec)
        ctx.save_for_backward(projected, state, *scanned)
        return recurrence.gated_norm(scanned[0], torch.empty_like(scanned[0]), projected, spec), recurrence.last_state()

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_last_state: Tensor | None) -> tuple[Tensor | None, ...]:
        recurrence = ctx.recurrence
        projected, state, *scanned = ctx.saved_tensors
        if not scanned:
            recurrence.receive(state)
            scanned = recurrence.scan_for_backward(projected, ctx.spec)
        recurrence.receive(d_last_state)
        d_projected = recurrence.backward(dy.contiguous(), projected, scanned, ctx.spec)
        return d_projected, None if state is None else recurrence.state_gradient(), None, None, None


def _decoding_group(spans: _Spans, graph_rows: int, tables: Tables) -> SpanGroup:
    """Returns the group for spans that decode. Each is one chunk, which no other continues."""
    count = len(spans.starts)
    capacity = graph_rows if tables.is_static else count
    if count > capacity:
        raise DoesNotFitGraphError
    first_new, indices, none = spans.firsts % CHUNK_TOKENS, np.arange(count), np.zeros(count, np.int64)
    rows, positions = spans.starts - first_new, spans.firsts - first_new
    chunks = counted(rows, first_new, first_new + spans.lengths, positions, spans.earlier, none, none)
    table = tables.put("decoding spans", counted(indices, indices + 1, spans.sources, spans.targets, none, none))
    return SpanGroup(True, tables.put("decoding chunks", chunks), capacity, [_Level(table, capacity)])


def _head_blocks(shape: Any, most_heads: int) -> tuple[int, int]:
    """Returns how many heads a program of the convolution takes, and how many programs a chunk has.

    A program's heads are either all normalized or none are.
    """
    total = shape.conv_width // shape.size
    heads = gcd(most_heads, total, 2 * shape.key_heads)
    return heads, total // heads


def grouped_by_parent(parents: Array) -> tuple[Array, Array, Array]:
    """Returns the indices sorted by parent, and the start and end of each index's children among them."""
    order = np.argsort(parents, kind="stable")
    edges = np.searchsorted(parents[order], np.arange(len(parents) + 1))
    return order, edges[:-1], edges[1:].copy()
