"""The models of Qwen3.5's architecture whose MLPs are mixtures of experts, with one shared expert."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="qwen3_5_moe_text",
    multimodal_type="qwen3_5_moe",
    norm_offset=1.0,
    takes_images=True,
    shares_outer_factors=True,
    exports_short_targets=True,
    vllm_reads_staged_experts=True,
    vllm_adapts_output_layer=True,
)
