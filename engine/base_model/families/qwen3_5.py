"""The dense models of Qwen3.5's architecture, in which most layers have a gated delta net instead of attention."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="qwen3_5_text",
    multimodal_type="qwen3_5",
    norm_offset=1.0,
    takes_images=True,
    exports_short_targets=True,
    vllm_adapts_output_layer=True,
)
