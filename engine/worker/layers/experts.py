"""A mixture of experts, whose experts are split among the tensor-parallel ranks.

With `shared_outer` adapters, the LoRA factors on the hidden side are applied to each token once, and only the small
`lora_hidden` travels to and from its experts. `per_expert` adapters need a copy of the token for each expert, so they
cost more.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.worker.batch.packed import adapts
from engine.worker.kernels.autograd import remaking
from engine.worker.kernels.expert_weights import StackedExperts
from engine.worker.kernels.interface import ExpertGroups, PassContext
from engine.worker.kernels.lora import LoraFactor
from engine.worker.kernels.specs import Activation
from engine.worker.layers.auxiliary import FrozenLinear
from engine.worker.layers.builder import Builder, LinearShard
from engine.worker.layers.linear import add_update
from engine.worker.layers.mlp import Mlp
from engine.worker.layers.routers import SigmoidRouter, SoftmaxRouter
from engine.worker.layers.sharded_layout import FactorShare
from engine.worker.layers.sharding import Repeated, take
from engine.worker.layout import Matrices, Section, Target


class MixtureOfExperts:
    """A feed-forward block with a router, routed experts and, in some models, a shared expert."""

    def __init__(self, module: Any, activation: Activation, builder: Builder) -> None:
        router = module.router if hasattr(module, "router") else module.gate
        self._router = (SigmoidRouter if hasattr(router, "e_score_correction_bias") else SoftmaxRouter)(router, builder)
        self._routed = RoutedExperts(module.experts, activation, builder)
        self.kept_width = router.top_k * self._routed.kept_width
        self.remade_width = router.top_k * self._routed.remade_width
        shared = getattr(module, "shared_expert", None) or getattr(module, "shared_experts", None)
        self._shared = Mlp(shared, activation, builder) if shared else None
        self._shared_gate = None
        if self._shared:
            self.kept_width += self._shared.kept_width
            self.remade_width += self._shared.remade_width
        if hasattr(module, "shared_expert_gate"):
            self._shared_gate = FrozenLinear(module.shared_expert_gate.weight, builder)
        # Nemotron 3 Super projects each row to a narrower one for its experts. Every rank computes all of that row.
        self._latent = None
        self._shard = builder.shard
        into = getattr(module, "fc1_latent_proj", None)
        if isinstance(into, nn.Linear):
            latent = range(into.out_features)
            self._own_latent = builder.shard.of(len(latent), "latent features")
            self._latent = (
                builder.fused(LinearShard(into, [latent]), repeated=Repeated(latent, builder.shard.ranks)),
                builder.output(module.fc2_latent_proj, self._own_latent),
            )
            self.kept_width += 2 * len(latent)

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None) -> Tensor:
        chosen, shares = self._route(x, context)
        add_shared = partial(self._add_shared, x, context, residual)
        if not self._latent:
            return self._routed(x, chosen, shares, context, add_shared, context.needs_output)
        into, out_of = self._latent
        routed = self._shard.exchange(
            self._routed(into(x, context), chosen, shares, context, lambda: None, needs_output=True)
        )
        return out_of(take(routed, [self._own_latent], 1), context, add_shared())

    def _add_shared(self, x: Tensor, context: PassContext, residual: Tensor | None) -> Tensor | None:
        if not self._shared:
            return residual
        scales = self._shared_gate(x, context)[:, 0].sigmoid() if self._shared_gate else None
        return self._shared(x, context, residual, scales)

    def _route(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        """Returns each token's experts, and their shares of its output."""
        return self._router(x, context)


class RoutedExperts:
    """This rank's routed experts, with every tenant's adapters on them."""

    def __init__(self, experts: Any, activation: Activation, builder: Builder) -> None:
        self._experts = len(experts.down_proj)
        self._activation = activation
        self._shard = builder.shard
        self._own = builder.shard.of(self._experts, "experts")
        bias = take(experts.gate_up_proj_bias, [self._own]) if experts.has_bias else None
        first = "gate_up_proj" if activation.has_gate else "up_proj"
        self._gate_up = builder.experts(experts, first, self._own, bias)
        self._down = builder.experts(experts, "down_proj", self._own)
        # transformers' parameters hold a fully fine-tuned model's weights while its batches run.
        self._full = [
            StackedExperts(getattr(experts, name), experts.is_transposed, own_bias, fp8=False)
            for name, own_bias in ((first, bias), ("down_proj", None))
        ]
        self._down_bias = None
        if experts.has_bias:
            self._down_bias = FrozenLinear(take(experts.down_proj_bias, [self._own]), builder, is_transposed=True)

        def target(name: str) -> Target:
            return builder.targets[builder.names[experts] + name]

        def own_experts(matrices: Matrices) -> FactorShare:
            return FactorShare((range(matrices.width),), self._own)

        gate_up = [target(".w1"), target(".w3")] if activation.has_gate else [target(".w1")]
        self._gate_up_factors = builder.input_factors(gate_up, [own_experts(each.b) for each in gate_up])
        self._down_factors = builder.output_factors(target(".w2"), own_experts(target(".w2").a))
        per_expert = [target(".base_layer"), target("")] if activation.has_gate else []
        self._per_expert_factors = [
            builder.held_factors([each], own_experts(each.a), [own_experts(each.b)]) for each in per_expert
        ]
        # A token keeps this many elements for each of its experts.
        self.kept_width = self._gate_up_factors[1].width + self._down_factors[0].width
        self.remade_width = self._down_factors[0].width if activation.has_gate else 0

    def __call__(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        context: PassContext,
        residual: Callable[[], Tensor | None],
        needs_output: bool,
    ) -> Tensor:
        """Returns the sum of the chosen experts' outputs and `residual()`.

        The residual comes as a function, so that it is computed while the tokens are being grouped by expert, which by
        itself leaves most of a GPU idle. Without `needs_output`, the result is good only for its backward pass.
        """
        # The outer factors are shared among the experts, and each expert has inner ones of its own.
        outer_a, inner_b = self._gate_up_factors
        inner_a, outer_b = self._down_factors
        lora = context.lora
        gate_up_weights, down_weights = self._full if context.uses_full_weights else (self._gate_up, self._down)
        has_per_expert = adapts(lora.segments, Section.PER_EXPERT)

        ungrouped, groups = lora.overlap(
            lambda: (residual(), lora.project(x, None, outer_a)),
            lambda: context.kernels.group_by_expert(chosen, self._own, lora),
        )

        unbiased, (inputs, own_hidden) = ungrouped
        outer_hidden = self._shard.exchange(own_hidden)

        def small_parts() -> tuple[Tensor | None, Tensor, Tensor]:
            added = self._add_biases(unbiased, chosen, shares, x.dtype, context)
            return added, groups.dispatch(outer_hidden), groups.sort(shares)

        gate_up, parts = lora.overlap(lambda: groups.dispatch_matmul(inputs, gate_up_weights), small_parts)
        added, lora_hidden, row_scales = parts
        if has_per_expert:
            gate_up = add_per_expert(groups, groups.dispatch(x), gate_up, self._per_expert_factors[0])
        # The copies for a token's experts take several times the room of the token's own row.
        with remaking(lora_hidden, partial(groups.dispatch, outer_hidden)):
            inner, down_hidden = groups.lora.activate(
                gate_up, lora_hidden, (inner_b, inner_a), self._activation, row_scales, context.keeps_little
            )
        y, combined_hidden = lora.overlap(
            lambda: groups.combine_matmul(inner, down_weights, None if needs_output else torch.empty_like(x)),
            lambda: groups.combine(
                groups.lora.project(inner, None, inner_a)[1] if down_hidden is None else down_hidden
            ),
        )
        if has_per_expert:
            zeros = inner.new_zeros(len(inner), x.shape[1])
            y = y + groups.combine(add_per_expert(groups, inner, zeros, self._per_expert_factors[1]))
        return add_update(lora, self._shard, y, self._shard.exchange(combined_hidden), outer_b, added)

    def _add_biases(
        self, residual: Tensor | None, chosen: Tensor, shares: Tensor, dtype: torch.dtype, context: PassContext
    ) -> Tensor | None:
        """Returns the residual plus the down projections' biases, each weighted by its expert's share."""
        if not self._down_bias:
            return residual
        dense = shares.new_zeros(len(shares), self._experts).scatter_(1, chosen, shares)
        biases = self._down_bias(dense[:, self._own.start : self._own.stop].to(dtype), context)
        return (biases if residual is None else biases + residual).to(dtype)


def add_per_expert(groups: ExpertGroups, pairs: Tensor, y: Tensor, pair: tuple[LoraFactor, LoraFactor]) -> Tensor:
    """Returns `y` plus the update of `per_expert` adapters. `pairs` has a row for each token and chosen expert."""
    return groups.lora.add_update(y, groups.lora.project(pairs, None, pair[0])[1], pair[1])
