"""Finds the tokens that a chat template puts after a sampled reply, without rendering the conversation before it.

The template renders the new messages behind a short stand-in for the conversation so far. What follows the stand-in's
reply is what would follow the real one.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.api.chat.conversation import Conversation, Message, Tool
from engine.api.chat.loading import ChatFormat
from engine.api.chat.templates.template import ChatTemplate, Rendered
from engine.api.rollouts.matching import EarlierReply

# These stand for the last reply's words, for its reasoning, and for all that came before. No text has them by chance.
_REPLY, _REASONING, _EARLIER = (f"w{secrets.token_hex(12)}" for _ in range(3))
_TOOL = Tool("f", _EARLIER, {"type": "object", "properties": {"a": {"type": "string", "description": "Text."}}})

# Inkling ends its last message, and then its turn.
_FIRST_MARKER = re.compile(r"\s*(?:<\|end_message\|>)?(<[^<>\s]+>)")
_LAST_MARKER = re.compile(r"(<[^<>\s]+>)\s*\Z")
# A model may end its turn with one of these where its template writes another token.
_OTHER_TURN_ENDS = ("<|return|>", "<|call|>", "<|eom_id|>")


class Appended(NamedTuple):
    # The prompt ends as this does, and has its images after the earlier ones.
    rendered: Rendered
    ids: list[int]
    # This is false if the template, given these messages, would leave out the reasoning before them.
    shows_earlier_reasoning: bool


def appended(
    chat_format: ChatFormat, conversation: Conversation, reply: EarlierReply, last_token: int, context_length: int
) -> Appended | None:
    """Returns what goes between the sampled tokens of `reply`, which end with `last_token`, and the next reply.

    It returns None if the template cannot be appended to, because the new messages change what it writes before them.
    """
    tokenizer, template = chat_format
    new = conversation.messages[reply.end :]
    before = _stand_in(conversation, reply.message)
    rendered = template.render(replace(before, messages=before.messages + new))
    head, found, tail = rendered.escaped.rpartition(_REPLY)
    cut = _end_of_turn(template, before, new, head, tail)
    if not found or cut is None or _EARLIER in tail or _REASONING in tail:
        return None
    start, marker = cut
    ids = list(tokenizer.prompt(tail[start:], context_length, None, add_special_tokens=False).ids)
    # A reply that was cut short, or that stopped at some other token, gets the end of its turn from the template.
    endings = [tokenizer.added_ids.get(each) for each in (marker, *_OTHER_TURN_ENDS)]
    if last_token in endings and ids[:1] == endings[:1]:
        del ids[0]
    return Appended(rendered, ids, _REASONING in head)


def _stand_in(conversation: Conversation, reply: Message) -> Conversation:
    """Returns a short conversation that ends as the real one does at `reply`. Results need its calls' names and ids."""
    calls = tuple(replace(call, arguments={"a": _REPLY}) for call in reply.tool_calls)
    messages = (
        *([Message("system", (_EARLIER,))] if conversation.messages[0].role == "system" else []),
        Message("user", (_EARLIER,)),
        Message("assistant", () if calls else (_REPLY,), _REASONING, calls),
    )
    return replace(conversation, messages=messages, tools=(_TOOL,) if conversation.tools else (), documents=())


def _end_of_turn(
    template: ChatTemplate, before: Conversation, new: Sequence[Message], head: str, tail: str
) -> tuple[int, str] | None:
    """Returns where in `tail` the model's own text would have ended, and the marker that ends its turn there.

    `head` and `tail` are the prompt before and after the last words of the stand-in's reply.
    """
    has_calls = bool(before.messages[-1].tool_calls)
    if has_calls or any(message.role == "system" for message in new):
        alone = template.render(replace(before, add_generation_prompt=False, continue_final_message=False))
        head_alone, _, closing = alone.escaped.rpartition(_REPLY)
        # Some templates move a system message to the top, and some put each result right behind its own call.
        if len(head) > len(head_alone) or head.partition(_REPLY)[2] != head_alone.partition(_REPLY)[2]:
            return None
        if has_calls:
            last = _LAST_MARKER.search(closing)
            return (last.start(), last[1]) if last and tail.startswith(closing[: last.end(1)]) else None
    first = _FIRST_MARKER.match(tail)
    return (first.start(1), first[1]) if first else (0, "")
