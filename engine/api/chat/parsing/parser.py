"""Splits a chat reply into reasoning, content and tool calls.

A whole reply and a stream agree, because their pieces are fed one by one wherever the cuts between them could matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from engine.api.chat.expected import Expected
from engine.api.chat.formats import CallFormat, ReplyFormat
from engine.api.chat.parsing.harmony_reader import HarmonyReader
from engine.api.chat.parsing.inkling_reader import InklingReader
from engine.api.chat.parsing.parts import Collector, Ending, Parts
from engine.api.chat.parsing.tag_reader import TagReader
from engine.api.chat.text import Piece
from engine.records.errors import UserError

# This many pieces in a row are read at once if they have no marker.
_RUN_PIECES = 32
# In these formats, a reply is a row of messages with headers.
_MESSAGE_READERS = {CallFormat.HARMONY: HarmonyReader, CallFormat.INKLING: InklingReader}


@dataclass(frozen=True)
class ReplyPlan:
    """All that is known of a reply before it is sampled. Its grammar and its parsers are made from this."""

    format: ReplyFormat
    expected: Expected
    # This is empty if the prompt does not start a reply.
    prompt: str

    def __post_init__(self) -> None:
        if self.expected.tools and not self.format.has_calls:
            raise UserError(
                "tools is not supported by this model: the form of its tool calls is not known here. "
                "Add a response_template to its tokenizer_config.json, or set tool_choice to 'none' and parse the text"
            )


class _AnyReader(Protocol):
    """What `Reader` and `TemplateReader` have in common."""

    def is_plain(self, text: str) -> bool: ...

    def feed(self, text: str) -> None: ...

    def finish(self, ending: Ending) -> None: ...


class ReplyParser:
    """Parses one sample."""

    def __init__(self, plan: ReplyPlan, *, skip_special_tokens: bool) -> None:
        self._skip_special_tokens = skip_special_tokens
        self._collector = Collector(plan.expected)
        self._reader = self._new_reader(plan)

    @property
    def call_count(self) -> int:
        return self._collector.call_count

    def add(self, pieces: Sequence[Piece], ending: Ending | None) -> Parts:
        """Returns what the reply has gained. `ending` comes with its last pieces."""
        for start in range(0, len(pieces), _RUN_PIECES):
            self._feed(pieces[start : start + _RUN_PIECES])
        if ending is not None:
            self._reader.finish(ending)
            self._collector.finish(ending)
        return self._collector.take()

    def _feed(self, run: Sequence[Piece]) -> None:
        texts, are_special = zip(*run, strict=True)
        whole = "".join(texts)
        # Plain tokens may spell a hidden one between them, and are shown all the same.
        could_hide = any(are_special) or any(special in whole for special in self._collector.hidden)
        if len(run) > 1 and not could_hide and self._reader.is_plain(whole):
            self._reader.feed(whole)
            return
        for text, is_special in run:
            if is_special and self._skip_special_tokens:
                self._collector.hidden.add(text)
            self._reader.feed(text)

    def _new_reader(self, plan: ReplyPlan) -> _AnyReader:
        form, expected = plan.format, plan.expected
        if not (expected.tools or expected.separate_reasoning):
            # The client wants the text as it is. Messages, without their special tokens, would run together.
            form = form if form.calls in _MESSAGE_READERS and self._skip_special_tokens else ReplyFormat()
        if form.response_template:
            # It is imported here, since importing transformers takes longer than the server's start.
            from engine.api.chat.parsing.template_reader import TemplateReader

            return TemplateReader(form.response_template, self._collector, expected, plan.prompt)
        if form.calls in _MESSAGE_READERS:
            return _MESSAGE_READERS[form.calls](self._collector, expected, form.reply_start(plan.prompt))
        return TagReader(form, self._collector, expected, form.reply_start(plan.prompt))
