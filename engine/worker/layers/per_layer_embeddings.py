"""The per-layer embeddings of Gemma 4's E series, which give each layer a small input of its own for every token."""

from typing import Any

import torch
from torch import Tensor

from engine.records.errors import StartupError
from engine.worker.kernels.interface import Kernels, PassContext
from engine.worker.kernels.specs import Activation, Norm
from engine.worker.layers.builder import Builder, LinearShard


class PerLayerEmbeddings:
    """Makes all layers' inputs from a table and from a projection of the main embeddings. No adapter changes them."""

    def __init__(self, decoder: Any, kernels: Kernels) -> None:
        self.table, self._projection = decoder.embed_tokens_per_layer, decoder.per_layer_model_projection
        if (rows := self.table.num_embeddings) < decoder.config.vocab_size:
            raise StartupError(
                f"{decoder.config.model_type} is not supported with per-layer embeddings for only {rows} of its "
                f"{decoder.config.vocab_size} tokens: choose another --base-model"
            )
        self._weight = kernels.base_weight(self._projection.weight)
        self._size = decoder.hidden_size_per_layer_input
        # Scaling a norm's input has the same effect as scaling its epsilon, which takes no kernel.
        eps = decoder.config.rms_norm_eps / decoder.per_layer_model_projection_scale**2
        self._norm = Norm(decoder.per_layer_projection_norm.weight, eps)
        self._scale = torch.tensor(decoder.per_layer_input_scale, device=self.table.weight.device)
        self.width: int = self.table.embedding_dim

    def __call__(self, tokens: Tensor, embeddings: Tensor, context: PassContext) -> Tensor:
        """Lends each layer its input, and returns the stand-in for `embeddings` that the first layer is to read."""
        assert context.cross_layer
        projected = self._projection(embeddings) if context.uses_full_weights else self._weight.matmul(embeddings)
        looked_up = self.table(tokens).view(-1, self._size)
        inputs = context.kernels.add_normed(looked_up, projected.view(-1, self._size), self._norm, self._scale)
        for layer, own in enumerate(inputs.view(len(tokens), -1, self._size).unbind(1)):
            if own.requires_grad:
                embeddings = context.cross_layer.lend(_key(layer), own, embeddings)
            else:
                context.cross_layer.lend_constant(_key(layer), own)
        return embeddings


class PerLayerGate:
    """A layer's last block. It is like a gated MLP, with the per-layer input in place of the up projection."""

    def __init__(self, module: Any, index: int, scale: Tensor, activation: Activation, builder: Builder) -> None:
        self._key, self._scale, self._shard = _key(index), scale, builder.shard
        self._own = builder.shard.of(module.hidden_size_per_layer_input, "features of per-layer embeddings")
        self._gate = builder.fused(LinearShard(module.per_layer_input_gate, [self._own]))
        self._down = builder.output(module.per_layer_projection, self._own)
        self._activation = activation
        self._norm = builder.norm(module.post_per_layer_input_norm)
        self.kept_width = 2 * len(self._norm.weight) + 3 * len(self._own)

    def __call__(self, x: Tensor, context: PassContext) -> Tensor:
        """Returns the layer's output, given that of its feed-forward block."""
        assert context.cross_layer
        # The view keeps the residual's gradient out of the sum over the ranks.
        gate = self._gate(self._shard.enter(x.view_as(x)), context)
        inputs, gate = context.cross_layer.borrow(self._key, gate)
        inner = context.kernels.gate(gate, inputs[:, self._own.start : self._own.stop], self._activation)
        y = self._shard.leave(self._down(inner, context))
        return context.kernels.add_normed(x, y, self._norm, self._scale)


def _key(layer: int) -> tuple[str, int]:
    return "per-layer input", layer
