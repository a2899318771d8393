"""Gemma 2, which also normalizes each block's output and soft-caps its attention scores."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="gemma2",
    norm_offset=1.0,
    caps_attention=True,
    llama_cpp_ties_output_layer=True,
)
