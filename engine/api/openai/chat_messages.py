"""The messages of a chat request, as clients write them and as they send replies back."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from engine.api.chat.conversation import Image, Message, ToolCall
from engine.api.common.bodies import brief
from engine.api.openai.unused_fields import Labelled


class ImageUrl(Labelled):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None  # the model's image processor sets the size


class Part(Labelled):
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
    """Reasoning as LiteLLM holds it."""

    thinking: str | None = None
    data: str | None = None  # encrypted by another provider, for its own models


def _parsed_arguments(given: Any) -> dict[str, Any]:
    """OpenAI's arguments are JSON text. Clients that have parsed them send the object."""
    try:
        # Unlike the standard library's, this parser limits nesting and refuses half a surrogate pair.
        arguments = from_json(given.strip() or "null") if isinstance(given, str) else given
        if isinstance(arguments, dict | None):
            return arguments or {}
    except ValueError:
        pass
    raise ValueError(f"{brief(given)} is not a JSON object")


class Call(Labelled):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed_arguments)] = Field(default={})


class FunctionCall(Labelled):
    type: Literal["function"] | None = None
    id: str | None = None
    function: Call


class ChatMessage(Labelled):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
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
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else []

    @property
    def _reasoning(self) -> str:
        """Clients keep copies of it under several names."""
        blocks = "\n".join(block.thinking for block in self.thinking_blocks or () if block.thinking)
        return self.reasoning_content or self.reasoning or self.thinking or blocks

    def translated(self, field: str) -> Message:
        parts: list[str | Image] = [self.content] if self.content and isinstance(self.content, str) else []
        for index, part in enumerate(self.parts):
            text = part.text or part.refusal or ""
            parts.append(Image(part.image_url.url, f"{field}.content[{index}]") if part.image_url else text)
        parts += [self.refusal] if self.refusal else []
        has_images = any(isinstance(part, Image) for part in parts)
        calls = [ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls or ()]
        return Message(
            # Open models' templates know OpenAI's "developer" by its older name.
            role="system" if self.role == "developer" else self.role,
            parts=tuple(parts) if has_images else ("\n".join(map(str, parts)),),
            reasoning=self._reasoning,
            tool_calls=tuple(calls),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )
