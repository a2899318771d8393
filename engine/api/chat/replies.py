"""Reads a call's sampled tokens as an assistant's reply, which a protocol then only has to write in its own format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.api.chat.callers import PreparedCall
from engine.api.chat.generation import Generation, read_replies
from engine.api.chat.parsing.parser import ReplyParser
from engine.api.chat.parsing.parts import Ending, Parts
from engine.api.chat.text import TextStream
from engine.records.errors import WarmloopError
from engine.records.sampling import Completion, Progress, Samples


@dataclass(frozen=True, kw_only=True)
class ChatReply:
    """A finished reply, with its usage."""

    parts: Parts
    ending: Ending
    # This is the stop string that ended the reply, if one did.
    stop_string: str | None
    # The prompt's tokens include the cached ones.
    prompt_tokens: int
    cached_tokens: int
    sampled_tokens: int


class ReplyDecoder:
    """Decodes and parses one completion as its tokens arrive."""

    def __init__(self, prepared: PreparedCall) -> None:
        call = prepared.call
        self._text = TextStream(
            prepared.tokenizer,
            prepared.prompt.ids,
            prepared.sample.params.stop_strings,
            skip_special_tokens=call.skip_special_tokens,
            include_stop=call.include_stop,
        )
        self._parser = ReplyParser(prepared.plan, skip_special_tokens=call.skip_special_tokens)
        self.parts = Parts()
        self.ending: Ending | None = None

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def add(self, gained: Completion) -> Parts:
        """Returns what the reply has gained. `parts` holds all of it so far."""
        pieces = self._text.add(gained.tokens.tolist(), gained.stop_reason)
        self.ending = ending_of(self._text, gained.stop_reason)
        parts = self._parser.add(pieces, self.ending)
        self.parts.content += parts.content
        self.parts.reasoning += parts.reasoning
        self.parts.tool_calls += parts.tool_calls
        return parts


def ending_of(text: TextStream, stop_reason: str | None) -> Ending | None:
    if stop_reason is None:
        return None
    if text.has_stopped:
        return "stop_string"
    return "length" if stop_reason == "length" else "stop_token"


class ReplyWriter(ABC):
    """A protocol's format for one reply. A route ends with `return ItsWriter(await caller.prepare(call)).response()`.

    The methods for a stream yield its server-sent events, as `event_bytes` encodes them.
    """

    def __init__(self, prepared: PreparedCall) -> None:
        self.prepared = prepared
        self._decoder = ReplyDecoder(prepared)
        self._has_opened = False

    @abstractmethod
    def body(self, reply: ChatReply) -> dict[str, Any]:
        """Returns the JSON of a reply that is not streamed."""

    @abstractmethod
    def opening_events(self) -> Iterable[bytes]:
        """Yields the events that begin a stream, once its first token has come."""

    @abstractmethod
    def gained_events(self, gained: Parts) -> Iterable[bytes]:
        """Yields the events for new reasoning, content and whole tool calls. Any of the three may be empty."""

    @abstractmethod
    def closing_events(self, reply: ChatReply) -> Iterable[bytes]:
        """Yields the events that end a stream."""

    @abstractmethod
    def failure_events(self, error: WarmloopError) -> Iterable[bytes]:
        """Yields the events that end a stream which failed after it had begun."""

    async def finished(self, reply: ChatReply) -> None:  # noqa: B027
        """Runs before `body` or `closing_events`. A protocol that keeps replies for later calls stores this one."""

    def response(self) -> Generation:
        return Generation(self.prepared.run, [self.prepared.sample], self)

    def progress(self, prompt: int, progress: Progress) -> bytes:
        opening = () if self._has_opened else self.opening_events()
        self._has_opened = True
        return b"".join([*opening, *self.gained_events(self._decoder.add(progress.gained))])

    async def whole(self, results: Sequence[Samples]) -> dict[str, Any]:
        await read_replies(partial(self._decoder.add, results[0].completions[0]), results[0])
        return self.body(await self._finish(results[0]))

    async def closing(self, results: Sequence[Samples]) -> bytes:
        return b"".join(self.closing_events(await self._finish(results[0])))

    def failure(self, error: WarmloopError) -> bytes:
        return b"".join(self.failure_events(error))

    async def _finish(self, result: Samples) -> ChatReply:
        assert self._decoder.ending
        reply = ChatReply(
            parts=self._decoder.parts,
            ending=self._decoder.ending,
            stop_string=self._decoder.stop_string,
            prompt_tokens=len(self.prepared.sample.prompt),
            cached_tokens=result.cached_tokens,
            sampled_tokens=len(result.completions[0].tokens),
        )
        await self.finished(reply)
        return reply
