"""Runs a checkpoint's multi-token prediction (MTP) head on the native layers. No adapter changes it.

Its input at position i is the decoder's final hidden state there and the token at i + 1, and the model's output layer
turns its result into logits for the token at i + 2. It keeps its keys and values in the model's own pages, as one more
attention layer, so forks, preemption and the prefix cache treat them like all others.
"""

from typing import Any

import torch
from torch import Tensor

from engine.worker.batch.packed import LayerCache, PackedBatch
from engine.worker.kernels.interface import Mixers, PassContext, Tables
from engine.worker.layers.assembly import two_blocks
from engine.worker.layers.attention import SelfAttention
from engine.worker.layers.builder import Builder
from engine.worker.model.decoder import NativeDecoder
from engine.worker.model.mtp_weights import MtpModule


class MtpHead:
    """The head's layers. `spec` describes its attention, whose place in the KV cache follows the decoder's layers."""

    def __init__(
        self, module: MtpModule, decoder: NativeDecoder, config: Any, cache_dtype: torch.dtype, builder: Builder
    ) -> None:
        self.cost = module.cost
        self._kernels = builder.kernels
        self._embed = decoder.embed
        self._rotary = decoder.rotary_of(module.template)
        self._embedding_norm = builder.norm(module.pre_fc_norm_embedding)
        self._hidden_norm = builder.norm(module.pre_fc_norm_hidden)
        fc_weight = self._kernels.fp8_weight if builder.quantize == "fp8" else self._kernels.base_weight
        self._fc = fc_weight(module.fc.weight)
        self._layer = two_blocks(module.layers[0], len(decoder.attention), config, cache_dtype, builder)
        self._norm = builder.norm(module.norm)
        assert isinstance(self._layer.mixer, SelfAttention)
        self._attention = self._layer.mixer
        self.spec = self._attention.spec

    def context(self, batch: PackedBatch, rows: int, tables: Tables) -> PassContext:
        """Writes the kernels' tables for `forward`. The batch's segments must have no adapters."""
        return self._kernels.context(batch, rows, Mixers([self.spec], None), tables)

    @torch.no_grad()
    def forward(self, hidden: Tensor, next_tokens: Tensor, positions: Tensor, context: PassContext) -> Tensor:
        """Returns the head's hidden states, which stand in for the decoder's at the next positions."""
        x = self._layer(self._join(hidden, next_tokens), context, self._rotary(positions))
        return self._kernels.rms_norm(x, self._norm)[0]

    @torch.no_grad()
    def store_kv(
        self, hidden: Tensor, next_tokens: Tensor, positions: Tensor, cache: LayerCache, slots: Tensor
    ) -> None:
        """Only writes the keys and values that `forward` would write, which takes about a third of its weights."""
        normed, _ = self._kernels.rms_norm(self._join(hidden, next_tokens), self._layer.norms[0].before)
        qkv = self._attention.unadapted_qkv(normed)
        self._kernels.store_kv(qkv, self.spec, self._rotary(positions), cache, slots)

    def _join(self, hidden: Tensor, next_tokens: Tensor) -> Tensor:
        embeddings, _ = self._kernels.rms_norm(self._embed(next_tokens), self._embedding_norm)
        hidden, _ = self._kernels.rms_norm(hidden, self._hidden_norm)
        return self._fc.matmul(torch.cat([embeddings, hidden], 1))
