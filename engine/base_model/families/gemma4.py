"""Gemma 4: dense, with experts, and the E series. They are served for text alone."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="gemma4_text",
    multimodal_type="gemma4",
    layer="gemma4",
    padded_placeholders=("image_token_id", "video_token_id", "audio_token_id"),
    shares_outer_factors=True,
    auxiliary_modules=frozenset({"router"}),
)
