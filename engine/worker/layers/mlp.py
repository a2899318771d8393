"""An MLP, with or without a gate."""

from typing import Any

from torch import Tensor

from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import Activation
from engine.worker.layers.builder import Builder, LinearShard


class Mlp:
    def __init__(self, module: Any, activation: Activation, builder: Builder) -> None:
        inner = builder.shard.of(module.down_proj.in_features, "intermediate features")
        linears = [module.gate_proj, module.up_proj] if activation.has_gate else [module.up_proj]
        self._gate_up = builder.fused(*(LinearShard(linear, [inner]) for linear in linears))
        self._down = builder.output(module.down_proj, inner)
        self._activation = activation
        self.kept_width = self._gate_up.b.width + len(inner)
        self.remade_width = len(inner) if activation.has_gate else 0

    def __call__(
        self, x: Tensor, context: PassContext, residual: Tensor | None, row_scales: Tensor | None = None
    ) -> Tensor:
        """Returns the MLP's output plus `residual`. `row_scales` weights each row, as a shared expert's gate does."""
        gate_up, lora_hidden = self._gate_up.project(x, context)
        factors = self._gate_up.b, self._down.a
        inner, down_hidden = context.lora.activate(
            gate_up, lora_hidden, factors, self._activation, row_scales, context.keeps_little
        )
        return self._down(inner, context, residual, down_hidden, context.needs_output)
