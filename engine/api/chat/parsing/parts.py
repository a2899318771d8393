"""Collects a reply's content, reasoning and tool calls as a reader finds them. It never takes anything back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from engine.api.chat.conversation import ToolCall
from engine.api.chat.expected import Expected

Section: TypeAlias = Literal["content", "reasoning"]
Ending: TypeAlias = Literal["stop_token", "stop_string", "length"]


@dataclass
class Parts:
    """A reply's content, reasoning and tool calls, or what a stream has just gained of each."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _TentativeCalls(NamedTuple):
    """Calls that the model wrote while it was reasoning, and their text."""

    calls: list[ToolCall]
    text: str


class _SectionText:
    """One section's text. Whitespace beside a marker belongs to the format, but words on its two sides stay apart."""

    def __init__(self) -> None:
        self._has_words = False
        # This is the whitespace since the last word.
        self._space = ""
        # This is None unless a marker has come since the last word.
        self._space_before_marker: str | None = None

    def add_marker(self) -> None:
        self._space_before_marker, self._space = self._space_before_marker or self._space, ""

    def add(self, text: str) -> str:
        """Returns what can be shown. Trailing whitespace is held back, since a marker may follow it."""
        words = text.strip()
        if not words:
            self._space += text
            return ""
        leading, _, trailing = text.partition(words)
        space = self._space + leading
        if self._space_before_marker is not None:
            space = (self._space_before_marker or space or "\n") if self._has_words else ""
        self._has_words = True
        self._space = trailing
        self._space_before_marker = None
        return space + words

    def flush(self) -> str:
        space, self._space = self._space, ""
        return space if self._space_before_marker is None else ""


class Collector:
    """Gathers one reply's `Parts`.

    A call inside reasoning is made if it is the last thing there, or if the reply would have no answer without it.
    Otherwise the model was only considering it, and it stays reasoning. Until that is known, the reasoning after it is
    held back.
    """

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._texts: dict[Section, _SectionText] = {"content": _SectionText(), "reasoning": _SectionText()}
        self._parts = Parts()
        self._held: list[_TentativeCalls | str] = []
        self._made_while_reasoning: list[ToolCall] = []
        # These special tokens are not shown, but a reader has to see them since they may be markers.
        self.hidden: set[str] = set()
        self.call_count = 0
        # This turns true at the first words outside the reasoning.
        self.has_answer = False

    def add_text(self, section: Section, text: str) -> None:
        for special in self.hidden:
            text = text.replace(special, "")
        if section == "reasoning" and self._held:
            self._held.append(text)
            return
        if section == "content" and text.strip():
            self._settle(only_last_calls=True)
            self.has_answer = True
        self._show(section, text)

    def add_marker(self) -> None:
        for text in self._texts.values():
            text.add_marker()

    def add_calls(self, calls: list[ToolCall], text: str, section: Section) -> None:
        if section == "reasoning":
            self._held.append(_TentativeCalls(calls, text))
            return
        self._settle(only_last_calls=True)
        for call in calls:
            if call in self._made_while_reasoning:
                # The model has repeated the call in the proper place.
                self._made_while_reasoning.remove(call)
            else:
                self._make(call)
        self.add_marker()

    def finish(self, ending: Ending) -> None:
        self._settle(only_last_calls=ending == "length" or self.has_answer or self.call_count > 0)
        self._parts.content += self._texts["content"].flush()

    def take(self) -> Parts:
        """Returns what has been gained since the last call."""
        parts, self._parts = self._parts, Parts()
        return parts

    def _settle(self, *, only_last_calls: bool) -> None:
        """Releases what is held back. With `only_last_calls`, a call that more reasoning follows is not made."""
        held, self._held = self._held, []
        last_words = max((at for at, item in enumerate(held) if isinstance(item, str) and item.strip()), default=-1)
        for at, item in enumerate(held):
            if isinstance(item, str) or (only_last_calls and at < last_words):
                self._show("reasoning", item if isinstance(item, str) else item.text)
                continue
            self.add_marker()
            self._made_while_reasoning += item.calls
            for call in item.calls:
                self._make(call)

    def _show(self, section: Section, text: str) -> None:
        if section == "content" or not self._expected.separate_reasoning:
            self._parts.content += self._texts["content"].add(text)
        else:
            self._parts.reasoning += self._texts["reasoning"].add(text)

    def _make(self, call: ToolCall) -> None:
        if self._expected.parallel_calls or not self.call_count:
            self._parts.tool_calls.append(call)
            self.call_count += 1
