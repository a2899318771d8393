import json
import re

import pytest

from engine.api.bodies import parse_json
from engine.api.chat.template import ChatTemplate
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.chat_template import chat_of
from engine.api.openai.parsing import MessageStream
from engine.api.openai.text import Piece
from tests.api.openai.templates import HARMONY, JSON, LLAMA, UNTHINKING, XML

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}, "code": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n<parameter=code>\n  2\n</parameter>\n</function>"
BROKEN = '<tool_call>{"name": "f", </tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
ONE = [{"x": 1}]


@pytest.fixture
def parse():
    """Content, reasoning and the calls' arguments, which are the same however the reply is cut into chunks."""

    def parsed(template, reply, stop_reason="stop", own=None, **fields):
        body = {"model": "tiny", "messages": [{"role": "user", "content": ""}], "tools": TOOLS} | fields
        request, results = parse_json(json.dumps(body).encode(), ChatRequest), []
        chat = chat_of(
            ChatTemplate({"default": template + "\n"}, response_template=own).render(request.conversation()), request
        )
        for token in (r"<\|\w+\|>|.", r"<[^<>]+>|\s*\w+|\s+|."):
            pieces = [Piece(text, text.startswith("<|")) for text in re.findall(token, reply, re.DOTALL)]
            stream = MessageStream(chat.new_parser, chat.reply_start, request.max_tool_calls, skip_special_tokens=True)
            parts = [stream.add([piece], None) for piece in pieces] + [stream.add([], stop_reason)]
            calls = [call for part in parts for call in part.tool_calls]
            assert [(call["index"], call["function"]["name"]) for call in calls] == list(enumerate("f" * len(calls)))
            texts = ("".join(part.content for part in parts), "".join(part.reasoning for part in parts))
            results.append((*texts, [json.loads(call["function"]["arguments"]) for call in calls]))
        assert results[0] == results[1]
        return results[0]

    return parsed


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (JSON, " plain <b> text\n", (" plain <b> text\n", "", [])),
        (JSON, "<think>\nHm,\n\nso\n</think>\n\nYes<|spare|>.", ("Yes.", "Hm,\n\nso", [])),
        (JSON, f"Let me see.\n{CALL}\n{CALL}", ("Let me see.", "", ONE * 2)),
        (JSON, f"<think>{CALL}</think>", ("", CALL, [])),
        (JSON, '<tool_call>{"name": "f"}</tool_call>', ("", "", [{}])),
        (UNTHINKING, "Yes", ("Yes", "", [])),
        (XML, f"Hm\n</think>\n\n{XML_CALL}\n</tool_call>", ("", "Hm", [{"x": 1, "code": "  2"}])),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Yes", ("Yes", "Hm", [])),
        (
            HARMONY,
            ANALYSIS + '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}',
            ("", "Hm", ONE),
        ),
        (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"x":1}', ("", "", ONE)),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"x": 1}}', ("", "", ONE)),
        (LLAMA, '{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
    ],
)
def test_a_reply_is_split_into_its_parts(parse, template, reply, expected):
    assert parse(template, reply) == expected


@pytest.mark.parametrize(
    "call",
    [
        BROKEN,
        "<tool_call>[1]</tool_call>",
        '<tool_call>{"name": "f", "args": {"x": 1}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
        r'<tool_call>{"name": "f", "arguments": {"x": "\ud800"}}</tool_call>',
    ],
)
def test_a_malformed_call_comes_back_as_content(parse, call):
    assert parse(JSON, f"<think>Hm</think>So: {call}\n{CALL}") == (f"So: {call}", "Hm", ONE)


def test_what_is_cut_short_is_kept_but_never_called(parse):
    assert parse(XML, f"</think>{XML_CALL}", "length") == (XML_CALL, "", [])
    assert parse(XML, "Hm, so", "length") == ("", "Hm, so", [])
    assert parse(JSON, "a <tool", "length") == ("a <tool", "", [])


def test_the_request_says_what_is_parsed(parse):
    reply = f"<think>Hm</think>{CALL}{CALL}"
    assert parse(JSON, reply, parallel_tool_calls=False) == ("", "Hm", ONE)
    assert parse(JSON, reply, tool_choice="none") == parse(JSON, reply, tools=None) == (CALL * 2, "Hm", [])
    assert parse(JSON, reply, separate_reasoning=False) == ("<think>Hm</think>", "", ONE * 2)


def test_a_models_own_response_template_comes_first(parse):
    calls = {"open": "[CALLS]", "content": "json", "transform": {"function": "{function}"}, "transform_each": True}
    fields = {"thinking": {"open": "((", "close": "))", "optional": False}, "tool_calls": calls, "content": {}}
    own = {"start_anchor": "assistant\n", "fields": fields}
    called = json.dumps([{"function": {"name": "f", "arguments": {"x": 1}}}] * 2)
    assert parse(JSON, f"((Hm)) Yes[CALLS]{called}", own=own) == ("Yes", "Hm", ONE * 2)
    assert parse(JSON, "<think>", own=own) == ("<think>", "", [])
