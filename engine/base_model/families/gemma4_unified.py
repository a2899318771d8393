"""The dense Gemma 4 models that take images and sound without a tower. They are served for text alone."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="gemma4_unified_text",
    multimodal_type="gemma4_unified",
    layer="gemma4",
    padded_placeholders=("image_token_id", "video_token_id", "audio_token_id"),
)
