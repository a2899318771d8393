"""What a chat template can show, found by rendering small conversations and looking for their words.

Templates drop what they do not expect as often as they refuse it, and those of one family differ. So nothing here
depends on a model's name.
"""

import re
from dataclasses import dataclass, replace
from typing import Self, get_args

from engine.api.chat.conversation import Message, ReasoningEffort, Role, Tool, ToolCall
from engine.api.chat.formats import CallFormat, call_format_of
from engine.api.chat.templates.jinja import Jinja

EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
QUESTION = Message("user", ("question",))

_WORD = "Qz7probe"
_TOOL = Tool("f", "A tool.", {"type": "object", "properties": {"a": {"type": "string", "description": "Text."}}})
_ANSWER = Message("assistant", ("answer",))
# Mistral's templates take only ids of nine characters.
_CALL = ToolCall("f", {"a": "first-argument"}, "call00001")
_SECOND_CALL = ToolCall("f", {"a": _WORD}, "call00002")
_CALLING = Message("assistant", tool_calls=(_CALL,))
_RESULT = Message("tool", ("result",), tool_call_id=_CALL.id)


@dataclass(frozen=True)
class Abilities:
    """What one template can show. Unless a comment says otherwise, a flag is true if it can show what is named."""

    # Harmony is gpt-oss's format, which has channels.
    is_harmony: bool
    system_message: bool
    second_system_message: bool
    later_system_messages: bool
    # The template keeps two messages in a row apart if they have one of these roles.
    repeatable_roles: frozenset[Role]
    assistant_first: bool
    no_user_message: bool
    # These two say whether one message can hold several calls, and text before its calls.
    several_calls: bool
    text_before_calls: bool
    # Between an assistant's text and its calls, Gemma 4's first template writes this end of turn and opens no new turn.
    stray_turn_end: str
    results_without_calls: bool
    # This is true if the template refuses a call whose id is not nine letters and digits.
    needs_short_call_ids: bool
    tools_without_description: bool
    tools_without_parameters: bool
    whole_schemas: bool
    # These are the values of `reasoning_effort` that the template knows.
    efforts: tuple[ReasoningEffort, ...]
    # This is true if the prompt ends with <think>.
    opens_reasoning: bool
    # This is a prompt that has the markers of ordinary turns.
    example: str

    @classmethod
    def of(cls, jinja: Jinja, *, with_tools: bool) -> Self:
        """Probes a template, with tools or without, since tools change how some lay out the first messages."""
        tools = [_TOOL] if with_tools else []

        def prompt(*messages: Message) -> str:
            return jinja.probe(messages, tools)

        def word(role: Role) -> Message:
            return Message(role, (_WORD,))

        def keeps_role(role: Role, *earlier: Message) -> bool:
            """With tools, Llama 3 shows the first message after the system's as the user's, whoever wrote it."""
            shown = prompt(*earlier, word(role), QUESTION)
            return _WORD in shown and shown != prompt(*earlier, word("user"), QUESTION)

        is_harmony = call_format_of(jinja.source) is CallFormat.HARMONY
        repeated: dict[Role, str] = {
            "user": prompt(QUESTION, word("user")),
            "assistant": prompt(QUESTION, _ANSWER, word("assistant"), QUESTION),
        }
        two_calls = replace(_CALLING, tool_calls=(_CALL, _SECOND_CALL))
        one_call = prompt(QUESTION, _CALLING, _RESULT)
        other_call = replace(_CALLING, tool_calls=(replace(_CALL, id="call_1"),))
        other_id = prompt(QUESTION, other_call, replace(_RESULT, tool_call_id="call_1"))
        preamble = prompt(QUESTION, replace(_CALLING, parts=(_WORD,)), _RESULT)
        # Where text and calls are two messages, this is what stands between them.
        before, _, after = prompt(QUESTION, word("assistant"), _CALLING, _RESULT).partition(_WORD)
        between = after.removesuffix(one_call.removeprefix(before))
        nested = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [_WORD]}}, "type": "object"}
        efforts = tuple(effort for effort in EFFORTS if jinja.probe([QUESTION], tools, reasoning_effort=effort))
        return cls(
            is_harmony=is_harmony,
            system_message=_WORD in prompt(word("system"), QUESTION),
            second_system_message=keeps_role("system", Message("system", ("instructions",))),
            later_system_messages=_WORD in prompt(QUESTION, _ANSWER, word("system"), QUESTION),
            repeatable_roles=frozenset(role for role, text in repeated.items() if re.search(rf"\b{_WORD}\b", text)),
            assistant_first=keeps_role("assistant"),
            no_user_message=_WORD in prompt(word("system")),
            several_calls=_WORD in prompt(QUESTION, two_calls, _RESULT, replace(_RESULT, tool_call_id=_SECOND_CALL.id)),
            text_before_calls=bool(re.search(f"{_WORD}.*first-argument", preamble, re.DOTALL)),
            stray_turn_end=between if re.fullmatch(r"<[^<>\s]+>\s*", between) else "",
            results_without_calls=_WORD in prompt(QUESTION, _ANSWER, replace(_RESULT, parts=(_WORD,))),
            needs_short_call_ids=bool(one_call) and not other_id,
            tools_without_description=bool(jinja.probe([QUESTION], [replace(_TOOL, description=None)])),
            tools_without_parameters=bool(jinja.probe([QUESTION], [replace(_TOOL, parameters=None)])),
            whole_schemas=_WORD in jinja.probe([QUESTION], [replace(_TOOL, parameters=nested)]),
            # Harmony's template writes out any value, but the models know three.
            efforts=("low", "medium", "high") if is_harmony else efforts,
            opens_reasoning=prompt(QUESTION).rstrip().endswith("<think>"),
            example=prompt(word("system"), QUESTION) + prompt(QUESTION, _ANSWER, QUESTION),
        )
