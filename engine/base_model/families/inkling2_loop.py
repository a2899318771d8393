"""Inkling-2-Mini, a mixture of experts whose middle layers run three times, each time with the same adapter.

It runs on the transformers backend, for text alone. Its adapters have the targets that hosted Tinker's have.
"""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="inkling2_loop_text",
    multimodal_type="inkling2_loop",
    layer=None,
    keeps_quantized_experts=True,
    can_tie_output_layer=False,
    # Its routers and convolutions need float32, and a fully fine-tuned model has all its weights in one dtype.
    takes_full_fine_tuning=False,
    # These were counted in autograd's saved tensors. Each layer reads all earlier blocks' outputs, in float32.
    kept_factor=2,
    input_factor=20,
    shares_outer_factors=True,
    unadapted_linears=r".*\.(sink_proj|weight_proj|\w+_message_gate\.\w+)",
)
