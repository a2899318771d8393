"""The dense Qwen3-VL models, which are Qwen3 with a vision tower."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="qwen3_vl_text",
    multimodal_type="qwen3_vl",
    takes_images=True,
    has_text_class=False,
)
