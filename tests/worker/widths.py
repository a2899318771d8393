"""Two layers of each family at a published model's widths, with a smaller vocabulary, and at most 128 experts."""

from tests.tiny import MINISTRAL_3


def _shape(hidden, heads, kv_heads, head_size, inner, **rest):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "vocab_size": 16384,
        "max_position_embeddings": 32768,
        "initializer_range": 0.02,
    } | rest


_GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SLIDING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}

WIDTHS = {
    "qwen3": _shape(4096, 32, 8, 128, 12288),
    # The queries grow every 64 tokens instead of every 16,384, so that short sequences show it.
    "ministral3": _shape(
        4096,
        32,
        8,
        128,
        14336,
        rope_parameters=MINISTRAL_3["rope_parameters"] | {"factor": 512.0, "original_max_position_embeddings": 64},
    ),
    "qwen3_5_text": _shape(4096, 16, 4, 256, 12288, **_GATED_DELTA_NET),
    "qwen3_moe": _shape(
        2048, 32, 4, 128, 768, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True
    ),
    "qwen3_5_moe_text": _shape(
        2048,
        16,
        2,
        256,
        512,
        **_GATED_DELTA_NET,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    # Its n-gram table has a thousandth of its rows.
    "qwen4_moe_text": _shape(2048, 16, 2, 256, 512, **_GATED_DELTA_NET)
    | {"num_experts": 64, "num_experts_per_tok": 8, "output_gate_type": "sigmoid", "eos_token_id": 0}
    | {"layer_types": ["full_attention", "linear_attention"], "ple_layer_ids": [2]}
    | {"ple_embed_dim": 1024, "ngram_vocab_size_base": 20_000, "split_ngram_parts": 4}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}},
    "gpt_oss": _shape(2880, 64, 8, 64, 2880, **_SLIDING, num_local_experts=32, num_experts_per_tok=4),
    "nemotron_h": _shape(
        *(2688, 32, 2, 128, 1856),
        hybrid_override_pattern="ME*M",  # a layer here is one block
        num_hidden_layers=4,
        mamba_num_heads=64,
        mamba_head_dim=64,
        chunk_size=32,  # only the oracle's, whose memory grows with it
        n_routed_experts=64,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        routed_scaling_factor=2.5,
    ),
    # Tied random embeddings give each token a logit near 30 for itself, where bfloat16 steps by 0.125.
    "gemma2": _shape(2304, 8, 4, 256, 9216, **_SLIDING, tie_word_embeddings=False),
    # This is E4B with the experts of 26B-A4B. Its last two layers take the keys and values of the first two.
    "gemma4_text": _shape(2560, 8, 2, 256, 10240, **_SLIDING, tie_word_embeddings=False)
    | {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": 16384}
    | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704},
    # This has 16 global heads of 512 on one KV head, whose keys are also its values.
    "gemma4_unified_text": _shape(3840, 16, 8, 256, 15360, **_SLIDING, tie_word_embeddings=False)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
