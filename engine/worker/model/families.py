"""The architectures on the packed path, and how one of their layers becomes ours.

What a layer's own modules show, such as biases, norms on queries, sinks or experts, is read from them. The table has
only the rest. Each family is checked against transformers and PEFT in the tests, and each model again when it starts.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from engine.worker.kernels.specs import Activation
from engine.worker.layers.attention import SelfAttention
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer, FeedForward, Mixer, Norms
from engine.worker.layers.delta_net import GatedDeltaNet
from engine.worker.layers.experts import MixtureOfExperts
from engine.worker.layers.mamba import Mamba
from engine.worker.layers.mlp import Mlp

_GATED = {"silu": Activation("silu"), "gelu": Activation("gelu"), "gelu_pytorch_tanh": Activation("gelu_tanh")}


def _two_blocks(module: Any, index: int, config: Any, cache_dtype: torch.dtype, builder: Builder) -> DecoderLayer:
    """A mixer and then a feed-forward block, under Llama's names."""
    family, kinds = FAMILIES[config.model_type], getattr(config, "layer_types", None) or []
    recurrent_before = kinds[:index].count("linear_attention")
    first, second = builder.norm(module.input_layernorm), builder.norm(module.post_attention_layernorm)
    mixer: Mixer
    if hasattr(module, "linear_attn"):
        mixer = GatedDeltaNet(module.linear_attn, recurrent_before, builder)
    else:
        softcap = (config.attn_logit_softcapping or 0.0) if family.caps_attention else 0.0
        mixer = SelfAttention(module.self_attn, index - recurrent_before, first, softcap, cache_dtype, builder)

    activation = _GATED[_activation_name(config)]
    if family.clamps_swiglu:
        activation = Activation("clamped_swiglu", module.mlp.experts.alpha, module.mlp.experts.limit, interleaved=True)
    feed_forward = _feed_forward(module.mlp, activation, builder)

    if hasattr(module, "pre_feedforward_layernorm"):
        third, fourth = builder.norm(module.pre_feedforward_layernorm), builder.norm(module.post_feedforward_layernorm)
        return DecoderLayer(mixer, feed_forward, (Norms(first, second), Norms(third, fourth)), builder.shard)
    return DecoderLayer(mixer, feed_forward, (Norms(first), Norms(second)), builder.shard)


def _one_block(module: Any, index: int, config: Any, cache_dtype: torch.dtype, builder: Builder) -> DecoderLayer:
    """Nemotron-H's layer, which calls its block `mixer` whatever it is."""
    block, norms, kinds = module.mixer, (Norms(builder.norm(module.norm)),), config.layers_block_type
    alike_before = kinds[:index].count(kinds[index])
    if hasattr(block, "A_log"):
        return DecoderLayer(Mamba(block, alike_before, builder), None, norms, builder.shard)
    if hasattr(block, "q_proj"):
        attention = SelfAttention(block, alike_before, norms[0].before, 0.0, cache_dtype, builder)
        return DecoderLayer(attention, None, norms, builder.shard)
    return DecoderLayer(None, _feed_forward(block, Activation("squared_relu"), builder), norms, builder.shard)


def _feed_forward(module: Any, activation: Activation, builder: Builder) -> FeedForward:
    return (MixtureOfExperts if hasattr(module, "experts") else Mlp)(module, activation, builder)


class Family(NamedTuple):
    build_layer: Callable[[Any, int, Any, torch.dtype, Builder], DecoderLayer] = _two_blocks
    final_norm: str = "norm"
    norm_offset: float = 0.0  # RMSNorm scales by this plus its weight
    caps_attention: bool = False  # by the config's `attn_logit_softcapping`
    clamps_swiglu: bool = False
    activations: tuple[str, ...] = tuple(_GATED)  # that `build_layer` takes, as configs name them
    requires: tuple[tuple[str, object], ...] = ()  # keys of the config, and the only value that it takes for each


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
    "nemotron_h": Family(
        _one_block, "norm_f", activations=("relu2",), requires=(("mamba_hidden_act", "silu"), ("sliding_window", None))
    ),
}


def why_not_native(config: Any) -> str | None:
    if (family := FAMILIES.get(config.model_type)) is None:
        return f"{config.model_type} is not among the packed architectures"
    if _activation_name(config) not in family.activations:
        return f"its activation is {_activation_name(config)}"
    for key, value in family.requires:
        if getattr(config, key) != value:
            return f"its {key} is {getattr(config, key)}"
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


def why_no_kernels(config: Any) -> str | None:
    """Those of recurrent layers hold a head's whole keys at once."""
    sizes = {getattr(config, f"linear_{kind}_head_dim", 16) for kind in ("key", "value")}
    if len(sizes) > 1 or sizes - {16, 32, 64, 128}:
        return f"recurrent heads of {sizes}"
    head, state = getattr(config, "mamba_head_dim", 16), getattr(config, "ssm_state_size", 16)
    if head % 16 or state not in (16, 32, 64, 128, 256):
        return f"Mamba heads of {head} with a state of {state}"
    return None


def _activation_name(config: Any) -> str:
    names = (getattr(config, key, None) for key in ("hidden_activation", "mlp_hidden_act", "hidden_act"))
    return str(next(filter(None, names)))
