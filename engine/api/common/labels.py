"""Lists the labels that clients attach to the objects of a chat request, in any protocol. They change no result."""

import re
from typing import Any

from engine.api.common.bodies import Body

# Clients and their libraries attach these to a message, a part, a call or a tool. None is meant for the model.
_COPIES = {
    "parsed",
    "parsed_arguments",
    "parsed_output",
    "provider_specific_fields",
    "reasoning_details",
    "reasoning_items",
}
_CACHE_HINTS = {"cache_control", "cache_breakpoint", "cachePoint", "prompt_cache_breakpoint"}
_SIGNATURES = {"extra_content", "signature", "thought_signature"}
_PROVIDER_OPTIONS = {"provider_data", "provider_metadata", "provider_options", "providerMetadata", "providerOptions"}
_IDENTITY = {"id", "uuid", "index", "type", "name", "tool_name", "title", "sender", "agent", "model", "source"}
_METADATA = {"timestamp", "created", "created_at", "createdAt", "metadata", "meta", "tags", "additional_kwargs"}
_OUTCOME = {"status", "phase", "finish_reason", "usage", "logprobs", "response_metadata", "annotations", "citations"}
_IMAGE_HINTS = {"format", "mime_type", "detail"}
_LABELS = _COPIES | _CACHE_HINTS | _SIGNATURES | _PROVIDER_OPTIONS | _IDENTITY | _METADATA | _OUTCOME | _IMAGE_HINTS
PRIVATE_PREFIXES = ("_", "x-", "x_", "litellm_")

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


def without_billing_line(system_text: str) -> str:
    """Returns a system prompt without the line that Claude Code opens it with, which is for Anthropic's billing.

    The line changes with each request, so with it no prompt would extend an earlier one.
    """
    return _BILLING_LINE.sub("", system_text)


class Labelled(Body):
    """An object inside a request that may carry labels. Any other unknown field could be content, and is refused."""

    @classmethod
    def check_unknown(cls, name: str, value: Any) -> None:
        if name not in _LABELS and not name.startswith(PRIVATE_PREFIXES):
            super().check_unknown(name, value)
