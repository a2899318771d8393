"""A request in Anthropic's form becomes the conversation that the same request in OpenAI's form does."""

import json
import re

import pytest

from engine.api.anthropic.requests import MessageRequest
from engine.api.chat.encoded_reasoning import encode_reasoning
from engine.api.chat.templates.template import ChatTemplate
from engine.api.common.bodies import parse_json
from engine.records.errors import UserError
from tests.api.anthropic import claude_code
from tests.api.anthropic.claude_code import CACHED, text
from tests.api.chat import chats
from tests.api.chat.chats import says
from tests.published_templates import NAMES, published_template

ASKS = says("user", "Hello")
TOOL = {"name": "f", "input_schema": {"type": "object"}}
SHAPED = {"type": "json_schema", "schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def translated(messages=(ASKS,), **fields):
    body = {"model": "tiny", "max_tokens": 1, "messages": messages} | fields
    return parse_json(json.dumps(body).encode(), MessageRequest).call()


def prompt(name, call):
    template = ChatTemplate({"default": published_template(name)}, {"bos_token": "", "eos_token": ""})
    return template.render(call.conversation).text


def thought(words, signature="from Claude"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def use(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "f", "input": arguments}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content} | fields


def test_a_conversation_is_the_one_that_chat_completions_gives():
    messages = [
        says("user", [text("One"), text("Two", **CACHED)]),
        says("assistant", [thought("Hm"), text("So"), text(" then."), use("a", x=1), use("b")]),
        says("user", [result("b", [text("B"), text("C")]), result("a", "A"), text("Go on.")]),
        says("system", "Be quick."),
    ]
    calls = [chats.call("f", "a", x=1), chats.call("f", "b")]
    expected = chats.conversation(
        [
            says("system", "Be brief."),
            says("user", [text("One"), text("Two")]),
            says("assistant", "So then.", reasoning="Hm", tool_calls=calls),
            chats.result("b", "B\nC"),
            chats.result("a", "A"),
            says("user", "Go on."),
            says("system", "Be quick."),
        ],
        tools=[chats.tool("f", parameters={"type": "object"})],
    )
    got = translated(messages, system="Be brief.", tools=[TOOL]).conversation
    assert (got.messages, got.tools) == (expected.messages, expected.tools)


@pytest.mark.parametrize("name", NAMES)
def test_claude_codes_request_reaches_every_template_whole_and_without_its_billing_line(name):
    messages = [
        says("user", [text("<system-reminder>T3</system-reminder>"), text("T4", **CACHED)]),
        says("system", [text("T5")]),
        says("assistant", [thought("Hm"), text("T6"), use("toolu_1", x=1)]),
        says("user", [result("toolu_1", "T7", is_error=True, **CACHED), text("T8")]),
    ]
    first, second = (prompt(name, translated(**claude_code.request("m", messages, "T1", "T2"))) for _ in range(2))
    assert first == second
    assert "billing" not in first and "Error: T7" in first
    assert re.findall(r"\bT\d\b", first) == [f"T{number}" for number in range(1, 9)]


def test_only_the_billing_line_is_taken_from_a_system_prompt():
    mention = "Never say\nx-anthropic-billing-header: a"
    call = translated(
        [says("user", "x-anthropic-billing-header: b")], system=f"x-anthropic-billing-header: c\n{mention}"
    )
    assert [each.text for each in call.conversation.messages] == [mention, "x-anthropic-billing-header: b"]


def test_documents_search_results_and_examples_are_shown_as_text():
    document = {"type": "document", "title": "A", "context": "B", "source": {"type": "text", "data": "C"}}
    found = {"type": "search_result", "title": "D", "source": "E", "content": [text("F")]}
    call = translated([says("user", [document, found])], tools=[TOOL | {"input_examples": [{"x": 7}]}])
    assert call.conversation.messages[0].text == "A\nB\nC\nD\nE\nF"
    assert '[{"x": 7}]' in call.conversation.tools[0].description


def test_an_image_in_a_result_keeps_its_place_and_its_field():
    messages = [ASKS, says("assistant", [use("a")]), says("user", [result("a", [text("See"), IMAGE])])]
    words, image = translated(messages).conversation.messages[-1].parts
    assert (words, image.url, image.field) == ("See", "data:image/png;base64,AAAA", "messages[2].content[0].content[1]")


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it():
    tools = [TOOL, TOOL | {"name": "g", "defer_loading": True}]
    loading = [
        says("assistant", [use("a")]),
        says("user", [result("a", [{"type": "tool_reference", "tool_name": "g"}])]),
    ]
    assert list(translated(tools=tools).expected.tools) == ["tools[0].input_schema"]
    assert [tool.name for tool in translated([ASKS, *loading], tools=tools).conversation.tools] == ["f", "g"]


def test_a_system_message_can_be_cleared_and_can_change_the_effort():
    fleeting = says("system", "Once.", clear_at="next_user_message")
    effort = {"role": "system", "output_config": {"effort": "low"}}
    assert translated([ASKS, fleeting]).conversation.messages[-1].text == "Once."
    later = translated([ASKS, fleeting, says("assistant", "Hi"), ASKS, effort], output_config={"effort": "max"})
    assert [each.role for each in later.conversation.messages] == ["user", "assistant", "user"]
    assert later.conversation.reasoning_effort == "low"


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "ABC"), (None, "BC"), ({"type": "thinking_turns", "value": 2}, "ABC")]
)
def test_earlier_thinking_is_cleared_as_asked(keep, kept):
    messages = [ASKS, says("assistant", [thought("A"), text("Hi")]), ASKS]
    for words in "BC":
        messages += [
            says("assistant", [thought("", encode_reasoning(words)), use(words)]),
            says("user", [result(words, "")]),
        ]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    assert (
        "".join(each.reasoning for each in translated(messages, context_management=edits).conversation.messages) == kept
    )


@pytest.mark.parametrize(
    ("name", "fields", "shown"),
    [
        ("qwen3_5_think", {}, r"<think>\n\Z"),
        ("qwen3_5_think", {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, r"</think>\n\n\Z"),
        ("qwen3_5_nothink", {"thinking": {"type": "adaptive"}}, r"<think>\n\Z"),
        ("gptoss", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "Reasoning: low"),
        ("gptoss", {"thinking": {"type": "enabled", "budget_tokens": 31999}}, "Reasoning: high"),
        ("gptoss", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "Reasoning: low"),
        ("qwen2_5", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, r"assistant\n\Z"),
    ],
)
def test_thinking_sets_the_templates_switch_or_level(name, fields, shown):
    assert re.search(shown, prompt(name, translated(**fields)))


def test_a_model_that_always_thinks_is_not_asked_to_stop():
    with pytest.raises(UserError, match=r"thinking\.type 'disabled' is not supported by this model"):
        prompt("qwen3_thinking_2507", translated(thinking={"type": "disabled"}))


@pytest.mark.parametrize("name", NAMES)
def test_a_prefill_ends_the_prompt_and_an_empty_one_changes_nothing(name):
    assert prompt(name, translated([ASKS, says("assistant", "It is (")])).endswith("It is (")
    assert prompt(name, translated([ASKS, says("assistant", [])])) == prompt(name, translated())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]},
            r"\[1\].*web_search_2025",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "the tool 'bash_20250124' is not supported"),
        ({"tools": [{"type": "mcp_toolset", "mcp_server_name": "a"}]}, "mcp_toolset"),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20250825"]}]}, "allowed_callers"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "every tool has defer_loading"),
        ({"mcp_servers": [{"type": "url"}]}, "'mcp_servers' is not supported"),
        ({"container": "a"}, "'container' is not supported"),
        ({"max_tokens": None}, "max_tokens is None"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "not among the tools"),
        ({"tool_choice": {"type": "tool"}}, "name goes with"),
        ({"output_config": {"task_budget": {"total": 5}}}, "'task_budget' is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"messages": [says("assistant", [{"type": "server_tool_use"}]), ASKS]}, r"content\[0\].*server_tool_use"),
        (
            {"messages": [says("user", [{"type": "document", "source": {"type": "base64"}}])]},
            r"document\.source.*base64",
        ),
        ({"messages": [says("user", [use("a")])]}, "a tool_use block, which the role 'user' cannot have"),
        ({"messages": [says("user", [text("a", body="b")])]}, "'body' is not supported"),
        ({"messages": [says("user", [{"type": "text"}])]}, r"messages\[0\].content\[0\].text.text is missing"),
        ({"messages": [says("assistant", [thought("", "warmloop:?")]), ASKS]}, "signature has been changed"),
        ({"messages": [ASKS, says("assistant", [use("a")])]}, "its tool_result must follow"),
        ({"messages": [ASKS, says("assistant", [thought("Hm")])]}, "a prefill needs text"),
        ({"messages": [ASKS, says("assistant", "{")], "output_format": SHAPED}, "output_format is not .* a prefill"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, message):
    with pytest.raises(UserError, match=message):
        translated(**fields)
