import json
import shutil
import subprocess
import sys
from functools import partial

import pytest

from engine.api.bodies import parse_json
from engine.api.openai.chat_request import ChatRequest
from engine.records.errors import UserError

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "{{ 1 + 1 }} <é>"}, {"role": "assistant", "content": "2"}] * 2
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
TEMPLATE = """
{% if messages[0].role == 'system' %}{{ raise_exception('no system messages') }}{% endif %}
{% for message in messages %}
    {% if loop.index == 4 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none or think %}think{{ tools | tojson }}{% endif %}
{{ strftime_now('%Y') }}{{ add_generation_prompt }}
"""


@pytest.fixture(params=["file", "config", "named", "none"])
def folder(request, tiny_model, tmp_path):
    """A tokenizer whose chat template is in each of the places where models keep it."""
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    config = json.loads((tiny_model / "tokenizer_config.json").read_text())
    in_config = {"config": TEMPLATE, "named": [{"name": "default", "template": TEMPLATE}]}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": in_config.get(request.param)})
    )
    if request.param == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def rendered(folder, **fields):
    from engine.api.openai.chat_template import ChatTemplate

    body = json.dumps({"model": "tiny", "messages": MESSAGES} | fields).encode()
    return ChatTemplate(folder).render(parse_json(body, ChatRequest)).prompt


def test_a_chat_has_the_text_that_transformers_gives_it(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = partial(tokenizer.apply_chat_template, MESSAGES, tokenize=False)
    if tokenizer.chat_template is None:
        with pytest.raises(UserError, match="no chat template"):
            rendered(folder)
        return
    for variables in ({}, {"think": True}, {"eos_token": "."}, {"add_generation_prompt": False}):
        assert rendered(folder, chat_template_kwargs=variables) == theirs(**{"add_generation_prompt": True} | variables)
    assert rendered(folder, tools=TOOLS, tool_choice="none") == theirs(tools=TOOLS, add_generation_prompt=True)
    with pytest.raises(UserError, match="no system messages"):
        rendered(folder, messages=[{"role": "system", "content": ""}])


def test_the_last_message_can_be_continued(tiny_model):
    assert rendered(tiny_model, continue_final_message=True).endswith("<|end|>assistant: 2")


@pytest.mark.parametrize(
    ("template", "fields", "expected"),
    [
        ("{{ reasoning_effort }}", {"reasoning_effort": "low"}, "low"),
        ("{{ enable_thinking }}", {"reasoning_effort": "none"}, "False"),
        ("{{ documents[0].text }}", {"documents": [{"text": "a"}]}, "a"),
    ],
)
def test_a_field_reaches_a_template_that_reads_it_and_is_refused_otherwise(
    tiny_model, tmp_path, template, fields, expected
):
    (tmp_path / "chat_template.jinja").write_text(template)
    assert rendered(tmp_path, **fields) == expected
    with pytest.raises(UserError, match=f"{next(iter(fields))} is not supported by this model"):
        rendered(tiny_model, **fields)


def test_tools_are_refused_if_they_cannot_be_shown_or_their_calls_not_parsed(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"tools is not supported.*would leave that out"):
        rendered(tiny_model, tools=TOOLS)
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    with pytest.raises(UserError, match="tool_calls is not supported"):
        rendered(tiny_model, messages=[called])
    (tmp_path / "chat_template.jinja").write_text("{{ tools }}")
    with pytest.raises(UserError, match=r"tools is not supported.*response_template"):
        rendered(tmp_path, tools=TOOLS)


def test_templates_do_not_bring_torch_into_the_server():
    check = "import sys, engine.api.openai.chat_template; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
