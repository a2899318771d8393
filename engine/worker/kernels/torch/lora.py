"""LoRA in plain torch, with one matmul for each segment and slice."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from engine.records.weights import LORA_ALPHA
from engine.worker.batch.packed import Segment
from engine.worker.kernels.lora import ColumnSlice, LoraBatch, LoraFactor
from engine.worker.layout import Weights


class LoopedLora(LoraBatch):
    def __init__(self, segments: Sequence[Segment], experts: Sequence[int] = (), width: int = 0) -> None:
        """Takes an expert for each segment, and the width of `lora_hidden` if it is not the largest rank here."""
        super().__init__(segments)
        self._experts = experts or [0] * len(segments)
        self.width = width or max((weights.spec.rank for _, _, weights in segments if weights), default=0)

    def shrink(self, x: Tensor, factor: LoraFactor) -> Tensor:
        lora_hidden = x.new_zeros(len(x), factor.parts, self.width)
        for rows, part, columns, matrix, scale in self._blocks(factor):
            lora_hidden[rows, part, : len(matrix)].addmm_(x[rows, columns], matrix.T, alpha=scale)
        return lora_hidden

    def expand(self, y: Tensor, lora_hidden: Tensor, factor: LoraFactor, residual: Tensor | None = None) -> Tensor:
        for rows, part, columns, matrix, scale in self._blocks(factor):
            y[rows, columns].addmm_(lora_hidden[rows, part, : len(matrix)], matrix, alpha=scale)
        return y if residual is None else y.add_(residual)

    def accumulate(self, lora_hidden: Tensor, x: Tensor, factor: LoraFactor) -> None:
        for rows, part, columns, gradient, scale in self._blocks(factor, of_gradient=True):
            gradient.addmm_(lora_hidden[rows, part, : len(gradient)].T.float(), x[rows, columns].float(), alpha=scale)

    def _blocks(
        self, factor: LoraFactor, of_gradient: bool = False
    ) -> Iterator[tuple[slice, int, slice, Tensor, float]]:
        """Yields the rows, part, columns, matrix and scale of each matmul."""
        for (start, end, weights), expert in zip(self.segments, self._experts, strict=True):
            if weights is None or weights.starts[factor.section] is None:
                continue
            flat = weights.gradient if of_gradient else weights.values
            if flat is None:
                continue
            scale = LORA_ALPHA / weights.spec.rank if factor.is_b else 1
            for piece in factor.slices:
                columns = slice(piece.column, piece.column + piece.width)
                yield slice(start, end), piece.part, columns, matrix_of(weights, flat, factor, piece, expert), scale


def matrix_of(weights: Weights, flat: Tensor, factor: LoraFactor, piece: ColumnSlice, expert: int = 0) -> Tensor:
    """Returns a slice's view of the adapter's values or gradient, as [rank, the slice's width]."""
    rank = weights.spec.rank
    start = int(flat.storage_offset()) + (weights.starts[factor.section] or 0)
    start += (piece.offset + expert * piece.expert_stride) * rank + piece.skip
    return flat.as_strided((rank, piece.width), (piece.stride, 1), start)
