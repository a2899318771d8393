"""Tiny random models with a byte tokenizer, saved as real transformers folders.

`PUBLISHED[name](folder, **overrides)` writes a family in the layout that its makers publish.
"""

import json
import re
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 272
EOS = 256
CONTEXT_LENGTH = 1024

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT_LENGTH,
    "eos_token_id": EOS,
    "bos_token_id": None,
    "pad_token_id": None,
    # Large enough that attention and positions matter to the logprobs.
    "initializer_range": 0.1,
}

SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# With this budget, a token past position 18 attends to only some of the earlier ones. With so many heads, the indexer's
# scores are hardly ever 0, where transformers would break their ties in any way. The n-grams come second, so
# that their gradient matters.
QWEN4 = (
    GATED_DELTA_NET
    | EXPERTS
    | {"shared_expert_intermediate_size": 32, "output_gate_type": "sigmoid", "hc_lowrank": 16}
    | {"indexer_n_heads": 12, "indexer_head_dim": 32, "indexer_budget": 16}
    | {"layer_types": ["full_attention", "linear_attention"], "ple_layer_ids": [2]}
    | {"ple_embed_dim": 32, "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 100, "split_ngram_parts": 4}
)
NEMOTRON_H = {
    "hybrid_override_pattern": "M-M*",  # Mamba, an MLP, Mamba, attention; E is experts
    "num_hidden_layers": None,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
    "rescale_prenorm_residual": False,
}
# YaRN, and queries that grow every 16 tokens.
MINISTRAL_3 = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": CONTEXT_LENGTH / 16,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    }
}
# The global layers have fewer and larger heads, whose keys are also their values.
GEMMA_4 = SLIDING | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA_4 |= {"final_logit_softcapping": 30.0, "pad_token_id": 0}
# Each of the first two layers lends its keys and values, and the sliding one to two layers.
GEMMA_4_E_SERIES = {
    "num_hidden_layers": 5,
    "layer_types": [*SLIDING["layer_types"], "sliding_attention", *SLIDING["layer_types"]],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
VISION_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "patch_size": 2,
    "num_position_embeddings": 16,
    "initializer_range": 0.2,
}
DEEPSTACK = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
# A token is 4 by 4 pixels.
IMAGE_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 4 * 16, "longest_edge": 256 * 16},
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}
# The values of a 4-bit E2M1 code, in order.
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def config_for(model_type, **fields):
    """Skips the test under a release of transformers that is older than the model."""
    import pytest
    from transformers import CONFIG_MAPPING, AutoConfig

    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    return AutoConfig.for_model(model_type, **fields)


def save_tiny_model(folder: Path, model_type="llama", **overrides) -> Path:
    from transformers import AutoModelForCausalLM

    _save(folder, AutoModelForCausalLM, config_for(model_type, **SHAPE | overrides))
    if model_type == "nemotron_h":
        _rewrite(folder, _draw_nemotron_constants)
    if model_type.startswith("gemma4"):
        _rewrite(folder, _draw_gemma_4_constants)
    if model_type == "qwen4_moe_text":
        _rewrite(folder, _draw_qwen4_constants)
    return folder


def save_qwen3_5(folder: Path, **overrides) -> Path:
    """`Qwen3_5ForConditionalGeneration`, with tied embeddings as at 4B. `overrides` go to the text model."""
    return _save_with_vision_tower(folder, "qwen3_5", {"tie_word_embeddings": True} | overrides)


def save_qwen3_5_moe(folder: Path, **overrides) -> Path:
    """`Qwen3_5MoeForConditionalGeneration`, with each layer's experts stacked in two tensors."""
    text = EXPERTS | {"shared_expert_intermediate_size": 32} | overrides
    _save_with_vision_tower(folder, "qwen3_5_moe", text)
    _rewrite(folder, stack_experts)
    return folder


def save_qwen4_moe(folder: Path, **overrides) -> Path:
    """`Qwen4MoeForConditionalGeneration`, with its experts stacked and its n-gram table in shards."""
    _save_with_vision_tower(folder, "qwen4_moe", QWEN4 | overrides)
    _rewrite(folder, _draw_qwen4_constants)
    _rewrite(folder, stack_experts)
    return folder


def save_qwen3_vl(folder: Path, **overrides) -> Path:
    """Two of the tower's blocks feed the decoder's first layers."""
    return _save_with_vision_tower(folder, "qwen3_vl", overrides, DEEPSTACK)


def save_qwen3_vl_moe(folder: Path, **overrides) -> Path:
    """Experts are stacked, with their inputs first."""
    text = EXPERTS | {"moe_intermediate_size": 24} | overrides
    _save_with_vision_tower(folder, "qwen3_vl_moe", text, DEEPSTACK)
    _rewrite(folder, _put_inputs_first)
    return folder


def save_qwen3_moe(folder: Path, **overrides) -> Path:
    """Three tensors for each expert, as in `mlp.experts.0.down_proj.weight`."""
    return save_tiny_model(folder, "qwen3_moe", **EXPERTS | {"norm_topk_prob": True} | overrides)


def save_gpt_oss(folder: Path, *, plain: Path | None = None, **overrides) -> Path:
    """Experts in MXFP4. `plain` is a second folder to write, with exactly the same weights unquantized."""
    yarn = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 4.0, "truncate": False}
    shape = SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}
    shape["rope_parameters"] = yarn | {"original_max_position_embeddings": CONTEXT_LENGTH // 4}
    save_tiny_model(folder, "gpt_oss", **shape | overrides)
    _rewrite(folder, _draw_expert_biases)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    described = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return _quantize(folder, r"experts\.(gate_up|down)_proj$", _to_mxfp4, described, plain)


def save_nemotron_h(folder: Path, **overrides) -> Path:
    """Under `backbone`, with two tensors for each expert, and a config that spells its layers as a pattern."""
    shape = NEMOTRON_H | {"hybrid_override_pattern": "ME*-"} | overrides
    save_tiny_model(folder, "nemotron_h", **shape)
    config = json.loads((folder / "config.json").read_text())
    del config["layers_block_type"]
    pattern = shape["hybrid_override_pattern"]
    (folder / "config.json").write_text(
        json.dumps(config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}, indent=2)
    )
    return folder


def save_gemma4(folder: Path, **overrides) -> Path:
    """`Gemma4ForConditionalGeneration`, whose config gives the global heads as the published ones do."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = SHAPE | GEMMA_4 | {"hidden_size_per_layer_input": 0} | overrides
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 16}
    tower |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    config = AutoConfig.for_model("gemma4", text_config=dict(text), vision_config=tower)
    _save(folder, AutoModelForImageTextToText, config)
    _rewrite(folder, _draw_gemma_4_constants)
    described = json.loads((folder / "config.json").read_text())
    described["text_config"].pop("per_layer_config", None)
    described["text_config"] |= text
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    return folder


def save_gemma4_e_series(folder: Path, **overrides) -> Path:
    """The files hold keys and values for the layers that share another's too, which transformers ignores."""

    def add_unused(tensors):
        for name in [name for name in tensors if re.search(r"language_model.layers.0.self_attn.[kv]_", name)]:
            tensors[name.replace(".0.", ".2.")] = tensors[name]

    _rewrite(save_gemma4(folder, **GEMMA_4_E_SERIES | {"attention_k_eq_v": False} | overrides), add_unused)
    return folder


def save_gemma4_experts(folder: Path, **overrides) -> Path:
    return save_gemma4(folder, **GEMMA_4_EXPERTS | overrides)


def save_qwen3_fp8(folder: Path, *, plain: Path | None = None, **overrides) -> Path:
    return quantize_to_fp8(save_tiny_model(folder, "qwen3", **overrides), plain=plain)


def quantize_to_fp8(folder: Path, *, block=32, plain: Path | None = None) -> Path:
    """Rewrites any Qwen here in block FP8, in place. Published models have blocks of 128. `plain` as for gpt-oss."""
    _rewrite(folder, _unstack_experts)
    described = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}
    described["modules_to_not_convert"] = ["lm_head", "visual", "in_proj_a", "in_proj_b", "shared_expert_gate"]
    pattern = r"\.layers\..*(_proj|in_proj_qkv|in_proj_z)\.weight$"
    return _quantize(folder, pattern, lambda name, weight: _to_fp8(name, weight, block), described, plain)


def add_mtp_head(folder: Path) -> Path:
    """Adds a random MTP head under Qwen3.5's or Qwen4's names, shaped like the last attention layer."""

    def add(tensors):
        layer = max(name for name in tensors if name.endswith("self_attn.q_proj.weight")).partition("self_attn")[0]
        head = {name.replace(layer, "mtp.layers.0."): tensors[name] for name in tensors if name.startswith(layer)}
        if mixer := {name: tensors[name] for name in tensors if ".hyper_connection_mixer." in name}:
            head |= {re.sub(r".+(?=\.hyper_connection_mixer)", "mtp", name): each for name, each in mixer.items()}
            wide = head["mtp.pre_fc_norm_hidden.weight"] = head["mtp.hyper_connection_mixer.hc_norm.weight"]
            norm = head["mtp.pre_fc_norm_embedding.weight"] = wide[: len(head["mtp.layers.0.self_attn.o_proj.weight"])]
            head |= {f"mtp.fc_{name}.weight": norm.diag() for name in ("embedding", "hidden")}
        else:
            norm = head["mtp.layers.0.input_layernorm.weight"]
            head |= {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
            head["mtp.fc.weight"] = norm.new_zeros(len(norm), 2 * len(norm))
        for name, like in sorted(head.items()):
            drawn = like.clone().normal_(std=like.shape[-1] ** -0.5)
            tensors[name] = like + 2 * drawn if like.dim() == 1 else drawn

    _rewrite(folder, add)
    return folder


PUBLISHED = {
    "qwen3_5": save_qwen3_5,
    "qwen3_5_moe": save_qwen3_5_moe,
    "qwen4_moe": save_qwen4_moe,
    "qwen3_moe": save_qwen3_moe,
    "gpt_oss": save_gpt_oss,
    "nemotron_h": save_nemotron_h,
    "qwen3_fp8": save_qwen3_fp8,
}


def _save_with_vision_tower(folder, model_type, overrides, tower=None):
    from transformers import AutoModelForImageTextToText

    config = config_with_tower(model_type, overrides, tower)
    _save(folder, AutoModelForImageTextToText, config)
    processor = IMAGE_PROCESSOR | {"patch_size": config.vision_config.patch_size}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def config_with_tower(model_type, overrides, tower=None):
    is_hybrid, tower = model_type.startswith(("qwen3_5", "qwen4")), VISION_TOWER | (tower or {})
    text = SHAPE | (GATED_DELTA_NET if is_hybrid else {}) | overrides
    pairs = text["head_dim"] // (8 if is_hybrid else 2)  # that rotate, shared among three axes
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
    rope |= {"partial_rotary_factor": 0.25} if is_hybrid else {}
    return config_for(
        model_type,
        text_config={"rope_parameters": rope | {"mrope_section": sections}} | text,
        vision_config=tower | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        image_token_id=VOCAB_SIZE - 4,
        video_token_id=VOCAB_SIZE - 3,
        vision_start_token_id=VOCAB_SIZE - 2,
        vision_end_token_id=VOCAB_SIZE - 1,
    )


def _save(folder, auto_class, config):
    import torch
    from transformers import PreTrainedTokenizerFast

    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(["<|end|>", *(f"<|spare{n}|>" for n in range(VOCAB_SIZE - EOS - 1))])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def _rewrite(folder, change):
    """`change` edits the checkpoint's tensors, a dict, in place."""
    from safetensors.torch import load, save_file

    file = folder / "model.safetensors"
    tensors = load(file.read_bytes())
    change(tensors)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def stack_experts(tensors):
    import torch

    for prefix in [name.removesuffix(".0.down_proj.weight") for name in tensors if ".experts.0.down_proj" in name]:
        count = sum(name.startswith(prefix) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}


def _put_inputs_first(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].mT


def _unstack_experts(tensors):
    for prefix in [name.removesuffix(".gate_up_proj") for name in tensors if name.endswith("experts.gate_up_proj")]:
        gate, up = tensors.pop(f"{prefix}.gate_up_proj").chunk(2, dim=1)
        for part, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{prefix}.down_proj")}.items():
            tensors |= {f"{prefix}.{expert}.{part}_proj.weight": weight for expert, weight in enumerate(stack)}


def _draw_expert_biases(tensors):
    """transformers starts them at zero, which would hide a forgotten one."""
    for name in sorted(tensors):
        if name.endswith("_proj_bias"):
            tensors[name].normal_(std=0.1)


def _draw_nemotron_constants(tensors):
    """transformers starts these the same for every head, channel and expert, which would hide a wrong index."""
    for name in sorted(tensors):
        if name.endswith((".D", "norm.weight", "conv1d.bias", "_proj.bias", "e_score_correction_bias")):
            tensors[name] += tensors[name].clone().normal_(std=0.2)
        elif name.endswith("conv1d.weight"):
            tensors[name].normal_(std=0.5)
        elif name.endswith("dt_bias"):
            tensors[name].uniform_(-3, 0)


def _draw_gemma_4_constants(tensors):
    """transformers starts these at one. The norms of queries are small, since nothing else scales the scores."""
    for name in sorted(tensors):
        if re.search(r"(norm(_\d)?\.weight|layer_scalar|router\.\w*scale)$", name):
            tensors[name].uniform_(0.6, 1.4).mul_(0.2 if "q_norm" in name else 1)


def _draw_qwen4_constants(tensors):
    """transformers starts the norms and the n-grams' convolution at zero, and the table too small to matter."""
    for name in sorted(tensors):
        if re.search(r"(norm|norm_\w+|ple\.conv1d)\.weight$", name) and "visual" not in name:
            tensors[name] += tensors[name].clone().normal_(std=0.2)
        elif ".ngram_embedding." in name:
            tensors[name].normal_(std=0.3)


def _quantize(folder, pattern, encode, described, plain):
    """`encode(name, weight)` gives the tensors to store, and the weight that they stand for."""
    rounded = {}

    def change(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            stored, rounded[name] = encode(name, tensors.pop(name))
            tensors |= stored

    if plain:
        shutil.copytree(folder, plain, dirs_exist_ok=True)
    _rewrite(folder, change)
    if plain:
        _rewrite(plain, lambda tensors: tensors.update(rounded))
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": described}, indent=2))
    return folder


def _to_fp8(name, weight, block):
    import torch

    tiles = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))  # [rows, block, columns, block]
    scales = tiles.abs().amax(dim=(1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    stored = {name: codes.reshape(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
    return stored, (codes.float() * scales).reshape(weight.shape).to(weight.dtype)


def _to_mxfp4(name, weight):
    """Each 32 inputs share a power of two, and each byte holds two codes, the first in its low bits."""
    import torch

    values = torch.tensor(FP4_VALUES)
    groups = weight.float().mT.unflatten(-1, (-1, 32))  # [experts, outputs, groups, 32]
    exponents = (groups.abs().amax(-1, keepdim=True) / values.max()).log2().ceil()
    scaled = (groups / exponents.exp2()).contiguous()
    codes = torch.bucketize(scaled.abs(), (values[:7] + values[1:8]) / 2) + 8 * (scaled < 0)
    stored = {
        f"{name}_blocks": (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8),
        f"{name}_scales": (exponents[..., 0] + 127).to(torch.uint8),
    }
    return stored, (values[codes] * exponents.exp2()).flatten(-2).mT.to(weight.dtype)
