"""Self-attention. Its state is a key and a value for each token."""

from typing import Any

import torch
from torch import Tensor

from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import NO_WINDOW, AttentionSpec, Norm, Rotation
from engine.worker.layers.builder import Builder, LinearShard
from engine.worker.layers.kv_format import choose_kv_format
from engine.worker.layers.sharding import Repeated, scaled, take


class SelfAttention:
    """Grouped-query attention. `index` counts attention layers only, and is the layer's place in the KV cache."""

    def __init__(
        self, module: Any, index: int, input_norm: Norm, softcap: float, cache_dtype: torch.dtype, builder: Builder
    ) -> None:
        size = module.head_dim
        heads = builder.shard.of(module.o_proj.in_features // size, "attention heads")
        kv_heads, copies = builder.shard.of_or_copy(module.k_proj.out_features // size, "key-value heads")
        # In gated attention, `q_proj` also gives a gate for each head's output.
        gated = module.q_proj.out_features > module.o_proj.in_features
        has_norms = hasattr(module, "q_norm")
        key_norm = builder.norm(module.k_norm) if has_norms else None
        self.spec = AttentionSpec(
            index=index,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_size=size,
            scale=module.scaling,
            kv_format=choose_kv_format(module, input_norm, key_norm, cache_dtype),
            window=getattr(module, "sliding_window", getattr(module.config, "sliding_window", None)) or NO_WINDOW,
            softcap=softcap,
            gated=gated,
            q_norm=builder.norm(module.q_norm) if has_norms else None,
            k_norm=key_norm,
            sinks=take(module.sinks, [heads]) if hasattr(module, "sinks") else None,
        )
        queries = scaled(heads, 2 * size if gated else size)
        self._qkv = builder.fused(
            LinearShard(module.q_proj, [queries]),
            LinearShard(module.k_proj, [scaled(kv_heads, size)]),
            LinearShard(module.v_proj, [scaled(kv_heads, size)]),
            repeated=Repeated(scaled(range(2 * len(kv_heads)), size, len(queries)), copies),
        )
        self._output = builder.output(module.o_proj, scaled(heads, size))
        self.remade_width = (len(heads) + 2 * len(kv_heads)) * size
        self.kept_width = self.working_width = self._qkv.b.width + len(heads) * size + self.remade_width

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor:
        assert context.attention
        mixed = context.attention(self._qkv(x, context), self.spec, rotation, context.keeps_little)
        return self._output(mixed, context, residual)

    def unadapted_qkv(self, x: Tensor) -> Tensor:
        """Returns the fused input projection without any adapter. It needs no `PassContext`."""
        qkv = self._qkv.weight.matmul(x)
        return qkv if self._qkv.bias is None else qkv + self._qkv.bias
