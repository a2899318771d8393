"""Qwen4's decoder layer, whose residual is several streams that lie side by side in each row.

In place of a norm, each block reads a gated mean of the normalized streams. Its output is added to each stream with a
gain of its own. Both the gates and the gains are computed from all the streams.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.system.heartbeat import heartbeat
from engine.worker.batch.packed import adapts
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import Norm, Ring, Rotation, StreamMixerSpec
from engine.worker.layers.auxiliary import AuxiliaryLinear
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer
from engine.worker.layers.ngrams import NgramEmbedding
from engine.worker.layout import Section


class GatedStreams:
    """Makes one block's input from the streams. After the last layer there is one more, which has no gains."""

    def __init__(self, module: Any, builder: Builder) -> None:
        self.count: int = module.hc_count
        self.size: int = module.hidden_size
        self._norm = builder.norm(module.hc_norm)
        down, up, gains = module.input_mix_weight_down, module.input_mix_weight_up, module.block_inject_weight
        self._down, self._up = AuxiliaryLinear(down, builder), AuxiliaryLinear(up, builder)
        self._gains = None if gains is None else AuxiliaryLinear(gains, builder)
        spec = StreamMixerSpec(self.count, self._norm, down.weight, up.weight, None if gains is None else gains.weight)
        self._fused = builder.kernels.fused_stream_mixer(spec)
        # These are the streams, the block's input and output, and the small results between the two matmuls.
        self.kept_width = (self.count if self._fused else 4 * self.count) * self.size + 2 * self.size
        self.kept_width += 3 * down.out_features

    @property
    def bounding_norm(self) -> Norm:
        """A norm whose output bounds the mean of the gated streams, in the sense that `choose_kv_format` needs."""
        gains = (self._norm.weight.float() + self._norm.offset).view(self.count, -1)
        return Norm(gains.abs().amax(0), self._norm.eps)

    def __call__(self, streams: Tensor, context: PassContext) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `StreamMixer` returns."""
        if self._fused is None or context.uses_full_weights:
            return *self._unfused(streams, context), streams
        mean, gains, streams = self._fused(streams)
        segments = context.lora.segments
        if self._gains and adapts(segments, Section.AUXILIARY):
            # Only the rows whose adapters change these weights leave the fused kernels, so the others keep their bits.
            is_adapted = torch.zeros(len(streams), 1, dtype=torch.bool, device=streams.device)
            for segment in segments:
                is_adapted[segment.start : segment.end] = adapts([segment], Section.AUXILIARY)
            adapted_mean, adapted_gains = self._unfused(streams, context)
            mean, gains = adapted_mean.where(is_adapted, mean), adapted_gains.where(is_adapted, gains)
        return mean, gains, streams

    def _unfused(self, streams: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        by_stream = zip(streams.split(self.size, 1), self._norm.weight.split(self.size), strict=True)
        norm = context.kernels.rms_norm
        normed = torch.cat([norm(own.contiguous(), self._norm._replace(weight=each))[0] for own, each in by_stream], 1)
        low = functional.silu(self._down(normed, context) / self.count).to(streams.dtype)
        gated = self._up(low, context).sigmoid() * normed
        mean = (reduce(torch.add, gated.split(self.size, 1)) / self.count).to(streams.dtype)
        return mean, 2 * (self._gains(normed, context) / self.count).sigmoid() if self._gains else mean[:, :0]


@dataclass(frozen=True)
class StreamLayer(DecoderLayer):
    """A layer with a mixer and a feed-forward block. It has no `norms`, and one of `gates` for each block instead."""

    gates: tuple[GatedStreams, GatedStreams]
    ngrams: NgramEmbedding | None

    def __call__(self, x: Tensor, context: PassContext, rotation: Rotation) -> Tensor:
        assert self.mixer and self.feed_forward
        heartbeat.beat()
        # The gradient of a block's gains needs that block's output.
        context = replace(context, needs_output=True)
        if self.ngrams:
            x = self.ngrams(x, context)
        blocks: tuple[Callable[..., Tensor], ...] = partial(self.mixer, rotation=rotation), self.feed_forward
        for gates, block in zip(self.gates, blocks, strict=True):
            mean, gains, x = gates(x, context)
            x = context.kernels.add_to_streams(x, block(mean, context, None), gains)
        return x

    @property
    def rings(self) -> list[Ring]:
        indexer = getattr(self.mixer and self.mixer.spec, "indexer", None)
        return [*(self.ngrams.rings if self.ngrams else ()), *([indexer.ring] if indexer else ())]

    @property
    def kept_width(self) -> int:
        return super().kept_width + sum(part.kept_width for part in (*self.gates, self.ngrams) if part)

    @property
    def working_width(self) -> int:
        # The gates' backward pass holds the streams' gradient, and two more tensors of that width.
        return super().working_width + 3 * self.gates[0].count * self.gates[0].size
