"""gpt-oss, a mixture of experts with attention sinks and alternating sliding windows."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="gpt_oss",
    clamps_swiglu=True,
    interleaves_experts=True,
    shares_outer_factors=True,
    vllm_reads_staged_experts=True,
)
