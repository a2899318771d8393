"""Qwen4 with experts: Qwen3.5's blocks on gated residual streams, with sparse attention and n-gram embeddings."""

from engine.base_model.family_spec import FamilySpec, TiktokenSpec

# The vocabulary and the pattern are Qwen3.5's, but text is not normalized.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ADDED_TOKENS = """
    <|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
    <tool_response> </tool_response> <think> </think> <|audio_start|> <|audio_end|> <tts_pad> <tts_text_bos>
    <tts_text_eod> <tts_text_bos_single> <|audio_pad|>
"""

FAMILY = FamilySpec(
    model_type="qwen4_moe_text",
    multimodal_type="qwen4_moe",
    layer="gated_streams",
    final_norm="hyper_connection_mixer",
    norm_offset=1.0,
    activations=("silu",),
    requires={"indexer_compress_ratio": 4, "ngram_size": 3, "ple_conv_kernel_size": 4},
    takes_images=True,
    tiktoken=TiktokenSpec(_PATTERN, tuple(_ADDED_TOKENS.split()), end_token="<|im_end|>"),
    chat_template="qwen4.jinja",
    shares_outer_factors=True,
    auxiliary_modules=frozenset({"attn_hyper_connection", "mlp_hyper_connection", "indexer", "ple"}),
    exports_short_targets=True,
)
