"""Applies adapters inside transformers' own layers, by standing in for their linear layers and experts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.expert_weights import StackedExperts
from engine.worker.kernels.interface import Kernels
from engine.worker.kernels.lora import LoraFactor
from engine.worker.kernels.torch.experts import LoopedGroups
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.layers.builder import factors
from engine.worker.layers.experts import add_per_expert
from engine.worker.layout import Layout, Section, text_only_name
from engine.worker.model.targets import EXPERT_PARAMETERS, holds_experts


class TransformersLora:
    """The adapted modules of a transformers model, and the `forward` functions that add adapters to them."""

    def __init__(self, model: Any, layout: Layout, kernels: Kernels) -> None:
        pairs = {
            text_only_name(each.name): factors([each]) for each in layout.targets if each.section != Section.UNEMBED
        }
        modules = {text_only_name(name): module for name, module in model.named_modules()}
        self.linears = {
            module: (kernels.base_weight(module.weight), pairs[name])
            for name, module in modules.items()
            if name in pairs and not holds_experts(module)
        }
        self._experts = {
            module: (pairs[f"{name}.base_layer"], pairs[name])
            for name, module in modules.items()
            if holds_experts(module)
        }

    def forwards(self, lora: LoopedLora) -> dict[nn.Module, Callable[..., Tensor]]:
        """Returns a replacement for each adapted module's `forward`, which applies the adapters of one call."""
        return {module: partial(_linear, module, *own, lora) for module, own in self.linears.items()} | {
            module: partial(_experts, module, pairs, lora) for module, pairs in self._experts.items()
        }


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


def _experts(module: Any, pairs: Any, lora: LoopedLora, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    groups = LoopedGroups(chosen, range(len(module.down_proj)), lora)
    rows = groups.dispatch(x)
    for name, pair in zip(EXPERT_PARAMETERS, pairs, strict=True):
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        y = groups.matmul(rows, StackedExperts(getattr(module, name), module.is_transposed, bias, fp8=False))
        y = add_per_expert(groups, rows, y, pair)
        rows = y if name == "down_proj" else module._apply_gate(y)
    return groups.combine(rows * groups.sort(shares)[:, None]).to(x.dtype)
