"""Writes a reply as a response object, or as the events that build one up.

The output has the reasoning, then at most one message, then the calls. A stream finishes each item before it begins
the next, as clients expect, so calls wait for the end of the reply, and so does reasoning that follows some text.
"""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import anyio

from engine.api.chat.callers import PreparedCall
from engine.api.chat.conversation import ToolCall
from engine.api.chat.encoded_reasoning import encode_reasoning
from engine.api.chat.generation import event_bytes
from engine.api.chat.parsing.parts import Parts
from engine.api.chat.replies import ChatReply, ReplyWriter
from engine.api.common.errors import status_of
from engine.api.openai.chat_messages import new_call_id
from engine.api.openai.responses.history import Json, ResponseHistory, item_id, new_response_id
from engine.api.openai.responses.items import Item
from engine.api.openai.responses.request import ResponsesRequest
from engine.api.openai.responses.tools import CUSTOM_ARGUMENT, OfferedTool
from engine.records.errors import WarmloopError

# A response repeats these fields of its request, with these defaults.
_REPEATED: Json = {
    "model": None,
    "instructions": None,
    "previous_response_id": None,
    "store": True,
    "metadata": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": None, "summary": None},
    "max_output_tokens": None,
}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class OutputItems:
    """Builds a response's items. The methods that change them yield the events that say so, already encoded."""

    def __init__(self, response_id: str, offered: dict[str, OfferedTool], *, encodes_reasoning: bool) -> None:
        self.items: list[Json] = []
        self._response_id = response_id
        self._offered = offered
        self._encodes_reasoning = encodes_reasoning
        self._numbers = itertools.count()
        # These are the type of the item whose text is arriving, and that text.
        self._open_type: str | None = None
        self._texts: list[str] = []
        self._late_reasoning = ""

    def event(self, name: str, /, **fields: Any) -> bytes:
        return event_bytes({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def add(self, gained: Parts) -> Iterator[bytes]:
        if self._open_type == "message":
            self._late_reasoning += gained.reasoning
        elif gained.reasoning:
            yield from self._add_text("reasoning", gained.reasoning)
        if gained.content:
            yield from self._add_text("message", gained.content)

    def finish(self, reply: ChatReply) -> Iterator[bytes]:
        is_cut = reply.ending == "length"
        if not (reply.parts.content or reply.parts.tool_calls or (is_cut and self.items)):
            # Without a message, an agent would take an empty reply for no turn at all.
            yield from self._add_text("message", "")
        yield from self._close_text("incomplete" if is_cut else "completed")
        if self._late_reasoning:
            yield from self._add_text("reasoning", self._late_reasoning)
            yield from self._close_text("completed")
        for call in reply.parts.tool_calls:
            yield from self._add_call(call)

    def _add_text(self, kind: str, text: str) -> Iterator[bytes]:
        if self._open_type != kind:
            yield from self._close_text("completed")
            self._open_type = kind
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._open_item("msg" if kind == "message" else "rs", {"type": kind, "content": [], **own})
            yield self._item_event("content_part.added", content_index=0, part=self._part(""))
        if text:
            self._texts.append(text)
            yield self._text_event("delta", delta=text)

    def _close_text(self, status: str) -> Iterator[bytes]:
        if self._open_type is None:
            return
        text = "".join(self._texts)
        yield self._text_event("done", text=text)
        yield self._item_event("content_part.done", content_index=0, part=self._part(text))
        self.items[-1]["content"] = [self._part(text)]
        if self._open_type == "reasoning" and self._encodes_reasoning:
            self.items[-1]["encrypted_content"] = encode_reasoning(text)
        yield self._close_item(status)
        self._open_type, self._texts = None, []

    def _add_call(self, call: ToolCall) -> Iterator[bytes]:
        # A model may call a tool that it was not offered. The client gets that call, and can answer with an error.
        tool = self._offered.get(call.name)
        named = {"call_id": new_call_id(), "name": tool.name if tool else call.name}
        if tool and tool.namespace:
            named["namespace"] = tool.namespace
        match call.arguments:
            case {"input": str(text), **others} if tool and tool.is_custom and not others:
                prefix, kind, field = "ctc", "custom_tool_call", CUSTOM_ARGUMENT
            case arguments:
                prefix, kind, field = "fc", "function_call", "arguments"
                text = json.dumps(arguments, ensure_ascii=False)
        yield self._open_item(prefix, {"type": kind, **named, field: ""})
        yield self._item_event(f"{kind}_{field}.delta", delta=text)
        yield self._item_event(f"{kind}_{field}.done", name=named["name"], **{field: text})
        self.items[-1][field] = text
        yield self._close_item("completed")

    def _open_item(self, prefix: str, fields: Json) -> bytes:
        index = len(self.items)
        self.items.append({"id": item_id(prefix, self._response_id, index), "status": "in_progress", **fields})
        return self.event("response.output_item.added", output_index=index, item=self.items[-1])

    def _close_item(self, status: str) -> bytes:
        self.items[-1]["status"] = status
        return self.event("response.output_item.done", output_index=len(self.items) - 1, item=self.items[-1])

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        return self.event(f"response.{name}", item_id=self.items[-1]["id"], output_index=len(self.items) - 1, **fields)

    def _text_event(self, step: str, **fields: Any) -> bytes:
        assert self._open_type
        own: Json = {"logprobs": []} if self._open_type == "message" else {}
        return self._item_event(f"{_TEXT_TYPES[self._open_type]}.{step}", content_index=0, **fields, **own)

    def _part(self, text: str) -> Json:
        assert self._open_type
        own: Json = {"annotations": [], "logprobs": []} if self._open_type == "message" else {}
        return {"type": _TEXT_TYPES[self._open_type], "text": text, **own}


class ResponseWriter(ReplyWriter):
    def __init__(
        self,
        prepared: PreparedCall,
        request: ResponsesRequest,
        items: list[Item],
        offered: dict[str, OfferedTool],
        history: ResponseHistory,
    ) -> None:
        super().__init__(prepared)
        self._items = items
        self._history = history
        response_id = new_response_id()
        encodes_reasoning = "reasoning.encrypted_content" in (request.include or ())
        self._output = OutputItems(response_id, offered, encodes_reasoning=encodes_reasoning)
        self._last_item_events: list[bytes] = []
        given = request.model_dump(include=set(_REPEATED), by_alias=True, exclude_unset=True)
        self._response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            "background": False,
            "truncation": "disabled",
            # A rollout's parameters win over the request's, so these come from the sample.
            "temperature": prepared.sample.params.temperature,
            "top_p": prepared.sample.params.top_p,
            **{name: default if given.get(name) is None else given[name] for name, default in _REPEATED.items()},
        }

    def opening_events(self) -> Iterable[bytes]:
        return [self._response_event("created"), self._response_event("in_progress")]

    def gained_events(self, gained: Parts) -> Iterable[bytes]:
        return self._output.add(gained)

    async def finished(self, reply: ChatReply) -> None:
        if not self.prepared.sample.stream:
            self._last_item_events += self._output.add(reply.parts)
        self._last_item_events += self._output.finish(reply)
        self._response["usage"] = await self._usage(reply)
        if reply.ending == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        if self._response["store"]:
            await self._history.add(self._items, self._response)

    def body(self, reply: ChatReply) -> Json:
        return self._response

    def closing_events(self, reply: ChatReply) -> Iterable[bytes]:
        return [*self._last_item_events, self._response_event(self._response["status"])]

    def failure_events(self, error: WarmloopError) -> Iterable[bytes]:
        fault = {"code": _ERROR_CODES.get(status_of(error), "server_error"), "message": str(error)}
        self._response |= {"status": "failed", "error": fault, "completed_at": None, "incomplete_details": None}
        # OpenAI's types have the fault's fields in the event itself, but its client raises only for the key `error`.
        return [self._output.event("error", **fault, param=None, error=fault), self._response_event("failed")]

    def _response_event(self, name: str) -> bytes:
        return self._output.event(f"response.{name}", response=self._response)

    async def _usage(self, reply: ChatReply) -> Json:
        reasoning_tokens = 0
        if reply.parts.reasoning:
            reasoning_tokens = await anyio.to_thread.run_sync(self.prepared.tokenizer.count, reply.parts.reasoning)
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, reply.sampled_tokens)},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
