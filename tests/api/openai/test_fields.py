"""Every field of OpenAI's and vLLM's requests changes the reply, is refused by name, or is known to be harmless."""

import json
import os
import string
import subprocess
from pathlib import Path

import pytest

from tests.api.routes import OAI

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": {"name": "f"}}]
BOTH = {"model": "tiny", "seed": 0, "max_tokens": 16, "return_token_ids": True}
REQUESTS = {
    "completions": BOTH | {"prompt": "abc"},
    "chat/completions": BOTH | {"messages": [{"role": "user", "content": "abc"}]},
}
MANY = {"max_tokens": 16, "ignore_eos": True, "n": 64}  # enough draws to meet any kind of token

# A value that matters, and the other fields that it needs for that. Where one exists, it is a falsy value.
CONSEQUENTIAL = {
    "add_generation_prompt": [False],
    "allowed_token_ids": [[5]],
    "audio": [{}],
    "bad_words": [["a"]],
    "best_of": [8],
    "cache_salt": ["a"],
    "chat_template": [""],
    "chat_template_kwargs": [{"add_generation_prompt": False}],
    "continue_final_message": [True],
    "documents": [[{"text": "a"}]],
    "ec_transfer_params": [{"a": 1}],
    "echo": [True],
    "frequency_penalty": [-2, MANY],
    "function_call": [{"name": "f"}],
    "functions": [[{"name": "f"}]],
    "ignore_eos": [False, MANY],
    "include_stop_str_in_output": [True, {"stop": list(string.ascii_letters), "n": 4}],
    "kv_transfer_params": [{"a": 1}],
    "logit_bias": [{"5": 100}],
    "logprob_token_ids": [[5]],
    "max_completion_tokens": [0, {"max_tokens": None}],
    "max_tokens": [0],
    "messages": [[{"role": "user", "content": "xyz"}]],
    "min_p": [1],
    "min_tokens": [5, {"stop_token_ids": list(range(200))}],
    "modalities": [["audio"]],
    "model": ["another"],
    "moderation": [{"model": "a"}],
    "n": [2],
    "presence_penalty": [-2, MANY],
    "prompt": ["xyz"],
    "prompt_embeds": ["AA=="],
    "prompt_logprobs": [0],
    "reasoning_effort": ["low"],
    "repetition_detection": [{"min_count": 2}],
    "repetition_penalty": [0.1],
    "response_format": [{"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}],
    "return_prompt_text": [True],
    "return_token_ids": [False],
    "return_token_offsets": [True],
    "return_tokens_as_token_ids": [True, {"logprobs": ...}],
    "routed_experts_prompt_start": [1],
    "logprobs": [...],
    "seed": [1],
    "skip_special_tokens": [False, MANY],
    "stop": [list(string.ascii_letters), {"n": 4}],
    "stop_token_ids": [list(range(200))],
    "store": [True],
    "stream": [True],
    "stream_options": [{"continuous_usage_stats": True}, {"stream": True, "max_tokens": 1}],
    "structured_outputs": [{"choice": ["a"]}],
    "suffix": ["a"],
    "temperature": [0],
    "thinking_token_budget": [0],
    "tool_choice": ["required", {"tools": TOOLS}],
    "tools": [TOOLS],
    "top_k": [1],
    "top_logprobs": [2, {"logprobs": ...}],
    "top_p": [0.01],
    "truncate_prompt_tokens": [1],
    "truncation_side": ["right", {"truncate_prompt_tokens": 1}],
    "use_beam_search": [True],
    "verbosity": ["low"],
    "vllm_xargs": [{"a": 1}],
    "watermarking": [True],
    "web_search_options": [{}],
}
# These need a model that reasons, calls tools or adds a first token.
TESTED_ELSEWHERE = {"include_reasoning", "parallel_tool_calls", "add_special_tokens"}
HARMLESS = {
    "length_penalty": 2,
    "media_io_kwargs": {"image": {}},
    "metadata": {"a": "b"},
    "mm_payload": "none",
    "mm_processor_kwargs": {"a": 1},
    "prediction": {"type": "content", "content": "a"},
    "priority": 1,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "request_id": "a",
    "return_mm_kwargs": True,
    "safety_identifier": "a",
    "service_tier": "auto",
    "session_id": "a",
    "spaces_between_special_tokens": True,
    "stream_interval": 2,
    "user": "a",
}
DEFAULTS = {
    "repetition_penalty": 1.0,
    "min_tokens": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "auto",
    "tools": [],
    "skip_special_tokens": True,
    "best_of": 1,
    "next_years_option": None,
}
KNOWN = {*CONSEQUENTIAL, *TESTED_ELSEWHERE, *HARMLESS}

# Read as text, since importing vLLM takes a long while.
VLLM_FIELDS = """
import ast, importlib.util, pathlib
folder = pathlib.Path(importlib.util.find_spec("vllm").origin).parent / "entrypoints/openai"
for file in folder.rglob("protocol.py"):
    for node in ast.parse(file.read_bytes()).body:
        if getattr(node, "name", "") in ("CompletionRequest", "ChatCompletionRequest"):
            print(*(field.target.id for field in node.body if isinstance(field, ast.AnnAssign)))
"""


def answer(server, route, fields):
    """The status, and the reply without what differs each time. `...` asks for logprobs."""
    fields = {
        name: (0 if route == "completions" else True) if value is ... else value for name, value in fields.items()
    }
    reply = server.http.post(f"{OAI}/{route}", json=REQUESTS[route] | fields)
    if not reply.is_success:
        return reply.status_code, reply.text
    first = json.loads(reply.text.removeprefix("data: ").partition("\n")[0])
    first.get("usage", {}).pop("prompt_tokens_details", None)
    return 200, first | {"id": None, "created": None}


def test_openais_fields_are_all_known():
    from openai.types import completion_create_params as completions
    from openai.types.chat import completion_create_params as chat

    for module in (completions, chat):
        assert set(module.CompletionCreateParamsStreaming.__annotations__) - KNOWN == set()


@pytest.mark.skipif(not os.environ.get("TEST_VLLM_EXECUTABLE"), reason="needs vLLM")
def test_vllms_fields_are_all_known():
    python = Path(os.environ["TEST_VLLM_EXECUTABLE"]).with_name("python")
    fields = subprocess.check_output([python, "-c", VLLM_FIELDS], text=True).split()
    assert "min_p" in fields
    assert {name for name in fields if not name.startswith("_")} - KNOWN == set()


@pytest.mark.parametrize("route", REQUESTS)
def test_a_field_that_matters_changes_the_reply_or_is_refused_by_name(keyed_server, route):
    plain = answer(keyed_server, route, {})
    chat_only = {"add_generation_prompt", "top_logprobs", "max_completion_tokens", "tool_choice"}
    for name, (value, *beside) in CONSEQUENTIAL.items():
        if route == "completions" and name in chat_only:
            continue
        beside = beside[0] if beside else {}
        status, before = answer(keyed_server, route, beside) if beside else plain
        assert status == 200, name
        status, after = answer(keyed_server, route, beside | {name: value})
        assert after != before if status == 200 else status in (400, 404) and name in after, f"{name}: {after}"


@pytest.mark.parametrize("route", REQUESTS)
def test_harmless_fields_and_defaults_are_taken(keyed_server, route):
    defaults = {name: value for name, value in DEFAULTS.items() if name != ("tool_choice", "best_of")["chat" in route]}
    status, plain = answer(keyed_server, route, {})
    assert answer(keyed_server, route, HARMLESS | defaults) == (200, plain) == (status, plain)
