"""The gated delta net of Qwen3.5. Its state has a fixed size for each sequence."""

from typing import Any

from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import DeltaRuleSpec, Rotation
from engine.worker.layers.builder import Builder, LinearShard
from engine.worker.layers.sharding import Repeated, scaled, take


class GatedDeltaNet:
    def __init__(self, module: Any, index: int, builder: Builder) -> None:
        key_heads, copies = builder.shard.of_or_copy(module.num_k_heads, "linear key heads")
        value_heads = builder.shard.of(module.num_v_heads, "linear value heads")
        qkv = [
            scaled(key_heads, module.head_k_dim),
            scaled(key_heads, module.head_k_dim, module.key_dim),
            scaled(value_heads, module.head_v_dim, 2 * module.key_dim),
        ]
        self.spec = DeltaRuleSpec(
            index=index,
            key_heads=len(key_heads),
            value_heads=len(value_heads),
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            conv_weight=take(module.conv1d.weight, qkv),
            a_log=take(module.A_log, [value_heads]),
            dt_bias=take(module.dt_bias, [value_heads]),
            norm=builder.norm(module.norm, offset=0.0),
            has_sigmoid_gate=getattr(module.norm, "activation", None) == "sigmoid",
        )
        values = scaled(value_heads, module.head_v_dim)
        self._inputs = builder.fused(
            LinearShard(module.in_proj_qkv, qkv),
            LinearShard(module.in_proj_b, [value_heads]),
            LinearShard(module.in_proj_a, [value_heads]),
            LinearShard(module.in_proj_z, [values]),
            repeated=Repeated(range(len(qkv[0]) + len(qkv[1])), copies),
        )
        self._output = builder.output(module.out_proj, values)
        self.kept_width = self._inputs.b.width + len(values)
        self.remade_width = 0
        # A backward pass holds the state at each chunk of tokens, and the gradient of that state.
        chunk_states = 2 * self.spec.matrix_floats // CHUNK_TOKENS
        self.working_width = self.kept_width + self.spec.conv_width + 6 * len(values) + chunk_states

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor:
        assert context.recurrence
        mixed = context.recurrence(self._inputs(x, context), self.spec, self.spec.index < context.kept_scans)
        return self._output(mixed, context, residual)
