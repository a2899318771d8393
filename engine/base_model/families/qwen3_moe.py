"""The Qwen3 models whose MLPs are mixtures of experts."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="qwen3_moe",
    shares_outer_factors=True,
    exports_pair_for_each_expert=True,
    vllm_reads_staged_experts=True,
    vllm_adapts_output_layer=True,
)
