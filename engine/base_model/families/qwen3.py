"""The dense Qwen3 models, which are Llama with norms on queries and keys."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(model_type="qwen3", vllm_adapts_output_layer=True, llama_cpp_takes_adapters=True)
