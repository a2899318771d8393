"""A mixture of experts. The router is frozen, and experts are split among tensor-parallel ranks.

With `shared_outer` adapters the factors on the hidden side meet each token once, and only `lora_hidden` travels to and
from its experts. `per_expert` adapters need a copy of the token for each expert, and so cost more.
"""

from typing import Any

from torch import Tensor

from engine.worker.batch.packed import adapts
from engine.worker.kernels.autograd import Linear
from engine.worker.kernels.interface import ExpertGroups, PassContext
from engine.worker.kernels.lora import LoraFactor
from engine.worker.kernels.specs import Activation
from engine.worker.layers.builder import Builder, factors
from engine.worker.layers.mlp import GatedMlp
from engine.worker.layers.sharding import take
from engine.worker.layout import Section


class FrozenProduct:
    """A narrow product that no adapter changes, in float32."""

    def __init__(self, parameter: Tensor, builder: Builder, is_transposed: bool = False) -> None:
        self._parameter, self._is_transposed = parameter, is_transposed
        self._weight = builder.kernels.narrow_weight(parameter.T if is_transposed else parameter)

    def __call__(self, x: Tensor, context: PassContext) -> Tensor:
        if context.uses_full_weights:
            return x.float() @ (self._parameter if self._is_transposed else self._parameter.T).float()
        return Linear.of(x, self._weight.product, self._weight.transposed_product)


class MixtureOfExperts:
    def __init__(self, module: Any, activation: Activation, builder: Builder) -> None:
        experts, router = module.experts, module.router if hasattr(module, "router") else module.gate
        self._experts, self._per_token = len(router.weight), router.top_k
        self._own = builder.shard.of(self._experts, "experts")
        self._router, self._router_bias = FrozenProduct(router.weight, builder), getattr(router, "bias", None)
        self._normalizes, self._activation = getattr(router, "norm_topk_prob", True), activation
        bias = take(experts.gate_up_proj_bias, [self._own]) if experts.has_bias else None
        self._gate_up = builder.experts(experts, "gate_up_proj", self._own, bias)
        self._down, self._down_bias = builder.experts(experts, "down_proj", self._own), None
        if experts.has_bias:
            self._down_bias = FrozenProduct(take(experts.down_proj_bias, [self._own]), builder, is_transposed=True)

        def factors_of(*names: str) -> tuple[LoraFactor, LoraFactor]:
            return factors([builder.targets[builder.names[experts] + name] for name in names])

        self._gate_up_factors, self._down_factors = factors_of(".w1", ".w3"), factors_of(".w2")
        self._per_expert_factors = factors_of(".base_layer"), factors_of("")
        self.kept_width = self._per_token * 3 * self._down_factors[0].width
        self._shared = None
        if hasattr(module, "shared_expert"):
            gate = FrozenProduct(module.shared_expert_gate.weight, builder)
            self._shared = GatedMlp(module.shared_expert, activation, builder), gate
            self.kept_width += self._shared[0].kept_width

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None) -> Tensor:
        chosen, shares = self._route(x, context)
        groups, lora = context.kernels.group_by_expert(chosen, self._own, context.lora), context.lora
        (outer_a, inner_b), (inner_a, outer_b) = self._gate_up_factors, self._down_factors
        has_per_expert = adapts(lora.segments, Section.PER_EXPERT)

        gate_up, lora_hidden = lora.overlap(
            lambda: groups.dispatch_product(x, self._gate_up),
            lambda: groups.dispatch(lora.project(x, None, outer_a)[1]),
        )
        if has_per_expert:
            gate_up = add_per_expert(groups, groups.dispatch(x), gate_up, self._per_expert_factors[0])
        inner, down_hidden = groups.lora.activate(
            gate_up, lora_hidden, (inner_b, inner_a), self._activation, groups.sort(shares)
        )
        y, combined_hidden = lora.overlap(
            lambda: groups.combine_product(inner, self._down),
            lambda: groups.combine(
                groups.lora.project(inner, None, inner_a)[1] if down_hidden is None else down_hidden
            ),
        )
        if has_per_expert:
            zeros = inner.new_zeros(len(inner), x.shape[1])
            y = y + groups.combine(add_per_expert(groups, inner, zeros, self._per_expert_factors[1]))

        if self._down_bias:
            dense = shares.new_zeros(len(x), self._experts).scatter(1, chosen, shares)
            biases = self._down_bias(dense[:, self._own.start : self._own.stop].to(x.dtype), context)
            residual = (biases if residual is None else biases + residual).to(x.dtype)
        if self._shared:
            mlp, gate = self._shared
            residual = mlp(x, context, residual, gate(x, context)[:, 0].sigmoid())
        return lora.add_update(y, combined_hidden, outer_b, residual)

    def _route(self, x: Tensor, context: PassContext) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares of its output."""
        logits = self._router(x, context)
        if self._router_bias is not None:
            logits = logits + self._router_bias
        likeliest, chosen = logits.topk(self._per_token)
        return chosen, likeliest.softmax(1) if self._normalizes else logits.softmax(1).gather(1, chosen)


def add_per_expert(groups: ExpertGroups, pairs: Tensor, y: Tensor, pair: tuple[LoraFactor, LoraFactor]) -> Tensor:
    return groups.lora.add_update(y, groups.lora.project(pairs, None, pair[0])[1], pair[1])
