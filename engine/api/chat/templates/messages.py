"""Rearranges messages that a chat template would drop, refuse or misread. All others are left as they are."""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile, zip_longest

import xxhash

from engine.api.chat.conversation import Message, Tool
from engine.api.chat.templates.abilities import Abilities
from engine.api.chat.templates.default_tools import with_tools_as_text
from engine.api.chat.tokenizer import escape
from engine.records.errors import UserError

_THINK_TAG = re.compile("</?think>")
# This ends Harmony's reasoning and starts a preamble, for which its template has no field.
_HARMONY_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"
# This marks the end of a text whose turn goes on with calls. No text has it by chance.
_TURN_GOES_ON = f"w{secrets.token_hex(12)}"


def fit_messages(messages: Sequence[Message], can: Abilities) -> list[Message]:
    """Returns the messages in a form of which a template with these abilities shows everything."""
    fitted = list(_place_calls([_with_literal_tags(message, can) for message in messages], can))
    if can.needs_short_call_ids:
        fitted = [_with_short_call_ids(message) for message in fitted]
    fitted = _place_instructions(list(_place_preambles(fitted, can)), can)
    fitted = _with_first_user_message(list(_join_repeated_roles(fitted, can)), can)
    return list(_mark_open_turns(fitted)) if can.stray_turn_end else fitted


def without_stray_turn_ends(prompt: str, can: Abilities) -> str:
    """Returns the prompt of fitted messages without the ends of turn that the template wrote in the middle of one."""
    return re.sub(f"{_TURN_GOES_ON}({re.escape(can.stray_turn_end)})?", "", prompt) if can.stray_turn_end else prompt


def in_default_tool_format(messages: Sequence[Message], tools: Sequence[Tool], can: Abilities) -> list[Message]:
    """Returns the messages with the tools, calls and results in their text, for a template that shows none of them."""
    placed = _place_calls(messages, replace(can, several_calls=True, results_without_calls=True))
    return with_tools_as_text(list(placed), tools)


def _with_literal_tags(message: Message, can: Abilities) -> Message:
    """Escapes a </think> that an assistant's text only mentions. Templates would drop all before it as reasoning."""
    if message.role != "assistant" or "</think>" not in message.text:
        return message
    before = message.text.partition("</think>")[0]
    is_whole_reply = before.lstrip().startswith("<think>") or (can.opens_reasoning and "<think>" not in before)
    if is_whole_reply and not message.reasoning:
        return message
    parts = [
        _THINK_TAG.sub(lambda tag: escape(tag[0]), part) if isinstance(part, str) else part for part in message.parts
    ]
    return replace(message, parts=tuple(parts))


def _place_calls(messages: Sequence[Message], can: Abilities) -> Iterator[Message]:
    """Puts each result behind its call, in the calls' order, since templates show no ids and go by position."""
    for uses_tools, run in groupby(messages, lambda message: bool(message.tool_calls) or message.role == "tool"):
        if not uses_tools:
            yield from run
            continue
        exchanges: list[_Exchange] = []
        by_id: dict[str | None, _Exchange] = {}
        for message in run:
            if message.tool_calls:
                exchanges.append(_Exchange(message))
                by_id |= {call.id: exchanges[-1] for call in message.tool_calls if call.id}
            elif exchanges:
                by_id.get(message.tool_call_id, exchanges[-1]).results.append(message)
            elif can.results_without_calls:
                yield message
            else:
                raise UserError("a tool's message must follow the assistant's message that has its call")
        for exchange in exchanges:
            yield from exchange.messages(is_split=not can.several_calls)


class _Exchange:
    """An assistant's message with calls, and the results that answer them."""

    def __init__(self, calling: Message) -> None:
        self.calling = calling
        self.results: list[Message] = []

    def messages(self, *, is_split: bool) -> Iterator[Message]:
        calls = self.calling.tool_calls
        places = {call.id: place for place, call in enumerate(calls) if call.id}
        if len(places) < len(calls) and len(calls) > 1:
            # Gemma 4 finds a result's function by its id, so each call needs one of its own.
            calls, places = tuple(replace(call, id=f"call{place:05}") for place, call in enumerate(calls)), {}

        # A result that names no call answers the next one that no other result names.
        named = {places.get(result.tool_call_id or "") for result in self.results}
        unnamed = (place for place in range(len(calls)) if place not in named)
        answers: list[list[Message]] = [[] for _ in calls]
        for result in self.results:
            if (place := places.get(result.tool_call_id or "")) is None:
                place = next(unnamed, len(calls) - 1)
            answers[place].append(replace(result, tool_call_id=calls[place].id or result.tool_call_id))

        if not is_split:
            yield replace(self.calling, tool_calls=calls)
        for place, call in enumerate(calls):
            if is_split:
                yield replace(Message("assistant") if place else self.calling, tool_calls=(call,))
            yield from answers[place]


def _with_short_call_ids(message: Message) -> Message:
    """Returns the message with ids of nine characters. Each depends only on the client's id, so prompts stay cached."""

    def short(call_id: str | None) -> str:
        is_short = call_id and len(call_id) == 9 and call_id.isalnum()
        return str(call_id) if is_short else xxhash.xxh3_64_hexdigest((call_id or "").encode())[:9]

    if message.role == "tool":
        return replace(message, tool_call_id=short(message.tool_call_id))
    return replace(message, tool_calls=tuple(replace(call, id=short(call.id)) for call in message.tool_calls))


def _place_preambles(messages: Sequence[Message], can: Abilities) -> Iterator[Message]:
    """Has each preamble, the text of a message that also has calls, shown before those calls in every later turn."""
    answers = [place for place, each in enumerate(messages) if each.role == "assistant" and not each.tool_calls]
    for place, message in enumerate(messages):
        # Harmony's template takes a preamble for reasoning, which it drops once an answer follows.
        would_be_dropped = can.is_harmony and bool(answers) and place < answers[-1]
        if not (message.tool_calls and (message.text.strip() or message.images)):
            yield replace(message, parts=()) if can.is_harmony and message.tool_calls else message
        elif would_be_dropped or not can.text_before_calls:
            yield Message("assistant", message.parts, name=message.name)
            yield replace(message, parts=())
        elif can.is_harmony and message.reasoning:
            yield replace(message, parts=(), reasoning=message.reasoning + _HARMONY_PREAMBLE + message.text)
        else:
            yield message


def _mark_open_turns(messages: Sequence[Message]) -> Iterator[Message]:
    for message, following in zip_longest(messages, messages[1:]):
        goes_on = message.role == "assistant" and not message.tool_calls and following and following.tool_calls
        yield replace(message, parts=(*message.parts, _TURN_GOES_ON)) if goes_on else message


def _place_instructions(messages: Sequence[Message], can: Abilities) -> list[Message]:
    """Joins the opening system messages if need be. A later one keeps its place, so the prompt stays cached."""
    opening = list(takewhile(lambda message: message.role == "system", messages)) if can.system_message else []
    rest = list(messages[len(opening) :])
    if not (can.system_message and can.later_system_messages):
        rest = [replace(each, role="user") if each.role == "system" else each for each in rest]
    return [_joined(opening), *rest] if opening and not can.second_system_message else opening + rest


def _join_repeated_roles(messages: Sequence[Message], can: Abilities) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: None if message.tool_calls else message.role):
        if role in ("user", "assistant") and role not in can.repeatable_roles:
            yield _joined(list(run))
        else:
            yield from run


def _with_first_user_message(messages: list[Message], can: Abilities) -> list[Message]:
    """Adds an empty user message at the start, if the template cannot do without one."""
    roles = [message.role for message in messages if message.role != "system"]
    if ("user" in roles or can.no_user_message) and (roles[:1] != ["assistant"] or can.assistant_first):
        return messages
    start = len(list(takewhile(lambda message: message.role == "system", messages)))
    return [*messages[:start], Message("user"), *messages[start:]]


def _joined(messages: Sequence[Message]) -> Message:
    parts = [part for message in messages for part in ("\n\n", *message.parts)]
    reasoning = "\n\n".join(message.reasoning for message in messages if message.reasoning)
    return replace(messages[0], parts=tuple(parts[1:]), reasoning=reasoning)
