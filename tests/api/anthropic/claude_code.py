"""Requests in the shapes that Claude Code sends, as its docs and other servers' bug reports show them."""

import secrets

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
HEADERS = {
    "anthropic-version": "2023-06-01",
    "anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14,context-management-2025-06-27",
    "x-app": "cli",
}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"x": {"type": "number", "exclusiveMinimum": 0}, "url": {"type": "string", "format": "uri"}},
    "required": ["x"],
    "additionalProperties": False,
}


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def request(model, messages, *system):
    """The billing line differs each time, as it does in Claude Code."""
    billing = f"x-anthropic-billing-header: cc_version=2.1.175.0d9; cc_entrypoint=cli; cch={secrets.token_hex(3)};"
    return {
        "model": model,
        "system": [text(billing), *(text(words, **CACHED) for words in system)],
        "messages": messages,
        "tools": [{"name": "f", "description": "Runs.", "input_schema": SCHEMA, "eager_input_streaming": True}],
        "metadata": {"user_id": '{"device_id":"d","account_uuid":"","session_id":"s"}'},
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "xhigh"},
    }
