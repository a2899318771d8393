"""The output layer, which computes logits for a chunk of rows at a time. Its backward pass is written by hand."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.worker.batch.packed import Segment, adapts
from engine.worker.kernels.interface import Targets
from engine.worker.kernels.lora import LoraBatch
from engine.worker.layers.builder import Builder
from engine.worker.layers.sharded_layout import FactorShare
from engine.worker.layers.sharding import Repeated, scaled, take
from engine.worker.layout import Section, Target


class Logits(NamedTuple):
    """The logits of some rows, with what is needed to turn them into logprobs and to differentiate them."""

    values: Tensor  # [rows, vocabulary]
    logsumexp: Tensor  # float32 [rows]
    lora_hidden: Tensor | None

    def logprobs(self, tokens: Tensor) -> Tensor:
        """Returns the logprobs of `tokens`, which is [rows, any number]."""
        return self.values.gather(1, tokens).float() - self.logsumexp[:, None]

    def target_logprobs(self, targets: Targets) -> Tensor:
        return self.values[targets.rows, targets.tokens].float() - self.logsumexp[targets.rows]

    def first_rows(self, count: int) -> "Logits":
        lora_hidden = None if self.lora_hidden is None else self.lora_hidden[:count]
        return Logits(self.values[:count], self.logsumexp[:count], lora_hidden)


class Head:
    """The base model's output layer, with each tenant's adapter on it.

    Tensor-parallel ranks each compute a piece of the vocabulary, and all of them get the whole logits.
    """

    def __init__(self, linear: nn.Linear, target: Target, softcap: float, is_tied: bool, builder: Builder) -> None:
        self._linear, self._softcap, self._kernels, self._shard = linear, softcap, builder.kernels, builder.shard
        self.vocabulary = linear.out_features
        self._pieces = vocabulary_pieces(self.vocabulary, builder.shard.ranks)
        piece, self._copies = builder.shard.of_or_copy(self._pieces, "pieces of the vocabulary")
        self._own = scaled(piece, self.vocabulary // self._pieces)
        chunk_logits = 1 << 29 if linear.weight.is_cuda else 1 << 25
        if self._pieces > 1:
            # All ranks' pieces are in memory while they are joined.
            chunk_logits //= 1 + self._copies
        self.chunk_rows = max(16, chunk_logits // self.vocabulary // 128 * 128)
        self._weight = builder.head_weight(linear, self._own, is_tied)
        share = FactorShare((self._own,), repeated=Repeated(range(len(self._own)), self._copies))
        self._a, self._b = builder.input_factors([target], [share])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of this rank's piece of the weight."""
        return len(self._own), self._linear.in_features

    def in_fp8(self) -> "Head":
        """Returns the same layer on a copy of its weight in FP8, which is quicker and less exact."""
        head = copy(self)
        head._weight = self._kernels.fp8_weight(self._weight.dequantized())
        return head

    def chunks(self, segments: Sequence[Segment]) -> Iterator[tuple[int, int]]:
        """Yields the start and end of each chunk of rows whose logits are computed together.

        Where a segment is cut depends on its own length alone, because the cuts decide the bits of its gradient.
        """
        start = segments[0].start
        for segment in segments:
            for first in range(segment.start, segment.end, self.chunk_rows):
                if min(first + self.chunk_rows, segment.end) - start > self.chunk_rows:
                    yield start, first
                    start = first
        yield start, segments[-1].end

    def adapters(self, segments: Sequence[Segment]) -> LoraBatch | None:
        """Returns the segments' adapters, or None if none of them changes the output layer."""
        return self._kernels.lora(segments) if adapts(segments, Section.UNEMBED) else None

    @torch.no_grad()
    def logits(self, hidden: Tensor, lora: LoraBatch | None) -> Logits:
        values, lora_hidden = self.raw_logits(hidden, lora)
        return Logits(values, self._kernels.logsumexp(values), lora_hidden)

    @torch.no_grad()
    def raw_logits(self, hidden: Tensor, lora: LoraBatch | None) -> tuple[Tensor, Tensor | None]:
        """Returns the values and the `lora_hidden` of `logits`, without the sums that only logprobs need."""
        values = self._weight.matmul(hidden)
        lora_hidden = None
        if lora:
            lora_hidden = self._shard.exchange(lora.shrink(hidden, self._a))
            lora.expand(values, lora_hidden, self._b)
        if self._pieces > 1:
            values = self._shard.stack(values)[:: self._copies].transpose(0, 1).flatten(1)
        if self._linear.bias is not None:
            values += self._linear.bias
        if self._softcap:
            self._kernels.soft_cap(values, self._softcap)
        return values, lora_hidden

    @torch.no_grad()
    def backward(
        self, hidden: Tensor, lora: LoraBatch | None, logits: Logits, targets: Targets, d_logprobs: Tensor
    ) -> Tensor:
        """Adds to the adapters' gradients, and returns the gradient of `hidden`. It overwrites the logits."""
        d_values = logits.values
        weight, bias = self._linear.weight, self._linear.bias
        self._kernels.logit_gradient(d_values, logits.logsumexp, targets, d_logprobs, self._softcap)
        if weight.requires_grad:
            weight.backward(d_values.T @ hidden)
        if bias is not None and bias.requires_grad:
            bias.backward(d_values.sum(0))
        d_values = take(d_values, [self._own], 1)
        if self._shard.rank % self._copies:
            # Of the ranks that have the same piece, only the first counts its gradient.
            d_values.zero_()
        d_hidden = self._weight.transposed_matmul(d_values)
        if lora is None or logits.lora_hidden is None:
            return self._shard.leave(d_hidden)
        d_lora_hidden = self._shard.exchange(lora.shrink(d_values, self._b))
        # The logits may have been computed together with further rows, whose adapters have a larger rank.
        lora.accumulate(logits.lora_hidden[:, :, : d_lora_hidden.shape[2]].contiguous(), d_values, self._b)
        lora.accumulate(d_lora_hidden, hidden, self._a)
        return self._shard.leave(lora.expand(d_hidden, d_lora_hidden, self._a))


def vocabulary_pieces(vocabulary: int, ranks: int) -> int:
    """Returns into how many equal pieces the output layer is cut. If they are fewer than the ranks, they repeat."""
    return math.gcd(vocabulary, ranks)
