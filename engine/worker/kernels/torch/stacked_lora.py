"""LoRA for decoding in plain torch.

One adapter's matmul takes longer to call than to run, so adapters of the same shape are stacked into one batched
matmul.
"""

from collections import defaultdict
from collections.abc import Sequence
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


class _AdapterStack(NamedTuple):
    """Adapters of one shape, and their segments, which have similar lengths."""

    adapters: tuple[Weights, ...]
    # The shape is [adapters * rows of the longest segment]. A shorter segment repeats its own last row.
    rows: Tensor
    # This is true if `rows` are all rows of the batch in their own order, so that none need gathering.
    is_everything: bool
    stacks: dict[LoraFactor, list[Tensor]]

    def stack(self, factor: LoraFactor) -> list[Tensor]:
        """Returns the stacks: for B, [adapters, rank, width] for each slice; for A, [adapters, width, parts * rank]."""
        if factor not in self.stacks:
            by_slice = [
                torch.stack([matrix_of(each, each.values, factor, piece) for each in self.adapters])
                for piece in factor.slices
            ]
            self.stacks[factor] = by_slice if factor.is_b else [torch.cat(by_slice, 1).mT.contiguous()]
        return self.stacks[factor]

    def take(self, x: Tensor) -> Tensor:
        """Returns the adapters' rows of `x`, as [adapters, rows, ...]."""
        return torch.unflatten(x if self.is_everything else x.index_select(0, self.rows), 0, (len(self.adapters), -1))


class StackedLora(LoopedLora):
    """A `LoraBatch` for forward passes only: it can shrink by A and expand by B."""

    def __init__(self, segments: Sequence[Segment], device: Device, last: "StackedLora | None") -> None:
        """Groups the segments. Versions never change, so the stacks of the `last` decoding step are reused."""
        super().__init__(segments)
        alike: defaultdict[object, list[tuple[Weights, range]]] = defaultdict(list)
        for start, end, weights in segments:
            if weights:
                # Lengths are grouped by powers of two, so padding at most doubles the rows.
                kind = weights.spec.rank, weights.starts, (end - start - 1).bit_length()
                alike[kind].append((weights, range(start, end)))
        self._groups: list[_AdapterStack] = []
        known = {group.adapters: group.stacks for group in last._groups} if last else {}
        for members in alike.values():
            adapters, spans = zip(*members, strict=True)
            steps = np.arange(max(map(len, spans)))
            rows = np.concatenate([np.minimum(span.start + steps, span[-1]) for span in spans])
            is_everything = np.array_equal(rows, np.arange(segments[-1].end))
            self._groups.append(_AdapterStack(adapters, device.upload(rows), is_everything, known.get(adapters, {})))

    def shrink(self, x: Tensor, factor: LoraFactor) -> Tensor:
        groups = self._adapting(factor)
        # A tensor-parallel rank's A meets only some of the columns.
        if (piece := factor.slices[0]).width < factor.width:
            x = x.narrow(1, piece.column, piece.width)
        results = [
            torch.bmm(group.take(x), group.stack(factor)[0]).view(len(group.rows), factor.parts, -1) for group in groups
        ]
        if groups and groups[0].is_everything:
            return results[0]
        lora_hidden = x.new_zeros(len(x), factor.parts, self.width)
        for group, own in zip(groups, results, strict=True):
            lora_hidden[:, :, : own.shape[2]].index_copy_(0, group.rows, own)
        return lora_hidden

    def expand(self, y: Tensor, lora_hidden: Tensor, factor: LoraFactor, residual: Tensor | None = None) -> Tensor:
        for group in self._adapting(factor):
            rank = group.adapters[0].spec.rank
            own = group.take(y)
            hidden = group.take(lora_hidden)[..., :rank].unbind(2)
            for piece, stack in zip(factor.slices, group.stack(factor), strict=True):
                own.narrow(2, piece.column, piece.width).baddbmm_(hidden[piece.part], stack, alpha=LORA_ALPHA / rank)
            if not group.is_everything:
                y.index_copy_(0, group.rows, own.flatten(0, 1))
        return y if residual is None else y.add_(residual)

    def _adapting(self, factor: LoraFactor) -> list[_AdapterStack]:
        return [group for group in self._groups if group.adapters[0].starts[factor.section] is not None]
