"""Gemma 4's decoder layer. It has Gemma 2's two blocks, and may have experts beside its MLP and a third block."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from engine.system.heartbeat import heartbeat
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import Activation, Norm, Rotation
from engine.worker.layers.auxiliary import AuxiliaryLinear
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer, FeedForward, Norms
from engine.worker.layers.experts import RoutedExperts
from engine.worker.layers.per_layer_embeddings import PerLayerGate


class ExpertsBesideMlp:
    """Experts whose output is added to the MLP's. The router, the experts and the MLP have their own norms."""

    def __init__(self, layer: Any, activation: Activation, builder: Builder) -> None:
        self._router, self._shard = layer.router, builder.shard
        self._top_k = layer.config.top_k_experts
        self._router_norm = Norm(layer.router.scale, layer.config.rms_norm_eps)
        self._router_linear = AuxiliaryLinear(layer.router.proj, builder)
        self._routed = RoutedExperts(layer.experts, activation, builder)
        self._before = builder.norm(layer.pre_feedforward_layernorm_2)
        self._after = builder.norm(layer.post_feedforward_layernorm_2)
        self._after_mlp = builder.norm(layer.post_feedforward_layernorm_1)
        # The hidden copies are the experts' input and output, and the MLP's output.
        self.kept_width = self._top_k * self._routed.kept_width + 3 * len(self._before.weight)
        # The MLP's input is kept here, whereas a layer without experts makes it again.
        self.remade_width = self._top_k * self._routed.remade_width - len(self._before.weight)

    def __call__(self, x: Tensor, context: PassContext, mlp: FeedForward, norms: Norms) -> Tensor:
        """Returns the output of the feed-forward block that has this `mlp` and these `norms`, with its residual."""
        assert norms.after
        kernels, shard = context.kernels, self._shard
        for_mlp, x = kernels.rms_norm(x, norms.before)
        for_router, x = kernels.rms_norm(x, self._router_norm)
        for_experts, x = kernels.rms_norm(x, self._before)
        dense = kernels.rms_norm(shard.leave(mlp(shard.enter(for_mlp), context, None)), self._after_mlp)[0]
        chosen, shares = self._route(shard.enter(for_router), context)
        term = self._routed(shard.enter(for_experts), chosen, shares, context, lambda: None, needs_output=True)
        routed = shard.leave(term)
        return kernels.add_normed(x, kernels.add_normed(dense, routed, self._after), norms.after, norms.scale)

    def _route(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        logits = self._router_linear(x, context) * self._router.scalar_root_size
        chosen, shares = context.kernels.top_k_softmax(logits, self._top_k)
        return chosen, shares * self._router.per_expert_scale[chosen]


@dataclass(frozen=True)
class Gemma4Layer(DecoderLayer):
    experts: ExpertsBesideMlp | None
    per_layer_gate: PerLayerGate | None

    def __call__(self, x: Tensor, context: PassContext, rotation: Rotation) -> Tensor:
        assert self.mixer and self.feed_forward
        heartbeat.beat()
        # Every block ends in a norm, whose backward pass reads that block's output.
        context = replace(context, needs_output=True)
        x = self._block(partial(self.mixer, rotation=rotation), self.norms[0], x, context)
        if self.experts:
            x = self.experts(x, context, self.feed_forward, self.norms[1])
        else:
            x = self._block(self.feed_forward, self.norms[1], x, context)
        return self.per_layer_gate(x, context) if self.per_layer_gate else x

    @property
    def kept_width(self) -> int:
        return super().kept_width + sum(part.kept_width for part in (self.experts, self.per_layer_gate) if part)

    @property
    def remade_width(self) -> int:
        return super().remade_width + (self.experts.remade_width if self.experts else 0)

    @property
    def working_width(self) -> int:
        # The backward pass of a feed-forward block needs about as much again as its forward pass has kept.
        blocks = (self.feed_forward, self.experts)
        return max(super().working_width, sum(block.kept_width for block in blocks if block))
