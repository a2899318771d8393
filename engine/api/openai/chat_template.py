"""How the reply to a rendered chat request is parsed."""

from functools import partial
from typing import Any, NamedTuple

from engine.api.chat.template import Rendered
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.parsing import REASONING_FIELDS, NewParser
from engine.api.openai.response_templates import Format, format_of, response_template_for
from engine.api.openai.schemas import with_types
from engine.records.errors import UserError


class Chat(NamedTuple):
    prompt: str
    reply_start: str  # the text in which the reply's parser finds what the prompt has written of it
    new_parser: NewParser | None  # None if all of a reply is content
    form: Format | None
    fields: dict[str, Any]  # of the model's response template


def chat_of(rendered: Rendered, request: ChatRequest) -> Chat:
    from transformers.utils.chat_parsing import ResponseParser

    known = rendered.response_template or response_template_for(rendered.source) or {"fields": {}}
    response_template = _parsing(known, request)
    tools = [
        {"name": function.name, "parameters": with_types(function.parameters or {})}
        for function in request.callable_functions.values()
    ]
    new_parser = partial(ResponseParser, response_template, tools=tools) if response_template else None
    reply_start = rendered.text if rendered.has_begun else ""
    return Chat(rendered.text, reply_start, new_parser, format_of(rendered.source), known["fields"])


def _parsing(known: dict[str, Any], request: ChatRequest) -> dict[str, Any] | None:
    """The response template for this request."""
    if request.max_tool_calls and "tool_calls" not in known["fields"]:
        raise UserError(
            "tools is not supported by this model: the form of its tool calls is not known here. "
            "Add a response_template to its tokenizer_config.json, or set tool_choice to 'none' and parse the text"
        )
    # A reply that lacks a field, such as one that was cut short, is still a reply.
    fields = {
        name: field | {"optional": True}
        for name, field in known["fields"].items()
        if request.separate_reasoning is not False or name not in REASONING_FIELDS
    }
    if not request.max_tool_calls and fields.keys().isdisjoint(REASONING_FIELDS):
        return None
    return known | {"fields": fields}
