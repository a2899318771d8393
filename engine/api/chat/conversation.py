"""A conversation as the server knows it, whichever protocol brought it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class Image:
    url: str  # only a `data:` URL can be read
    field: str  # where the request has it, for errors


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """One turn. Only an assistant's has reasoning or tool calls, and only a tool's has a `tool_call_id`."""

    role: Role
    parts: tuple[str | Image, ...] = ()  # shown one after another, with nothing between them
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether a call's arguments must fit it


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    documents: tuple[dict[str, str], ...] = ()
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | str = False  # as in transformers, where a string names the field to continue
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # these reach the template as they are

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]
