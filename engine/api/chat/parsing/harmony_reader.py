"""Reads gpt-oss's replies: a row of messages, each with a header that names its channel and any recipient."""

import functools
from collections.abc import Iterable

import regex

from engine.api.chat.parsing import call_bodies
from engine.api.chat.parsing.reader import Found, Marker, OpenCall, Reader

_HEADER_TOKEN = r"<\|(?:start|channel|constrain)\|>"
_RECIPIENT = r" ?to=[^\s<{]{1,200}"
_HEADER = rf"(?:{_HEADER_TOKEN} ?[\w/-]{{0,40}}+|{_RECIPIENT}| (?:json|code)| (?=<)){{1,12}}+\s{{0,4}}<\|message\|>"
# Without <|message|>, only known words are taken for part of a header, and the word in which a reply was cut off.
_WORD = r"(?: ?(?:analysis|commentary|final|assistant|json)|[a-z]{1,9}\Z)"
_BROKEN_HEADER = rf"(?:{_HEADER_TOKEN}{_WORD}?(?:{_RECIPIENT})?(?: json| (?=<))?)+|<\|message\|>"
_END_OF_MESSAGE = r"<\|(?:end|call|return)\|>"


class HarmonyReader(Reader):
    _own_closer = _END_OF_MESSAGE

    def _markers(self) -> Iterable[Marker]:
        return Marker(_HEADER, self._begin), Marker(_BROKEN_HEADER, self._begin), Marker(_END_OF_MESSAGE, self._end)

    def _begin(self, header: Found) -> None:
        if channels := regex.findall(r"<\|channel\|> ?(\w+)", header[0]):
            self._section = "reasoning" if channels[-1] == "analysis" else "content"
        elif "<|start|>" in header[0]:
            self._section = "content"
        if not (recipient := regex.search(r"to=(functions\.)?([^\s<]+)", header[0])):
            self._skip(header)
            return
        # A recipient outside the functions, such as gpt-oss's own `python`, is called only if a tool has that name.
        self._section = "content"
        name = recipient[2]
        label = recipient[0] + " "
        if self._expected.tools and (recipient[1] or self._expected.tool_named(name)):
            read = functools.partial(call_bodies.json_arguments, name)
            self._open(OpenCall(read, header[0], f"{_END_OF_MESSAGE}|{_HEADER_TOKEN}", label))
        else:
            self._skip(header)
            self._out.add_text("content", label)

    def _end(self, found: Found) -> None:
        self._skip(found)
        self._section = "content"
