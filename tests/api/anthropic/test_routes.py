"""The plain routes, through Anthropic's own client."""

from itertools import groupby
from typing import Literal

import pytest

from tests.api.routes import ANTHROPIC, KEYS, OAI
from tests.tiny import CONTEXT_LENGTH

pytestmark = pytest.mark.slow

ASKS = {"role": "user", "content": "Hello"}
TOOL = {"name": "f", "input_schema": {"type": "object", "properties": {"x": {"type": "integer"}}}}
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture
def asked(policy):
    return {"model": policy, "messages": [ASKS], "tools": [TOOL], "max_tokens": 200, **GREEDY}


def blocks(message):
    names = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, names[block.type])) for block in message.content]


def both_ways(client, request):
    """Returns the whole reply, once the stream is known to come to the same."""
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    outcomes = [
        (blocks(each), each.stop_reason, each.stop_sequence, each.usage.output_tokens, prompt_tokens(each))
        for each in (whole, streamed)
    ]
    assert outcomes[0] == outcomes[1]
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_reply_has_thinking_text_and_a_call_and_fits_the_clients_types(client, asked):
    import anthropic

    reply = both_ways(client, asked)
    assert blocks(reply) == [("thinking", "Hm"), ("text", "So."), ("tool_use", {"x": 1})]
    assert (reply.stop_reason, reply.model) == ("tool_use", asked["model"])
    anthropic.types.Message.model_validate(reply.to_dict())


def test_a_stream_has_anthropics_events_in_their_order(client, asked):
    import anthropic
    import pydantic

    with client.messages.with_streaming_response.create(**asked, stream=True) as response:
        lines = [line for line in response.iter_lines() if line]
    names = [line.removeprefix("event: ") for line in lines[::2]]
    assert "ping" in names
    checked = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    events = [checked.validate_json(line.removeprefix("data: ")) for line in lines[1::2] if "ping" not in line]
    assert [event.type for event in events] == [name for name in names if name != "ping"]
    steps = [
        (event.delta.type if event.type == "content_block_delta" else event.type, getattr(event, "index", None))
        for event in events
    ]
    start, stop = "content_block_start", "content_block_stop"
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *[(start, 0), ("thinking_delta", 0), ("signature_delta", 0), (stop, 0)],
        *[(start, 1), ("text_delta", 1), (stop, 1)],
        *[(start, 2), ("input_json_delta", 2), (stop, 2)],
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize(
    ("fields", "content", "stop"),
    [
        ({"stop_sequences": ["never", "o.<"]}, [("thinking", "Hm"), ("text", "S")], ("stop_sequence", "o.<")),
        ({"max_tokens": 8}, [("thinking", "H")], ("max_tokens", None)),
        ({"max_tokens": 0}, [], ("max_tokens", None)),
        (
            {"messages": [ASKS, {"role": "assistant", "content": "<think>Hm</think>S"}]},
            [("text", "o."), ("tool_use", {"x": 1})],
            ("tool_use", None),
        ),
    ],
)
def test_a_reply_says_why_it_stopped_and_continues_a_prefill(client, asked, fields, content, stop):
    reply = both_ways(client, asked | fields)
    assert (blocks(reply), (reply.stop_reason, reply.stop_sequence)) == (content, stop)


def test_tool_choice_none_leaves_a_call_as_text(client, asked):
    reply = client.messages.create(**asked, tool_choice={"type": "none"})
    assert (reply.stop_reason, '"arguments"' in reply.content[-1].text) == ("end_turn", True)


def test_thinking_that_is_not_displayed_comes_back_in_its_signature(client, asked):
    def count(reply):
        messages = [ASKS, {"role": "assistant", "content": reply.content}]
        return client.messages.count_tokens(model="tiny", messages=messages, tools=[TOOL]).input_tokens

    hiding = asked | {"thinking": {"type": "adaptive", "display": "omitted"}}
    with client.messages.stream(**hiding) as stream:
        hidden = [client.messages.create(**hiding), stream.get_final_message()]
    assert [reply.content[0].thinking for reply in hidden] == ["", ""]
    assert [count(reply) for reply in hidden] == [count(client.messages.create(**asked))] * 2


def test_usage_counts_what_chat_completions_does_and_sets_cache_reads_apart(client, keyed_server):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "For the cache. " * 8}]}
    first, second = (client.messages.create(**request, max_tokens=1).usage for _ in range(2))
    total = keyed_server.http.post(f"{OAI}/chat/completions", json=request | {"max_tokens": 1}).json()["usage"]
    assert first.input_tokens == total["prompt_tokens"] == client.messages.count_tokens(**request).input_tokens
    assert second.cache_read_input_tokens == first.input_tokens - second.input_tokens > 100


def test_a_reply_may_fill_the_context_but_a_prompt_may_only_be_counted_beyond_it(client):
    import anthropic

    def request(length):
        return {"model": "tiny", "messages": [{"role": "user", "content": "a" * length}]}

    overhead = client.messages.count_tokens(**request(0)).input_tokens
    reply = client.messages.create(**request(CONTEXT_LENGTH - overhead - 2), max_tokens=128_000, **GREEDY)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)
    assert client.messages.count_tokens(**request(CONTEXT_LENGTH)).input_tokens == CONTEXT_LENGTH + overhead
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**request(CONTEXT_LENGTH), max_tokens=1, stream=True)


def test_a_reply_is_held_to_a_schema_and_to_a_call(client, asked):
    import pydantic

    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dög"]

    request = {"model": "tiny", "messages": [ASKS], "max_tokens": 200, **GREEDY}
    assert isinstance(client.messages.parse(**request, output_format=Pet).parsed_output, Pet)
    forced = {"tools": [TOOL | {"input_schema": Pet.model_json_schema()}], "tool_choice": {"type": "tool", "name": "f"}}
    Pet.model_validate(both_ways(client, asked | forced).content[-1].input)


def test_a_bearer_token_opens_the_routes_and_models_are_listed(keyed_server, policy):
    import anthropic

    with anthropic.Anthropic(base_url=f"{keyed_server.url}/anthropic/api", auth_token=KEYS["ada"]) as client:
        listed = [anthropic.types.ModelInfo.model_validate(model.to_dict()) for model in client.models.list()]
        assert (listed[0].id, listed[0].max_input_tokens) == ("tiny", CONTEXT_LENGTH)
        assert client.models.retrieve(policy).id == policy


@pytest.mark.parametrize(
    ("path", "fields", "key", "status", "kind"),
    [
        ("messages", {}, "tml-unknown", 401, "authentication_error"),
        ("messages", {"model": "claude"}, KEYS["ada"], 404, "not_found_error"),
        ("messages/batches", {}, KEYS["ada"], 404, "not_found_error"),
        ("messages", {"system": "a" * 2**20}, KEYS["ada"], 413, "request_too_large"),
        ("messages/count_tokens", {"messages": []}, KEYS["ada"], 400, "invalid_request_error"),
    ],
    ids=["key", "model", "route", "size", "field"],
)
def test_errors_are_in_anthropics_form(keyed_server, path, fields, key, status, kind):
    body = {"model": "tiny", "messages": [ASKS], "max_tokens": 1} | fields
    reply = keyed_server.http.post(f"{ANTHROPIC}/{path}", json=body, headers={"X-Api-Key": key})
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (status, "error", kind)
