"""The format of tools for a chat template that has none. Tools, calls and results become the text of ordinary turns.

Calls are JSON between <tool_call> tags, which is the form that most open models have met in their training data.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from engine.api.chat.conversation import Message, Part, Tool

_INSTRUCTIONS = """You can call these functions:
{tools}
To call one, write:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Returns messages that have neither calls nor results. Each result must already stand behind its call."""
    written: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        neighbours = list(run)
        written += [_results(neighbours)] if are_results else map(_with_calls_as_text, neighbours)
    if not tools:
        return written
    instructions = _INSTRUCTIONS.format(tools="\n".join(map(_definition, tools)))
    if written and written[0].role == "system":
        return [replace(written[0], parts=(*written[0].parts, "\n\n", instructions)), *written[1:]]
    return [Message("system", (instructions,)), *written]


def _definition(tool: Tool) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return json.dumps({name: value for name, value in fields.items() if value}, ensure_ascii=False)


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    bodies = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    calls = "\n".join(f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>" for body in bodies)
    return replace(message, parts=(*message.parts, "\n" if message.text else "", calls), tool_calls=())


def _results(messages: Sequence[Message]) -> Message:
    parts: list[Part] = []
    for message in messages:
        parts += ["\n", "<tool_response>\n", *message.parts, "\n</tool_response>"]
    return Message("user", tuple(parts[1:]))
