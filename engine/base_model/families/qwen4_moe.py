"""Qwen4 with experts: Qwen3.5's blocks on gated residual streams, with sparse attention and n-gram embeddings."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="qwen4_moe_text",
    multimodal_type="qwen4_moe",
    layer="gated_streams",
    final_norm="hyper_connection_mixer",
    norm_offset=1.0,
    activations=("silu",),
    requires={"indexer_compress_ratio": 4, "ngram_size": 3, "ple_conv_kernel_size": 4},
    takes_images=True,
    shares_outer_factors=True,
    auxiliary_modules=frozenset({"attn_hyper_connection", "mlp_hyper_connection", "indexer", "ple"}),
    exports_short_targets=True,
)
