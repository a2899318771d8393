"""Runs linear layers that read the same input, such as q, k and v, as one matmul with each tenant's adapter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.lora import LoraBatch, LoraFactor
from engine.worker.layers.sharding import Repeated, Shard


@dataclass(frozen=True)
class FusedLinear:
    # These are transformers' own layers. They hold a fully fine-tuned model's weights while its batches run.
    modules: Sequence[nn.Linear]
    weight: BaseWeight
    bias: Tensor | None
    a: LoraFactor
    b: LoraFactor
    shard: Shard
    repeated: Repeated

    def __call__(
        self,
        x: Tensor,
        context: PassContext,
        residual: Tensor | None = None,
        lora_hidden: Tensor | None = None,
        needs_output: bool = True,
    ) -> Tensor:
        """Returns the adapted output plus `residual`. An earlier kernel may have computed `lora_hidden` already.

        Without `needs_output`, the result holds arbitrary values, and is good only for its backward pass.
        """
        y, own = self.project(x, context, shrinks=lora_hidden is None, needs_output=needs_output)
        lora_hidden = own if lora_hidden is None else self.shard.exchange(lora_hidden)
        y = add_update(context.lora, self.shard, y, lora_hidden, self.b, residual)
        self.shard.collect_gradient(y, self.repeated)
        return y

    def project(
        self, x: Tensor, context: PassContext, shrinks: bool = True, needs_output: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Returns the base model's output, and `lora_hidden`, which is the input times each adapter's A."""
        if context.uses_full_weights:
            y = torch.cat([module(x) for module in self.modules], 1)
            return y, x.new_zeros(len(x), self.a.parts, 0)
        weight = self.weight if needs_output else _BackwardOnly(self.weight, self.b.width)
        y, lora_hidden = context.lora.project(x, weight, self.a if shrinks else None)
        return y if self.bias is None else context.kernels.add_bias(y, self.bias), self.shard.exchange(lora_hidden)


@dataclass(frozen=True)
class _BackwardOnly:
    """A `BaseWeight` whose forward matmul only allocates its result."""

    weight: BaseWeight
    outputs: int

    def matmul(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), self.outputs)

    def transposed_matmul(self, dy: Tensor) -> Tensor:
        return self.weight.transposed_matmul(dy)

    def dequantized(self) -> Tensor:
        return self.weight.dequantized()


def add_update(
    lora: LoraBatch, shard: Shard, y: Tensor, lora_hidden: Tensor, b: LoraFactor, residual: Tensor | None
) -> Tensor:
    """Returns `y` plus LoRA's update and the residual. It overwrites `y`."""
    if residual is None or shard.ranks == 1:
        return lora.add_update(y, lora_hidden, b, residual)
    # The kernel adds a residual only to B's columns, which here are this rank's alone.
    return lora.add_update(y, lora_hidden, b) + residual
