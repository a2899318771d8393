"""Qwen4's tokenizer from tiktoken's ranks, and its built-in template, against the cookbook's renderer."""

import base64
import json
import os
import sys
from pathlib import Path

import pytest

from engine.api.chat.expected import Expected
from engine.api.chat.formats import ReplyFormat
from engine.api.chat.loading import load_chat_format
from engine.api.chat.parsing.parser import ReplyPlan
from engine.base_model.tokenizer import read_tokenizer
from tests.api.chat import replies
from tests.api.chat.chats import call, conversation, result, says, tool

pytestmark = pytest.mark.slow

ORDINARY_TOKENS = 248044
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [tool("weather", description="Tells it, in °C.", parameters=CITY), tool("clock")]
CALLS = [call("weather", "a", city=" Oslo\n", days=2, hourly=True, at=[1, {"é": None}]), call("clock", "b")]
# The second text has an accent as a character of its own, which Qwen3.5's tokenizer would join with its letter.
CHAT = [
    says("system", "Be brief. "),
    says("user", " Cafe\u0301 12345, 天气?\n\n  def f():\tpass"),
    says("assistant", " Let me look.", reasoning_content="Hmm. ", tool_calls=CALLS),
    result("b", "Noon"),
    result("a", " Rain"),
    says("assistant", "It rains.", reasoning_content="So."),
    says("system", "Go on."),
    says("user", "And now?"),
    says("assistant", None, reasoning_content="Again.", tool_calls=[call("clock", "c")]),
    result("c", "One"),
]


def save_ranks(folder, tokens, **config):
    """Writes a model whose tokenizer's class, if it were run, would fail."""
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen4_moe"}))
    (folder / "own.py").write_text("raise SystemExit('the checkpoint was run')")
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def theirs():
    folder = Path(os.environ.get("TEST_SDKS", ""), "renderers")
    if not folder.is_dir():
        pytest.skip("needs the folder that .ci/install-sdks makes")
    sys.path.append(str(folder))
    try:
        yield pytest.importorskip("tml_renderers")
    finally:
        sys.path.remove(str(folder))


@pytest.fixture(scope="module")
def ours(theirs, tmp_path_factory):
    tokenizer = theirs.tokenizers.Qwen4Tokenizer()
    tokens = [tokenizer.decode_bytes([token]) for token in range(ORDINARY_TOKENS)]
    return load_chat_format(save_ranks(tmp_path_factory.mktemp("qwen4"), tokens))


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"reasoning_effort": "low", "tools": TOOLS}, {"reasoning_effort": "low"}),
        ({"reasoning_effort": "xhigh", "tools": TOOLS}, {"reasoning_effort": "xhigh"}),
        ({"reasoning_effort": "none", "tools": TOOLS}, {"support_thinking": False}),
        ({"chat_template_kwargs": {"preserve_thinking": False}}, {"strip_thinking_from_history": True}),
    ],
)
def test_a_prompt_has_the_tokens_that_the_cookbook_trains_on(theirs, ours, fields, options):
    renderer = theirs.renderers.Qwen4(**options)
    spans, _ = renderer.render_for_completion(
        theirs.chat.OpenAIMessage.from_openai_chat_dicts(CHAT, tools=fields.get("tools"))
    )
    expected = [token for each in spans for token in each.span.tokens]
    rendered = ours.template.render(conversation(CHAT, **fields))
    assert rendered.text == renderer.tokenizer.decode(expected)
    assert list(ours.tokenizer.prompt(rendered.escaped, 4096, None, add_special_tokens=False)[0]) == expected


def test_a_reply_is_read_as_reasoning_text_and_calls(ours):
    rendered = ours.template.render(conversation(CHAT[:2], tools=TOOLS))
    expected = Expected({"tools[0]": replies.tool("weather", CITY)})
    plan = ReplyPlan(ReplyFormat.of(rendered.source), expected, rendered.text)
    one_call = "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    assert replies.parse(plan, f"Hmm.</think>Wait.{one_call * 2}") == ("Wait.", "Hmm.", [("weather", {"days": 2})] * 2)


def test_the_checkpoints_own_tokens_and_template_come_first(tmp_path):
    added = {"256": {"content": "<|im_end|>", "special": True}, "257": {"content": "<own>"}}
    folder = save_ranks(tmp_path, [bytes([byte]) for byte in range(256)], added_tokens_decoder=added)
    (tmp_path / "chat_template.jinja").write_text("its own")
    tokenizer = read_tokenizer(folder, None)
    assert (tokenizer.encode("a<own><|im_end|>"), tokenizer.chat_template) == ([97, 257, 256], "its own")
    save_ranks(tmp_path, [bytes([byte]) for byte in range(255)], added_tokens_decoder=added)
    with pytest.raises(ValueError, match=r"should have the id 256, which does not follow those in qwen.tiktoken"):
        read_tokenizer(folder, None)
