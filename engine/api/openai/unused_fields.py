"""The fields of OpenAI and vLLM that the server does not act on, and the values at which that changes no result."""

from typing import Any

from engine.api.bodies import brief

# vLLM's settings for decoding and resizing. A request that has an image is refused with them.
IMAGE_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs")

# Labels, and hints about speed, billing or transport.
HARMLESS = frozenset(
    {
        *IMAGE_SETTINGS,
        "length_penalty",  # only for beam search
        "metadata",
        "mm_payload",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "return_mm_kwargs",
        "safety_identifier",
        "service_tier",
        "session_id",
        "spaces_between_special_tokens",  # adds none with a tokenizer.json
        "stream_interval",
        "user",
    }
)

# Beside null, the only values that are taken. Any field that is not listed here is taken while it is empty or off.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "thinking_token_budget": (-1,),
    "verbosity": ("medium",),
    "web_search_options": (),
}

_ADVICE = {
    "chat_template": "render the prompt yourself, and use completions",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "guided_json": "use response_format",
    "structured_outputs": "use response_format",
}


def check_unused(name: str, value: Any) -> None:
    if value is None or name in HARMLESS or (value in NEUTRAL[name] if name in NEUTRAL else not value):
        return
    raise ValueError(f"the field {brief(name)} is not supported" + (f": {_ADVICE[name]}" if name in _ADVICE else ""))
