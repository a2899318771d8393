"""Self-attention. Its state is a key and a value for each token."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import INDEX_BLOCK_TOKENS, NO_WINDOW, AttentionSpec, IndexerSpec, Norm, Ring, Rotation
from engine.worker.layers.auxiliary import AuxiliaryLinear
from engine.worker.layers.builder import Builder, LinearShard
from engine.worker.layers.kv_format import choose_kv_format
from engine.worker.layers.sharding import Repeated, scaled, take


class SelfAttention:
    """Grouped-query attention. `index` counts attention layers only, and is the layer's place in the KV cache.

    With `lends_kv`, later layers attend to this one's keys and values through `SharedKvAttention`.
    """

    def __init__(
        self,
        module: Any,
        index: int,
        input_norm: Norm,
        softcap: float,
        cache_dtype: torch.dtype,
        builder: Builder,
        lends_kv: bool = False,
    ) -> None:
        size = module.head_dim
        heads = builder.shard.of(module.o_proj.in_features // size, "attention heads")
        kv_heads, copies = builder.shard.of_or_copy(module.k_proj.out_features // size, "key-value heads")
        # In gated attention, `q_proj` also gives a gate for each head's output.
        gated = module.q_proj.out_features > module.o_proj.in_features
        has_norms = hasattr(module, "q_norm")
        key_norm = builder.norm(module.k_norm) if has_norms else None
        indexer = getattr(module, "indexer", None)
        self._index_projection = AuxiliaryLinear(indexer.index_qk_proj, builder) if indexer else None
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
            normalizes_values=hasattr(module, "v_norm"),
            sinks=take(module.sinks, [heads]) if hasattr(module, "sinks") else None,
            indexer=_indexer_spec(module, index, builder) if indexer else None,
        )
        queries = scaled(heads, 2 * size if gated else size)
        # Without a projection for the values, they are the keys as those were before their norm and rotation.
        self._keys_are_values = module.v_proj is None
        self._lends_kv, self._query_width = lends_kv, len(queries)
        linears = [module.k_proj] if self._keys_are_values else [module.k_proj, module.v_proj]
        self._qkv = builder.fused(
            LinearShard(module.q_proj, [queries]),
            *(LinearShard(linear, [scaled(kv_heads, size)]) for linear in linears),
            repeated=Repeated(scaled(range(len(linears) * len(kv_heads)), size, len(queries)), copies),
        )
        self._output = builder.output(module.o_proj, scaled(heads, size))
        self.remade_width = (len(heads) + 2 * len(kv_heads)) * size
        self.kept_width = self.working_width = len(queries) + 2 * self.remade_width

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor:
        assert context.attention
        qkv = self._qkv(x, context)
        if self._keys_are_values:
            qkv = torch.cat([qkv, qkv[:, self._query_width :]], 1)
        if self._lends_kv:
            assert context.cross_layer
            qkv = context.cross_layer.lend(self.spec, qkv[:, self._query_width :], qkv)
        selection = None
        if self._index_projection:
            assert context.look_back and self.spec.indexer
            with torch.no_grad():
                projected = self._index_projection(x, context)
            selection = context.look_back.select_blocks(projected, self.spec.indexer, rotation)
        mixed = context.attention(qkv, self.spec, rotation, context.keeps_little, selection)
        return self._output(mixed, context, residual)

    def unadapted_qkv(self, x: Tensor) -> Tensor:
        """Returns the fused input projection without any adapter. It needs no `PassContext`."""
        qkv = self._qkv.weight.matmul(x)
        return qkv if self._qkv.bias is None else qkv + self._qkv.bias


class SharedKvAttention:
    """Attention that has only queries of its own, and takes its keys and values from the earlier layer `source`.

    It has the source's place in the KV cache. Unless the kernels find them there, it borrows them as they were before
    their norms and rotation, so that the kernels see a layer like any other.
    """

    def __init__(self, module: Any, source: SelfAttention, builder: Builder) -> None:
        self._source = source.spec
        self.spec = replace(source.spec, q_norm=builder.norm(module.q_norm))
        queries = scaled(
            builder.shard.of(module.o_proj.in_features // module.head_dim, "attention heads"), module.head_dim
        )
        self._q = builder.fused(LinearShard(module.q_proj, [queries]))
        self._output = builder.output(module.o_proj, queries)
        self.kept_width, self.remade_width = source.kept_width, source.remade_width
        self.working_width = source.working_width

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor:
        assert context.attention and context.cross_layer
        projected = self._q(x, context)
        if not context.takes_queries_alone:
            kv, q = context.cross_layer.borrow(self._source, projected)
            projected = torch.cat([q, kv], 1)
        mixed = context.attention(projected, self.spec, rotation, context.keeps_little)
        return self._output(mixed, context, residual)


def _indexer_spec(attention: Any, index: int, builder: Builder) -> IndexerSpec:
    module = attention.indexer
    rotated = int(attention.head_dim * attention.config.rope_parameters.get("partial_rotary_factor", 1.0))
    return IndexerSpec(
        index=index,
        heads=module.index_n_heads,
        head_size=module.index_head_dim,
        budget_blocks=module.token_budget // INDEX_BLOCK_TOKENS,
        q_norm=builder.norm(module.q_layernorm),
        k_norm=builder.norm(module.k_layernorm),
        dtype=builder.dtype,
        # The ring buffer holds the keys of the open block's tokens, with their cosines and sines.
        ring=Ring(module.index_head_dim + rotated, torch.float32, INDEX_BLOCK_TOKENS - 1),
    )
