"""Whatever a grammar lets a model write, the parser reads as what was asked for. Seeded walks stand for the model."""

import itertools
import json
import random
import subprocess
import sys

import anyio
import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.api.chat.grammar.checks import GrammarChecks
from engine.api.chat.grammar.replies import reply_grammars
from engine.records.errors import UserError
from tests.api.chat.replies import parse, plan_for, tool

pytestmark = pytest.mark.slow

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = [f"<|{name}|>" for name in ("eos", "start", "end", "channel", "message", "constrain", "python_tag")]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
SPECIAL += ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|message_model|>", "<|end_message|>"]
SPECIAL += [f"<|content_{kind}|>" for kind in ("thinking", "text", "invoke_tool_json")]
JSON, XML, HARMONY, LLAMA, GEMMA, LIST = "qwen3", "qwen3_5_think", "gptoss", "llama3_1", "gemma4", "nano_2"
MISTRAL, MISTRAL_LIST, INKLING = "mistral_medium_3_5", "mistral_nemo", "inkling"
FORMATS = JSON, XML, HARMONY, LLAMA, GEMMA, LIST, MISTRAL, MISTRAL_LIST, INKLING
POINT = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"], "additionalProperties": False}
SCHEMA = {
    "type": "object",
    "properties": {
        "at": {"$ref": "#/$defs/point"},
        "path": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "n": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 99}, {"type": "null"}]},
        "unit": {"type": "string", "enum": ["°C", "K"]},
        "note": {"type": "string"},
    },
    "required": ["at", "n", "note"],
    "additionalProperties": False,
    "$defs": {"point": POINT},
}
TOOLS = [tool("f", SCHEMA, strict=True), tool("g", strict=True)]


class Writer:
    def __init__(self, added):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({each: at for at, each in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(SPECIAL)
        self.tokenizer.add_tokens(added)
        self.added = {text: self.tokenizer.token_to_id(text) for text in SPECIAL + added}
        self.eos = self.added["<|eos|>"]
        self.tokens = LLTokenizer(self.tokenizer.to_str(), eos_token=self.eos)

    def ask(self, name, tools=(), *, checked=False, **expected):
        self.plan = plan_for(name, tools, json_schema_field="response_format", **expected)
        grammars = reply_grammars(self.plan, self.added)
        self.grammar = (
            anyio.run(GrammarChecks().first_that_compiles, "ada", "response_format", grammars)
            if checked
            else next(grammars)
        )
        return self

    def matcher(self):
        matcher = LLMatcher(self.tokens, self.grammar.lark, log_level=0)
        assert not matcher.get_error()
        return matcher

    def allows(self, text):
        matcher = self.matcher()
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def replies(self, count=8):
        """Free text ends only with a marker, so a walk tries those often."""
        endings = ["\n</parameter>\n", "</function>", '"', "}"]
        phrases = [self.tokenizer.encode(each).ids for each in [*MARKERS[:3], *SPECIAL, *endings]]
        for seed in range(count):
            rng, matcher, written = random.Random(seed), self.matcher(), []
            while self.eos not in written:
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                fitting = [ids for ids in phrases if matcher.validate_tokens(ids) == len(ids)]
                new = rng.choice(fitting) if fitting and rng.random() < 0.3 else [rng.choice(allowed)]
                assert new == [self.eos] or matcher.consume_tokens(new)
                written += new
            yield parse(self.plan, self.tokenizer.decode(written[:-1], skip_special_tokens=False))


@pytest.fixture(params=[MARKERS, []], ids=["markers are tokens", "markers are spelled"])
def writer(request):
    return Writer(request.param)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{gemma_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def written_call(name, arguments, function="f"):
    """A whole reply in the format of the template `name`, with the arguments in their given order."""
    as_json = json.dumps({"name": function, "arguments": arguments}, ensure_ascii=False)
    bare = {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare.items())
    return {
        JSON: f"<tool_call>\n{as_json}\n</tool_call>",
        XML: f"Hm</think>\n\n<tool_call>\n<function={function}>\n{parameters}</function>\n</tool_call>\n",
        HARMONY: f"<|channel|>commentary to=functions.{function} <|constrain|>json<|message|>{json.dumps(arguments)}",
        LLAMA: as_json.replace('"arguments"', '"parameters"'),
        GEMMA: f"<|tool_call>call:{function}{gemma_value(arguments)}<tool_call|>",
        LIST: f"Hm</think>\n\n<TOOLCALL>[{as_json}]</TOOLCALL>",
        MISTRAL: f"[THINK]Hm[/THINK][TOOL_CALLS]{function}[ARGS]{json.dumps(arguments, ensure_ascii=False)}",
        MISTRAL_LIST: f"[TOOL_CALLS][{as_json}]",
        INKLING: f'{function}<|content_invoke_tool_json|>{{"name":"{function}","args":'
        f"{json.dumps(arguments, ensure_ascii=False)}}}<|end_message|>",
    }[name]


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_parsed_and_fits_its_schema(writer, name):
    functions = set()
    for content, _, calls in writer.ask(name, TOOLS, must_call=True).replies():
        assert (content, bool(calls)) == ("", True)
        for function, arguments in calls:
            jsonschema.validate(arguments, {"f": SCHEMA, "g": {"const": {}}}[function])
            functions.add(function)
    assert functions == {"f", "g"}
    for *_, calls in writer.ask(name, TOOLS[1:], must_call=True, parallel_calls=False).replies(3):
        assert calls == [("g", {})]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_arguments_may_come_in_any_order_at_any_depth(name, strict):
    node = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}, "b": {"type": "array", "items": {"$ref": "#/$defs/node"}}},
    }
    properties = {
        "x": {"enum": [1, 2]},
        "y": {"type": "string"},
        "z": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
    }
    schema = {"properties": properties, "required": ["y"], "$defs": {"node": node}}
    writer = Writer(MARKERS).ask(name, [tool("f", schema, strict)], must_call=True)
    given = {"x": 2, "y": "007", "z": {"b": [{"b": [], "a": True}], "a": False}, "undeclared": "a"}
    for count in range(len(given) + 1):
        for keys in itertools.permutations(given, count):
            arguments = {key: given[key] for key in keys}
            reply = written_call(name, arguments)
            assert writer.allows(reply) == ("y" in keys)
            assert parse(writer.plan, reply)[2] == [("f", arguments)]
    for wrong in ({"x": 3}, {"z": {"b": [{"a": 1}]}}):
        assert not writer.allows(written_call(name, {"y": ""} | wrong))
    assert not writer.allows(written_call(name, {"y": "", "x": 1, "q": 1}).replace("q", "x"))
    assert writer.allows(written_call(name, {"z": None, "y": ""}))


@pytest.mark.parametrize("required", [0, 64, 70])
def test_an_object_may_have_more_properties_than_a_rule_has_flags(required):
    given = {f"p{number}": number for number in range(80)}
    schema = {"properties": {name: {"type": "integer"} for name in given}, "required": list(given)[:required]}
    writer = Writer([]).ask(
        JSON, [tool("f", schema | {"additionalProperties": False}, True)], must_call=True, checked=True
    )
    last = list(given)[64:required]
    arguments = {key: given[key] for key in [*(key for key in reversed(given) if key not in last), *last]}
    assert writer.allows(written_call(JSON, arguments))
    del arguments["p63"]
    assert writer.allows(written_call(JSON, arguments)) == (not required)


def test_an_answer_keeps_the_order_of_required_properties_and_can_still_add_an_optional_one():
    writer = Writer([]).ask(LLAMA, json_schema=SCHEMA)
    assert writer.allows('{"at": {"x": true}, "n": 1, "note": "", "unit": "K", "path": []}')
    assert not writer.allows('{"n": 1, "at": {"x": true}, "note": ""}')


@pytest.mark.parametrize(("name", "start"), [(JSON, "<think>Hm\n"), (XML, "Hm\n")])
def test_a_call_that_comes_before_the_end_of_reasoning_is_held_to_its_schema(writer, name, start):
    writer.ask(name, TOOLS, must_call=True)
    for function, ending in itertools.product("gf", ("", "</think>")):
        reply = start + written_call(name, {}, function).removeprefix("Hm</think>") + ending
        assert writer.allows(reply) == (function == "g")  # f lacks its arguments


@pytest.mark.parametrize(
    ("name", "reasons"),
    [(JSON, True), (XML, True), (HARMONY, True), (LIST, True), ("qwen3_5_nothink", False), (LLAMA, False)],
)
def test_a_schema_holds_for_the_content_after_free_reasoning(writer, name, reasons):
    replies = list(writer.ask(name, json_schema=SCHEMA).replies())
    for content, _, _ in replies:
        jsonschema.validate(json.loads(content), SCHEMA)
    assert any(reasoning for _, reasoning, _ in replies) == reasons


@pytest.mark.parametrize("name", FORMATS)
def test_strict_tools_leave_the_choice_to_the_model(writer, name):
    starts = {XML: "Hm</think>\n\n", LIST: "Hm</think>\n\n", HARMONY: "<|channel|>final<|message|>"}
    start = (starts | {MISTRAL: "[THINK]Hm[/THINK]", INKLING: "<|content_text|>"}).get(name, "")
    end = "<|end_message|>" if name == INKLING else ""
    writer.ask(name, TOOLS)
    assert writer.allows(f"{start}No need.{end}")
    assert [writer.allows(written_call(name, {}, function)) for function in "gfh"] == [True, False, False]
    preambles = {HARMONY: "<|channel|>commentary<|message|>So:<|end|><|start|>assistant", LLAMA: ""}
    preamble = (preambles | {INKLING: f"{start}So:{end}<|message_model|>"}).get(name, start + "So: ")
    assert writer.allows(preamble + written_call(name, {}, "g").removeprefix(start))

    writer.ask(name, TOOLS, json_schema={"type": "object"})
    assert [writer.allows(start + each + end) for each in ('{"name": [1]}', "No need.", "[1]")] == [True, False, False]
    assert writer.allows(written_call(name, {}, "g"))


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        (JSON, {"uniqueItems": True}, "uniqueItems"),
        (XML, {"pattern": "a+"}, "pattern"),
        (GEMMA, {"type": "string", "maxLength": 9}, "maxLength"),
        (JSON, {"type": "str"}, "Invalid type"),
        (JSON, {"type": "string", "pattern": "(?=a)"}, "look-around"),
        (JSON, {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        (HARMONY, {"$ref": "other.json"}, "other.json"),
        (XML, {"$ref": "#/$defs/missing"}, "ref"),
        (XML, {"type": "array", "items": [{"type": 1}], "minItems": -1}, r"^tools\[1\]"),
        (LLAMA, {"const": "a" * 2**20}, "characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_strict_tool_is_refused_for_its_schema(name, schema, cause):
    def ask(strict):
        parameters = {"properties": {"a": schema, "b": {"type": "integer"}}, "required": ["a"]}
        return Writer([]).ask(name, [TOOLS[1], tool("h", parameters, strict)], must_call=True, checked=True)

    writer = ask(False)
    assert any(writer.allows(written_call(name, {"b": 1, "a": value}, "h")) for value in ("a", 1, []))
    assert not writer.allows(written_call(name, {"b": 1}, "g"))  # the strict tool beside it is still enforced
    with pytest.raises(UserError, match=cause):
        ask(True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "dict"}, "^response_format: failed to compile JSON schema: Invalid type: dict$"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}, "too large"),
        ({"properties": {n: {} for n in range(30_000)}, "required": list(map(str, range(30_000)))}, "too large"),
        (
            {
                "properties": {n: {"$ref": "#/$defs/a"} for n in range(300)},
                "$defs": {"a": {"anyOf": [{"const": n} for n in range(250)]}},
            },
            "too large",
        ),
        ({"const": "a" * 2**20}, "over 1,048,576 characters"),
    ],
    ids=["invalid", "empty", "outside", "deep", "slow", "wide", "long"],
)
def test_a_bad_or_enormous_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(UserError, match=cause):
        Writer([]).ask(LLAMA, json_schema=json.loads(json.dumps(schema)), checked=True)


def test_a_mask_does_not_look_through_all_the_text_that_is_forced():
    writer = Writer(["aa"]).ask(LLAMA, json_schema={"type": "string", "pattern": "^(a{1000}){1000}$"})
    matcher = writer.matcher()
    matcher.consume_tokens(writer.tokenizer.encode('"').ids)
    assert sum(map(bool, matcher.compute_logit_bias())) == 2  # looking ahead would settle on "aa", and leave out "a"


def test_the_server_needs_no_grammar_library_to_start():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['llguidance'] = None; import engine.api.app"], check=True
    )
