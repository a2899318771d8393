"""The tools of a Responses request. A model knows only functions, so each tool is shown as one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.api.chat.conversation import Tool
from engine.api.common.bodies import Body, brief
from engine.api.common.labels import Labelled
from engine.api.openai.responses.unions import Unsupported, by_type, member
from engine.records.errors import UserError

# A custom tool takes free text, which the model writes as this one argument.
CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


def shown_name(name: str, namespace: str | None) -> str:
    """Returns the name under which the model knows a tool. Not every format of calls allows a dot in it."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _CallableTool(Labelled):
    name: str
    description: str | None = None
    # There is no search for tools here, so one that could wait for it is shown at once.
    defer_loading: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = None


class FunctionTool(_CallableTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None

    def translated(self) -> Tool:
        result = self.output_schema and json.dumps(self.output_schema, ensure_ascii=False)
        description = _paragraphs(self.description, f"JSON schema of the result: {result}" if result else None)
        return Tool(self.name, description, self.parameters, bool(self.strict))


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if {self.syntax is not None, self.definition is not None} != {self.type == "grammar"}:
            raise ValueError("syntax and definition go with the type 'grammar', and only with that")
        return self


class CustomTool(_CallableTool):
    type: Literal["custom"]
    format: InputFormat | None = None

    def translated(self) -> Tool:
        form = self.format
        grammar = None
        if form and form.definition:
            grammar = f"The {CUSTOM_ARGUMENT} must fit this {form.syntax} grammar:\n{form.definition}"
        # It is strict, because a call with any other arguments could not be returned.
        return Tool(self.name, _paragraphs(self.description, grammar), _CUSTOM_PARAMETERS, strict=True)


_Function = Annotated[FunctionTool, member("function")]
_Custom = Annotated[CustomTool, member("custom")]


class Namespace(Labelled):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Annotated[
        list[Annotated[_Function | _Custom | Unsupported, by_type("function", "custom")]], Field(fail_fast=True)
    ]


AnyTool = Annotated[
    _Function | _Custom | Annotated[Namespace, member("namespace")] | Unsupported,
    by_type("function", "custom", "namespace"),
]
Tools = Annotated[list[AnyTool], Field(fail_fast=True)]


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the model sees it, and as the client named it."""

    shown: Tool
    name: str
    namespace: str | None
    is_custom: bool
    # Errors name this field of the request.
    field: str


def offered_tools(lists: dict[str, Sequence[AnyTool]]) -> dict[str, OfferedTool]:
    """Returns the tools of all the lists by the names that the model sees. Each list stands under its field."""
    offered: dict[str, OfferedTool] = {}
    for field, tools in lists.items():
        for tool in _flattened(tools, field, None):
            if (earlier := offered.setdefault(tool.shown.name, tool)).shown != tool.shown:
                raise UserError(f"{earlier.field} and {tool.field} are two tools with the name {brief(tool.name)}")
    return offered


def _flattened(tools: Sequence[AnyTool], field: str, within: Namespace | None) -> Iterator[OfferedTool]:
    for index, tool in enumerate(tools):
        if isinstance(tool, Namespace):
            yield from _flattened(tool.tools, f"{field}[{index}].tools", tool)
            continue
        assert isinstance(tool, FunctionTool | CustomTool)
        shown = tool.translated()
        if within:
            description = _paragraphs(within.description, shown.description)
            shown = replace(shown, name=shown_name(tool.name, within.name), description=description)
        namespace = within.name if within else None
        yield OfferedTool(shown, tool.name, namespace, isinstance(tool, CustomTool), f"{field}[{index}]")


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
