"""The architectures on the packed path, and how one of their layers becomes ours.

What a layer's own modules show, such as biases, norms on queries, sinks or experts, is read from them. The table has
only the rest. Each family is checked against transformers and PEFT in the tests, and each model again when it starts.
"""

import math
from typing import Any, NamedTuple

import torch

from engine.worker.kernels.specs import Activation
from engine.worker.layers.attention import SelfAttention
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer, FeedForward, Mixer
from engine.worker.layers.delta_net import GatedDeltaNet
from engine.worker.layers.experts import MixtureOfExperts
from engine.worker.layers.mlp import GatedMlp


class Family(NamedTuple):
    norm_offset: float = 0.0  # RMSNorm scales by this plus its weight
    caps_attention: bool = False  # by the config's `attn_logit_softcapping`
    clamps_swiglu: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
    "qwen3_vl_text": Family(),
    "qwen3_vl_moe_text": Family(),
    "qwen3_5_text": Family(norm_offset=1.0),
    "qwen3_5_moe_text": Family(norm_offset=1.0),
    "gemma": Family(norm_offset=1.0),
    "gemma2": Family(norm_offset=1.0, caps_attention=True),
    "gemma3_text": Family(norm_offset=1.0),
    "gpt_oss": Family(clamps_swiglu=True),
}

_ACTIVATIONS = {"silu": Activation("silu"), "gelu": Activation("gelu"), "gelu_pytorch_tanh": Activation("gelu_tanh")}


def why_unpackable(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"{config.model_type} is not among the packed architectures"
    if _activation_name(config) not in _ACTIVATIONS:
        return f"its activation is {_activation_name(config)}"
    if fixed_rope_length(config) < math.inf:
        return "its position encoding depends on the longest sequence in a pass"
    return None


def fixed_rope_length(config: Any) -> float:
    """Beyond it, rotary frequencies follow the longest sequence in a pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    parts = (part for part in (rope, *rope.values()) if isinstance(part, dict))
    lengths = (
        min(part.get("original_max_position_embeddings") or math.inf, config.max_position_embeddings)
        for part in parts
        if part.get("rope_type") in ("dynamic", "longrope")
    )
    return min(lengths, default=math.inf)


def build_layer(module: Any, index: int, config: Any, cache_dtype: torch.dtype, builder: Builder) -> DecoderLayer:
    family, kinds = FAMILIES[config.model_type], getattr(config, "layer_types", None) or []
    recurrent_before = kinds[:index].count("linear_attention")
    mixer: Mixer
    if hasattr(module, "linear_attn"):
        mixer = GatedDeltaNet(module.linear_attn, recurrent_before, builder)
    else:
        softcap = (config.attn_logit_softcapping or 0.0) if family.caps_attention else 0.0
        mixer = SelfAttention(module.self_attn, index - recurrent_before, softcap, cache_dtype, builder)

    activation = _ACTIVATIONS[_activation_name(config)]
    if family.clamps_swiglu:
        activation = Activation("clamped_swiglu", module.mlp.experts.alpha, module.mlp.experts.limit, interleaved=True)
    block = MixtureOfExperts if hasattr(module.mlp, "experts") else GatedMlp
    feed_forward: FeedForward = block(module.mlp, activation, builder)

    first, second = builder.norm(module.input_layernorm), builder.norm(module.post_attention_layernorm)
    if hasattr(module, "pre_feedforward_layernorm"):
        third, fourth = builder.norm(module.pre_feedforward_layernorm), builder.norm(module.post_feedforward_layernorm)
        return DecoderLayer(mixer, feed_forward, (first, third), (second, fourth), builder.shard)
    return DecoderLayer(mixer, feed_forward, (first, second), (None, None), builder.shard)


def _activation_name(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)
