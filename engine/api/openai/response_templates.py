"""How to parse the replies of models that bring no `response_template`, in transformers' form for one.

A format is known by the markers in a chat template, since models of one architecture differ in it.
"""

from enum import Enum, auto
from typing import Any

_CHATML = "<|im_start|>assistant\n"
_THINK = {"open": "<think>", "close": "</think>"}
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

_JSON_CALLS = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
_XML_CALLS = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
    "close": "</tool_call>",
    "content": "xml-inline",
    # Only the line break that the format puts on each side is dropped: a value may be indented code.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _NAMED_CALL,
}
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "tool_calls": {
            # The recipient stands before or after the channel.
            "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "transform": _NAMED_CALL,
        },
        "content": {"close": ["<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"]},
    },
}
_LLAMA_3 = {
    "start_anchor": "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "fields": {
        # A call has no delimiters: it is the whole reply.
        "tool_calls": {
            "open_pattern": r'^(<\|python_tag\|>)?\{("type": "function", )?"name": "(?P<name>[^"]+)", "parameters":',
            "close_pattern": r"\}\s*(?:<\|eo[tm]_id\|>)?\Z",
            "content": "json",
            "transform": _NAMED_CALL,
        },
        "content": {},
    },
}


class Format(Enum):
    """Of tool calls."""

    JSON_CALLS = auto()
    XML_CALLS = auto()
    HARMONY = auto()
    LLAMA_3 = auto()


def format_of(chat_template: str) -> Format | None:
    if "<|channel|>" in chat_template and "<|start|>assistant" in chat_template:
        return Format.HARMONY
    if "<|start_header_id|>" in chat_template and '"parameters": ' in chat_template:
        return Format.LLAMA_3
    if "<|im_start|>" in chat_template and "<tool_call>" in chat_template:
        return Format.XML_CALLS if "<function=" in chat_template else Format.JSON_CALLS
    return None


def response_template_for(chat_template: str) -> dict[str, Any] | None:
    form = format_of(chat_template)
    if form is Format.HARMONY:
        return _HARMONY
    if form is Format.LLAMA_3:
        return _LLAMA_3
    if "<|im_start|>" not in chat_template:
        return None
    fields: dict[str, Any] = {}
    if "</think>" in chat_template:
        fields["reasoning_content"] = _THINK
    if form:
        fields["tool_calls"] = _XML_CALLS if form is Format.XML_CALLS else _JSON_CALLS
    return {"start_anchor": _CHATML, "fields": fields | {"content": {}}} if fields else None
