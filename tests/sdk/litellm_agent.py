"""An agent on LiteLLM that makes one tool call and reads its result. It prints each episode's replies as JSON.

Its one argument is a JSON list of episodes, each of which has LiteLLM's `model`, `api_base`, `api_key` and `stream`.
"""

import json
import os
import sys

# Without these, importing LiteLLM downloads its tables.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
os.environ["LITELLM_LOCAL_BLOG_POSTS"] = "True"

import litellm

litellm.telemetry = False
litellm.suppress_debug_info = True

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Runs.", "parameters": SCHEMA}}]


def reply(messages, options):
    response = litellm.completion(messages=messages, tools=TOOLS, temperature=0, max_tokens=200, **options)
    if options["stream"]:
        response = litellm.stream_chunk_builder(list(response))
    return response.choices[0].message


def episode(options):
    messages = [{"role": "user", "content": "Hello"}]
    first = reply(messages, options)
    [call] = first.tool_calls
    second = reply([*messages, first, {"role": "tool", "tool_call_id": call.id, "content": "42"}], options)
    reasoning = [first.get("reasoning_content"), len(first.get("reasoning_items") or ())]
    return [first.content, json.loads(call.function.arguments), second.content, *reasoning]


print(json.dumps([episode(options) for options in json.loads(sys.argv[1])]))
