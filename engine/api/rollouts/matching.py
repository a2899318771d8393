"""Gives conversations keys that depend on their meaning, so that a call finds the earlier call that it goes on from.

Clients send a reply back changed: they encode its arguments again, give its calls other ids, drop its reasoning, trim
its text or split it into several messages. None of that changes a key.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import xxhash

from engine.api.chat.conversation import Conversation, Message
from engine.api.common.labels import without_billing_line

_INLINE_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)

_encode = msgspec.json.Encoder(order="sorted").encode


class EarlierReply(NamedTuple):
    """An assistant's turn within a conversation, which an earlier call may have sampled."""

    # This is the key of the conversation up to and including the turn.
    key: str
    # This is the turn as one message.
    message: Message
    # The messages after the turn begin at this index.
    end: int


class ConversationKeys:
    """The keys of one call's conversation: that of all its messages, and one for each assistant's turn in it."""

    def __init__(self, conversation: Conversation) -> None:
        tools = sorted(_encode((tool.name, tool.description, _plain(tool.parameters))) for tool in conversation.tools)
        setting = (tools, conversation.documents, conversation.reasoning_effort, dict(conversation.template_variables))
        # The key leaves out an assistant's turn at the very end, which the reply becomes part of.
        self._key = _digest(setting)
        self._unfinished: list[Message] = []
        self.earlier_replies: list[EarlierReply] = []
        places: dict[str | None, int] = {}
        end = 0
        for is_reply, run in groupby(conversation.messages, lambda message: message.role == "assistant"):
            messages = list(run)
            end += len(messages)
            if not is_reply:
                self._key = _digest((self._key, [_meaning(message, places) for message in messages]))
            elif end == len(conversation.messages):
                self._unfinished = messages
            else:
                reply = _as_one(messages)
                places = {call.id: place for place, call in enumerate(reply.tool_calls) if call.id}
                self._key = _key_after(self._key, reply)
                self.earlier_replies.append(EarlierReply(self._key, reply, end))
        self.of_messages = self.with_reply(Message("assistant"))

    def with_reply(self, reply: Message) -> str:
        """Returns the key that a later call's `EarlierReply` has if it sends these messages and this reply back."""
        return _key_after(self._key, _as_one([*self._unfinished, reply]))


def reasoning_key(reply: Message) -> str:
    """Returns a key that tells apart replies which differ only in their reasoning, if the client sends that back."""
    return _digest("".join(reply.reasoning.split()))


def _as_one(messages: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        parts=tuple(part for message in messages for part in message.parts),
        reasoning="".join(message.reasoning for message in messages),
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )


def _key_after(key: str, reply: Message) -> str:
    # Protocols cut a reply's text into blocks, and clients join those with whitespace of their own choice.
    words = "".join(_INLINE_REASONING.sub("", reply.text).split())
    calls = [(call.name, _plain(call.arguments)) for call in reply.tool_calls]
    return _digest((key, words, calls, [image.url for image in reply.images]))


def _meaning(message: Message, places: dict[str | None, int]) -> object:
    """Returns what a message that is not the assistant's says. `places` has the order of the last calls, by id."""
    # A proxy may pass Claude Code's billing line on in any protocol.
    text = without_billing_line(message.text) if message.role == "system" else message.text
    layout = [len(part) if isinstance(part, str) else part.url for part in message.parts] if message.images else []
    speaker = places.get(message.tool_call_id) if message.role == "tool" else message.name
    return message.role, speaker, text.strip(), layout


def _plain(value: Any) -> Any:
    """Returns JSON with whole numbers as integers, since JavaScript writes 1.0 back as 1."""
    # This runs on the event loop, where walking a hundred tools' schemas in Python would take five times as long.
    return msgspec.json.Decoder(float_hook=_number).decode(msgspec.json.encode(value))


def _number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(_encode(value))
