"""Reads the formats in which reasoning and calls each stand between a pair of tags."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import regex

from engine.api.chat.expected import Expected
from engine.api.chat.formats import CallFormat, ReplyFormat
from engine.api.chat.parsing import call_bodies
from engine.api.chat.parsing.call_bodies import CallBody
from engine.api.chat.parsing.parts import Collector, Section
from engine.api.chat.parsing.reader import Found, Marker, OpenCall, ReadBody, Reader


class _Syntax(NamedTuple):
    read: ReadBody
    # This pattern matches the start of a body.
    start: str
    # This one matches the start of a body that is recognised without its opening marker.
    bare_start: str | None = None


_NAMED_OBJECT = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"\n]{1,128}",\s*"(?:arguments|parameters)"'
_SYNTAXES = {
    CallFormat.JSON: _Syntax(call_bodies.json_calls, r"[{[]", _NAMED_OBJECT),
    CallFormat.JSON_LIST: _Syntax(call_bodies.json_calls, r"[{[]"),
    CallFormat.LLAMA: _Syntax(call_bodies.json_calls, r"[{[]", _NAMED_OBJECT),
    CallFormat.XML: _Syntax(call_bodies.xml_calls, "<function=", "<function="),
    CallFormat.GEMMA: _Syntax(call_bodies.gemma_calls, "call:"),
    CallFormat.MISTRAL: _Syntax(call_bodies.mistral_calls, r"(?:[\w{]|\[\s*\{)"),
    CallFormat.MISTRAL_LIST: _Syntax(call_bodies.json_calls, r"\[?\s*\{"),
}


class TagReader(Reader):
    def __init__(self, form: ReplyFormat, collector: Collector, expected: Expected, reply_start: str) -> None:
        self._reasoning = form.reasoning
        self._calls = form.calls if expected.tools else None
        self._markers_in = {section: self._listed_markers(section, expected) for section in ("content", "reasoning")}
        super().__init__(collector, expected, reply_start)

    def _markers(self) -> Iterable[Marker]:
        return self._markers_in[self._section]

    def _listed_markers(self, section: str, expected: Expected) -> list[Marker]:
        markers = []
        tags = list[str]()
        if self._reasoning:
            opening, closing = map(regex.escape, self._reasoning)
            tags += [opening, closing]
            markers += [
                Marker(opening, functools.partial(self._enter, "reasoning")),
                Marker(closing, functools.partial(self._enter, "content")),
            ]
        if self._calls:
            syntax = _SYNTAXES[self._calls]
            call_tags = [regex.escape(tag) for tag in self._calls.tags if tag]
            opening = call_tags[0]
            tags += call_tags
            markers.append(Marker(rf"((?:{opening}\s*){{1,4}}){syntax.start}", self._open_call))
            if section == "content":
                markers.append(Marker("|".join(call_tags), self._skip))
            # A grammar has not checked a call that lacks its marker. Llama's calls are meant to have none.
            if (
                section == "content"
                and syntax.bare_start
                and (self._calls is CallFormat.LLAMA or not expected.needs_grammar)
            ):
                markers.append(Marker(f"(){syntax.bare_start}", self._open_call))
        if section == "content" and tags:
            markers.append(Marker(f"`(?:{'|'.join(tags)})`", self._quote))
        return markers

    @property
    def _own_closer(self) -> str:
        assert self._calls
        return str(regex.escape(self._calls.tags.close)) or "(?!)"

    def _enter(self, section: Section, found: Found) -> None:
        if self._expected.separate_reasoning:
            self._skip(found)
        else:
            self._out.add_text("reasoning", self._take(len(found[0])))
        self._section = section

    def _quote(self, found: Found) -> None:
        """A marker in backticks is one that the reply talks about."""
        self._out.add_text("content", self._take(len(found[0])))

    def _open_call(self, found: Found) -> None:
        assert self._calls
        closers = [*filter(None, self._calls.tags), *(self._reasoning or ())]
        self._open(OpenCall(_SYNTAXES[self._calls].read, found[1], "|".join(map(regex.escape, closers))))

    def _whole_body(self, call: OpenCall) -> CallBody:
        if self._calls is CallFormat.XML and self._ending == "stop_token":
            # The model ended the reply itself, so a last function that lacks both closing tags has all its arguments.
            call = call._replace(read=_xml_calls_at_the_end)
        body = super()._whole_body(call)
        if not call.opening and not self._is_meant(body):
            raise ValueError("this is text that looks like a call")
        return body

    def _is_meant(self, body: CallBody) -> bool:
        """Returns whether a body without an opening marker is a call, and not an example or an answer in JSON."""
        assert self._calls
        if self._calls is CallFormat.JSON:
            return self._buffer[: body.end].endswith(self._calls.tags.close)
        are_offered = all(self._expected.tool_named(call.name) for call in body.calls)
        if self._calls is CallFormat.LLAMA and self._expected.needs_grammar:
            return are_offered and not self._out.has_answer
        return are_offered or (self._calls is CallFormat.LLAMA and not self._out.has_answer)


def _xml_calls_at_the_end(text: str, expected: Expected) -> CallBody:
    body = call_bodies.xml_calls(text + CallFormat.XML.tags.close, expected)
    return body._replace(end=min(body.end, len(text)))
