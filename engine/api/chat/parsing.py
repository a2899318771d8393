"""Splits a chat reply into reasoning, content and tool calls.

A whole reply and a stream are fed the same pieces one by one, so they agree.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from engine.api.chat.expected import Expected
from engine.api.chat.formats import CallFormat, ReplyFormat
from engine.api.chat.harmony_reader import HarmonyReader
from engine.api.chat.parts import Collector, Ending, Parts
from engine.api.chat.tag_reader import TagReader
from engine.api.chat.text import Piece
from engine.records.errors import UserError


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


class _Reader(Protocol):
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

    def add(self, pieces: Iterable[Piece], ending: Ending | None) -> Parts:
        """Returns what the reply has gained. `ending` comes with its last pieces."""
        for text, is_special in pieces:
            if is_special and self._skip_special_tokens:
                self._collector.hidden.add(text)
            self._reader.feed(text)
        if ending is not None:
            self._reader.finish(ending)
            self._collector.finish(ending)
        return self._collector.take()

    def _new_reader(self, plan: ReplyPlan) -> _Reader:
        form, expected = plan.format, plan.expected
        if not (expected.tools or expected.separate_reasoning):
            # The client wants the text as it is. Harmony's, without its special tokens, would run together.
            form = form if form.calls is CallFormat.HARMONY and self._skip_special_tokens else ReplyFormat()
        if form.response_template:
            # It is imported here, since importing transformers takes longer than the server's start.
            from engine.api.chat.template_reader import TemplateReader

            return TemplateReader(form.response_template, self._collector, expected, plan.prompt)
        if form.calls is CallFormat.HARMONY:
            return HarmonyReader(self._collector, expected, form.reply_start(plan.prompt))
        return TagReader(form, self._collector, expected, form.reply_start(plan.prompt))
