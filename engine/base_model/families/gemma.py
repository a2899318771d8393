"""The first Gemma, whose norms store their weights less one."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(model_type="gemma", norm_offset=1.0, llama_cpp_ties_output_layer=True)
