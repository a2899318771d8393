"""What a model family's file can say. It is plain data, so that the server reads it without torch as the worker does.

A family states only what differs from Llama and cannot be read from transformers' modules. The worker finds biases,
norms on queries and keys, attention sinks, sliding windows, experts and recurrent layers by looking at those modules.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class TiktokenSpec(NamedTuple):
    """What a tokenizer needs beside tiktoken's ranks."""

    # This regular expression cuts text into the pieces that are then merged.
    pattern: str
    # These tokens follow the ranks, unless tokenizer_config.json lists them. Those that start with `<|` are special.
    added_tokens: tuple[str, ...]
    end_token: str


@dataclass(frozen=True)
class FamilySpec:
    """One architecture of transformers, as the server, the worker and the adapters' converters need to know it."""

    # This is the `model_type` in the language model's config.
    model_type: str
    # This is the `model_type` of checkpoints that wrap the language model together with a vision tower.
    multimodal_type: str | None = None

    # The native backend builds its layers from the next group of fields.

    # With "two_blocks", a layer has a token mixer and then a feed-forward block, under Llama's names. With "one_block",
    # it has a single block of any kind, called `mixer`. "gemma4" is `Gemma4Layer`, and "gated_streams" `StreamLayer`.
    # With None, the family runs on the transformers backend.
    layer: Literal["two_blocks", "one_block", "gemma4", "gated_streams"] | None = "two_blocks"
    # This is the decoder's attribute that holds the norm after the last layer.
    final_norm: str = "norm"
    # RMSNorm scales by its weight plus this number.
    norm_offset: float = 0.0
    # Attention scores are soft-capped by the config's `attn_logit_softcapping`.
    caps_attention: bool = False
    # Queries grow with their position, by the `llama_4_scaling_beta` of the config's `rope_parameters`.
    grows_queries: bool = False
    # MLPs and experts have a gate projection. Without one, new runs on experts have only the `shared_outer` layout.
    has_gates: bool = True
    # The experts use a clamped SwiGLU, with the `alpha` and `limit` of their module.
    clamps_swiglu: bool = False
    # The outputs of the experts' `gate_up_proj` alternate between gate and up, and its inputs are its first dimension.
    interleaves_experts: bool = False
    # A config that names another activation, or has another value for a required key, takes the transformers backend.
    activations: tuple[str, ...] = ("silu", "gelu", "gelu_pytorch_tanh")
    requires: Mapping[str, object] = field(default_factory=dict)

    # The next group is about reading a checkpoint.

    # The multimodal checkpoints take images, through a tower that `worker/model/vision.py` can run.
    takes_images: bool = False
    # These keys of the multimodal config name tokens that are read as padding where they stand for no image or sound.
    padded_placeholders: tuple[str, ...] = ()
    # transformers can load the language model of a multimodal checkpoint without its tower.
    has_text_class: bool = True
    # Even on the transformers backend, the experts stay as the checkpoint has quantized them.
    keeps_quantized_experts: bool = False
    # Without this, the output layer is never the embeddings, even if a config does not say so.
    can_tie_output_layer: bool = True
    # Some layers need float32. A fully fine-tuned model has all its weights in one dtype, so that must be float32.
    has_float32_layers: bool = False
    # On the transformers backend, a layer keeps so many times its estimate for the backward pass, and so many times its
    # input if it is recomputed.
    kept_factor: int = 1
    input_factor: int = 1
    # `max_position_embeddings` already includes the factor by which the rotary positions are scaled.
    context_includes_rope_scaling: bool = False
    # The family's tokenizer is published as tiktoken's ranks, with a class of its own.
    tiktoken: TiktokenSpec | None = None
    # This file beside the family's own has the chat template for checkpoints without one.
    chat_template: str | None = None

    # The next group decides which tensors a run has. It is part of the stored format, so a release must not change it.

    # New runs share the LoRA factors on the hidden side among all experts (the `shared_outer` layout).
    shares_outer_factors: bool = False
    # `train_mlp` covers linear layers with these names, even though no parent of theirs is named like an MLP.
    mlp_linears: frozenset[str] = frozenset()
    # A linear layer is frozen, as in hosted Tinker, if it or one of its parents has such a name. Only runs in the
    # `per_expert` layout, which release 0.2 or an import made, adapt it, and they count it as attention.
    auxiliary_modules: frozenset[str] = frozenset()
    # Stored format 1 counted `mlp_linears` as attention, and runs in the `per_expert` layout still do.
    format_1_counts_mlps_as_attention: bool = False

    # The last group is about exporting adapters, and staging them for vLLM.

    # An exported adapter has a pair of matrices for each expert, which vLLM needs here and PEFT can convert.
    exports_pair_for_each_expert: bool = False
    # In the multimodal class, the decoder's layers are under `model.language_model`.
    nests_language_model: bool = True
    # Exported targets leave that prefix out, so that PEFT also finds them in the class without the tower.
    exports_short_targets: bool = False
    # The Tinker cookbook expects the decoder of a multimodal checkpoint under this prefix.
    cookbook_prefix: str = "model."
    # vLLM's class for `published_type` reads adapters on experts as they are staged, without converting them.
    vllm_reads_staged_experts: bool = False
    # vLLM takes an adapter on the output layer. Otherwise, `export --vllm` merges an adapter that has one.
    vllm_adapts_output_layer: bool = False
    # llama.cpp's converter for adapters takes all of this family's layers. Otherwise, `export --llama-cpp` merges.
    llama_cpp_takes_adapters: bool = False
    # llama.cpp always uses the input embeddings as the output layer, and its converter drops any other.
    llama_cpp_ties_output_layer: bool = False

    @property
    def published_type(self) -> str:
        """The `model_type` of the family's published checkpoints."""
        return self.multimodal_type or self.model_type
