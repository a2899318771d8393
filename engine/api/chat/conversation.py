"""A conversation as the server knows it, whichever protocol brought it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class ImagePart:
    # Only a `data:` URL can be read.
    url: str
    # Errors name this field of the request.
    field: str


Part: TypeAlias = str | ImagePart


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """One turn. Only an assistant's has reasoning or tool calls, and only a tool's has a `tool_call_id`."""

    role: Role
    # The parts are shown one after another, with nothing between them.
    parts: tuple[Part, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    # This is a JSON schema.
    parameters: dict[str, Any] | None = None
    # If this is set, a call's arguments must fit the schema.
    strict: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    documents: tuple[dict[str, str], ...] = ()
    reasoning_effort: ReasoningEffort | None = None
    # If this is off, a model that cannot follow the effort is not refused, and reasons or not as it always does.
    requires_effort: bool = True
    # The error for an effort that the model cannot follow names this field of the request.
    effort_field: str = "reasoning_effort"
    add_generation_prompt: bool = True
    # As in transformers, a string names the field to continue.
    continue_final_message: bool | str = False
    # These reach the template unchanged.
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]
