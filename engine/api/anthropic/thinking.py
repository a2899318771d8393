"""The fields that say how much the model thinks, and which of its earlier thinking it is shown."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from engine.api.chat.conversation import Message, ReasoningEffort
from engine.api.common.bodies import Body

Effort: TypeAlias = Literal["low", "medium", "high", "xhigh", "max"]


class EffortConfig(Body):
    effort: Effort | None = None


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    # Open models write no summaries, so every value but "omitted" shows the thinking itself.
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None
    # This says what to do with a thinking block that fails Anthropic's checks, and no block fails here.
    block_binding: dict[str, Any] | None = None

    def reasoning_effort(self, asked: Effort | None) -> ReasoningEffort:
        """Returns the effort for the template. Open models know levels and not budgets, so a budget picks a level."""
        if self.type == "disabled":
            return "none"
        if asked or self.budget_tokens is None:
            return asked or "high"
        # These are the budgets that LiteLLM sends for the three levels.
        return "low" if self.budget_tokens < 2048 else "medium" if self.budget_tokens < 4096 else "high"


class KeptTurns(Body):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Field(ge=1)] = 1


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns | None = None

    def applied(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages with thinking only in the last turns that have any. A user's message ends a turn."""
        if self.keep == "all" or (self.keep and self.keep.type == "all"):
            return list(messages)
        turns_left = self.keep.value if self.keep else 1
        has_thought = False
        edited = []
        for message in reversed(messages):
            if message.role == "user" and has_thought:
                turns_left, has_thought = turns_left - 1, False
            has_thought |= bool(message.reasoning)
            edited.append(message if turns_left > 0 else replace(message, reasoning=""))
        return edited[::-1]


class ContextManagement(Body):
    edits: Annotated[list[ClearThinking], Field(max_length=1)] = Field(default=[])
