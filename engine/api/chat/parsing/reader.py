"""Finds the markers in a reply as its text arrives, and hands what lies between them to a `Collector`.

Models leave markers out, double them and stop in the middle of a call, so the readers take any text. A marker never
reaches the content, and everything else does: the body of a call that cannot be read comes back as text.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import regex

from engine.api.chat.expected import Expected
from engine.api.chat.parsing.call_bodies import CallBody
from engine.api.chat.parsing.parts import Collector, Ending, Section

ReadBody: TypeAlias = Callable[[str, Expected], CallBody]
Found: TypeAlias = "regex.Match[str]"

# Each attempt reads a call from its start. After this many, the next one waits for the end of the reply.
_MOST_ATTEMPTS = 8
# A model that loops can open thousands of calls, and each that fails is read to the reply's end. After this many
# failures the rest is text, or parsing would hold up the server.
_MOST_FAILURES = 16
_compiled = functools.cache(regex.compile)


class Marker(NamedTuple):
    pattern: str
    handle: Callable[[Found], None]


class OpenCall(NamedTuple):
    """A call whose body is arriving."""

    read: ReadBody
    # This is the marker before the call. It is empty if the model left that out.
    opening: str
    # This pattern matches the markers that can end the call.
    closers: str
    # This is shown before the body if the body cannot be read.
    label: str = ""


class Reader(ABC):
    """Reads one reply. A subclass lists its format's markers, each with the method that handles it."""

    def __init__(self, collector: Collector, expected: Expected, reply_start: str) -> None:
        self._expected = expected
        self._section: Section = "content"
        self._buffer = ""
        self._call: OpenCall | None = None
        self._attempts = 0
        self._failures = 0
        # This much of the buffer came from the prompt, and so is not shown again.
        self._given = 0
        self._ending: Ending | None = None

        # What the prompt wrote of the reply only sets the state.
        self._out = Collector(expected)
        self.feed(reply_start)
        self._out = collector
        self._given = len(self._buffer)
        if self._follows_marker(reply_start):
            collector.add_marker()

    def is_plain(self, text: str) -> bool:
        """Returns whether the text would be passed on as it is, however it were cut into pieces."""
        if self._call or self._buffer or self._expected.json_schema is not None:
            return False
        found = (_compiled(each.pattern).search(text, partial=True, concurrent=False) for each in self._markers())
        return not any(each and each[0] for each in found)

    def feed(self, text: str) -> None:
        self._buffer += text
        is_worth_trying = (">" in text or "]" in text) and self._attempts < _MOST_ATTEMPTS
        if self._call is None or (is_worth_trying and self._may_end(self._call, text)):
            self._advance()

    def finish(self, ending: Ending) -> None:
        self._ending = ending
        self._advance()

    @abstractmethod
    def _markers(self) -> Iterable[Marker]:
        """Returns the markers to look for in the present state. Of two at the same place, the first wins."""

    def _follows_marker(self, reply_start: str) -> bool:
        return any(regex.search(rf"(?:{marker.pattern})\s*\Z", reply_start) for marker in self._markers())

    def _may_end(self, call: OpenCall, text: str) -> bool:
        is_closed = _compiled(call.closers).search(self._buffer[-len(text) - 32 :]) is not None
        self._attempts += is_closed
        return is_closed

    def _advance(self) -> None:
        while self._read_call(self._call) if self._call else self._read_text():
            pass

    def _take(self, length: int) -> str:
        text, self._buffer = self._buffer[self._given : length], self._buffer[length:]
        self._given = max(self._given - length, 0)
        return text

    def _read_text(self) -> bool:
        """Passes on the text up to the next marker, and returns whether there was one. Half a marker is held back."""
        # JSON that a grammar enforces ends the reply, and what looks like a marker in its strings is none.
        is_json = self._expected.json_schema is not None and self._out.has_answer
        first: tuple[Found, Marker] | None = None
        for marker in () if is_json else self._markers():
            # By default `regex` releases the GIL for each search. With many replies being read in threads, handing it
            # over for every token would cost more than the searches do.
            found = _compiled(marker.pattern).search(self._buffer, partial=self._ending is None, concurrent=False)
            if found and found[0] and (first is None or found.start() < first[0].start()):
                first = found, marker
        text = self._take(first[0].start() if first else len(self._buffer))
        self._out.add_text(self._section, text)
        if first and self._expected.json_schema is not None and self._section == "content" and text.strip():
            return True
        if first is None or first[0].partial:
            return False
        first[1].handle(first[0])
        return True

    def _skip(self, found: Found) -> None:
        self._take(len(found[0]))
        self._out.add_marker()

    def _open(self, call: OpenCall) -> None:
        self._take(len(call.opening))
        self._call = call
        self._attempts = 0

    def _read_call(self, call: OpenCall) -> bool:
        """Reads the open call, and returns whether it is over. Until the reply ends, more text may yet complete it."""
        try:
            body = self._whole_body(call)
        except (ValueError, RecursionError):
            if self._ending is None:
                return False
            self._give_back(call)
        else:
            text = call.opening + self._buffer[: body.end]
            self._take(body.end)
            self._out.add_calls(body.calls, text, self._section)
        self._call = None
        return True

    def _whole_body(self, call: OpenCall) -> CallBody:
        """Returns the call's body if it is complete, with `end` past any marker that closes it."""
        body = call.read(self._buffer, self._expected)
        if closer := _compiled(rf"\s*(?:(?P<own>{self._own_closer})|{call.closers})").match(self._buffer, body.end):
            return body._replace(end=closer.end()) if closer["own"] else body
        if self._ending in (None, "length"):
            raise ValueError("the model may have meant to go on")
        return body

    def _give_back(self, call: OpenCall) -> None:
        """Turns a call that cannot be read into text. Reading goes on inside it, where another call may begin."""
        if self._section == "content" and call.opening:
            self._out.add_marker()
        self._out.add_text(self._section, call.opening if self._section == "reasoning" else call.label)
        if not call.opening:
            self._out.add_text(self._section, self._take(1))
        self._failures += 1
        if self._failures == _MOST_FAILURES:
            self._out.add_text(self._section, regex.sub(call.closers, "\n", self._take(len(self._buffer))))

    @property
    @abstractmethod
    def _own_closer(self) -> str:
        """The pattern of the marker that belongs to a call, unlike one that starts something else."""
