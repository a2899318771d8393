"""Whatever a grammar lets a model write, the parser reads as what was asked for. Seeded walks stand for the model."""

import json
import random
import re
import subprocess
import sys

import anyio
import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.api.bodies import parse_json
from engine.api.chat.template import ChatTemplate
from engine.api.grammar.checks import GrammarChecks
from engine.api.openai.chat_request import ChatRequest
from engine.api.openai.chat_template import chat_of
from engine.api.openai.parsing import MessageStream
from engine.api.openai.reply_grammar import chat_grammar
from engine.api.openai.text import Piece
from engine.records.errors import UserError
from tests.api.openai.templates import HARMONY, JSON, LLAMA, UNTHINKING, XML

pytestmark = pytest.mark.slow

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = [f"<|{name}|>" for name in ("eos", "start", "end", "channel", "message", "constrain", "python_tag")]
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
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "g", "strict": True}},
]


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

    def ask(self, template, **fields):
        body = {"model": "tiny", "messages": [{"role": "user", "content": ""}]} | fields
        self.request = parse_json(json.dumps(body).encode(), ChatRequest)
        rendered = ChatTemplate({"default": template + "\n"}).render(self.request.conversation())
        self.chat = chat = chat_of(rendered, self.request)
        self.grammar = chat_grammar(self.request, chat.prompt, chat.form, chat.fields, self.added)
        return self

    def matcher(self):
        matcher = LLMatcher(self.tokens, self.grammar.lark, log_level=0)
        assert not matcher.get_error()
        return matcher

    def allows(self, text):
        matcher = self.matcher()
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def replies(self, count=12):
        """Free text ends only with a marker, so a walk tries those often."""
        phrases = [self.tokenizer.encode(each).ids for each in [*MARKERS[:3], *SPECIAL, "\n</parameter>\n", '"', "}"]]
        for seed in range(count):
            rng, matcher, written = random.Random(seed), self.matcher(), []
            while self.eos not in written:
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                fitting = [ids for ids in phrases if matcher.validate_tokens(ids) == len(ids)]
                new = rng.choice(fitting) if fitting and rng.random() < 0.3 else [rng.choice(allowed)]
                assert new == [self.eos] or matcher.consume_tokens(new)
                written += new
            yield self.parse(self.tokenizer.decode(written[:-1], skip_special_tokens=False))

    def parse(self, text):
        if self.chat.new_parser is None:
            return text, "", []
        chat, pieces = self.chat, [Piece(each, each in SPECIAL) for each in re.findall(r"(?s)<\|\w+\|>|.", text)]
        stream = MessageStream(
            chat.new_parser,
            chat.reply_start,
            self.request.max_tool_calls,
            skip_special_tokens=True,
            is_json=bool(self.request.json_schema),
        )
        parts = stream.add(pieces, "stop")
        return parts.content, parts.reasoning, [call["function"] for call in parts.tool_calls]


@pytest.fixture(params=[MARKERS, []], ids=["markers are tokens", "markers are spelled"])
def writer(request):
    return Writer(request.param)


def assert_valid(calls):
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), {"f": SCHEMA, "g": {"const": {}}}[call["name"]])


@pytest.mark.parametrize("template", [JSON, XML, HARMONY, LLAMA], ids=["json", "xml", "harmony", "llama"])
def test_a_forced_call_is_parsed_and_fits_its_schema(writer, template):
    names = set()
    for content, _, calls in writer.ask(template, tools=TOOLS, tool_choice="required").replies():
        assert (content, bool(calls)) == ("", True)
        assert_valid(calls)
        names |= {call["name"] for call in calls}
    assert names == {"f", "g"}
    named = {"type": "function", "function": {"name": "g"}}
    for *_, calls in writer.ask(template, tools=TOOLS, tool_choice=named).replies(3):
        assert calls == [{"name": "g", "arguments": "{}"}]


@pytest.mark.parametrize(
    ("template", "reasons"), [(JSON, True), (XML, True), (HARMONY, True), (UNTHINKING, False), (LLAMA, False)]
)
def test_a_schema_holds_for_the_content_after_free_reasoning(writer, template, reasons):
    replies = list(writer.ask(template, **SHAPED).replies())
    for content, _, _ in replies:
        jsonschema.validate(json.loads(content), SCHEMA)
    assert any(reasoning for _, reasoning, _ in replies) == reasons


@pytest.mark.parametrize(
    ("template", "text", "call"),
    [
        (JSON, "{}", 'So:\n<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'),
        (XML, "Hm</think>\n\n{}", "Hm</think>So: <tool_call>\n<function=%s>\n</function>\n</tool_call>"),
        (
            HARMONY,
            "<|channel|>final<|message|>{}",
            "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>{}",
        ),
        (LLAMA, "{}", '{"name": "%s", "parameters": {}}'),
    ],
)
def test_strict_tools_leave_the_choice_to_the_model(writer, template, text, call):
    writer.ask(template, tools=TOOLS)
    assert writer.allows(text.format("No need."))
    assert [writer.allows(call % name) for name in "gfh"] == [True, False, False]  # f lacks its arguments

    writer.ask(template, tools=TOOLS, response_format={"type": "json_object"})
    assert [writer.allows(text.format(each)) for each in ('{"name": [1]}', "No need.", "[1]")] == [True, False, False]
    assert writer.allows(re.sub(r"So:\s", "", call) % "g")


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    def ask(template, strict, schema):
        tool = {"type": "function", "function": {"name": "h", "parameters": {"properties": schema}, "strict": strict}}
        grammar = Writer([]).ask(template, tools=[TOOLS[1], tool], tool_choice="required").grammar
        anyio.run(GrammarChecks().check, "ada", "tool_choice", grammar)

    for template, keyword, value in [(JSON, "uniqueItems", True), (XML, "pattern", "a+")]:
        ask(template, False, {"a": {keyword: value}})
        with pytest.raises(UserError, match=rf"^tools\[1\].function.parameters.*{keyword}"):
            ask(template, True, {"a": {keyword: value}})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "dict"}, "^response_format: failed to compile JSON schema: Invalid type: dict$"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}, "too large"),
        ({"properties": {n: {"type": "string"} for n in range(30_000)}}, "too large"),
        ({"const": "a" * 2**20}, "over 1,048,576 characters"),
    ],
    ids=["invalid", "empty", "outside", "deep", "slow", "long"],
)
def test_a_bad_or_enormous_schema_is_refused_with_its_cause(schema, cause):
    shaped = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(UserError, match=cause):
        grammar = Writer([]).ask(LLAMA, response_format=shaped).grammar
        anyio.run(GrammarChecks().check, "ada", "response_format", grammar)


def test_a_mask_does_not_look_through_all_the_text_that_is_forced():
    shaped = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^(a{1000}){1000}$"}}}
    writer = Writer(["aa"]).ask(LLAMA, response_format=shaped)
    matcher = writer.matcher()
    matcher.consume_tokens(writer.tokenizer.encode('"').ids)
    assert sum(map(bool, matcher.compute_logit_bias())) == 2  # looking ahead would settle on "aa", and leave out "a"


def test_the_server_needs_no_grammar_library_to_start():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['llguidance'] = None; import engine.api.app"], check=True
    )
