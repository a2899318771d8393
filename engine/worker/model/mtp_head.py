"""Runs a checkpoint's multi-token prediction (MTP) head on the native layers. No adapter changes it.

Its input at position i is the decoder's final hidden state there and the token at i + 1, and the model's output layer
turns its result into logits for the token at i + 2. It keeps its keys and values in the model's own pages, as one more
attention layer, so forks, preemption and the prefix cache treat them like all others.

Qwen4's head reads the residual streams instead, so its states have those behind the final hidden state. It attends to
all earlier tokens, because an indexer's ring buffer could not follow a draft whose start only the device knows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.worker.batch.packed import LayerCache, PackedBatch
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.interface import Mixers, PassContext, Tables
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.layers.assembly import gated_streams, two_blocks
from engine.worker.layers.attention import SelfAttention
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer
from engine.worker.layers.streams import GatedStreams
from engine.worker.model.decoder import NativeDecoder
from engine.worker.model.mtp_weights import MtpModule


class MtpHead(ABC):
    """The head's layers. `spec` describes its attention, whose place in the KV cache follows the decoder's layers."""

    # The states that the head reads and returns are this wide. They start with a final hidden state.
    state_width: int

    def __init__(self, module: MtpModule, decoder: NativeDecoder, layer: DecoderLayer, builder: Builder) -> None:
        self.cost = module.cost
        self._kernels = builder.kernels
        self._embed = decoder.embed
        self._rotary = decoder.rotary_of(module.template)
        self._embedding_norm = builder.norm(module.pre_fc_norm_embedding)
        self._hidden_norm = builder.norm(module.pre_fc_norm_hidden)
        self._fc_weight: Callable[[Tensor], BaseWeight] = (
            self._kernels.fp8_weight if builder.quantize == "fp8" else self._kernels.base_weight
        )
        self._layer = layer
        assert isinstance(self._layer.mixer, SelfAttention)
        self._attention = self._layer.mixer
        self.spec = self._attention.spec

    def context(self, batch: PackedBatch, rows: int, tables: Tables) -> PassContext:
        """Writes the kernels' tables for `forward`. The batch's segments must have no adapters."""
        return self._kernels.context(batch, rows, Mixers([self.spec], None), tables)

    @torch.no_grad()
    def forward(self, hidden: Tensor, next_tokens: Tensor, positions: Tensor, context: PassContext) -> Tensor:
        """Returns the head's hidden states, which stand in for the decoder's at the next positions."""
        return self._finish(self._layer(self._join(hidden, next_tokens), context, self._rotary(positions)))

    @torch.no_grad()
    def store_kv(
        self, hidden: Tensor, next_tokens: Tensor, positions: Tensor, cache: LayerCache, slots: Tensor
    ) -> None:
        """Only writes the keys and values that `forward` would write, which takes about a third of its weights."""
        qkv = self._attention.unadapted_qkv(self._attention_input(self._join(hidden, next_tokens)))
        self._kernels.store_kv(qkv, self.spec, self._rotary(positions), cache, slots)

    @abstractmethod
    def _join(self, hidden: Tensor, next_tokens: Tensor) -> Tensor:
        """Returns the layer's input."""

    @abstractmethod
    def _attention_input(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _finish(self, x: Tensor) -> Tensor:
        """Returns the head's states, given the layer's output."""


def build_head(
    module: MtpModule, decoder: NativeDecoder, config: Any, cache_dtype: torch.dtype, builder: Builder
) -> MtpHead:
    return (_StreamHead if decoder.streams > 1 else _PlainHead)(module, decoder, config, cache_dtype, builder)


class _PlainHead(MtpHead):
    """Qwen3.5's head."""

    def __init__(
        self, module: MtpModule, decoder: NativeDecoder, config: Any, cache_dtype: torch.dtype, builder: Builder
    ) -> None:
        layer = two_blocks(module.layers[0], len(decoder.attention), config, cache_dtype, builder)
        super().__init__(module, decoder, layer, builder)
        self.state_width = config.hidden_size
        self._fc = self._fc_weight(module.fc.weight)
        self._norm = builder.norm(module.norm)

    def _attention_input(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._layer.norms[0].before)[0]

    def _finish(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._norm)[0]

    def _join(self, hidden: Tensor, next_tokens: Tensor) -> Tensor:
        embeddings, _ = self._kernels.rms_norm(self._embed(next_tokens), self._embedding_norm)
        hidden, _ = self._kernels.rms_norm(hidden, self._hidden_norm)
        return self._fc.matmul(torch.cat([embeddings, hidden], 1))


class _StreamHead(MtpHead):
    """Qwen4's head, which projects each stream by the same matrix, and adds the projected embedding to each."""

    def __init__(
        self, module: MtpModule, decoder: NativeDecoder, config: Any, cache_dtype: torch.dtype, builder: Builder
    ) -> None:
        own: Any = module.layers[0]
        del own.self_attn.indexer
        layer = gated_streams(own, len(decoder.attention), config, cache_dtype, builder)
        super().__init__(module, decoder, layer, builder)
        self._size = config.hidden_size
        self.state_width = (1 + decoder.streams) * self._size
        self._fc_embedding = self._fc_weight(module.fc_embedding.weight)
        self._fc_hidden = self._fc_weight(module.fc_hidden.weight)
        self._first_gates = layer.gates[0]
        names = {child: name for name, child in module.named_modules()}
        self._last_gates = GatedStreams(module.hyper_connection_mixer, replace(builder, names=names))
        self._without_adapters = PassContext(self._kernels, LoopedLora([]), None, None, uses_full_weights=False)

    def _attention_input(self, x: Tensor) -> Tensor:
        return self._first_gates(x, self._without_adapters)[0]

    def _finish(self, x: Tensor) -> Tensor:
        return torch.cat([self._last_gates(x, self._without_adapters)[0], x], 1)

    def _join(self, hidden: Tensor, next_tokens: Tensor) -> Tensor:
        embeddings, _ = self._kernels.rms_norm(self._embed(next_tokens), self._embedding_norm)
        streams, _ = self._kernels.rms_norm(hidden[:, self._size :].contiguous(), self._hidden_norm)
        projected = self._fc_hidden.matmul(streams.view(-1, self._size)).view(len(hidden), -1, self._size)
        return (projected + self._fc_embedding.matmul(embeddings)[:, None]).flatten(1)
