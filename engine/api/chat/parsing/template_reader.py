"""Reads the replies of a model that brings its own `response_template`, through transformers' parser.

The part of transformers that is imported here needs no torch.
"""

from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from engine.api.chat.expected import Expected
from engine.api.chat.formats import REASONING_FIELDS
from engine.api.chat.parsing.call_bodies import call_of_object
from engine.api.chat.parsing.parts import Collector, Ending

_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)


class TemplateReader:
    def __init__(self, template: dict[str, Any], collector: Collector, expected: Expected, prompt: str) -> None:
        # A reply that lacks a field, such as one that was cut short, is still a reply.
        fields = {
            name: field | {"optional": True}
            for name, field in template["fields"].items()
            if expected.separate_reasoning or name not in REASONING_FIELDS
        }
        self._template = template | {"fields": fields}
        self._out = collector
        self._expected = expected
        # The parser has been fed this text, and has not given it back.
        self._unclaimed = ""
        self._is_verbatim = False
        try:
            self._parser = ResponseParser(self._template, prefix=prompt)
        except _MALFORMED:
            self._restart()
        events = [event for event in self._parser.initial_events if event.get("text", "marker").strip()]
        if events and events[-1]["type"] != "region_chunk" and events[-1]["field"] != "content":
            collector.add_marker()

    def is_plain(self, text: str) -> bool:
        """Only transformers' parser knows the markers, so no text is taken to be free of them."""
        return False

    def feed(self, text: str) -> None:
        if self._is_verbatim:
            self._out.add_text("content", text)
            return
        self._unclaimed += text
        try:
            self._handle(self._parser.feed(text))
        except _MALFORMED:
            self._give_back()
        # JSON that a grammar enforces ends the reply, and what looks like a marker in its strings is none.
        if self._expected.json_schema is not None and self._out.has_answer:
            self._give_back()
            self._is_verbatim = True

    def finish(self, ending: Ending) -> None:
        try:
            events = self._parser.finalize()[1]
            if ending == "length" and any(event["field"] == "tool_calls" for event in events):
                raise ValueError("a call that was cut short may parse, and yet lack arguments")
            self._handle(events)
        except _MALFORMED:
            self._give_back()

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name == "tool_calls":
                if kind == "region_close":
                    self._add_calls(event["value"])
            elif kind == "region_chunk":
                self._unclaimed = self._unclaimed.partition(event["text"])[2]
                self._out.add_text("reasoning" if name in REASONING_FIELDS else "content", event["text"])
            elif name != "content":
                self._unclaimed = ""
                self._out.add_marker()

    def _add_calls(self, parsed: Any) -> None:
        if not self._expected.tools:
            raise ValueError("no tool call was asked for")
        are_bare = self._template["fields"]["tool_calls"].get("content") in ("xml-inline", "kv-lines")
        written = parsed if isinstance(parsed, list) else [parsed]
        calls = [call_of_object(one, self._expected, are_bare=are_bare) for one in written]
        self._out.add_calls(calls, self._unclaimed, "content")
        self._unclaimed = ""

    def _give_back(self) -> None:
        """Turns what the parser could not read into content, without the markers of a call."""
        text, self._unclaimed = self._unclaimed, ""
        field = self._template["fields"].get("tool_calls", {})
        if self._expected.tools and self._expected.json_schema is None:
            for marker in (field.get("open"), field.get("close")):
                text = text.replace(marker, "") if isinstance(marker, str) else text
        self._out.add_text("content", text)
        self._restart()

    def _restart(self) -> None:
        self._parser = ResponseParser(self._template, prefix="")
