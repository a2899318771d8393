"""Gemma 3n, which runs on the transformers backend and states its context length as Gemma 3 does."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="gemma3n_text",
    multimodal_type="gemma3n",
    layer=None,
    context_includes_rope_scaling=True,
)
