"""Qwen4's per-layer embedding (PLE), which adds hashed embeddings of each token's last n-grams to every stream."""

from typing import Any

import torch
from torch import Tensor

from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.look_back import ConvolutionSpec, NgramSpec
from engine.worker.kernels.specs import NgramNorms, Ring
from engine.worker.layers.auxiliary import AuxiliaryLinear
from engine.worker.layers.builder import Builder


class NgramEmbedding:
    """Each stream gates the embeddings' value by how well it matches their key, and a convolution adds context."""

    def __init__(self, module: Any, builder: Builder) -> None:
        hashed, convolution = module.ple_embedding, module.conv1d
        self._ngrams = NgramSpec(
            table=hashed.ngram_embedding.weight,
            multipliers=hashed.layer_multipliers,
            head_rows=hashed.ngram_heads_vocab_sizes,
            first_rows=hashed.ngram_heads_offsets,
            heads_per_length=hashed.heads_per_ngram,
            end_token=hashed.eos_token_id,
            ring=Ring(1, torch.int64, hashed.ngram_size - 1),
        )
        width = convolution.out_channels
        ring = Ring(width, builder.dtype, module.short_conv_state_len)
        self._convolution = ConvolutionSpec(convolution.weight, convolution.dilation[0], ring)
        self._keys, self._value = AuxiliaryLinear(module.key_proj, builder), AuxiliaryLinear(module.value_proj, builder)
        self._norms = NgramNorms(*map(builder.norm, (module.norm_query, module.norm_key, module.norm_conv)))
        self.rings = [self._ngrams.ring, ring]
        # The keys and the value are kept in float32.
        self.kept_width = 2 * width + (width + module.hidden_size) * 4 // builder.dtype.itemsize

    def __call__(self, streams: Tensor, context: PassContext) -> Tensor:
        assert context.look_back and context.tokens is not None
        embeddings = context.look_back.embed_ngrams(context.tokens, self._ngrams)
        keys, value = self._keys(embeddings, context), self._value(embeddings, context)
        if not context.uses_full_weights:
            # Only stored and imported adapters change this layer. A run's journal replays to the steps that its client
            # saw only if their matrices get no gradient, as in release 0.2.
            keys, value = keys.detach(), value.detach()
        streams, normed = context.kernels.gate_ngrams(streams, keys, value, self._norms)
        return streams + context.look_back.convolve(normed, self._convolution)
