"""The messages of a chat request, both as clients write them and as they send earlier replies back."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from engine.api.chat.conversation import ImagePart, Message, Part, ToolCall
from engine.api.common.bodies import brief
from engine.api.common.labels import Labelled


class ImageUrl(Labelled):
    url: str
    # This is ignored, because the model's image processor sets the size.
    detail: Literal["auto", "low", "high", "original"] | None = None


class ContentPart(Labelled):
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: (
        Annotated[ImageUrl, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)] | None
    ) = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if [name for name in ("text", "refusal", "image_url") if getattr(self, name) is not None] != [self.type]:
            raise ValueError(f"a part of type {self.type!r} needs the field {self.type}, and no other content")
        return self


class ThinkingBlock(Labelled):
    """A block of reasoning in LiteLLM's format."""

    thinking: str | None = None
    # Another provider encrypted this for its own models, so it is ignored.
    data: str | None = None


def joined_texts(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Returns a message's texts as one, with line breaks between them.

    The parts of a message with images stay as they are, which is how transformers' processors are given them.
    """
    return tuple(parts) if any(isinstance(part, ImagePart) for part in parts) else ("\n".join(map(str, parts)),)


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def parsed_arguments(given: Any) -> dict[str, Any]:
    """Returns a call's arguments. OpenAI sends them as JSON text, but clients that have parsed them send the object."""
    try:
        # Unlike the standard library's, this parser limits nesting and refuses half a surrogate pair.
        arguments = from_json(given.strip() or "null") if isinstance(given, str) else given
        if isinstance(arguments, dict | None):
            return arguments or {}
    except ValueError:
        pass
    raise ValueError(f"{brief(given)} is not a JSON object")


class CalledFunction(Labelled):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(parsed_arguments)] = Field(default={})


class FunctionCall(Labelled):
    type: Literal["function"] | None = None
    id: str | None = None
    function: CalledFunction


class ChatMessage(Labelled):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[FunctionCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    thinking_blocks: Annotated[list[ThinkingBlock], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant":
            if self.content is None:
                raise ValueError("content is missing")
            if self.tool_calls or self._reasoning:
                raise ValueError("only an assistant's message has tool_calls or reasoning")
        return self

    @property
    def parts(self) -> list[ContentPart]:
        return self.content if isinstance(self.content, list) else []

    @property
    def _reasoning(self) -> str:
        """The message's reasoning, of which clients keep copies under several names."""
        blocks = "\n".join(block.thinking for block in self.thinking_blocks or () if block.thinking)
        return self.reasoning_content or self.reasoning or self.thinking or blocks

    def translated(self, field: str) -> Message:
        """Returns the message as `api/chat/` knows it. `field` is its place in the request, for errors."""
        parts: list[Part] = [self.content] if self.content and isinstance(self.content, str) else []
        for index, part in enumerate(self.parts):
            text = part.text or part.refusal or ""
            parts.append(ImagePart(part.image_url.url, f"{field}.content[{index}]") if part.image_url else text)
        parts += [self.refusal] if self.refusal else []
        calls = [ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls or ()]
        return Message(
            # Open models' templates know OpenAI's "developer" by its older name.
            role="system" if self.role == "developer" else self.role,
            parts=joined_texts(parts),
            reasoning=self._reasoning,
            tool_calls=tuple(calls),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )
