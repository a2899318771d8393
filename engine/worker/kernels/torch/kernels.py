"""The implementation of `Kernels` in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.worker.batch.packed import LayerCache, Mode, PackedBatch, Segment
from engine.worker.device import Device
from engine.worker.kernels.base_weight import BaseWeight, DenseWeight, Fp8Weight, NarrowWeight, QuantizedWeight
from engine.worker.kernels.composed_weights import JoinedWeight
from engine.worker.kernels.expert_weights import ExpertWeights, QuantizedExperts
from engine.worker.kernels.interface import (
    MASKED_LOGIT,
    MIN_TEMPERATURE,
    VOCABULARY_BLOCK,
    Cutoffs,
    ExpertGroups,
    LogitProcessors,
    Mixers,
    Noise,
    PassContext,
    SamplingLimits,
    StreamMixer,
    Tables,
    Targets,
)
from engine.worker.kernels.lora import LoraBatch, activated
from engine.worker.kernels.quantized import Quantized
from engine.worker.kernels.specs import Activation, AttentionSpec, NgramNorms, Norm, Rotation, StreamMixerSpec
from engine.worker.kernels.torch.attention import attention_for, store_kv
from engine.worker.kernels.torch.cpu_weight import CpuWeight, suits_onednn
from engine.worker.kernels.torch.experts import LoopedGroups
from engine.worker.kernels.torch.look_back import LoopedLookBack
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.kernels.torch.norm import rms_norm
from engine.worker.kernels.torch.ordered_sum import sum_in_order
from engine.worker.kernels.torch.recurrence import LoopedRecurrence
from engine.worker.kernels.torch.stacked_lora import StackedLora
from engine.worker.kernels.torch.streams import add_to_streams, gate_ngrams
from engine.worker.kernels.torch.truncation import drop_cut, find_cutoffs
from engine.worker.noise import uniform


class TorchKernels:
    def __init__(self, device: Device, packs_weights: bool = False) -> None:
        self._device, self._packs_weights = device, packs_weights
        self._stacked: StackedLora | None = None

    def context(self, batch: PackedBatch, rows: int, mixers: Mixers, tables: Tables) -> PassContext:
        lora = self.lora(batch.segments)
        # A batch without adapters, such as the MTP head's, leaves the stacks for the next decode step.
        if batch.mode is Mode.DECODE and not batch.full_weights and any(each.weights for each in batch.segments):
            self._stacked = StackedLora(batch.segments, self._device, self._stacked)
            lora = self._stacked
        attention = attention_for(batch, self._device)
        look_back = LoopedLookBack(batch, mixers.rings, self._device).operations if mixers.rings else None
        uses_full_weights = batch.full_weights is not None
        return PassContext(self, lora, attention, LoopedRecurrence(batch), uses_full_weights, look_back=look_back)

    def lora(self, segments: Sequence[Segment]) -> LoraBatch:
        return LoopedLora(segments)

    def graphed_lora(self, segments: Sequence[Segment], rows: int, tables: Tables) -> LoraBatch:
        raise NotImplementedError("CUDA graphs need the Triton kernels")

    def fp8_weight(self, values: Tensor) -> BaseWeight:
        return Fp8Weight(values)

    def quantized_experts(self, values: Quantized, bias: Tensor | None) -> ExpertWeights:
        return QuantizedExperts(values, bias)

    def base_weight(self, *parts: Tensor | Quantized) -> BaseWeight:
        if len(parts) > 1:
            return JoinedWeight(list(map(self.base_weight, parts)), [part.shape[0] for part in parts])
        (values,) = parts
        if isinstance(values, Quantized):
            return QuantizedWeight(values)
        return CpuWeight(values, self._packs_weights) if suits_onednn(values) else DenseWeight(values)

    def narrow_weight(self, values: Tensor) -> BaseWeight:
        return NarrowWeight(values)

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return y.add_(bias)

    def rms_norm(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return rms_norm(x, norm), x

    def add_normed(self, residual: Tensor, y: Tensor, norm: Norm, scale: Tensor | None = None) -> Tensor:
        total = residual + rms_norm(y, norm)
        return total if scale is None else total * scale.view(())

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return activated(torch.cat([gate, up], 1), activation)

    def fused_stream_mixer(self, spec: StreamMixerSpec) -> StreamMixer | None:
        return None

    def add_to_streams(self, streams: Tensor, y: Tensor, gains: Tensor) -> Tensor:
        return add_to_streams(streams, y, gains)

    def gate_ngrams(self, streams: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
        return gate_ngrams(streams, keys, value, norms)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, cache: LayerCache, slots: Tensor) -> None:
        store_kv(qkv, spec, rotation, cache, slots)

    def sum_in_order(self, terms: Tensor) -> Tensor:
        return sum_in_order(terms)

    def top_k_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        greatest, chosen = logits.topk(count)
        return chosen, greatest.softmax(1)

    def group_by_expert(self, chosen: Tensor, experts: range, lora: LoraBatch) -> ExpertGroups:
        assert isinstance(lora, LoopedLora)
        return LoopedGroups(chosen, experts, lora)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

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

    def process_logits(self, logits: Tensor, processors: LogitProcessors) -> Tensor:
        mask_indices, starts, ends, _ = processors.rows.long().unbind(1)
        rows = (mask_indices >= 0).nonzero()[:, 0]
        scores = logits[rows].float()
        owners = torch.repeat_interleave((ends - starts)[rows])
        tokens, biases, repetition, subtracted = processors.adjustments[: len(owners)].unbind(1)
        biased = scores[owners, tokens.long()] + biases
        scores[owners, tokens.long()] = torch.where(biased > 0, biased / repetition, biased * repetition) - subtracted
        masks = processors.masks.view(torch.uint8)[mask_indices[rows]]
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        scores.masked_fill_((masks[..., None] >> bits & 1).flatten(1)[:, : logits.shape[1]] == 0, MASKED_LOGIT)
        return logits.index_copy(0, rows, (scores - scores.amax(1, keepdim=True)).to(logits.dtype))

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

    def choose(self, logits: Tensor, maxima: Tensor, temperatures: Tensor, cutoffs: Cutoffs, noise: Noise) -> Tensor:
        counters = torch.arange(VOCABULARY_BLOCK + maxima.shape[1], device=logits.device)
        gumbel = -(-uniform(noise.keys[:, None], noise.positions[:, None], counters).log()).log()
        within, by_block = (gumbel * temperatures[:, None]).tensor_split([VOCABULARY_BLOCK], 1)
        first = (maxima + by_block).argmax(1, keepdim=True) * VOCABULARY_BLOCK
        tokens = first + torch.arange(VOCABULARY_BLOCK, device=logits.device)
        real = tokens.clamp(max=logits.shape[1] - 1)
        scores = torch.where(tokens == real, drop_cut(logits.gather(1, real), tokens, cutoffs) + within, -math.inf)
        return real.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _largest_probability(logits: Tensor) -> Tensor:
    """Returns `exp(max - logsumexp)`. On a CPU, the fused softmax takes a third of the time of `logsumexp`."""
    return logits.softmax(-1).amax(-1)
