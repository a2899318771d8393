"""Linear layers that read one input, as q, k and v do, as one product with each tenant's adapter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.lora import LoraFactor


@dataclass(frozen=True)
class FusedLinear:
    modules: Sequence[nn.Linear]  # transformers' own, which hold a fully fine-tuned model's weights in its passes
    weight: BaseWeight
    bias: Tensor | None
    a: LoraFactor
    b: LoraFactor

    def __call__(
        self, x: Tensor, context: PassContext, residual: Tensor | None = None, lora_hidden: Tensor | None = None
    ) -> Tensor:
        y, own = self.project(x, context, shrinks=lora_hidden is None)
        return context.lora.add_update(y, own if lora_hidden is None else lora_hidden, self.b, residual)

    def project(self, x: Tensor, context: PassContext, shrinks: bool = True) -> tuple[Tensor, Tensor]:
        """The base model's output, and `lora_hidden`."""
        if context.uses_full_weights:
            y = torch.cat([module(x) for module in self.modules], 1)
            return y, x.new_zeros(len(x), self.a.parts, 0)
        y, lora_hidden = context.lora.project(x, self.weight, self.a if shrinks else None)
        return y if self.bias is None else context.kernels.add_bias(y, self.bias), lora_hidden
