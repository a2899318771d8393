"""Nemotron-H and Nemotron 3, in which a layer is one of Mamba-2, attention, an MLP or a mixture of experts."""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="nemotron_h",
    layer="one_block",
    final_norm="norm_f",
    has_gates=False,
    activations=("relu2",),
    requires={"mamba_hidden_act": "silu", "sliding_window": None},
    shares_outer_factors=True,
    mlp_linears=frozenset({"up_proj", "down_proj", "fc1_latent_proj", "fc2_latent_proj"}),
    format_1_counts_mlps_as_attention=True,
    vllm_reads_staged_experts=True,
    vllm_adapts_output_layer=True,
)
