"""A tiny model of each family, with all that is particular to it switched on."""

import torch
from safetensors.torch import load, save_file

from tests.tiny import (
    EXPERTS,
    GATED_DELTA_NET,
    GEMMA_4,
    GEMMA_4_E_SERIES,
    GEMMA_4_EXPERTS,
    MINISTRAL_3,
    NEMOTRON_H,
    QWEN4,
    SLIDING,
    save_tiny_model,
)

NATIVE = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 8},
    "ministral3": MINISTRAL_3,
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": GATED_DELTA_NET,
    "qwen3_5_moe_text": GATED_DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen4_moe_text": QWEN4,
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **SLIDING},
    "gemma3_text": SLIDING,
    "gemma4_text": GEMMA_4 | GEMMA_4_E_SERIES | GEMMA_4_EXPERTS,
    "gemma4_unified_text": GEMMA_4,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING},
    "nemotron_h": NEMOTRON_H
    | {"hybrid_override_pattern": "ME*M-", "use_bias": True, "mlp_bias": True, "moe_latent_size": 32}
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "time_step_limit": (0.05, 1.0)},
}
THROUGH_TRANSFORMERS = {
    "phi3": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def save_family(folder, model_type, **overrides):
    """Recurrent heads remember for hundreds of tokens, so that a wrong state shows. transformers' forget at once."""
    config = (NATIVE | THROUGH_TRANSFORMERS)[model_type] | overrides
    file = save_tiny_model(folder, model_type, **config) / "model.safetensors"
    tensors = load(file.read_bytes())
    slow = {name: torch.linspace(-6, 0, len(tensor)) for name, tensor in tensors.items() if name.endswith("A_log")}
    save_file(tensors | slow, file, {"format": "pt"})
    return folder
