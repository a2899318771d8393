"""Stands in for a model: replies are written by hand, and read as the server reads them."""

import re

from engine.api.chat.conversation import Tool
from engine.api.chat.expected import Expected
from engine.api.chat.formats import ReplyFormat
from engine.api.chat.parsing.parser import ReplyParser, ReplyPlan
from engine.api.chat.text import Piece
from tests.published_templates import published_template

SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|<SPECIAL_\d+>'
QUESTION = [{"role": "user", "content": "What do <think> and <tool_call> mean?"}]

# TRL's wheel lacks Nemotron Nano 2, so this writes a turn with its markers.
NANO_2 = (
    "<SPECIAL_10>System\n{% if tools %}<TOOLCALL>[...]</TOOLCALL>{% endif %}"
    "{% for m in messages %}\n<SPECIAL_11>User\n{{ m.content }}{% endfor %}\n<SPECIAL_11>Assistant\n"
    "{{ '<think></think>' if enable_thinking is false else '<think>\n' }}"
)


def render(name, messages=QUESTION, **variables):
    """The template `name`, and what transformers renders with it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    source = NANO_2 if name == "nano_2" else published_template(name)
    variables = {"add_generation_prompt": True, "bos_token": "", "eos_token": ""} | variables
    [text], _ = render_jinja_template([messages], chat_template=source, **variables)
    return source, text


def tool(name, parameters=None, strict=False):
    return Tool(name=name, description=None, parameters=parameters, strict=strict)


def plan_for(name, tools=(), *, variables=None, prefill="", response_template=None, **expected):
    source, prompt = render(name, **variables or {})
    by_field = {f"tools[{index}]": each for index, each in enumerate(tools)}
    return ReplyPlan(ReplyFormat.of(source, response_template), Expected(by_field, **expected), prompt + prefill)


def parse(plan, reply, ending="stop_token"):
    """Content, reasoning and calls, which must be the same however the reply is cut into tokens and chunks."""
    results = []
    for token, is_streamed in ((".", True), (r"<[^<>]+>|\s*\w+|\s+|.", True), (r"[^<]{1,7}|.", False)):
        texts = re.findall(f"{SPECIAL}|{token}", reply, re.DOTALL)
        pieces = [Piece(text, bool(re.fullmatch(SPECIAL, text))) for text in texts]
        parser = ReplyParser(plan, skip_special_tokens=True)
        parts = [parser.add([piece], None) for piece in pieces] if is_streamed else []
        parts.append(parser.add([] if is_streamed else pieces, ending))
        calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
        results.append(("".join(part.content for part in parts), "".join(part.reasoning for part in parts), calls))
    assert results[0] == results[1] == results[2]
    return results[0]
