"""The messages of a request, and the turns of a conversation that each becomes."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from engine.api.anthropic.blocks import Block, Text, Thinking, ToolReference, ToolResult, ToolUse, parts_of
from engine.api.anthropic.thinking import EffortConfig
from engine.api.chat.conversation import Message, ToolCall
from engine.api.common.labels import Labelled, without_billing_line

_BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "document", "search_result", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


def system_turns(content: str | list[Text]) -> Iterator[Message]:
    """Yields the system's turn, unless it has nothing to show."""
    texts = [content] if isinstance(content, str) else [block.text for block in content]
    shown = [without_billing_line(text) for text in texts]
    if any(shown):
        yield Message("system", ("\n".join(filter(None, shown)),))


class InputMessage(Labelled):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: EffortConfig | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "system" and (self.clear_at or self.output_config):
            raise ValueError("only a system message has clear_at or output_config")
        if self.content is None and not self.output_config:
            raise ValueError("content is missing")
        for index, block in enumerate(self.blocks):
            if block.type not in _BLOCKS_OF_ROLE[self.role]:
                raise ValueError(f"content[{index}] is a {block.type} block, which the role {self.role!r} cannot have")
        return self

    @property
    def blocks(self) -> list[Block]:
        return self.content if isinstance(self.content, list) else []

    @property
    def referenced_tools(self) -> list[str]:
        results = [block.content for block in self.blocks if isinstance(block, ToolResult)]
        lists = [content for content in results if isinstance(content, list)]
        return [block.tool_name for content in lists for block in content if isinstance(block, ToolReference)]

    def turns(self, field: str) -> Iterator[Message]:
        """Yields the message as `api/chat/` knows it. `field` is its place in the request, for errors."""
        if self.role == "system":
            texts = [block for block in self.blocks if isinstance(block, Text)]
            yield from system_turns(self.content if isinstance(self.content, str) else texts)
        elif isinstance(self.content, str):
            yield Message(self.role, (self.content,))
        elif self.role == "assistant":
            yield self._assistant_turn(f"{field}.content")
        else:
            yield from self._user_turns(f"{field}.content")

    def _assistant_turn(self, field: str) -> Message:
        texts = []
        thoughts = []
        calls = []
        for index, block in enumerate(self.blocks):
            if isinstance(block, Text):
                texts.append(block.text)
            elif isinstance(block, Thinking):
                thoughts.append(block.reasoning(f"{field}[{index}]"))
            elif isinstance(block, ToolUse):
                calls.append(ToolCall(block.name, block.input, block.id))
        # A reply's blocks are pieces of one text, and have their own spaces.
        return Message("assistant", ("".join(texts),), reasoning="".join(thoughts), tool_calls=tuple(calls))

    def _user_turns(self, field: str) -> Iterator[Message]:
        """Yields a turn for each tool's result, and then one for all else that the message has."""
        results = [(index, block) for index, block in enumerate(self.blocks) if isinstance(block, ToolResult)]
        for index, result in results:
            yield Message("tool", result.parts(f"{field}[{index}]"), tool_call_id=result.tool_use_id)
        if not results or len(results) < len(self.blocks):
            yield Message("user", parts_of(self.blocks, field))
