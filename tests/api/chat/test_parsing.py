import json
import random
import re

import pytest

from engine.api.chat.expected import Expected
from engine.api.chat.formats import ReplyFormat
from engine.api.chat.parsing.parser import ReplyParser, ReplyPlan
from engine.api.chat.parsing.parts import Parts
from engine.api.chat.text import Piece
from engine.records.errors import UserError
from tests.api.chat.replies import QUESTION, parse, plan_for, render, tool
from tests.published_templates import NAMES

pytestmark = pytest.mark.slow

TOOLS = [tool("f", {"type": "object", "properties": {"x": {"type": "integer"}, "code": {"type": "string"}}})]
ONE, TWO = [("f", {"x": 1})], [("f", {"x": 2})]

BODY = '{"name": "f", "arguments": {"x": 1}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
XML_BODY = "<function=f>\n<parameter=x>\n1\n</parameter>\n</function>"
XML_CALL = f"<tool_call>\n{XML_BODY}\n</tool_call>"
LLAMA_CALL = '{"name": "f", "parameters": {"x": 1}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}'
GEMMA_CALL = "<|tool_call>call:f{x:1}<tool_call|>"
MISTRAL, MISTRAL_CALL = "mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"x": 1}'
INKLING_CALL = 'f<|content_invoke_tool_json|>{"name":"f","args":{"x":1}}<|end_message|>'
NEXT_MESSAGE = "<|end_message|><|message_model|>"
MARKER = r"<\||\|>|</?think>|</?tool_call>|</?TOOLCALL>"

WITH_CALLS = [name for name in NAMES if name not in ("llama3", "gemma", "gemma3")]
AWKWARD = {
    "code": '  if a < b:\n\tprint("</tool_call> </think> <parameter>1</parameter> é\\n")\n',
    "zip": "007",
    "digits": "12",
    "empty": "",
    "level": 2,
    "flag": False,
    "nothing": None,
    "ratio": 0.5,
    "point": {"at": [1, {"deep": "a, b: {c}"}], "on": True},
}
AWKWARD_SCHEMA = {
    "type": "object",
    "properties": {
        **{name: {"type": "string"} for name in ("code", "digits", "empty")},
        "zip": {"type": ["string", "integer"]},
        "level": {"enum": [1, 2]},
        "flag": {"type": "boolean"},
        "nothing": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "ratio": {"type": "number"},
        "point": {"$ref": "#/$defs/point"},
    },
    "$defs": {"point": {"type": "object"}},
}


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_as_its_published_template_writes_it_comes_back_unchanged(name):
    call = {"type": "function", "function": {"name": "f", "arguments": AWKWARD}}
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    plan = plan_for(name, [tool("f", AWKWARD_SCHEMA)])
    _, whole = render(name, [*QUESTION, message], add_generation_prompt=False)
    if name == "inkling":  # whose template gives the empty text a message too
        reply = whole.removeprefix(plan.prompt)
    else:
        reply = plan.format.reply_start(whole).removeprefix(plan.format.reply_start(plan.prompt))
    reply = re.sub(r"(<\|(im_end|eot_id|call)\|>|<\|tool_response>)\s*\Z", "", reply)
    content, _, calls = parse(plan, reply)
    assert (content, json.dumps(calls, sort_keys=True)) == ("", json.dumps([("f", AWKWARD)], sort_keys=True))


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen3", " plain <b> text\n", (" plain <b> text\n", "", [])),
        ("qwen3", "<think>\nHm,\n\nso\n</think>\n\nYes<|spare|>.", ("Yes.", "Hm,\n\nso", [])),
        ("qwen3", "<think>\n<think>\nHm\n</think>\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("qwen3", "Hm\n</think>\n\nYes", ("Hm\nYes", "", [])),
        ("qwen3", "Put it in `<tool_call>` or `</think>`.", ("Put it in `<tool_call>` or `</think>`.", "", [])),
        ("qwen3", f"Let me see.\n{CALL}\n{CALL}\nDone.", ("Let me see.\nDone.", "", ONE * 2)),
        ("qwen3", f"<tool_call>\n{CALL}\n</tool_call>", ("", "", ONE)),
        ("qwen3", f"<tool_call>{BODY}<tool_call>{BODY}", ("", "", ONE * 2)),
        ("qwen3", f"<tool_call>{BODY}\n{BODY}</tool_call>", ("", "", ONE * 2)),
        ("qwen3", f"<tool_call>{BODY} Done.", ("Done.", "", ONE)),
        ("qwen3", f"{BODY}\n</tool_call>", ("", "", ONE)),
        ("qwen3", f"It looks like {BODY}.", (f"It looks like {BODY}.", "", [])),
        ("qwen3", '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", {})])),
        ("qwen3", '<tool_call>{"arguments": "{\\"x\\": 1}", "name": "f"}</tool_call>', ("", "", ONE)),
        ("qwen3", CALL.replace('"x": 1', '"code": "a\nb"'), ("", "", [("f", {"code": "a\nb"})])),
        ("qwen3_thinking_2507", "Hm\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("qwen3_8", "<think>\nHm\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("qwen3_5_nothink", "Yes", ("Yes", "", [])),
        ("qwen3_5_nothink", "<tool_call><function=f><parameter=x>1</parameter></function></tool_call>", ("", "", ONE)),
        ("qwen3_5_nothink", XML_CALL.replace("</function>\n", ""), ("", "", ONE)),
        ("qwen3_5_nothink", XML_CALL.partition("</function>")[0], ("", "", ONE)),
        ("qwen3_5_nothink", XML_CALL.replace("</parameter>\n", "") + XML_CALL, ("", "", ONE * 2)),
        ("qwen3_5_nothink", XML_CALL.replace("</parameter>\n", "</parameter>\n" * 2), ("", "", ONE)),
        ("qwen3_5_nothink", f"<tool_call>\n{XML_BODY}\n{XML_BODY}\n</tool_call>", ("", "", ONE * 2)),
        (
            "qwen3_5_nothink",
            XML_CALL.replace("1\n", "1\n<parameter=code>\na\n"),
            ("", "", [("f", {"x": 1, "code": "a"})]),
        ),
        ("qwen3_coder", f"Looking.\n{XML_BODY}\n</tool_call>", ("Looking.", "", ONE)),
        ("nemotron_3_nano", f"Hm\n</think>\n{XML_CALL}\n{XML_CALL}\n", ("", "Hm", ONE * 2)),
        ("nano_2", "Hm\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("nano_2", f"Hm\n</think>\n\n<TOOLCALL>[{BODY}, {BODY}]</TOOLCALL>\n", ("", "Hm", ONE * 2)),
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Set to=1", ("Set to=1", "Hm", [])),
        ("gptoss", f"{ANALYSIS}{ANALYSIS}<|channel|>final Yes", ("Yes", "Hm\nHm", [])),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Yes<|end|>", ("Yes", "Hm", [])),
        ("gptoss", '<|channel|>final <|constrain|>json<|message|>{"a": 1}', ('{"a": 1}', "", [])),
        ("gptoss", "Yes", ("Yes", "", [])),
        (MISTRAL, "[THINK]Hm[/THINK]See [1] and <s>this</s>", ("See [1] and <s>this</s>", "Hm", [])),
        (MISTRAL, f"[THINK]Hm[/THINK]Looking.{MISTRAL_CALL}{MISTRAL_CALL}", ("Looking.", "Hm", ONE * 2)),
        (MISTRAL, f"[TOOL_CALLS]{MISTRAL_CALL}", ("", "", ONE)),
        (MISTRAL, MISTRAL_CALL.replace("[ARGS]", "[CALL_ID]abcDEF123[ARGS]"), ("", "", ONE)),
        (MISTRAL, MISTRAL_CALL.replace("[ARGS]", ""), ("", "", ONE)),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"code": "[TOOL_CALLS]g"}', ("", "", [("f", {"code": "[TOOL_CALLS]g"})])),
        (MISTRAL, f"[TOOL_CALLS][{BODY}]", ("", "", ONE)),
        ("mistral_nemo", f"[TOOL_CALLS][{BODY}, {BODY}]", ("", "", ONE * 2)),
        ("mistral_7b_v0_3", f'[TOOL_CALLS] [{BODY[:-1]}, "id": "abcDEF123"}}]', ("", "", ONE)),
        ("inkling", f"<|content_thinking|>Hm{NEXT_MESSAGE}<|content_text|>Yes<|end_message|>", ("Yes", "Hm", [])),
        ("inkling", f"{INKLING_CALL}<|message_model|>{INKLING_CALL}", ("", "", ONE * 2)),
        ("inkling", f"<|content_text|>Looking.{NEXT_MESSAGE}{INKLING_CALL}", ("Looking.", "", ONE)),
        ("inkling", "Yes, it is", ("Yes, it is", "", [])),
        ("gptoss", ANALYSIS + HARMONY_CALL, ("", "Hm", ONE)),
        ("gptoss", HARMONY_CALL.replace("commentary", "analysis"), ("", "", ONE)),
        ("gptoss", HARMONY_CALL.replace(" <|constrain|>", "<|channel|>commentary "), ("", "", ONE)),
        ("gptoss", ' to=functions.f<|channel|>commentary json<|message|>{"x":1}', ("", "", ONE)),
        ("gptoss", f"{HARMONY_CALL}<|call|><|start|>assistant{HARMONY_CALL}", ("", "", ONE * 2)),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}", ("Wait.", "", ONE)),
        ("gptoss", HARMONY_CALL[:-1], ('to=functions.f {"x":1', "", [])),
        ("gptoss", "<|channel|>analysis to=python code<|message|>1 + 1", ("to=python 1 + 1", "", [])),
        ("llama3_1", f"<|python_tag|>{LLAMA_CALL}<|eom_id|>", ("", "", ONE)),
        ("llama3_1", '\n{"type":"function","name":"f","parameters":{"x":"1"}}', ("", "", ONE)),
        ("llama3_2", f"{LLAMA_CALL}; {LLAMA_CALL}", ("", "", ONE * 2)),
        ("llama3_2", f"Here:\n{LLAMA_CALL}\nDone.", ("Here:\nDone.", "", ONE)),
        ("llama3_2", '{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
        ("gemma4", f"<|channel>thought\nHm\n<channel|>Wait.{GEMMA_CALL}{GEMMA_CALL}", ("Wait.", "Hm", ONE * 2)),
        ("gemma4", '<|tool_call>call:f{ x: 1, "code": "a" }', ("", "", [("f", {"x": 1, "code": "a"})])),
    ],
)
def test_an_untidy_reply_is_split_into_its_parts(name, reply, expected):
    assert parse(plan_for(name, TOOLS), reply) == expected


@pytest.mark.parametrize(
    ("name", "call"),
    [("qwen3_thinking_2507", CALL), ("qwen3_8", XML_CALL), ("nano_2", f"<TOOLCALL>[{BODY}]</TOOLCALL>")],
)
def test_a_call_written_before_the_end_of_reasoning_is_made(name, call):
    plan, other = plan_for(name, TOOLS), call.replace("1", "2")
    for after in ("", "\n</think>\n\n", f"\n</think>\n\n{call}"):
        assert parse(plan, f"Hm\n{call}{after}") == ("", "Hm", ONE)
    assert parse(plan, f"Hm\n{call}\n</think>\n\nWait.{other}") == ("Wait.", "Hm", ONE + TWO)
    assert parse(plan, f"Hm\n{call}\nThat is it.</think>") == ("", "Hm\nThat is it.", ONE)

    # One that the model only considered, before it answered otherwise, stays in the reasoning.
    considered = f"Maybe {call}? No."
    assert parse(plan, f"{considered}</think>Yes") == ("Yes", considered, [])
    assert parse(plan, f"{considered}</think>{other}") == ("", considered, TWO)
    assert parse(plan, considered, "length") == ("", considered, [])


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "nano_2"])
def test_reasoning_is_separated_in_a_template_that_is_not_chatml(name):
    assert parse(plan_for(name), "Hm\n</think>\n\nYes") == ("Yes", "Hm", [])


def test_a_prompt_may_switch_reasoning_off_or_begin_the_reply():
    assert parse(plan_for("nano_2", variables={"enable_thinking": False}), "\nYes") == ("Yes", "", [])
    assert parse(plan_for("qwen3", TOOLS, prefill="It is"), " <b>") == (" <b>", "", [])
    assert parse(plan_for("qwen3", TOOLS, prefill="{"), '"a": 1}') == ('"a": 1}', "", [])
    assert parse(plan_for("qwen3", TOOLS, prefill=CALL[:25]), CALL[25:]) == ("", "", ONE)
    assert parse(plan_for("gemma3"), "<think>Yes") == ("<think>Yes", "", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": [1, 2]}, "3", 3),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"enum": ["auto", 0, True, None]}, "True", True),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": 1.5}, "1.5", 1.5),
        *[({"type": ["string", "integer"]}, text, text) for text in ("007", "1e5", "1_000", "+1", "1.0", " 7", "true")],
        ({"type": ["string", "integer"]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}, '["a"]', '["a"]'),
        ({"oneOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}, "[1]", [1]),
        ({"type": ["string", "boolean"]}, "1", "1"),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({"type": "string", "nullable": True}, "null", None),
        *[({"type": "string"}, text, text) for text in ("null", '"a"', "{}", " a\n", "1")],
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, " 3.0 ", 3),
        ({"type": "integer"}, "12345678901234567890123", 12345678901234567890123),
        ({"type": "integer", "maximum": 1}, "2", 2),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"$ref": "#/$defs/a~1b"}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {"minimum": 0}], "description": ""}, "2", 2),
        ({"$ref": "#/properties/x"}, "a", "a"),
        ({"items": {}}, "[1]", [1]),
        ({"description": "anything"}, '{"a": 1}', {"a": 1}),
        ({"type": "int"}, "1", 1),
        ({"type": {"not": "a type"}, "required": 1}, "1", "1"),
    ],
)
def test_a_bare_argument_gets_the_type_of_its_schema(schema, text, value):
    arguments = {"properties": {"x": schema}, "$defs": {"a/b": {"enum": [1, 2]}}}
    for root in (arguments, arguments | {"properties": {}, "allOf": [{"properties": {"x": schema}}]}):
        *_, [(_, given)] = parse(plan_for("qwen3_5_nothink", [tool("f", root)]), XML_CALL.replace("1", text))
        assert json.dumps(given) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f",',
        '{"name": "f", "arguments": {"code": "a}}',
        "[1]",
        "f(x=1)",
        '{"name": "f", "args": {"x": 1}}',
        '{"name": "f", "arguments": {"x": NaN}}',
        r'{"name": "f", "arguments": {"x": "\ud800"}}',
    ],
)
def test_a_malformed_call_comes_back_as_content_without_its_markers(body):
    reply = f"<think>Hm</think>So: <tool_call>{body}</tool_call>\n{CALL}"
    assert parse(plan_for("qwen3", TOOLS), reply) == (f"So: {body}", "Hm", ONE)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", f"<think>Hm</think>Wait. {CALL}"),
        ("qwen3_5_think", f"Hm</think>Wait. {XML_CALL}"),
        ("gptoss", f"{ANALYSIS}{HARMONY_CALL}<|call|>"),
        ("llama3_1", f"<|python_tag|>{LLAMA_CALL}<|eom_id|>"),
        ("gemma4", f"<|channel>thought\nHm<channel|>{GEMMA_CALL}"),
    ],
)
def test_a_reply_that_is_cut_short_anywhere_keeps_its_text_and_makes_no_call(name, reply):
    plan, tokens = (
        plan_for(name, TOOLS),
        re.findall(r"<\|channel>thought|<[^<>=]+>|42|.", reply.replace("1", "42"), re.DOTALL),
    )
    for count in range(len(tokens)):
        written = "".join(tokens[:count])
        content, reasoning, calls = parse(plan, written, "length")
        assert not calls
        assert not re.search(MARKER, content + reasoning)
        assert ("42" in content, "Hm" in reasoning) == ("42" in written, "Hm" in written)
    assert parse(plan, reply, "length")[2] == ONE


def test_a_parameter_with_two_values_makes_no_call():
    plan, twice = plan_for("qwen3_5_nothink", TOOLS), XML_BODY.replace("</f", "<parameter=x>\n%d\n</parameter>\n</f")
    assert parse(plan, f"<tool_call>\n{twice % 1}\n</tool_call>") == ("", "", ONE)
    assert parse(plan, f"<tool_call>\n{twice % 2}\n</tool_call>") == (twice % 2, "", [])


def test_a_model_that_loops_on_broken_calls_gets_its_text_back_without_each_being_tried():
    unit = "<function=f><parameter=x>"
    content, _, calls = parse(plan_for("qwen3_5_nothink", TOOLS), f"<tool_call>{unit}" * 500 + XML_CALL[:-1], "length")
    assert (content.count(unit), "<tool_call>" in content, calls) == (500, False, [])


def test_a_stop_string_that_cuts_off_arguments_makes_no_call():
    plan = plan_for("qwen3_5_nothink", TOOLS)
    assert parse(plan, XML_CALL.removesuffix("</tool_call>"), "stop_string") == ("", "", ONE)
    assert parse(plan, XML_CALL.partition("</function>")[0], "stop_string")[2] == []


def test_a_stream_gives_out_text_and_calls_as_soon_as_they_are_whole():
    parser = ReplyParser(plan_for("qwen3_8", TOOLS), skip_special_tokens=True)
    texts = ["Use <tool_call> here", "</think>", "Wait.", XML_CALL[:20], XML_CALL[20:]]
    parts = [parser.add([Piece(text)], None) for text in texts]
    assert [part.reasoning + part.content for part in parts] == [texts[0], "", "Wait.", "", ""]
    assert len(parts[-1].tool_calls) == 1


@pytest.mark.parametrize(("name", "call"), [("qwen3", CALL), ("qwen3_8", XML_CALL), ("gptoss", HARMONY_CALL)])
def test_a_long_reply_that_is_read_in_runs_of_pieces_agrees_with_its_stream(name, call):
    plan, dice = plan_for(name, TOOLS), random.Random(0)
    inserts = ["<think>", "</think>", "<|im_end|>", "`", "<", " to=", ANALYSIS, call, call[:20]]
    for _ in range(30):
        text = "".join("".join(dice.choices("ab \n", k=dice.randrange(80))) + dice.choice(inserts) for _ in range(6))
        # A special token is either one piece, or is spelled by plain characters.
        texts = re.findall(dice.choice([r"<\|\w+\|>|.", "."]), text + "<|im_end|> end", re.DOTALL)
        pieces = [Piece("<|im_end|>", True), *(Piece(each, len(each) > 1) for each in texts)]
        whole, stream = (ReplyParser(plan, skip_special_tokens=True) for _ in range(2))
        parts = [*(stream.add([piece], None) for piece in pieces), stream.add([], "stop_token")]
        assert whole.add(pieces, "stop_token") == Parts(
            "".join(part.content for part in parts),
            "".join(part.reasoning for part in parts),
            [call for part in parts for call in part.tool_calls],
        )


def test_the_request_says_what_is_parsed():
    reply = f"<think>\nHm\n</think>\n\n{CALL}{CALL}"
    assert parse(plan_for("qwen3", TOOLS, parallel_calls=False), reply) == ("", "Hm", ONE)
    assert parse(plan_for("qwen3"), reply) == (CALL * 2, "Hm", [])
    assert parse(plan_for("qwen3", TOOLS, separate_reasoning=False), reply) == ("<think>\nHm\n</think>", "", ONE * 2)
    assert parse(plan_for("qwen3", separate_reasoning=False), reply) == (reply, "", [])
    harmony = f"{ANALYSIS}<|channel|>final<|message|>Yes"
    assert parse(plan_for("gptoss", separate_reasoning=False), harmony) == ("Hm\nYes", "", [])
    quoting = '{"a": "</think> <tool_call>"}'
    assert parse(plan_for("qwen3_8", TOOLS, json_schema={}), f"Hm</think>{quoting}") == (quoting, "Hm", [])
    with pytest.raises(UserError, match="the form of its tool calls is not known"):
        ReplyPlan(ReplyFormat.of("{{ tools }}"), Expected({"tools[0]": TOOLS[0]}), "")


def test_a_models_own_response_template_comes_first():
    calls = {"open": "[CALLS]", "content": "json", "transform": {"function": "{function}"}, "transform_each": True}
    fields = {"thinking": {"open": "((", "close": "))", "optional": False}, "tool_calls": calls, "content": {}}
    plan = plan_for("qwen3", TOOLS, response_template={"start_anchor": "assistant\n", "fields": fields})
    called = json.dumps([{"function": json.loads(BODY)}] * 2)
    assert parse(plan, f"((Hm)) Yes[CALLS]{called}") == ("Yes", "Hm", ONE * 2)
    assert parse(plan, "<think>") == ("<think>", "", [])
    assert parse(plan, "So: [CALLS][{") == ("So: [{", "", [])
