"""A chat reply as reasoning, content and tool calls, from the events of transformers' response parser.

A whole reply and a stream are fed the same pieces, so they agree. Nothing that the model wrote is lost: a tool call
that is malformed, cut short or not asked for comes back as content.
"""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from engine.api.openai.text import Piece

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)  # a call, or the schema that it is read by

NewParser: TypeAlias = Callable[..., Any]
"""Makes a `ResponseParser`, given its `prefix`."""


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class MessageStream:
    """Whitespace beside a delimiter belongs to the format, and is dropped."""

    def __init__(
        self,
        new_parser: NewParser,
        reply_start: str,
        max_tool_calls: int,
        *,
        skip_special_tokens: bool,
        is_json: bool = False,
    ) -> None:
        self._new_parser = new_parser
        self._is_json = is_json  # then the content ends the reply, and a delimiter in one of its strings is none
        self._max_tool_calls = max_tool_calls
        self._skip_special_tokens = skip_special_tokens
        self._hidden: set[str] = set()  # special tokens, which the parser has to see since they may be delimiters
        self._unclaimed = ""  # what the parser has been fed and has not given back
        self._space: str | None = ""  # held back; None after a delimiter
        self._parts = Parts()
        self.tool_calls = 0
        try:
            self._parser = new_parser(prefix=reply_start)
        except _MALFORMED:
            self._parser = new_parser(prefix="")
        for event in self._parser.initial_events:
            if event["type"] == "region_chunk":
                self._space = "" if event["text"].strip() else self._space
            elif event["type"] == "region_close" or event["field"] != "content":
                self._space = None

    def add(self, pieces: Sequence[Piece], stop_reason: str | None) -> Parts:
        for text, is_special in pieces:
            if is_special and self._skip_special_tokens:
                self._hidden.add(text)
            if self._parser is None:
                self._add_text(text, is_reasoning=False)
                continue
            self._unclaimed += text
            try:
                self._handle(self._parser.feed(text))
            except _MALFORMED:
                self._give_back()
            if self._is_json and self._parts.content:
                self._give_back()
                self._parser = None
        if stop_reason is not None and self._parser is not None:
            self._finish(is_cut_short=stop_reason == "length")
        parts, self._parts = self._parts, Parts()
        return parts

    def _finish(self, *, is_cut_short: bool) -> None:
        try:
            events = self._parser.finalize()[1]
            if is_cut_short and any(event["field"] == "tool_calls" for event in events):
                raise ValueError("a call that was cut short may parse, and yet lack arguments")
            # Regions close here without a delimiter, so the last whitespace of the content is the model's own.
            self._handle([event for event in events if event["type"] != "region_close" or event["field"] != "content"])
        except _MALFORMED:
            self._give_back()
        self._parts.content += self._space or ""

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name == "tool_calls":
                if kind == "region_close":
                    self._add_calls(event["value"])
            elif kind == "region_chunk":
                self._unclaimed = self._unclaimed.partition(event["text"])[2]
                self._add_text(event["text"], is_reasoning=name in REASONING_FIELDS)
            elif name != "content":
                self._space, self._unclaimed = None, ""

    def _add_calls(self, parsed: Any) -> None:
        if not self._max_tool_calls:
            raise ValueError("no tool call was asked for")
        for call in [_tool_call(one) for one in (parsed if isinstance(parsed, list) else [parsed])]:
            if self.tool_calls < self._max_tool_calls:
                self._parts.tool_calls.append({"index": self.tool_calls} | call)
                self.tool_calls += 1
        self._space, self._unclaimed = None, ""

    def _give_back(self) -> None:
        text, self._unclaimed = self._unclaimed, ""
        self._add_text(text, is_reasoning=False)
        self._parser = self._new_parser(prefix="")

    def _add_text(self, text: str, *, is_reasoning: bool) -> None:
        for special in self._hidden:
            text = text.replace(special, "")
        text = text.lstrip() if self._space is None else self._space + text
        if not text:
            return
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if is_reasoning:
            self._parts.reasoning += shown
        else:
            self._parts.content += shown


def _tool_call(parsed: Any) -> dict[str, Any]:
    match parsed:
        case {"function": {"name": str(name), **rest}} if rest.keys() <= {"arguments", "id"}:
            arguments = rest.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                (name + text).encode()  # JSON can spell half a surrogate pair, which no reply can hold
                function = {"name": name, "arguments": text}
                return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    raise ValueError("not a tool call")
