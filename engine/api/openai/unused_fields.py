"""Lists the fields of OpenAI and vLLM that the server ignores. It accepts one only where that changes no result."""

from typing import Any

from engine.api.common.bodies import brief
from engine.api.common.labels import PRIVATE_PREFIXES

# These are vLLM's settings for decoding and resizing. They are refused in a request that has an image.
IMAGE_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs")

# These are labels, or hints about speed, billing or transport.
HARMLESS = frozenset(
    {
        *IMAGE_SETTINGS,
        "cache_control",
        # Only beam search uses a length penalty.
        "length_penalty",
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
        # A tokenizer.json never adds such spaces.
        "spaces_between_special_tokens",
        "stream_interval",
        "tags",
        "trace_id",
        "user",
    }
)

# These fields accept only null and the listed values. Any other field is accepted while it is empty or off.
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
    is_neutral = value is None or (value in NEUTRAL[name] if name in NEUTRAL else not value)
    if is_neutral or name in HARMLESS or name.startswith(PRIVATE_PREFIXES):
        return
    raise ValueError(f"the field {brief(name)} is not supported" + (f": {_ADVICE[name]}" if name in _ADVICE else ""))
