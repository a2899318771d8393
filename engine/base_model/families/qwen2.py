"""Qwen2 and Qwen2.5, which are Llama with biases on queries, keys and values."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(model_type="qwen2", llama_cpp_takes_adapters=True)
