"""The items of a Responses request's input, and the messages that they stand for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from engine.api.chat.conversation import ImagePart, Message, Part, ToolCall
from engine.api.chat.encoded_reasoning import decode_reasoning
from engine.api.common.labels import Labelled
from engine.api.openai.chat_messages import joined_texts, parsed_arguments
from engine.api.openai.responses.tools import CUSTOM_ARGUMENT, Tools, shown_name
from engine.api.openai.responses.unions import Unsupported, by_type, member


def _checked_encoding(encoded: str) -> str:
    decode_reasoning(encoded)
    return encoded


class TextPart(Labelled):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Labelled):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class InputImage(Labelled):
    type: Literal["input_image"]
    image_url: str


_ContentPart = Annotated[
    Annotated[TextPart, member("text")]
    | Annotated[TextPart, member("input_text")]
    | Annotated[TextPart, member("output_text")]
    | Annotated[RefusalPart, member("refusal")]
    | Annotated[InputImage, member("input_image")]
    | Unsupported,
    by_type("text", "input_text", "output_text", "refusal", "input_image"),
]
_Content = str | Annotated[list[_ContentPart], Field(fail_fast=True)]
_Texts = Annotated[list[TextPart], Field(fail_fast=True)]


def _parts(content: _Content, field: str) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (content,)
    parts: list[Part] = []
    for index, part in enumerate(content):
        assert isinstance(part, TextPart | RefusalPart | InputImage)
        parts.append(ImagePart(part.image_url, f"{field}[{index}]") if isinstance(part, InputImage) else part.text)
    return joined_texts(parts)


class _Item(Labelled):
    # These say where an item came from. Codex adds the last one.
    created_by: str | None = None
    caller: dict[Literal["type"], Literal["direct"]] | None = None
    internal_chat_message_metadata_passthrough: Any = None


class MessageItem(_Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def translated(self, field: str) -> Message:
        return Message("system" if self.role == "developer" else self.role, _parts(self.content, f"{field}.content"))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Texts | None = None
    summary: _Texts | None = None
    encrypted_content: Annotated[str, AfterValidator(_checked_encoding)] | None = None

    def translated(self, field: str) -> Message:
        content, summary = ("\n\n".join(part.text for part in parts or ()) for parts in (self.content, self.summary))
        return Message("assistant", reasoning=content or decode_reasoning(self.encrypted_content) or summary)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None

    def _message(self, arguments: dict[str, Any]) -> Message:
        call = ToolCall(shown_name(self.name, self.namespace), arguments, self.call_id)
        return Message("assistant", tool_calls=(call,))


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str

    @model_validator(mode="after")
    def _has_an_object(self) -> Self:
        parsed_arguments(self.arguments)
        return self

    def translated(self, field: str) -> Message:
        return self._message(parsed_arguments(self.arguments))


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def translated(self, field: str) -> Message:
        return self._message({CUSTOM_ARGUMENT: self.input})


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    namespace: str | None = None
    output: _Content

    def translated(self, field: str) -> Message:
        return Message("tool", _parts(self.output, f"{field}.output"), tool_call_id=self.call_id)


class AdditionalTools(_Item):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Tools


class ItemReference(_Item):
    type: Literal["item_reference"]
    id: str


def _with_type(given: Any) -> Any:
    """Both a message and a reference may leave their type out."""
    is_reference = isinstance(given, dict) and given.get("type") is None and given.keys() - {"type"} == {"id"}
    return given | {"type": "item_reference"} if is_reference else given


Item = Annotated[
    Annotated[MessageItem, member("message")]
    | Annotated[ReasoningItem, member("reasoning")]
    | Annotated[FunctionCallItem, member("function_call")]
    | Annotated[CustomCallItem, member("custom_tool_call")]
    | Annotated[CallOutputItem, member("function_call_output")]
    | Annotated[CallOutputItem, member("custom_tool_call_output")]
    | Annotated[AdditionalTools, member("additional_tools")]
    | Annotated[ItemReference, member("item_reference")]
    | Unsupported,
    by_type(
        "message",
        "reasoning",
        "function_call",
        "custom_tool_call",
        "function_call_output",
        "custom_tool_call_output",
        "additional_tools",
        "item_reference",
        default="message",
    ),
    BeforeValidator(_with_type),
]
Items = Annotated[list[Item], Field(fail_fast=True)]
_MessagePiece = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem


def messages_of(items: dict[str, Item]) -> Iterator[Message]:
    """Yields the messages for items, each of which stands under its field. References must have been replaced."""
    singles = (item.translated(field) for field, item in items.items() if isinstance(item, _MessagePiece))
    for is_assistant, run in groupby(singles, lambda message: message.role == "assistant"):
        neighbours = list(run)
        yield from map(_merged, _replies(neighbours)) if is_assistant else neighbours


def _replies(pieces: Iterable[Message]) -> list[list[Message]]:
    """Groups an assistant's neighbouring items into its replies.

    A second message begins another reply, together with the reasoning just before it, unless a call awaits its result.
    """
    replies: list[list[Message]] = [[]]
    has_text = has_calls = False
    for piece in pieces:
        if piece.parts and has_text and not has_calls:
            replies.append([replies[-1].pop()] if replies[-1][-1].reasoning else [])
        if piece.parts or piece.tool_calls or piece.reasoning:
            replies[-1].append(piece)
        has_text |= bool(piece.parts)
        has_calls |= bool(piece.tool_calls)
    return [reply for reply in replies if reply]


def _merged(pieces: Sequence[Message]) -> Message:
    said = [piece.parts for piece in pieces if piece.parts]
    thoughts = [piece.reasoning for piece in pieces if piece.reasoning]
    # Reasoning that a model took up again comes with the space that separates it.
    spaced = [*thoughts[:1], *(text if text[0].isspace() else f"\n\n{text}" for text in thoughts[1:])]
    return Message(
        role="assistant",
        parts=tuple(part for parts in said for part in ("\n\n", *parts))[1:],
        reasoning="".join(spaced),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )
