"""Llama 4, which runs on the transformers backend. Its multimodal class names the decoder in its own way."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="llama4_text",
    multimodal_type="llama4",
    layer=None,
    nests_language_model=False,
)
