"""Runs a chat template through transformers, on messages and tools in the form that templates expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import Environment
from jinja2.utils import Namespace

from engine.api.chat.conversation import Message, Tool, ToolCall
from engine.api.chat.formats import REASONING_FIELDS

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = frozenset({bool, int, str, type(None)})


class TemplateError(Exception):
    """The template raised an error, or failed on a value."""


@dataclass(frozen=True)
class Jinja:
    source: str
    # These are the template's variables for special tokens, such as `bos_token`.
    named_tokens: Mapping[str, str]

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        # This part of transformers needs no torch, but importing it takes longer than the server's start.
        from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

        defaults = {"tools": [_tool(tool) for tool in tools] or None, "add_generation_prompt": True}
        chat = [template_message(message) for message in messages]
        try:
            sandbox = _compile_jinja_template(self.source).environment
            sandbox.getattr = partial(_attribute, sandbox)
            [prompt], _ = render_jinja_template(
                [chat], chat_template=self.source, **{**self.named_tokens, **defaults, **variables}
            )
        except Exception as error:  # A template is a program, and can fail in any way on a client's values.
            raise TemplateError(str(error)) from error
        return str(prompt)

    def probe(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        """Returns the prompt, or an empty string if the template fails."""
        try:
            return self.render(messages, tools, variables)
        except TemplateError:
            return ""


def _attribute(sandbox: Environment, holder: Any, name: str) -> Any:
    """Returns what the sandbox gives for `holder.name`, without its slow checks where they cannot fail.

    For each message, Gemma 4's and Inkling's templates loop over all the others, and little else happens in that loop.
    """
    kind = type(holder)
    if kind is dict and name in holder and name not in _DICT_ATTRIBUTES:
        return holder[name]
    if issubclass(kind, Namespace) and name[0] != "_" and type(value := getattr(holder, name, holder)) in _PLAIN_TYPES:
        return value
    return type(sandbox).getattr(sandbox, holder, name)


def template_message(message: Message, reasoning_fields: Sequence[str] = REASONING_FIELDS) -> dict[str, Any]:
    parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts]
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls],
        **dict.fromkeys(reasoning_fields, message.reasoning),
    }
    required = {"role": message.role, "content": parts if message.images else message.text}
    return required | {name: value for name, value in optional.items() if value}


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"type": "function", "function": function} | ({} if call.id is None else {"id": call.id})


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}
