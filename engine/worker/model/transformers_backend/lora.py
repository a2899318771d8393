"""Applies adapters inside transformers' own layers, by standing in for their linear layers and experts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine.worker.batch.packed import adapts
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.expert_weights import ExpertWeights, QuantizedExperts, StackedExperts
from engine.worker.kernels.interface import Kernels
from engine.worker.kernels.lora import LoraFactor
from engine.worker.kernels.quantized import Quantized
from engine.worker.kernels.torch.experts import LoopedGroups
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.layers.builder import factors
from engine.worker.layers.experts import add_per_expert
from engine.worker.layout import Layout, Section, Target, text_only_name
from engine.worker.model.targets import EXPERT_PARAMETERS, holds_experts


class TransformersLora:
    """The adapted modules of a transformers model, and the `forward` functions that add adapters to them."""

    def __init__(self, model: Any, layout: Layout, kernels: Kernels, quantized: Mapping[Tensor, Quantized]) -> None:
        targets = {text_only_name(each.name): each for each in layout.targets if each.section != Section.UNEMBED}
        modules = {text_only_name(name): module for name, module in model.named_modules()}
        dtype = model.get_input_embeddings().weight.dtype
        self.linears: dict[nn.Module, Callable[..., Tensor]] = {}
        for name, module in modules.items():
            if name in targets and not holds_experts(module):
                pair = factors([targets[name]])
                if targets[name].section is Section.AUXILIARY:
                    self.linears[module] = partial(_auxiliary_linear, module, dtype, pair)
                else:
                    self.linears[module] = partial(_linear, module, kernels.base_weight(module.weight), pair)
        self._experts: dict[nn.Module, Callable[..., Tensor]] = {
            module: _AdaptedExperts(module, name, targets, quantized)
            for name, module in modules.items()
            if holds_experts(module)
        }

    def forwards(self, lora: LoopedLora) -> dict[nn.Module, Callable[..., Tensor]]:
        """Returns a replacement for each adapted module's `forward`, which applies the adapters of one call."""
        return {module: partial(forward, lora) for module, forward in (*self.linears.items(), *self._experts.items())}


@contextmanager
def replaced(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    """Returns a context in which each of these modules runs the given function instead of its own `forward`."""
    with ExitStack() as stack:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
            stack.callback(vars(module).pop, "forward")
        yield


def _linear(
    module: nn.Linear, weight: BaseWeight, pair: tuple[LoraFactor, LoraFactor], lora: LoopedLora, x: Tensor
) -> Tensor:
    y, lora_hidden = lora.project(x.reshape(-1, x.shape[-1]), weight, pair[0])
    y = lora.add_update(y if module.bias is None else y.add_(module.bias), lora_hidden, pair[1])
    return y.view(*x.shape[:-1], module.out_features)


def _auxiliary_linear(
    module: nn.Linear, dtype: torch.dtype, pair: tuple[LoraFactor, LoraFactor], lora: LoopedLora, x: Tensor
) -> Tensor:
    """Applies a linear layer that most runs leave frozen. It may be in float32 while the adapters are in `dtype`."""
    y = functional.linear(x, module.weight, module.bias)
    if not adapts(lora.segments, Section.AUXILIARY):
        return y
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    lora_hidden = lora.project(rows, None, pair[0])[1]
    return y + lora.add_update(rows.new_zeros(len(rows), module.out_features), lora_hidden, pair[1]).view(y.shape)


class _AdaptedExperts:
    """Stands in for a module of stacked experts, with adapters in either layout."""

    def __init__(
        self, module: Any, path: str, targets: Mapping[str, Target], quantized: Mapping[Tensor, Quantized]
    ) -> None:
        def weights(name: str) -> ExpertWeights:
            parameter, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
            if parameter in quantized:
                return QuantizedExperts(quantized[parameter], bias)
            return StackedExperts(parameter, module.is_transposed, bias, fp8=False)

        def joined(*names: str) -> tuple[LoraFactor, LoraFactor]:
            return factors([targets[path + name] for name in names])

        self._module = module
        self._gate_up, self._down = map(weights, EXPERT_PARAMETERS)
        self._per_expert = joined(".base_layer"), joined("")
        self._shared_outer = (joined(".w1", ".w3"), joined(".w2")) if f"{path}.w2" in targets else None

    def __call__(self, lora: LoopedLora, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        groups = LoopedGroups(chosen, range(len(self._module.down_proj)), lora)
        rows, row_scales = groups.dispatch(x), groups.sort(shares)[:, None]
        has_per_expert = adapts(lora.segments, Section.PER_EXPERT)
        shared_outer = self._shared_outer if adapts(lora.segments, Section.SHARED_OUTER) else None

        gate_up = groups.matmul(rows, self._gate_up)
        if has_per_expert:
            gate_up = add_per_expert(groups, rows, gate_up, self._per_expert[0])
        if shared_outer:
            outer_a, inner_b = shared_outer[0]
            gate_up = groups.lora.add_update(gate_up, groups.dispatch(lora.project(x, None, outer_a)[1]), inner_b)
        inner = self._module._apply_gate(gate_up)

        down = groups.matmul(inner, self._down)
        if has_per_expert:
            down = add_per_expert(groups, inner, down, self._per_expert[1])
        y = groups.combine(down * row_scales).to(x.dtype)
        if shared_outer:
            inner_a, outer_b = shared_outer[1]
            lora_hidden = groups.combine(groups.lora.project(inner, None, inner_a)[1] * row_scales[..., None])
            y = lora.add_update(y, lora_hidden.to(x.dtype), outer_b)
        return y
