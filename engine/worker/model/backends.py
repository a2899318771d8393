"""Chooses a model's backend, kernels and numerics, and says why whenever it cannot have the best ones.

The native backend runs our own layers on packed batches. The transformers backend runs transformers' layers on padded
batches, which is slower but takes almost any architecture.
"""

import math
from typing import Any

from engine.base_model.families import family_of
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.layers.assembly import activation_name


def why_not_native(config: Any) -> str | None:
    """Returns why a language model needs the transformers backend, or None if the native backend can run it."""
    family = family_of(config.model_type)
    if family.layer is None:
        return f"{config.model_type} is not among the native architectures"
    if activation_name(config) not in family.activations:
        return f"its activation is {activation_name(config)}"
    for key, value in family.requires.items():
        if getattr(config, key) != value:
            return f"its {key} is {getattr(config, key)}"
    if family.layer == "gated_streams" and "linear_attention" not in config.layer_types:
        return "it has no recurrent layer, in whose state its other layers would keep their latest inputs"
    if fixed_rope_length(config) < math.inf:
        return "its position encoding depends on the longest sequence in a batch"
    return None


def keeps_quantized(config: Any) -> bool:
    """Returns whether a language model's layers can use weights as their checkpoint has quantized them."""
    return not why_not_native(config) or family_of(config.model_type).keeps_quantized_experts


def has_shared_outer_layout(config: Any) -> bool:
    """Returns whether a language model's experts get the `shared_outer` layout. This is part of the stored format.

    A native family's configs that take the transformers backend have only ever had the `per_expert` layout.
    """
    family = family_of(config.model_type)
    return not why_not_native(config) or (family.layer is None and family.shares_outer_factors)


def runs_per_layer(config: Any) -> float:
    """Returns how often a token passes through a layer on average. Each run of a looped layer has its own cache."""
    return float(getattr(config, "total_num_hidden_layers", config.num_hidden_layers) / config.num_hidden_layers)


def experts_per_token(config: Any) -> int:
    """Returns how many of a layer's experts each token chooses, or 0 if the config names no such number."""
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0


def fixed_rope_length(config: Any) -> float:
    """Returns the length beyond which the rotary frequencies depend on the longest sequence in a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    parts = (part for part in (rope, *rope.values()) if isinstance(part, dict))
    lengths = (
        min(part.get("original_max_position_embeddings") or math.inf, config.max_position_embeddings)
        for part in parts
        if part.get("rope_type") in ("dynamic", "longrope")
    )
    return min(lengths, default=math.inf)


def why_no_kernels(config: Any) -> str | None:
    """Returns why the Triton kernels cannot run a native model, or None if they can.

    The kernels of recurrent layers hold all of a head's keys at once, so they take only some sizes of head.
    """
    sizes = {getattr(config, f"linear_{kind}_head_dim", 16) for kind in ("key", "value")}
    if len(sizes) > 1 or sizes - {16, 32, 64, 128}:
        return f"recurrent heads of {sizes}"
    head, state = getattr(config, "mamba_head_dim", 16), getattr(config, "ssm_state_size", 16)
    if head % 16 or state not in (16, 32, 64, 128, 256):
        return f"Mamba heads of {head} with a state of {state}"
    return None


def choose_numerics(settings: WorkerSettings, has_kernels: bool, not_native: str | None) -> bool:
    """Returns whether numerics are exact: a token then has the same bits however it is computed and batched.

    `not_native` is the result of `why_not_native`. Raises `StartupError` if exact numerics were demanded in vain.
    """
    obstacle = None
    if not_native:
        obstacle = f"this model takes the transformers backend: {not_native}"
    elif not has_kernels:
        obstacle = "it needs the GPU kernels, and so a GPU, bfloat16, Triton and a C compiler"
    if obstacle and settings.numerics == "exact":
        raise StartupError(f"--numerics exact cannot be kept here, since {obstacle}")
    return not obstacle and settings.numerics != "fast"
