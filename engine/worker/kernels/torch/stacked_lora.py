"""LoRA for decoding in plain torch.

One adapter's matmul takes longer to call than to run, so adapters of the same shape are stacked into one batched
matmul.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.weights import LORA_ALPHA
from engine.worker.batch.packed import Segment
from engine.worker.device import Device
from engine.worker.kernels.lora import LoraFactor
from engine.worker.kernels.torch.lora import LoopedLora, matrix_of
from engine.worker.layout import Weights

# One more stack costs about as much time as computing this many rows of padding.
_CHEAP_PADDING_ROWS = 32

_AdapterRows = tuple[Weights, range]


class _AdapterStack(NamedTuple):
    """Adapters of one shape. From `start` on, the padded batch has `length` rows for each of them in turn."""

    adapters: tuple[Weights, ...]
    start: int
    length: int
    stacks: dict[LoraFactor, list[Tensor]]

    def stack(self, factor: LoraFactor) -> list[Tensor]:
        """Returns the stacks: for B, [adapters, rank, width] for each slice; for A, [adapters, width, parts * rank]."""
        if factor not in self.stacks:
            by_slice = [
                torch.stack([matrix_of(each, each.values, factor, piece) for each in self.adapters])
                for piece in factor.slices
            ]
            # A stays a transposed view, because BLAS is up to twice as slow with rows as short as the rank.
            self.stacks[factor] = by_slice if factor.is_b else [torch.cat(by_slice, 1).mT]
        return self.stacks[factor]

    def view(self, padded: Tensor, column: int, width: int) -> Tensor:
        """Returns some columns of the adapters' rows, as [adapters, length, width], in a single call to torch."""
        row_stride, column_stride = padded.stride()
        offset = int(padded.storage_offset()) + self.start * row_stride + column * column_stride
        shape = len(self.adapters), self.length, width
        return padded.as_strided(shape, (self.length * row_stride, row_stride, column_stride), offset)


class StackedLora(LoopedLora):
    """A `LoraBatch` for forward passes only: it can shrink by A and expand by B.

    It computes on a padded batch, in which each stack's segments are adjacent and equally long. A shorter segment
    repeats its own last row.
    """

    def __init__(self, segments: Sequence[Segment], device: Device, last: "StackedLora | None") -> None:
        """Groups the segments. Versions never change, so the stacks of the `last` decoding step are reused."""
        super().__init__(segments)
        known = {group.adapters: group.stacks for group in last._groups} if last else {}
        rows = [row for start, end, weights in segments if not weights for row in range(start, end)]
        self._groups: list[_AdapterStack] = []
        for members in _grouped(segments):
            adapters, spans = zip(*members, strict=True)
            length = max(map(len, spans))
            self._groups.append(_AdapterStack(adapters, len(rows), length, known.get(adapters, {})))
            rows += [min(span.start + step, span[-1]) for span in spans for step in range(length)]
        # These are the indices that pad the batch and that undo it. Both are None if padding would change nothing.
        self._padding: Tensor | None = None
        self._unpadding: Tensor | None = None
        if rows != list(range(segments[-1].end)):
            self._padding = device.upload(np.array(rows))
            self._unpadding = device.upload(np.unique(rows, return_index=True)[1])

    def shrink(self, x: Tensor, factor: LoraFactor) -> Tensor:
        x = _select(x, self._padding)
        # A tensor-parallel rank's A meets only some of the columns.
        piece = factor.slices[0]
        groups = self._adapting(factor)
        results = [torch.bmm(group.view(x, piece.column, piece.width), group.stack(factor)[0]) for group in groups]
        rows, parts = x.shape[0], factor.parts
        if groups and len(groups[0].adapters) * groups[0].length == rows:
            return _select(results[0].view(rows, parts, -1), self._unpadding)
        lora_hidden = x.new_zeros(rows, parts, self.width)
        for group, result in zip(groups, results, strict=True):
            own = result.view(-1, parts, group.adapters[0].spec.rank)
            lora_hidden[group.start : group.start + own.shape[0], :, : own.shape[2]] = own
        return _select(lora_hidden, self._unpadding)

    def expand(self, y: Tensor, lora_hidden: Tensor, factor: LoraFactor, residual: Tensor | None = None) -> Tensor:
        padded, hidden = _select(y, self._padding), _select(lora_hidden.flatten(1), self._padding)
        for group in self._adapting(factor):
            rank = group.adapters[0].spec.rank
            for piece, stack in zip(factor.slices, group.stack(factor), strict=True):
                own = group.view(hidden, piece.part * lora_hidden.shape[2], rank)
                group.view(padded, piece.column, piece.width).baddbmm_(own, stack, alpha=LORA_ALPHA / rank)
        if self._unpadding is not None:
            torch.index_select(padded, 0, self._unpadding, out=y)
        return y if residual is None else y.add_(residual)

    def _adapting(self, factor: LoraFactor) -> list[_AdapterStack]:
        return [group for group in self._groups if group.adapters[0].starts[factor.section] is not None]


def _grouped(segments: Sequence[Segment]) -> Iterator[list[_AdapterRows]]:
    """Yields the adapters and rows of each stack."""
    by_shape: defaultdict[object, list[_AdapterRows]] = defaultdict(list)
    for start, end, weights in segments:
        if weights:
            by_shape[weights.spec.rank, weights.starts].append((weights, range(start, end)))
    for members in by_shape.values():
        lengths = [len(rows) for _, rows in members]
        if len(lengths) * max(lengths) - sum(lengths) <= _CHEAP_PADDING_ROWS:
            yield members
            continue
        # Lengths are grouped by powers of two, so padding at most doubles the rows.
        by_length: defaultdict[int, list[_AdapterRows]] = defaultdict(list)
        for member, length in zip(members, lengths, strict=True):
            by_length[(length - 1).bit_length()].append(member)
        yield from by_length.values()


def _select(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
