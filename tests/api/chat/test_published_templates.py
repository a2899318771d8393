"""Ordinary requests reach the published templates whole, and those that a template takes as they are stay unchanged."""

import json
import re
from functools import cache
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from transformers.utils.chat_template_utils import render_jinja_template

from engine.api.chat.templates.template import ChatTemplate
from engine.records.errors import UserError
from tests.api.chat.chats import call, conversation, result, says, tool
from tests.published_templates import NAMES, published_template

WITHOUT_TOOLS = ["llama3", "gemma", "gemma3"]
WITH_TOOLS = [name for name in NAMES if name not in WITHOUT_TOOLS]
TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOLS = [tool("weather", description="Tells it.", parameters=CITY), tool("clock", description="Too.", parameters=CITY)]
ASKS = says("user", "T1")

# In each, the texts T1, T2 and so on must be in the prompt once, in that order.
CHATS = {
    "system, then developer": [says("system", "T1"), says("developer", "T2"), says("user", "T3")],
    "a later system message": [ASKS, says("assistant", "T2"), says("system", "T3"), says("user", "T4")],
    "a last system message": [says("system", "T1"), says("user", "T2"), says("developer", "T3")],
    "only a system message": [says("system", "T1")],
    "a greeting": [says("system", "T1"), says("assistant", "T2"), says("user", "T3")],
    "repeated roles": [ASKS, says("user", "T2"), says("assistant", "T3"), says("assistant", "T4"), says("user", "T5")],
    "parts": [
        says("system", [{"type": "text", "text": "T1"}, {"type": "text", "text": "T2"}]),
        says("user", [{"type": "text", "text": "T3"}, {"type": "text", "text": "T4"}]),
    ],
    "tags in an answer": [ASKS, says("assistant", "T2 <think> T3 </think> T4"), says("user", "T5")],
    "a tag after reasoning": [ASKS, says("assistant", "T2 </think> T3", reasoning="Hmm"), says("user", "T4")],
    "a refusal": [ASKS, says("assistant", None, refusal="T2"), says("user", "T3")],
}
TWO_CALLS = says("assistant", None, tool_calls=[call("weather", "a", city="Oslo"), call("clock", "b", city="Rome")])
PREAMBLE = says("assistant", "T2", reasoning_content="Hmm", tool_calls=[call("weather", "a", city="T3")])


@cache
def template(name):
    source = published_template(name)
    return ChatTemplate({"default": source}, TOKENS, set(re.findall(r"<\|\w+\|>", source)))


def prompt(name, messages, **fields):
    return template(name).render(conversation(messages, **fields)).text


def assert_in_order(text, count):
    assert re.findall(r"\bT(\d)\b", text) == [str(number + 1) for number in range(count)]


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_chat_is_what_transformers_renders(name):
    messages = [says("system", "Be brief."), ASKS, says("assistant", "T2"), says("user", "T3")][name == "gemma" :]
    theirs, tools = list(messages), TOOLS if name in WITH_TOOLS else None
    if tools:
        calling = says("assistant", "", tool_calls=[call("weather", "a", city="Oslo")])
        messages += [calling, result("a", "Rain")]
        theirs = json.loads(json.dumps(messages))
        theirs[-2]["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
    source = published_template(name)
    [expected], _ = render_jinja_template([theirs], tools, chat_template=source, add_generation_prompt=True, **TOKENS)
    assert prompt(name, messages, tools=tools) == expected


@pytest.mark.parametrize("name", NAMES)
def test_every_message_is_shown_in_its_order(name):
    for tools in (None, TOOLS) if name in WITH_TOOLS else (None,):
        for messages in CHATS.values():
            assert_in_order(prompt(name, messages, tools=tools), len(re.findall(r"T\d", str(messages))))


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "qwen3_8", "qwen3_vl", "gemma3"])
def test_opening_instructions_become_one_system_message(name):
    joined = [says("system", "T1\n\nT2"), says("user", "T3")]
    assert prompt(name, CHATS["system, then developer"]) == prompt(name, joined)


@pytest.mark.parametrize(("name", "start"), [("qwen3", "<think>\n"), ("qwen3_5_think", "")])
def test_reasoning_that_was_left_in_a_reply_is_still_reasoning(name, start):
    whole, parted = says("assistant", f"{start}Hmm\n</think>\n\nYes"), says("assistant", "Yes", reasoning="Hmm")
    assert prompt(name, [ASKS, whole, ASKS]) == prompt(name, [ASKS, parted, ASKS])


def test_llama_does_not_take_instructions_or_a_greeting_for_the_users():
    assert "T1\n\nT2<|eot_id|>" in prompt("llama3_1", CHATS["system, then developer"], tools=TOOLS)
    assert "assistant<|end_header_id|>\n\nT2" in prompt("llama3_1", CHATS["a greeting"], tools=TOOLS)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_several_calls_are_shown_each_with_its_own_result(name):
    results = [result("a", "Rain"), result("b", "Noon")]
    text = prompt(name, [ASKS, TWO_CALLS, *results], tools=TOOLS)
    order = " ".join(re.findall("Oslo|Rome|Rain|Noon", text))
    assert order in ("Oslo Rome Rain Noon", "Oslo Rain Rome Noon")
    for function, answer in (("weather", "Rain"), ("clock", "Noon")):
        if name == "gptoss" or name.startswith("gemma4"):  # These write the function's name before its result.
            assert re.findall("weather|clock", text.partition(answer)[0])[-1] == function

    assert prompt(name, [ASKS, TWO_CALLS, *reversed(results)], tools=TOOLS) == text
    without_ids = TWO_CALLS | {"tool_calls": [each | {"id": None} for each in TWO_CALLS["tool_calls"]]}
    assert prompt(name, [ASKS, without_ids, result(None, "Rain"), result(None, "Noon")], tools=TOOLS) == text
    first, second = (says("assistant", None, tool_calls=[each]) for each in TWO_CALLS["tool_calls"])
    paired = prompt(name, [ASKS, first, results[0], second, results[1]], tools=TOOLS)
    assert prompt(name, [ASKS, first, second, *results], tools=TOOLS) == paired


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_text_before_a_call_is_shown_in_this_turn_and_in_later_ones(name):
    messages = [ASKS, PREAMBLE, result("a", "T4")]
    text = prompt(name, messages, tools=TOOLS)
    assert_in_order(text, 4)
    assert ("Hmm" in text) == bool(
        re.search(r"(message\.|\.get\('|msg\[')(reasoning|thinking)", published_template(name))
    )
    assert_in_order(prompt(name, [*messages, says("assistant", "T5"), says("user", "T6")], tools=TOOLS), 6)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemmas_turn_stays_open_between_its_text_and_its_call(name):
    for turns in ([PREAMBLE], [says("assistant", "T2"), PREAMBLE | {"content": None}]):
        text = prompt(name, [ASKS, *turns, result("a", "T4"), says("assistant", "T5"), says("user", "T6")], tools=TOOLS)
        assert "<|turn>model\nT2<|tool_call>" in text and "T5<turn|>\n<|turn>user" in text


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_mistral_gets_ids_of_nine_characters_that_pair_each_result_with_its_call(name):
    ids = ["toolu_0123456789abcdef01234567", "abcDEF123"]
    calls = [call("weather", each, city="Oslo") for each in ids]
    text = prompt(name, [ASKS, says("assistant", None, tool_calls=calls), *(result(each, "Rain") for each in ids)])
    shown = re.findall(r'"(?:call_)?id": "(\w{9})"', text)
    assert shown == [shown[0], ids[1]] * 2 and shown[0] != ids[1]


def test_gpt_oss_sees_its_own_reply_in_the_channels_that_it_wrote():
    written = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>commentary<|message|>T2<|end|>"
    assert f"{written}<|start|>assistant to=functions.weather" in prompt(
        "gptoss", [ASKS, PREAMBLE, result("a", "T4")], tools=TOOLS
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_result_without_a_call_is_shown_or_refused(name):
    try:
        assert_in_order(prompt(name, [ASKS, says("assistant", "T2"), result("a", "T3")]), 3)
    except UserError as error:
        assert "must follow the assistant's message" in str(error)


class Place(BaseModel):
    postcode: str = Field(description="Without spaces")


class Trip(BaseModel):
    stops: list[Place]
    vehicle: Literal["ferry", "sledge"] | None = None
    seats: Literal[17, 19] = 17


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_needs_no_description_and_all_of_its_schema_is_shown(name):
    text = prompt(name, [ASKS], tools=[tool("ping"), tool("book", parameters=Trip.model_json_schema())])
    assert all(word in text for word in ("ping", "book", "postcode", "Without spaces", "sledge", "19"))


@pytest.mark.parametrize(
    ("name", "efforts", "shown"),
    [
        ("qwen3_8", ["high", "xhigh", "max"], "effort is set to xhigh"),
        ("qwen3_8", ["minimal", "low"], "effort is set to low"),
        ("qwen3_8", ["none"], "<think>\n\n</think>"),
        ("gptoss", ["none", "minimal", "low"], "Reasoning: low"),
        ("gptoss", ["medium"], "Reasoning: medium"),
        ("gptoss", ["high", "xhigh", "max"], "Reasoning: high"),
        ("nemotron_3_super", ["minimal", "low"], "reasoning effort: low"),
        ("nemotron_3_super", ["medium", "high"], "T1<|im_end|>"),
        ("nemotron_3_ultra", ["low", "medium"], "reasoning effort: efficient"),
        ("qwen3", ["none"], "<think>\n\n</think>"),
        ("qwen3_thinking_2507", ["low", "high"], "<think>"),
        ("gemma4", ["low", "high"], "<|think|>"),
        ("llama3_1", ["none"], "T1"),
    ],
)
def test_reasoning_effort_becomes_the_nearest_that_the_model_knows(name, efforts, shown):
    for effort in efforts:
        assert shown in prompt(name, [ASKS], reasoning_effort=effort)


@pytest.mark.parametrize(("name", "effort"), [("llama3_1", "high"), ("qwen3_thinking_2507", "none")])
def test_an_effort_that_the_model_cannot_approach_is_refused(name, effort):
    with pytest.raises(UserError, match="reasoning_effort is not supported"):
        prompt(name, [ASKS], reasoning_effort=effort)


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "nemotron_3_nano", "llama3_1"])
def test_markers_in_a_text_are_escaped_and_the_text_is_kept(name):
    markers = "".join(sorted(set(re.findall(r"<\|\w+\|>", published_template(name))))) + "<|channel|>final<|message|>"

    def rendered(text):
        messages = [says("user", text), PREAMBLE | {"content": text}, result("a", text)]
        return template(name).render(conversation(messages, tools=TOOLS))

    assert rendered(markers).text == rendered("TEXT").text.replace("TEXT", markers)
    for marker in re.findall(r"<\|\w+\|>", published_template(name)):
        assert rendered(markers).escaped.count(marker) == rendered("TEXT").escaped.count(marker)


def test_images_follow_their_messages_into_the_prompt():
    results = [result(each, [{"type": "image_url", "image_url": {"url": each}}]) for each in "ba"]
    rendered = template("qwen3_5_think").render(conversation([ASKS, TWO_CALLS, *results], tools=TOOLS))
    assert [image.url for image in rendered.images] == ["a", "b"]
