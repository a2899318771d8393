"""The tools of a request, and the choice among them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from engine.api.chat.conversation import Tool
from engine.api.common.bodies import Body, brief
from engine.api.common.labels import Labelled


def _refuse_provider_tool(kind: str | None) -> str | None:
    if kind not in (None, "custom"):
        raise ValueError(
            f"the tool {brief(kind)} is not supported, since Anthropic runs it or has trained its models on it: "
            "send a tool of your own, with an input_schema"
        )
    return kind


class ClientTool(Labelled):
    """A tool that the client defines and runs. Anthropic calls its type "custom"."""

    type: Annotated[str | None, AfterValidator(_refuse_provider_tool)] = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: Annotated[list[Literal["direct"]], Field(fail_fast=True)] | None = None
    # A call always arrives whole, which this permits.
    eager_input_streaming: bool | None = None

    def translated(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''} Examples of the arguments: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("name goes with the type 'tool', and only with that")
        return self

    @property
    def must_call(self) -> bool:
        return self.type in ("any", "tool")

    def allows(self, tool: ClientTool) -> bool:
        return self.type != "none" and self.name in (None, tool.name)
