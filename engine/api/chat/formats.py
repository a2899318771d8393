"""The forms in which models write reasoning and tool calls.

A format is recognised by the markers in a chat template, since models of one architecture differ in it.
"""

import json
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

# Chat templates and response templates call a message's reasoning by one of these names.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
GEMMA_QUOTE = '<|"|>'
MISTRAL_CALL_ID, MISTRAL_ARGUMENTS = "[CALL_ID]", "[ARGS]"
INKLING_MESSAGE, INKLING_REASONING, INKLING_TEXT = "<|message_model|>", "<|content_thinking|>", "<|content_text|>"


class Tags(NamedTuple):
    open: str
    close: str


class CallFormat(Enum):
    """How a model writes a tool call. Each has the markers that stand around a call, and an example of its body."""

    JSON = Tags("<tool_call>", "</tool_call>"), '{"name": "f", "arguments": {"x": 1}}'
    XML = Tags("<tool_call>", "</tool_call>"), "<function=f>\n<parameter=x>\n1\n</parameter>\n</function>"
    JSON_LIST = Tags("<TOOLCALL>", "</TOOLCALL>"), '[{"name": "f", "arguments": {"x": 1}}]'
    GEMMA = Tags("<|tool_call>", "<tool_call|>"), "call:f{x:1}"
    LLAMA = Tags("<|python_tag|>", "<|eom_id|>"), '{"name": "f", "parameters": {"x": 1}}'
    HARMONY = Tags("<|message|>", "<|call|>"), '{"x": 1}'
    INKLING = Tags("<|content_invoke_tool_json|>", "<|end_message|>"), '{"name":"f","args":{"x":1}}'
    # Mistral's calls have no closing marker. The list is the form up to Mistral Small 3.1.
    MISTRAL = Tags("[TOOL_CALLS]", ""), 'f[ARGS]{"x": 1}'
    MISTRAL_LIST = Tags("[TOOL_CALLS]", ""), '[{"name": "f", "arguments": {"x": 1}}]'

    @property
    def tags(self) -> Tags:
        return self.value[0]


_REASONING_TAGS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"), Tags("<|channel>thought", "<channel|>"))

# After the last of these, a prompt holds only the beginning of the reply. Gemma 4 goes on after a tool's result.
_TURN_STARTS = {
    "<|im_start|>": "assistant\n",
    "<|start|>": "assistant",
    "<|start_header_id|>": "assistant<|end_header_id|>\n\n",
    "<SPECIAL_11>": "Assistant\n",
    "<|turn>": "model\n",
    "<tool_response|>": "",
    "[/INST]": "",
    "[/TOOL_RESULTS]": "",
    "[/SYSTEM_PROMPT]": "",
}


@dataclass(frozen=True)
class ReplyFormat:
    # Harmony and Inkling have no such tags: their reasoning is a message of its own.
    reasoning: Tags | None = None
    calls: CallFormat | None = None
    turn_starts: tuple[str, ...] = ()
    # This is the model's own template, if transformers' parser is to read its replies.
    response_template: dict[str, Any] | None = None

    @classmethod
    def of(cls, chat_template: str, response_template: dict[str, Any] | None = None) -> "ReplyFormat":
        """Returns a model's format. Its own response template wins, unless that describes calls which are known here.

        transformers' parser is strict about markers, so it would lose calls that this package's readers recover.
        """
        calls = call_format_of(chat_template)
        if response_template and not _describes(response_template, calls):
            return cls(_reasoning_tags(response_template), response_template=response_template)
        if calls is None and not has_tool_format(chat_template):
            calls = CallFormat.JSON
        reasoning = next((tags for tags in _REASONING_TAGS if any(tag in chat_template for tag in tags)), None)
        starts = tuple(marker + role for marker, role in _TURN_STARTS.items() if marker in chat_template)
        return cls(reasoning, calls, starts)

    @property
    def has_calls(self) -> bool:
        return self.calls is not None or "tool_calls" in (self.response_template or {}).get("fields", ())

    def reply_start(self, prompt: str) -> str:
        """Returns what the prompt has already written of the reply, such as the marker that opens its reasoning."""
        if self.calls is CallFormat.INKLING:
            # A reply has several messages, and only the last can be unfinished.
            return prompt.rpartition(self.calls.tags.close)[2]
        if ends := [prompt.rindex(start) + len(start) for start in self.turn_starts if start in prompt]:
            return prompt[max(ends) :]
        return self.reasoning.open if self.reasoning and prompt.rstrip().endswith(self.reasoning.open) else ""


def has_tool_format(chat_template: str) -> bool:
    """Returns whether the template shows tools or calls at all, in a known format or not."""
    return re.search(r"\b(tools|tool_calls)\b", chat_template) is not None


def call_format_of(chat_template: str) -> CallFormat | None:
    """Returns the first format whose markers are all in the template."""
    signs = {
        CallFormat.HARMONY: ("<|channel|>", "<|start|>assistant"),
        CallFormat.LLAMA: ("<|start_header_id|>", '"parameters": '),
        CallFormat.XML: ("<|im_start|>", "<tool_call>", "<function="),
        CallFormat.JSON: ("<|im_start|>", "<tool_call>"),
        CallFormat.JSON_LIST: ("<TOOLCALL>",),
        CallFormat.GEMMA: ("<|tool_call>call:",),
        CallFormat.INKLING: (INKLING_MESSAGE, "<|content_invoke_tool_json|>"),
        CallFormat.MISTRAL: ("[TOOL_CALLS]", MISTRAL_ARGUMENTS),
        CallFormat.MISTRAL_LIST: ("[TOOL_CALLS]",),
    }
    return next((form for form, marks in signs.items() if all(mark in chat_template for mark in marks)), None)


def _describes(response_template: dict[str, Any], calls: CallFormat | None) -> bool:
    has_known_reasoning = calls is CallFormat.INKLING or _reasoning_tags(response_template) in (None, *_REASONING_TAGS)
    if calls is None or not has_known_reasoning:
        return False
    field = response_template.get("fields", {}).get("tool_calls", {})
    sign = "parameters" if calls is CallFormat.LLAMA else calls.tags.open
    # Backslashes are removed because the marker may be part of a regular expression.
    return sign in json.dumps(field).replace("\\", "")


def _reasoning_tags(response_template: dict[str, Any]) -> Tags | None:
    fields = response_template.get("fields", {})
    match next((fields[name] for name in REASONING_FIELDS if name in fields), None):
        case {"open": str(opening), "close": str(closing)}:
            return Tags(opening, closing)
    return None
