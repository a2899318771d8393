"""A message means the same in each of the forms in which clients hold it."""

import pytest
from openai.types.chat import ParsedChatCompletionMessage

from engine.records.errors import UserError
from tests.api.chat.chats import call, conversation, says, tool

CALL = call("f", "a", x=1)
REPLY = says("assistant", "One moment.", reasoning_content="Hmm", tool_calls=[CALL])
CACHED = {"cache_control": {"type": "ephemeral"}}


def with_function(**fields):
    return REPLY | {"tool_calls": [CALL | {"function": CALL["function"] | fields}]}


HELD = {
    "OpenAI's parse": ParsedChatCompletionMessage[dict]
    .model_validate(with_function(parsed_arguments={"x": 1}) | {"parsed": {"a": 1}, "annotations": []})
    .model_dump(),
    "LiteLLM": REPLY
    | {
        "function_call": None,
        "provider_specific_fields": {"refusal": None, "reasoning": "Hmm"},
        "tool_calls": [CALL | {"index": 0, "provider_specific_fields": {"thought_signature": "a"}}],
    },
    "thinking blocks": REPLY
    | {"reasoning_content": None, "thinking_blocks": [{"type": "thinking", "thinking": "Hmm", "signature": "a"}]},
    "a stream's pieces": REPLY | {"tool_calls": [CALL | {"index": 1, "type": None}]},
    "parsed arguments": with_function(arguments={"x": 1}),
    "labelled parts": REPLY | {"content": [{"type": "text", "text": "One moment.", "annotations": [{}]} | CACHED]},
    "labels": REPLY | CACHED | {"id": "a", "status": "completed", "type": "message", "_turn": 3, "x-trace": "a"},
}


@pytest.mark.parametrize("form", HELD)
def test_a_reply_can_be_sent_back_as_clients_hold_it(form):
    assert conversation([HELD[form]]) == conversation([REPLY])


def test_labels_on_tools_and_images_change_nothing():
    def image(url):
        return [says("user", [{"type": "image_url", "image_url": url}])]

    plain = conversation(image({"url": "a"}), tools=[tool("f")])
    assert conversation(image({"url": "a", "format": "image/png"}), tools=[tool("f", **CACHED) | CACHED]) == plain
    assert conversation(image("a"), tools=[tool("f")], litellm_trace_id="a", **CACHED) == plain


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (REPLY | {"audio": {"id": "a"}}, "'audio' is not supported"),
        (REPLY | {"function_call": CALL["function"]}, "'function_call' is not supported"),
        (REPLY | {"prefix": True}, "'prefix' is not supported"),
        (REPLY | {"tool_call": [CALL]}, "'tool_call' is not supported"),
        (with_function(arguments='{"a":' * 900 + "1" + "}" * 900), "is not a JSON object"),
        (with_function(arguments="[1]"), "arguments: '.1.' is not a JSON object"),
        (with_function(arguments=r'{"x": "\ud800"}'), "is not a JSON object"),
    ],
)
def test_what_could_be_content_is_refused_by_name(message, cause):
    with pytest.raises(UserError, match=cause):
        conversation([message])
