"""Turns one of transformers' decoder layers into a native one.

What the layer's own modules show, such as biases, norms on queries, sinks or experts, is read from them. The rest
comes from the family's file. Each family is checked against transformers and PEFT in the tests, and each model is
checked again when it starts.
"""

from collections.abc import Sequence
from typing import Any

import torch

from engine.base_model.families import family_of
from engine.base_model.family_spec import FamilySpec
from engine.records.errors import StartupError
from engine.worker.kernels.specs import Activation
from engine.worker.layers.attention import SelfAttention, SharedKvAttention
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer, FeedForward, Mixer, Norms
from engine.worker.layers.delta_net import GatedDeltaNet
from engine.worker.layers.experts import MixtureOfExperts
from engine.worker.layers.gemma4_layer import ExpertsBesideMlp, Gemma4Layer
from engine.worker.layers.mamba import Mamba
from engine.worker.layers.mlp import Mlp
from engine.worker.layers.ngrams import NgramEmbedding
from engine.worker.layers.per_layer_embeddings import PerLayerGate
from engine.worker.layers.streams import GatedStreams, StreamLayer

# The keys are the names that configs use.
_ACTIVATIONS = {
    "silu": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "relu2": Activation("squared_relu"),
}


def build_layer(
    module: Any, earlier: Sequence[DecoderLayer], config: Any, cache_dtype: torch.dtype, builder: Builder
) -> DecoderLayer:
    """Returns the native layer that takes over the weights of `module`, and that follows the `earlier` ones.

    `config` is the language model's.
    """
    family, index = family_of(config.model_type), len(earlier)
    if family.layer == "gemma4":
        return _gemma4(module, earlier, config, cache_dtype, builder)
    if family.layer == "one_block":
        return _one_block(module, index, config, family, cache_dtype, builder)
    kinds = getattr(config, "layer_types", None) or []
    recurrent_before = kinds[:index].count("linear_attention")
    alike_before = recurrent_before if hasattr(module, "linear_attn") else index - recurrent_before
    if family.layer == "gated_streams":
        return gated_streams(module, alike_before, config, cache_dtype, builder)
    return two_blocks(module, alike_before, config, cache_dtype, builder)


def activation_name(config: Any) -> str:
    """Returns the name of the MLPs' activation, which configs keep under one of several keys."""
    names = (getattr(config, key, None) for key in ("hidden_activation", "mlp_hidden_act", "hidden_act"))
    return str(next(filter(None, names)))


def two_blocks(module: Any, alike_before: int, config: Any, cache_dtype: torch.dtype, builder: Builder) -> DecoderLayer:
    """Builds a layer that has a token mixer and then a feed-forward block, under Llama's names.

    `alike_before` counts the earlier layers that have the same kind of mixer.
    """
    family = family_of(config.model_type)
    first, second = builder.norm(module.input_layernorm), builder.norm(module.post_attention_layernorm)
    mixer: Mixer
    if hasattr(module, "linear_attn"):
        mixer = GatedDeltaNet(module.linear_attn, alike_before, builder)
    else:
        softcap = (config.attn_logit_softcapping or 0.0) if family.caps_attention else 0.0
        mixer = SelfAttention(module.self_attn, alike_before, first, softcap, cache_dtype, builder)
    feed_forward = _feed_forward(module.mlp, config, family, builder)

    if hasattr(module, "pre_feedforward_layernorm"):
        third, fourth = builder.norm(module.pre_feedforward_layernorm), builder.norm(module.post_feedforward_layernorm)
        return DecoderLayer(mixer, feed_forward, (Norms(first, second), Norms(third, fourth)), builder.shard)
    return DecoderLayer(mixer, feed_forward, (Norms(first), Norms(second)), builder.shard)


def gated_streams(
    module: Any, alike_before: int, config: Any, cache_dtype: torch.dtype, builder: Builder
) -> StreamLayer:
    """Builds a layer whose two blocks read from several residual streams. The arguments are those of `two_blocks`."""
    if builder.shard.ranks > 1:
        raise StartupError(f"--tensor-parallel-size does not support {config.model_type}: leave it out")
    gates = GatedStreams(module.attn_hyper_connection, builder), GatedStreams(module.mlp_hyper_connection, builder)
    mixer: Mixer
    if hasattr(module, "linear_attn"):
        mixer = GatedDeltaNet(module.linear_attn, alike_before, builder)
    else:
        mixer = SelfAttention(module.self_attn, alike_before, gates[0].bounding_norm, 0.0, cache_dtype, builder)
    return StreamLayer(
        mixer=mixer,
        feed_forward=_feed_forward(module.mlp, config, family_of(config.model_type), builder),
        norms=(),
        shard=builder.shard,
        gates=gates,
        ngrams=NgramEmbedding(module.ple, builder) if module.ple else None,
    )


def _one_block(
    module: Any, index: int, config: Any, family: FamilySpec, cache_dtype: torch.dtype, builder: Builder
) -> DecoderLayer:
    """Builds a layer that has a single block, which is called `mixer` whatever its kind."""
    block = module.mixer
    norms = (Norms(builder.norm(module.norm)),)
    kinds = config.layers_block_type
    alike_before = kinds[:index].count(kinds[index])
    if hasattr(block, "A_log"):
        return DecoderLayer(Mamba(block, alike_before, builder), None, norms, builder.shard)
    if hasattr(block, "q_proj"):
        attention = SelfAttention(block, alike_before, norms[0].before, 0.0, cache_dtype, builder)
        return DecoderLayer(attention, None, norms, builder.shard)
    return DecoderLayer(None, _feed_forward(block, config, family, builder), norms, builder.shard)


def _gemma4(
    module: Any, earlier: Sequence[DecoderLayer], config: Any, cache_dtype: torch.dtype, builder: Builder
) -> DecoderLayer:
    """Builds a layer of Gemma 4, whose last few layers may take the keys and values of an earlier one of their kind."""
    index, kinds = len(earlier), config.layer_types
    owners = len(kinds) - config.num_kv_shared_layers
    source = max(at for at, kind in enumerate(kinds[:owners]) if kind == kinds[index])
    around_attention = Norms(builder.norm(module.input_layernorm), builder.norm(module.post_attention_layernorm))
    attention: Mixer
    if index < owners:
        lends_kv = index == source and kinds[index] in kinds[owners:]
        attention = SelfAttention(module.self_attn, index, around_attention.before, 0.0, cache_dtype, builder, lends_kv)
    else:
        lender = earlier[source].mixer
        assert isinstance(lender, SelfAttention)
        attention = SharedKvAttention(module.self_attn, lender, builder)
    activation = _ACTIVATIONS[activation_name(config)]
    mlp = Mlp(module.mlp, activation, builder)
    experts = ExpertsBesideMlp(module, activation, builder) if hasattr(module, "experts") else None
    # Whichever block comes last scales the layer's output.
    scale = module.layer_scalar
    has_gate = hasattr(module, "per_layer_input_gate")
    gate = PerLayerGate(module, index, scale, activation, builder) if has_gate else None
    before, after = builder.norm(module.pre_feedforward_layernorm), builder.norm(module.post_feedforward_layernorm)
    norms = around_attention, Norms(before, after, None if gate else scale)
    return Gemma4Layer(attention, mlp, norms, builder.shard, experts, gate)


def _feed_forward(module: Any, config: Any, family: FamilySpec, builder: Builder) -> FeedForward:
    activation = _ACTIVATIONS[activation_name(config)]
    if family.clamps_swiglu:
        experts = module.experts
        activation = Activation("clamped_swiglu", experts.alpha, experts.limit, interleaved=family.interleaves_experts)
    if hasattr(module, "experts"):
        return MixtureOfExperts(module, activation, builder)
    return Mlp(module, activation, builder)
