"""The implementation of `Kernels` in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.worker.batch.packed import Mode, PackedBatch, Segment
from engine.worker.device import Device
from engine.worker.kernels.base_weight import BaseWeight, DenseWeight, Fp8Weight, NarrowWeight
from engine.worker.kernels.interface import (
    MIN_TEMPERATURE,
    VOCABULARY_BLOCK,
    Cutoffs,
    ExpertGroups,
    Mixers,
    PassContext,
    SamplingLimits,
    Tables,
    Targets,
)
from engine.worker.kernels.lora import LoraBatch
from engine.worker.kernels.specs import Norm
from engine.worker.kernels.torch.attention import attention_for
from engine.worker.kernels.torch.cpu_weight import CpuWeight, suits_onednn
from engine.worker.kernels.torch.experts import LoopedGroups
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.kernels.torch.norm import rms_norm
from engine.worker.kernels.torch.recurrence import LoopedRecurrence
from engine.worker.kernels.torch.stacked_lora import StackedLora
from engine.worker.kernels.torch.truncation import drop_cut, find_cutoffs


class TorchKernels:
    def __init__(self, device: Device, packs_weights: bool = False) -> None:
        self._device, self._packs_weights = device, packs_weights
        self._stacked: StackedLora | None = None

    def context(self, batch: PackedBatch, rows: int, mixers: Mixers, tables: Tables) -> PassContext:
        lora = self.lora(batch.segments)
        if batch.mode is Mode.DECODE and not batch.full_weights:
            self._stacked = StackedLora(batch.segments, self._device, self._stacked)
            lora = self._stacked
        attention = attention_for(batch, self._device)
        return PassContext(self, lora, attention, LoopedRecurrence(batch), batch.full_weights is not None)

    def lora(self, segments: Sequence[Segment]) -> LoraBatch:
        return LoopedLora(segments)

    def base_weight(self, values: Tensor, fp8: bool) -> BaseWeight:
        if fp8:
            return Fp8Weight(values)
        return CpuWeight(values, self._packs_weights) if suits_onednn(values) else DenseWeight(values)

    def narrow_weight(self, values: Tensor) -> BaseWeight:
        return NarrowWeight(values)

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return y.add_(bias)

    def rms_norm(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return rms_norm(x, norm), x

    def top_k_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        greatest, chosen = logits.topk(count)
        return chosen, greatest.softmax(1)

    def group_by_expert(self, chosen: Tensor, experts: range, lora: LoraBatch) -> ExpertGroups:
        assert isinstance(lora, LoopedLora)
        return LoopedGroups(chosen, experts, lora)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.amax(1) - _largest_probability(logits.float()).log()

    def logit_gradient(
        self, logits: Tensor, logsumexp: Tensor, targets: Targets, d_logprobs: Tensor, softcap: float
    ) -> None:
        through_cap = 1 - (logits / softcap).square() if softcap else None
        totals = torch.zeros_like(logsumexp).index_add_(0, targets.rows, d_logprobs)
        # This is computed in float32, because the two terms nearly cancel for a likely target.
        gradient = logits.float().sub_(logsumexp[:, None]).exp_().mul_(-totals[:, None])
        gradient.index_put_((targets.rows, targets.tokens), d_logprobs, accumulate=True)
        logits.copy_(gradient if through_cap is None else gradient.mul_(through_cap))

    def cutoffs(self, logits: Tensor, truncation: SamplingLimits) -> Cutoffs:
        return find_cutoffs(logits.float(), truncation)

    def soft_maxima(self, logits: Tensor, temperatures: Tensor, cutoffs: Cutoffs) -> Tensor:
        padded = torch.nn.functional.pad(logits.float(), (0, -logits.shape[1] % VOCABULARY_BLOCK), value=-math.inf)
        if not logits.is_cpu or cutoffs.least.isfinite().any():
            padded = drop_cut(padded, torch.arange(padded.shape[1], device=logits.device), cutoffs)
        blocks = padded.view(len(logits), -1, VOCABULARY_BLOCK)
        maxima = blocks.amax(-1)
        largest = _largest_probability(blocks.div_(temperatures.clamp(min=MIN_TEMPERATURE)[:, None, None]))
        # A block that keeps no token gives a NaN here.
        return maxima - temperatures[:, None] * largest.nan_to_num(1).log()

    def choose(self, logits: Tensor, maxima: Tensor, cutoffs: Cutoffs, noise: Tensor) -> Tensor:
        within = noise[:, :VOCABULARY_BLOCK]
        by_block = noise[:, VOCABULARY_BLOCK:]
        first = (maxima + by_block).argmax(1, keepdim=True) * VOCABULARY_BLOCK
        tokens = first + torch.arange(VOCABULARY_BLOCK, device=logits.device)
        real = tokens.clamp(max=logits.shape[1] - 1)
        scores = torch.where(tokens == real, drop_cut(logits.gather(1, real), tokens, cutoffs) + within, -math.inf)
        return real.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _largest_probability(logits: Tensor) -> Tensor:
    """Returns `exp(max - logsumexp)`. On a CPU, the fused softmax takes a third of the time of `logsumexp`."""
    return logits.softmax(-1).amax(-1)
