"""From hidden states to logits and back, a chunk of rows at a time. The backward pass is written out by hand."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.worker.batch.packed import Segment, adapts
from engine.worker.kernels.interface import Kernels, Targets
from engine.worker.kernels.lora import LoraBatch
from engine.worker.layers.builder import factors
from engine.worker.layout import Section, Target


class Logits(NamedTuple):
    values: Tensor  # [rows, vocabulary]
    logsumexp: Tensor  # float32 [rows]
    lora_hidden: Tensor | None

    def logprobs(self, tokens: Tensor) -> Tensor:
        """`tokens` is [rows, any number]."""
        return self.values.gather(1, tokens).float() - self.logsumexp[:, None]

    def target_logprobs(self, targets: Targets) -> Tensor:
        return self.values[targets.rows, targets.tokens].float() - self.logsumexp[targets.rows]


class Head:
    def __init__(self, linear: nn.Linear, target: Target, softcap: float, kernels: Kernels) -> None:
        self._linear, self._softcap, self._kernels = linear, softcap, kernels
        self._weight, (self._a, self._b) = kernels.base_weight(linear.weight, fp8=False), factors([target])
        self.vocabulary = linear.out_features
        self.chunk_rows = max(16, (1 << 29 if linear.weight.is_cuda else 1 << 25) // self.vocabulary // 128 * 128)

    def chunks(self, segments: Sequence[Segment]) -> Iterator[tuple[int, int]]:
        """Ranges of rows. A segment is cut by its own length alone, since that decides its gradient's bits."""
        start = segments[0].start
        for segment in segments:
            for first in range(segment.start, segment.end, self.chunk_rows):
                if min(first + self.chunk_rows, segment.end) - start > self.chunk_rows:
                    yield start, first
                    start = first
        yield start, segments[-1].end

    def adapters(self, segments: Sequence[Segment]) -> LoraBatch | None:
        return self._kernels.lora(segments) if adapts(segments, Section.UNEMBED) else None

    @torch.no_grad()
    def logits(self, hidden: Tensor, lora: LoraBatch | None) -> Logits:
        values, lora_hidden = self._weight.product(hidden), None
        if lora:
            lora.expand(values, lora_hidden := lora.shrink(hidden, self._a), self._b)
        if self._linear.bias is not None:
            values += self._linear.bias
        if self._softcap:
            values.div_(self._softcap).tanh_().mul_(self._softcap)
        return Logits(values, self._kernels.logsumexp(values), lora_hidden)

    @torch.no_grad()
    def backward(
        self, hidden: Tensor, lora: LoraBatch | None, logits: Logits, targets: Targets, d_logprobs: Tensor
    ) -> Tensor:
        """Uses up the logits, and returns the gradient of `hidden`."""
        d_values, weight, bias = logits.values, self._linear.weight, self._linear.bias
        self._kernels.logit_gradient(d_values, logits.logsumexp, targets, d_logprobs, self._softcap)
        if weight.requires_grad:
            weight.backward(d_values.T @ hidden)
        if bias is not None and bias.requires_grad:
            bias.backward(d_values.sum(0))
        d_hidden = self._weight.transposed_product(d_values)
        if lora is None or logits.lora_hidden is None:
            return d_hidden
        d_lora_hidden = lora.shrink(d_values, self._b)
        lora.accumulate(logits.lora_hidden, d_values, self._b)
        lora.accumulate(d_lora_hidden, hidden, self._a)
        return lora.expand(d_hidden, d_lora_hidden, self._a)
