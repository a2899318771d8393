"""Holds the `config.json` of each model that is measured with random weights, in its published layout."""

from typing import Any, TypeAlias

Shape: TypeAlias = dict[str, Any]

_HYBRID_PERIOD = ("linear_attention", "linear_attention", "linear_attention", "full_attention")


def _layer_types(period: tuple[str, ...], layers: int) -> list[str]:
    return [period[layer % len(period)] for layer in range(layers)]


def _qwen3(*, layers: int, hidden: int, heads: int, kv_heads: int = 8, **others: Any) -> Shape:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 151936,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
        **others,
    }


def _qwen3_5(*, layers: int, hidden: int, heads: int, kv_heads: int = 4, tied: bool = False, **others: Any) -> Shape:
    model_type, name = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in others else ("qwen3_5", "Qwen3_5")
    text = {
        "model_type": f"{model_type}_text",
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "layer_types": _layer_types(_HYBRID_PERIOD, layers),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
        "rope_parameters": _three_axis_rope([11, 11, 10]),
        "tie_word_embeddings": tied,
        "eos_token_id": 248044,
        **others,
    }
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        # The vision tower has one layer, since no workload has images.
        "vision_config": {"depth": 1, "out_hidden_size": hidden},
        "tie_word_embeddings": tied,
    }


def _three_axis_rope(sections: list[int]) -> dict[str, Any]:
    return {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": sections,
    }


def published_files(shape: Shape) -> dict[str, Shape]:
    """Returns the JSON files of the model as it is published, by name. They tell of all that it has to hold in memory.

    Qwen3.5 and later have a whole vision tower and an MTP head there, which the workloads do without.
    """
    if "vision_config" not in shape:
        return {"config.json": shape}
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "spatial_merge_size": 2}
    config = with_text_config(shape, mtp_num_hidden_layers=1)
    config |= {"vision_config": shape["vision_config"] | tower, "image_token_id": 248056}
    return {"config.json": config, "preprocessor_config.json": {"patch_size": 16}}


def text_config(shape: Shape) -> Shape:
    text: Shape = shape.get("text_config", shape)
    return text


def first_layers(shape: Shape, layers: int) -> Shape:
    """Returns the shape cut to its first layers, with the same widths and the same pattern of layers."""
    text = text_config(shape)
    pattern = {"layer_types": text["layer_types"][:layers]} if "layer_types" in text else {}
    if shared := text.get("num_kv_shared_layers"):
        # The same share of the layers take others' keys and values, but a layer of each kind must come before them.
        after_each_kind = max(0, layers - 1 - text["layer_types"].index("full_attention"))
        pattern["num_kv_shared_layers"] = min(layers * shared // text["num_hidden_layers"], after_each_kind)
    if "ple_layer_ids" in text:
        pattern["ple_layer_ids"] = [layer for layer in text["ple_layer_ids"] if layer <= layers]
        # The n-gram table is cut by the same share. A token reads as many of its rows as before.
        pattern["ngram_vocab_size_base"] = text["ngram_vocab_size_base"] * layers // text["num_hidden_layers"]
    return with_text_config(shape, num_hidden_layers=layers, **pattern)


def with_text_config(shape: Shape, **changes: Any) -> Shape:
    """Returns the shape with these changes to its language model."""
    text = text_config(shape) | changes
    return shape | {"text_config": text} if "text_config" in shape else text


QWEN3_0_6B = _qwen3(layers=28, hidden=1024, heads=16, intermediate_size=3072, tie_word_embeddings=True)
# This model needs YaRN for long sequences.
QWEN3_8B = _qwen3(layers=36, hidden=4096, heads=32, intermediate_size=12288) | {
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
}
QWEN3_30B_A3B = _qwen3(layers=48, hidden=2048, heads=32, kv_heads=4, intermediate_size=6144) | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_4B = _qwen3_5(layers=32, hidden=2560, heads=16, intermediate_size=9216, tied=True)
QWEN3_5_9B = _qwen3_5(layers=32, hidden=4096, heads=16, intermediate_size=12288)
QWEN3_8_27B = _qwen3_5(layers=64, hidden=5120, heads=24, intermediate_size=17408, linear_num_value_heads=48)
QWEN3_6_35B_A3B = _qwen3_5(
    layers=40,
    hidden=2048,
    heads=16,
    kv_heads=2,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
# These two shapes are transformers' defaults, without the vision tower that their published checkpoints have.
MISTRAL_SMALL_24B: Shape = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "vocab_size": 131072,
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 32768,
    "max_position_embeddings": 131072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e9},
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MINISTRAL_3_8B = MISTRAL_SMALL_24B | {
    "architectures": ["Ministral3ForCausalLM"],
    "model_type": "ministral3",
    "num_hidden_layers": 34,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
# The published config was not at hand. The table's width follows from its published size of 38.15 GiB. The layer that
# has it and the sigmoid are guesses from Qwen3.8-Flash-Next. The streams and the indexer have transformers' defaults.
QWEN4_35B_A3B = with_text_config(
    QWEN3_6_35B_A3B | {"architectures": ["Qwen4MoeForConditionalGeneration"], "model_type": "qwen4_moe"},
    model_type="qwen4_moe_text",
    ple_layer_ids=[2],
    ple_embed_dim=1024,
    ngram_vocab_size_base=20_000_000,
    output_gate_type="sigmoid",
)
SMOLLM2_135M: Shape = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 1536,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT_OSS_20B: Shape = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_hidden_layers": 24,
    "layer_types": _layer_types(("sliding_attention", "full_attention"), 24),
    "sliding_window": 128,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "eos_token_id": 200002,
}
GPT_OSS_120B = GPT_OSS_20B | {
    "num_hidden_layers": 36,
    "layer_types": _layer_types(("sliding_attention", "full_attention"), 36),
    "num_local_experts": 128,
}


def _gemma4(*, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **others: Any) -> Shape:
    """Returns the config of the language model alone. The published ones wrap it together with towers."""
    return {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "num_hidden_layers": layers,
        "layer_types": _layer_types((*["sliding_attention"] * 5, "full_attention"), layers),
        "sliding_window": 1024,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    } | others


# These sizes are as other projects quote the published configs. The rotary settings are transformers' defaults.
GEMMA4_E4B = _gemma4(layers=42, hidden=2560, inner=10240, heads=8, kv_heads=2) | {
    "sliding_window": 512,
    "num_kv_shared_layers": 18,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
}
GEMMA4_31B = _gemma4(layers=60, hidden=5376, inner=21504, heads=32, kv_heads=16) | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
}
GEMMA4_26B_A4B = _gemma4(layers=30, hidden=2816, inner=2112, heads=16, kv_heads=8) | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}

_TINY: Shape = {"vocab_size": 512, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 1}

TINY = _qwen3(layers=2, hidden=64, heads=4, kv_heads=2, intermediate_size=96, tie_word_embeddings=True) | _TINY
TINY_HYBRID = _qwen3_5(
    layers=2,
    hidden=64,
    heads=4,
    kv_heads=2,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters=_three_axis_rope([1, 1, 0]),
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=32,
    **_TINY,
)
# This has the vocabulary of Qwen3.5-9B and both of its kinds of layer, so requests and caching are as with that model.
NARROW_QWEN3_5 = _qwen3_5(
    layers=2,
    hidden=16,
    heads=1,
    kv_heads=1,
    tied=True,
    head_dim=16,
    intermediate_size=16,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=1,
    linear_num_value_heads=1,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters=_three_axis_rope([1, 1, 0]),
)
TINY_GPT_OSS = first_layers(GPT_OSS_20B, 2) | {
    "sliding_window": 16,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 32,
    "num_local_experts": 8,
    **_TINY,
}
TINY_GEMMA4 = _gemma4(layers=4, hidden=64, inner=96, heads=4, kv_heads=2) | {
    "layer_types": _layer_types(("sliding_attention", "full_attention"), 4),
    "sliding_window": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": _TINY["vocab_size"],
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    **_TINY,
}
