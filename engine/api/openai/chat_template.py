"""The model's chat template, rendered by transformers. The part of it that is imported here needs no torch."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_template_utils import render_jinja_template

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


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._templates = _read_templates(folder, config)
        self._response_template: dict[str, Any] | None = config.get("response_template")

    def render(self, request: ChatRequest) -> Chat:
        template = self._templates.get("tool_use" if request.tools and "tool_use" in self._templates else "default")
        if template is None:
            raise UserError("this model has no chat template; use completions")
        for field, names in request.needs_from_template().items():
            if not re.search(rf"\b({'|'.join(names)})\b", template):
                raise UserError(f"{field} is not supported by this model: its chat template would leave that out")
        known = self._response_template or response_template_for(template) or {"fields": {}}
        response_template = self._parsing(known, request)

        messages = [message.for_template() for message in request.messages]
        variables = self._special_tokens | request.template_variables()
        try:
            [prompt], _ = render_jinja_template([messages], chat_template=template, **variables)
        except Exception as error:  # a template is a program, and can fail in any way on a client's values
            raise UserError(f"the model's chat template refuses these messages: {str(error)[:300]}") from error

        has_begun = variables["add_generation_prompt"] or variables["continue_final_message"]
        tools = [
            {"name": function.name, "parameters": with_types(function.parameters or {})}
            for function in request.callable_functions.values()
        ]
        new_parser = partial(ResponseParser, response_template, tools=tools) if response_template else None
        return Chat(prompt, prompt if has_begun else "", new_parser, format_of(template), known["fields"])

    def _parsing(self, known: dict[str, Any], request: ChatRequest) -> dict[str, Any] | None:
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


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """By name. Files take the place of the config's."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if in_files := {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.exists()}:
        return in_files
    listed = config.get("chat_template") or []
    return {"default": listed} if isinstance(listed, str) else {named["name"]: named["template"] for named in listed}
