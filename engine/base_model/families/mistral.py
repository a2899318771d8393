"""Mistral, which is Llama with an optional sliding window."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(model_type="mistral")
