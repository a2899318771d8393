"""The implementation of `Kernels` in Triton."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import structlog
import torch
from torch import Tensor

from engine.worker.batch.packed import LayerCache, Mode, PackedBatch, Segment
from engine.worker.device import Device
from engine.worker.kernels.base_weight import BaseWeight, Fp8Weight
from engine.worker.kernels.composed_weights import JoinedWeight, ReorderedWeight
from engine.worker.kernels.expert_weights import ExpertWeights
from engine.worker.kernels.interface import (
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
from engine.worker.kernels.look_back import LookBack
from engine.worker.kernels.lora import LoraBatch
from engine.worker.kernels.quantized import Quantized
from engine.worker.kernels.specs import (
    Activation,
    AttentionSpec,
    DeltaRuleSpec,
    IndexerSpec,
    MambaSpec,
    NgramNorms,
    Norm,
    Rotation,
    StreamMixerSpec,
)
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.triton import logits as logit_kernels
from engine.worker.kernels.triton.attention import TiledAttention, rotate_and_store
from engine.worker.kernels.triton.cublas_check import CheckedWeight, agrees_with_triton
from engine.worker.kernels.triton.delta_rule import ChunkedDeltaRule
from engine.worker.kernels.triton.experts import SortedGroups
from engine.worker.kernels.triton.gated import Gate
from engine.worker.kernels.triton.indexer import TiledIndexer
from engine.worker.kernels.triton.look_back import TiledLookBack
from engine.worker.kernels.triton.lora import FEW_ROWS, MANY_ROWS, TiledLora
from engine.worker.kernels.triton.mamba import ChunkedMamba
from engine.worker.kernels.triton.matmul import ScaledWeight, UnsplitWeight
from engine.worker.kernels.triton.ordered_sum import sum_in_order
from engine.worker.kernels.triton.quantized_weights import Scratch, TiledExperts, TiledWeight
from engine.worker.kernels.triton.routing import TopKSoftmax, top_k_softmax
from engine.worker.kernels.triton.rows import AddNormed, RmsNorm, add_bias, add_normed, rms_norm
from engine.worker.kernels.triton.sizes import cdiv, next_power_of_2
from engine.worker.kernels.triton.streams import AddToStreams, FusedStreamMixer, GateNgrams

log = structlog.get_logger()

_ROW_BLOCK = 4096
_MOST_UNSPLIT_ROWS = 128
_MOST_TAIL_OUTPUTS = 256


class TritonKernels:
    def __init__(self, device: Device, max_rank: int, exact: bool) -> None:
        self._device, self._max_rank = device, max_rank
        # `shrink_overlapped` needs a counter for each tile and part. They are allocated here, because memory that is
        # allocated during a graph's capture lies where other graphs keep their temporaries.
        self._arrivals = torch.zeros(1 << 14, dtype=torch.int32, device=device.where)
        # Under Triton's interpreter the larger matmuls would be a CPU's, whose sums depend on the batch.
        self._most_unsplit_rows = _MOST_UNSPLIT_ROWS if device.is_gpu else math.inf
        self._checks_cublas = device.is_gpu and exact
        # The key is a weight's shape, and its format.
        self.cublas_agrees: dict[tuple[torch.Size, Hashable], bool] = {}
        self._scratch = Scratch(device.dtype, device.where)
        if self._checks_cublas:
            torch.backends.cuda.preferred_blas_library("cublaslt")
            # The second value forbids split sums.
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False, False

    def context(self, batch: PackedBatch, rows: int, mixers: Mixers, tables: Tables) -> PassContext:
        tile_rows = FEW_ROWS if batch.mode is Mode.DECODE else MANY_ROWS
        lora = TiledLora.over(batch.segments, rows, tile_rows, tables, self._max_rank, self._arrivals)
        by_window = {spec.window: TiledAttention(batch, rows, spec, tables) for spec in mixers.attention}
        recurrence: ChunkedMamba | ChunkedDeltaRule | None = None
        if isinstance(mixers.recurrent, MambaSpec):
            recurrence = ChunkedMamba(batch, rows, mixers.recurrent, tables)
        elif isinstance(mixers.recurrent, DeltaRuleSpec):
            recurrence = ChunkedDeltaRule(batch, rows, mixers.recurrent, tables)

        def attention(
            qkv: Tensor, spec: AttentionSpec, rotation: Rotation, keeps_little: bool, selection: Tensor | None = None
        ) -> Tensor:
            return by_window[spec.window](qkv, spec, rotation, keeps_little, selection)

        look_back = None
        if mixers.rings:
            tiled = TiledLookBack(batch, mixers.rings, tables)
            indexers = {
                spec.indexer.budget_blocks: TiledIndexer(
                    batch, rows, spec.indexer, by_window[spec.window].tables, tiled, tables
                )
                for spec in mixers.attention
                if spec.indexer
            }

            def select_blocks(projected: Tensor, spec: IndexerSpec, rotation: Rotation) -> Tensor:
                return indexers[spec.budget_blocks](projected, spec, rotation)

            look_back = LookBack(tiled.embed_ngrams, tiled.convolve, select_blocks)

        # A decoding step launches wide tiles only for prompts that its sequences share.
        has_wide_tiles = any(each.tables.wide for each in by_window.values())
        variant = has_wide_tiles, bool(recurrence and recurrence.is_mixed)
        return PassContext(
            kernels=self,
            lora=lora,
            attention=attention,
            recurrence=recurrence,
            uses_full_weights=batch.full_weights is not None,
            variant=variant,
            look_back=look_back,
            takes_queries_alone=batch.cache is not None,
        )

    def lora(self, segments: Sequence[Segment]) -> LoraBatch:
        rows = segments[-1].end
        tile_rows = FEW_ROWS if rows <= FEW_ROWS * len(segments) else MANY_ROWS
        return TiledLora.over(segments, rows, tile_rows, FreshTables(self._device), self._max_rank, self._arrivals)

    def graphed_lora(self, segments: Sequence[Segment], rows: int, tables: Tables) -> LoraBatch:
        return TiledLora.over(segments, rows, FEW_ROWS, tables, self._max_rank, self._arrivals)

    def base_weight(self, *parts: Tensor | Quantized) -> BaseWeight:
        match parts:
            case [Tensor() as values]:
                return self._checked(UnsplitWeight(values, self._most_unsplit_rows), values.shape, "plain")
            case [Quantized(order=Tensor() as order) as quantized]:
                return ReorderedWeight(self._tiled(replace(quantized, order=None), None), order)
            case [Quantized() as quantized]:
                return self._tiled(quantized, None)
            case [Quantized(order=None) as quantized, Tensor() as tail] if len(tail) <= _MOST_TAIL_OUTPUTS:
                return self._tiled(quantized, tail)
        return JoinedWeight(list(map(self.base_weight, parts)), [part.shape[0] for part in parts])

    def fp8_weight(self, values: Tensor) -> BaseWeight:
        if not values.is_cuda or any(size % 16 for size in values.shape):
            return Fp8Weight(values)
        return self._checked(ScaledWeight(values, self._most_unsplit_rows), values.shape, "fp8")

    def quantized_experts(self, values: Quantized, bias: Tensor | None) -> ExpertWeights:
        return TiledExperts(values, bias, self._scratch)

    def _tiled(self, values: Quantized, tail: Tensor | None) -> BaseWeight:
        weight = TiledWeight(values, tail, self._most_unsplit_rows, self._scratch)
        return self._checked(weight, weight.shape, weight.tiled.format)

    def _checked(self, weight: CheckedWeight, shape: torch.Size, kind: Hashable) -> BaseWeight:
        """Returns the weight, which is kept from using cuBLAS if that would change its bits."""
        if self._checks_cublas and (shape, kind) not in self.cublas_agrees:
            self.cublas_agrees[shape, kind] = agrees_with_triton(weight, shape, self._device)
            if not self.cublas_agrees[shape, kind]:
                log.warning("cuBLAS rounds this matmul differently, so Triton computes it", shape=list(shape))
        if not self.cublas_agrees.get((shape, kind), True):
            weight.most_rows = math.inf
        return weight

    def narrow_weight(self, values: Tensor) -> BaseWeight:
        return UnsplitWeight(values, math.inf, torch.float32)

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return add_bias(y, bias)

    def rms_norm(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return RmsNorm.apply(x, norm) if torch.is_grad_enabled() else (rms_norm(x, norm), x)

    def add_normed(self, residual: Tensor, y: Tensor, norm: Norm, scale: Tensor | None = None) -> Tensor:
        return (AddNormed.apply if torch.is_grad_enabled() else add_normed)(residual, y, norm, scale)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return Gate.apply(gate, up, activation)  # type: ignore[no-any-return]

    def fused_stream_mixer(self, spec: StreamMixerSpec) -> StreamMixer | None:
        return FusedStreamMixer(spec, self.base_weight)

    def add_to_streams(self, streams: Tensor, y: Tensor, gains: Tensor) -> Tensor:
        return AddToStreams.apply(streams, y, gains)  # type: ignore[no-any-return]

    def gate_ngrams(self, streams: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
        return GateNgrams.apply(streams, keys, value, norms)  # type: ignore[no-any-return]

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, cache: LayerCache, slots: Tensor) -> None:
        rotate_and_store(qkv, spec, rotation, cache.keys, cache.values, slots)

    def sum_in_order(self, terms: Tensor) -> Tensor:
        return sum_in_order(terms)

    def top_k_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return TopKSoftmax.apply(logits, count) if torch.is_grad_enabled() else top_k_softmax(logits, count)

    def group_by_expert(self, chosen: Tensor, experts: range, lora: LoraBatch) -> ExpertGroups:
        assert isinstance(lora, TiledLora)
        return SortedGroups(chosen, experts, lora)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, vocabulary = logits.shape
        logit_kernels.soft_cap[rows, cdiv(vocabulary, _ROW_BLOCK)](logits, cap, vocabulary, _ROW_BLOCK)

    def logsumexp(self, logits: Tensor) -> Tensor:
        # A row is summed in blocks however many rows there are, so that even one row keeps many programs busy.
        rows, vocabulary = logits.shape
        block = min(2 * _ROW_BLOCK, next_power_of_2(vocabulary))
        blocks = cdiv(vocabulary, block)
        sums = logits.new_empty(rows, 2, blocks, dtype=torch.float32)
        out = logits.new_empty(rows, dtype=torch.float32)
        logit_kernels.block_sums[rows, blocks](logits, sums, vocabulary, block, num_warps=8)
        logit_kernels.logsumexp[(rows,)](sums, out, blocks, num_warps=1)
        return out

    def logit_gradient(
        self, logits: Tensor, logsumexp: Tensor, targets: Targets, d_logprobs: Tensor, softcap: float
    ) -> None:
        rows, vocabulary = logits.shape
        logit_kernels.gradient[rows, cdiv(vocabulary, _ROW_BLOCK)](
            logits,
            logsumexp,
            targets.row_starts,
            targets.tokens,
            d_logprobs,
            softcap,
            vocabulary,
            _ROW_BLOCK,
        )

    def process_logits(self, logits: Tensor, processors: LogitProcessors) -> Tensor:
        out = torch.empty_like(logits)
        logit_kernels.process[(len(logits),)](
            logits,
            processors.rows,
            processors.adjustments,
            processors.masks,
            out,
            MASK_WORDS=processors.masks.shape[1],
            ADJUSTMENTS=_ROW_BLOCK // 4,
            VOCABULARY=logits.shape[1],
            BLOCK=min(2 * _ROW_BLOCK, next_power_of_2(logits.shape[1])),
            num_warps=32,
            enable_fp_fusion=False,
        )
        return out

    def cutoffs(self, logits: Tensor, truncation: SamplingLimits) -> Cutoffs:
        out = Cutoffs(*(logits.new_empty(len(logits), dtype=torch.float32) for _ in Cutoffs._fields))
        logit_kernels.cutoffs[(len(logits),)](
            logits,
            truncation.temperature,
            truncation.top_k,
            truncation.top_p,
            truncation.min_p,
            out.least,
            out.last_token,
            logits.shape[1],
            2 * _ROW_BLOCK,
            num_warps=32,
        )
        return out

    def soft_maxima(self, logits: Tensor, temperatures: Tensor, cutoffs: Cutoffs) -> Tensor:
        rows, vocabulary = logits.shape
        blocks = _ROW_BLOCK // VOCABULARY_BLOCK
        out = logits.new_empty(rows, cdiv(vocabulary, VOCABULARY_BLOCK), dtype=torch.float32)
        logit_kernels.soft_maxima[rows, cdiv(vocabulary, _ROW_BLOCK)](
            logits,
            temperatures,
            cutoffs.least,
            cutoffs.last_token,
            out,
            vocabulary,
            VOCABULARY_BLOCK,
            blocks,
        )
        return out

    def choose(self, logits: Tensor, maxima: Tensor, temperatures: Tensor, cutoffs: Cutoffs, noise: Noise) -> Tensor:
        out = logits.new_empty(len(logits), dtype=torch.int64)
        logit_kernels.choose[(len(logits),)](
            logits,
            maxima,
            temperatures,
            cutoffs.least,
            cutoffs.last_token,
            noise.keys,
            noise.positions,
            out,
            logits.shape[1],
            VOCABULARY_BLOCK,
            enable_fp_fusion=False,
        )
        return out
