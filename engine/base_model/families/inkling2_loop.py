"""Inkling-2-Mini, a mixture of experts whose middle layers run three times, each time with the same adapter.

It runs on the transformers backend, for text alone. New runs have the targets that hosted Tinker's have.
"""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="inkling2_loop_text",
    multimodal_type="inkling2_loop",
    layer=None,
    keeps_quantized_experts=True,
    can_tie_output_layer=False,
    # These are its routers, its convolutions and its message gates.
    has_float32_layers=True,
    # These were counted in autograd's saved tensors. Each layer reads all earlier blocks' outputs, in float32.
    kept_factor=2,
    input_factor=20,
    shares_outer_factors=True,
    auxiliary_modules=frozenset(
        {"sink_proj", "weight_proj", "q_message_gate", "k_message_gate", "v_message_gate", "mlp_message_gate"}
    ),
)
