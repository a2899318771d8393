"""The content blocks of a request's messages, and what the model is shown of each."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from engine.api.chat.conversation import ImagePart, Part
from engine.api.chat.encoded_reasoning import decode_reasoning
from engine.api.common.labels import Labelled
from engine.records.errors import UserError


class Text(Labelled):
    type: Literal["text"]
    text: str


class ImageSource(Labelled):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^[\w.+-]+/[\w.+-]+$")]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Labelled):
    type: Literal["url"]
    url: str


class Transformations(Labelled):
    # The model's image processor always sets the size.
    oversized_image: Literal["downsize"] | None = None


class ImageBlock(Labelled):
    type: Literal["image"]
    source: Annotated[ImageSource | UrlSource, Field(discriminator="type")]
    transformations: Transformations | None = None


class TextSource(Labelled):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class ContentSource(Labelled):
    type: Literal["content"]
    content: str | Annotated[list[Annotated[Text | ImageBlock, Field(discriminator="type")]], Field(fail_fast=True)]


class Citations(Labelled):
    # No open model writes Anthropic's citations.
    enabled: Literal[False] | None = None


class Document(Labelled):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResult(Labelled):
    type: Literal["search_result"]
    source: str
    title: str
    content: Annotated[list[Text], Field(fail_fast=True)]
    citations: Citations | None = None


class ToolReference(Labelled):
    """The part of a tool's result that loads a tool which has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str


ResultBlock: TypeAlias = Annotated[
    Text | ImageBlock | Document | SearchResult | ToolReference,
    Field(discriminator="type"),
]


class ToolResult(Labelled):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[ResultBlock], Field(fail_fast=True)] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def parts(self, field: str) -> tuple[Part, ...]:
        parts = parts_of(self.content or "", f"{field}.content")
        if not (self.is_error or self.status == "failed"):
            return parts
        # No chat template has a place for this flag, so the text says it.
        says_so = bool(parts) and isinstance(parts[0], str) and parts[0][:5].lower() == "error"
        return parts if says_so else ("Error: ", *parts)


class ToolCaller(Labelled):
    type: Literal["direct"]


class ToolUse(Labelled):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: ToolCaller | None = None


class Thinking(Labelled):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None

    def reasoning(self, field: str) -> str:
        """Returns the block's text. If the client asked not to be shown that, it comes back in the signature."""
        try:
            return self.thinking or decode_reasoning(self.signature)
        except ValueError:
            raise UserError(f"{field}.signature has been changed: send the block back as it came") from None


class RedactedThinking(Labelled):
    """Thinking that Anthropic encrypted for its own models. No other model can read it."""

    type: Literal["redacted_thinking"]
    data: str


Block: TypeAlias = Annotated[
    Text | ImageBlock | Document | SearchResult | ToolUse | ToolResult | Thinking | RedactedThinking,
    Field(discriminator="type"),
]


def parts_of(content: str | Sequence[Block | ResultBlock], field: str) -> tuple[Part, ...]:
    """Returns the text and images among some blocks. A line break separates two neighbouring texts."""
    if isinstance(content, str):
        return (content,)
    parts: list[Part] = []
    for index, block in enumerate(content):
        for part in _parts(block, f"{field}[{index}]"):
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts.append("\n")
            parts.append(part)
    return tuple(parts) if any(isinstance(part, ImagePart) for part in parts) else ("".join(map(str, parts)),)


def _parts(block: Block | ResultBlock, field: str) -> Iterator[Part]:
    match block:
        case Text():
            yield block.text
        case ImageBlock():
            yield ImagePart(block.source.url, field)
        case Document(source=source):
            yield from filter(None, (block.title, block.context))
            yield from parts_of(
                source.data if isinstance(source, TextSource) else source.content, f"{field}.source.content"
            )
        case SearchResult():
            yield from (block.title, block.source, *(text.text for text in block.content))
        case ToolReference():
            yield block.tool_name
