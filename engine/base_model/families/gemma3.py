"""Gemma 3. Its multimodal checkpoints are served for text alone."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="gemma3_text",
    multimodal_type="gemma3",
    norm_offset=1.0,
    context_includes_rope_scaling=True,
    cookbook_prefix="language_model.model.",
)
