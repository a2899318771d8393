"""Chat requests in OpenAI's form, and their prompts."""

import json

from engine.api.common.bodies import parse_json
from engine.api.openai.chat_request import ChatRequest


def conversation(messages, **fields):
    body = json.dumps({"model": "tiny", "messages": messages} | fields).encode()
    return parse_json(body, ChatRequest).conversation()


def says(role, content, **fields):
    return {"role": role, "content": content} | fields


def call(name, call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def result(call_id, content):
    return says("tool", content, tool_call_id=call_id)


def tool(name, **fields):
    return {"type": "function", "function": {"name": name} | fields}
