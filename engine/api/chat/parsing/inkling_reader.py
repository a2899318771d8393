"""Reads Inkling's replies: a row of messages, each with a header that says whether it is reasoning, text or a call."""

from collections.abc import Iterable

import regex

from engine.api.chat.formats import INKLING_MESSAGE, INKLING_REASONING, CallFormat
from engine.api.chat.parsing import call_bodies
from engine.api.chat.parsing.reader import Found, Marker, OpenCall, Reader

_START = regex.escape(INKLING_MESSAGE)
_KIND = r"<\|content_(?:thinking|text|invoke_tool_json)\|>"
# A call's header names its function, which its body then repeats.
_HEADER = rf"(?:{_START}[^\s<]{{0,128}}+)?{_KIND}"
_END_OF_MESSAGE = r"<\|(?:end_message|content_model_end_sampling)\|>"


class InklingReader(Reader):
    _own_closer = _END_OF_MESSAGE

    def _markers(self) -> Iterable[Marker]:
        return Marker(_HEADER, self._begin), Marker(_START, self._end), Marker(_END_OF_MESSAGE, self._end)

    def _begin(self, header: Found) -> None:
        self._section = "reasoning" if header[0].endswith(INKLING_REASONING) else "content"
        if self._expected.tools and header[0].endswith(CallFormat.INKLING.tags.open):
            self._open(OpenCall(call_bodies.inkling_call, header[0], f"{_END_OF_MESSAGE}|{_START}"))
        else:
            self._skip(header)

    def _end(self, found: Found) -> None:
        self._skip(found)
        self._section = "content"
