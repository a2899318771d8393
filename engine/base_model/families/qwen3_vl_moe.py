"""The Qwen3-VL models whose MLPs are mixtures of experts."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="qwen3_vl_moe_text",
    multimodal_type="qwen3_vl_moe",
    takes_images=True,
    has_text_class=False,
    shares_outer_factors=True,
)
