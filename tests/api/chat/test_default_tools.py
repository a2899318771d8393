"""A template that has no format for tools shows them in the default one, which the reply's parser reads."""

import pytest

from engine.api.chat.conversation import Tool, ToolCall
from engine.api.chat.expected import Expected
from engine.api.chat.formats import ReplyFormat
from engine.api.chat.parsing.parser import ReplyParser, ReplyPlan
from engine.api.chat.templates.template import ChatTemplate
from engine.api.chat.text import Piece
from engine.records.errors import UserError
from tests.api.chat.chats import call, conversation, result, says, tool
from tests.published_templates import published_template

pytestmark = pytest.mark.slow

PLAIN = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
TOOLS = [tool("weather", description="Looks é up.", parameters={"type": "object"})]
CALLS = [call("weather", "a", city="Oslo"), call("weather", "b", city="Rome")]
CHAT = [
    says("system", "Be brief."),
    says("user", "Where is it warm?"),
    says("assistant", "I will look.", tool_calls=CALLS),
    result("b", "31 degrees"),
    result("a", "4 degrees"),
]


def prompt(source, messages=CHAT, **fields):
    return ChatTemplate({"default": source}, {"bos_token": "<s>"}).render(conversation(messages, **fields)).text


def test_tools_calls_and_results_are_the_text_of_ordinary_turns():
    assert prompt(PLAIN, tools=TOOLS) == (
        "[system]Be brief.\n\nYou can call these functions:\n"
        '{"name": "weather", "description": "Looks é up.", "parameters": {"type": "object"}}\n'
        'To call one, write:\n<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
        "[user]Where is it warm?"
        "[assistant]I will look.\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
        "[user]<tool_response>\n4 degrees\n</tool_response>\n<tool_response>\n31 degrees\n</tool_response>"
    )


@pytest.mark.parametrize("name", ["gemma", "gemma3", "llama3"])
def test_published_templates_without_tools_show_the_whole_chat(name):
    shown = prompt(published_template(name), [*CHAT, says("user", "Hurry.")], tools=TOOLS)
    words = ["Be brief.", "Looks é up.", "warm?", "I will look.", "Oslo", "Rome", "4 degrees", "31 degrees", "Hurry."]
    assert sorted(words, key=shown.index) == words


def test_the_parser_reads_a_call_as_the_prompt_shows_it():
    reply = prompt(PLAIN, CHAT[:3]).partition("[assistant]")[2]
    plan = ReplyPlan(ReplyFormat.of(PLAIN), Expected({"tools[0]": Tool("weather")}), "")
    parts = ReplyParser(plan, skip_special_tokens=True).add([Piece(reply)], "stop_token")
    assert parts.content == "I will look."
    assert parts.tool_calls == [ToolCall("weather", {"city": "Oslo"}), ToolCall("weather", {"city": "Rome"})]


def test_a_template_that_shows_tools_but_no_calls_refuses_calls():
    source = "{{ tools[0].function.name }}"
    assert prompt(source, CHAT[:2], tools=TOOLS) == "weather"
    with pytest.raises(UserError, match="tool_calls is not supported by this model"):
        prompt(source, tools=TOOLS)
