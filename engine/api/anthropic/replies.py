"""Writes a reply as one of Anthropic's messages, whole or as a stream of events."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from engine.api.anthropic.requests import MessageRequest
from engine.api.chat.callers import PreparedCall
from engine.api.chat.conversation import ToolCall
from engine.api.chat.encoded_reasoning import encode_reasoning
from engine.api.chat.generation import event_bytes
from engine.api.chat.parsing.parts import Parts
from engine.api.chat.replies import ChatReply, ReplyWriter
from engine.api.common.errors import anthropic_error, status_of
from engine.records.errors import WarmloopError

# A call is sent only once it is whole, and clients give up on a stream that is silent for long. So a ping follows this
# many steps of the sampler that showed nothing.
_STEPS_PER_PING = 16


class MessageWriter(ReplyWriter):
    """Writes thinking, then text, then the calls. A stream holds its calls until the end, to keep that order."""

    def __init__(self, request: MessageRequest, prepared: PreparedCall) -> None:
        super().__init__(prepared)
        self._model = request.model
        # A request for no tokens only fills the cache. The sampler draws one anyway, which is left out.
        self._is_empty = request.max_tokens == 0
        self._hides_thinking = bool(request.thinking and request.thinking.display == "omitted")
        self._index = -1
        self._open_block: Literal["thinking", "text"] | None = None
        self._hidden_thinking: list[str] = []
        self._silent_steps = 0

    def body(self, reply: ChatReply) -> dict[str, Any]:
        reply = self._shown(reply)
        content: list[dict[str, Any]] = []
        if reasoning := reply.parts.reasoning:
            # Clients drop a thinking block that has no signature, so it gets one even if nothing is hidden in it.
            shown, hidden = ("", reasoning) if self._hides_thinking else (reasoning, "")
            content.append({"type": "thinking", "thinking": shown, "signature": encode_reasoning(hidden)})
        if reply.parts.content:
            content.append({"type": "text", "text": reply.parts.content})
        content += map(_tool_use, reply.parts.tool_calls)
        usage = _usage(reply.prompt_tokens, reply.cached_tokens, reply.sampled_tokens)
        return self._message(content, usage) | self._stop(reply)

    def opening_events(self) -> Iterator[bytes]:
        # How much of the prompt was cached is known only at the end, where `message_delta` corrects these counts.
        yield _event("message_start", message=self._message([], _usage(len(self.prepared.sample.prompt), 0, 0)))

    def gained_events(self, gained: Parts) -> Iterator[bytes]:
        if self._is_empty:
            return
        self._silent_steps += 1
        if gained.reasoning:
            yield from self._begin("thinking", {"thinking": "", "signature": ""})
            if self._hides_thinking:
                self._hidden_thinking.append(gained.reasoning)
            else:
                yield self._delta("thinking_delta", thinking=gained.reasoning)
        if gained.content:
            yield from self._begin("text", {"text": ""})
            yield self._delta("text_delta", text=gained.content)
        if self._silent_steps == _STEPS_PER_PING:
            self._silent_steps = 0
            yield _event("ping")

    def closing_events(self, reply: ChatReply) -> Iterator[bytes]:
        reply = self._shown(reply)
        yield from self._end_block()
        for call in reply.parts.tool_calls:
            self._index += 1
            yield _event("content_block_start", index=self._index, content_block=_tool_use(call) | {"input": {}})
            yield self._delta("input_json_delta", partial_json=json.dumps(call.arguments, ensure_ascii=False))
            yield _event("content_block_stop", index=self._index)
        usage = _usage(reply.prompt_tokens, reply.cached_tokens, reply.sampled_tokens)
        yield _event("message_delta", delta=self._stop(reply), usage=usage)
        yield _event("message_stop")

    def failure_events(self, error: WarmloopError) -> Iterator[bytes]:
        yield event_bytes(anthropic_error(status_of(error), str(error)), "error")

    def _begin(self, kind: Literal["thinking", "text"], fields: dict[str, str]) -> Iterator[bytes]:
        """Yields the events that start a block of this kind, unless one is open."""
        if self._open_block != kind:
            yield from self._end_block()
            self._open_block = kind
            self._index += 1
            yield _event("content_block_start", index=self._index, content_block={"type": kind, **fields})

    def _end_block(self) -> Iterator[bytes]:
        if self._open_block == "thinking":
            yield self._delta("signature_delta", signature=encode_reasoning("".join(self._hidden_thinking)))
            self._hidden_thinking.clear()
        if self._open_block:
            self._open_block = None
            yield _event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **fields: str) -> bytes:
        self._silent_steps = 0
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _shown(self, reply: ChatReply) -> ChatReply:
        if self._is_empty:
            return replace(reply, parts=Parts(), ending="length", stop_string=None, sampled_tokens=0)
        return reply

    def _message(self, content: list[dict[str, Any]], usage: dict[str, int]) -> dict[str, Any]:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop(self, reply: ChatReply) -> dict[str, str | None]:
        if reply.ending == "length":
            is_full = reply.prompt_tokens + reply.sampled_tokens >= self.prepared.model.context_length
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif reply.parts.tool_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.ending == "stop_string" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}


def _event(kind: str, **fields: Any) -> bytes:
    return event_bytes({"type": kind, **fields}, kind)


def _tool_use(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": call.name, "input": call.arguments}


def _usage(prompt: int, cached: int, sampled: int) -> dict[str, int]:
    """Returns the token counts. Unlike OpenAI's, Anthropic's `input_tokens` leave out those read from the cache."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": sampled,
    }
