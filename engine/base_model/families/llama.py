"""Llama, which the defaults of `FamilySpec` describe."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(model_type="llama", vllm_adapts_output_layer=True, llama_cpp_takes_adapters=True)
