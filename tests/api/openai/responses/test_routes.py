"""The Responses API through the real `openai` client, and through requests of Codex's shapes."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.api.openai.responses import codex
from tests.api.routes import KEYS, OAI

pytestmark = pytest.mark.slow

F = {"type": "function", "name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}


def client_of(server, key):
    import openai

    return openai.OpenAI(base_url=server.url + OAI, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def client(keyed_server):
    with client_of(keyed_server, KEYS["ada"]) as opened:
        yield opened


@pytest.fixture
def asking(agent_model):
    return {"model": agent_model, "tools": [F], "temperature": 0, "max_output_tokens": 100}


def result_of(call):
    return {"type": "function_call_output", "call_id": call.call_id, "output": "42"}


def streamed(server, body):
    from tests.api.openai.responses.events import checked_response

    return checked_response(server.http.post(f"{OAI}/responses", json=body).raise_for_status().content)


def test_a_call_and_its_result_give_one_answer_however_the_history_is_sent(client, asking):
    first = client.responses.create(input="Hello", **asking)
    reasoning, call = first.output
    assert (first.status, reasoning.content[0].text, call.name, call.arguments) == ("completed", "Hm", "f", '{"x": 1}')
    assert first.usage.output_tokens_details.reasoning_tokens == 2

    asked = {"role": "user", "content": "Hello"}
    histories = [
        {"input": [asked, *first.output, result_of(call)]},
        {"input": [asked, *(item.model_dump() for item in first.output), result_of(call)]},
        {"input": [asked, {"id": reasoning.id}, {"type": "item_reference", "id": call.id}, result_of(call)]},
        {"input": [result_of(call)], "previous_response_id": first.id},
    ]
    replies = [client.responses.create(**history, **asking) for history in histories]
    counted = client.responses.input_tokens.count(model=asking["model"], tools=[F], **histories[-1]).input_tokens
    assert {(reply.output_text, reply.usage.input_tokens) for reply in replies} == {("Done é", counted)}


def test_the_prompt_and_the_reply_are_those_of_chat_completions(client):
    shared = {"model": "tiny", "temperature": 0.7, "top_p": 0.9, "extra_body": {"seed": 3}}
    reply = client.responses.create(instructions="Be brief.", input="Hello", max_output_tokens=12, **shared)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = client.chat.completions.create(messages=messages, max_tokens=12, **shared)
    assert reply.output_text == chat.choices[0].message.content
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_clients_stream_helper_builds_up_the_reply(client, asking):
    with client.responses.stream(input="Hello", **asking) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    with client.responses.stream(input=[result_of(first.output[1])], previous_response_id=first.id, **asking) as stream:
        texts = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
    assert len(texts) > 1 and texts[-1] == "Done é"


def test_structured_output_fits_its_schema(client):
    class Pet(BaseModel):
        kind: Literal["cat", "dog"]
        is_tame: bool

    assert isinstance(client.responses.parse(model="tiny", input="A pet", text_format=Pet).output_parsed, Pet)


def test_codex_gets_a_custom_tools_text_and_sends_a_whole_episode(keyed_server, agent_model):
    asked = [codex.said("user", "Hello")]
    body = codex.request(asked, model=agent_model, instructions="", tools=[codex.PATCH | {"name": "p"}], temperature=0)
    [call] = streamed(keyed_server, body).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "p", "+b")

    reply = streamed(keyed_server, codex.request(codex.EPISODE[3:], max_output_tokens=1))
    assert reply.usage.output_tokens == 1
    assert keyed_server.http.get(f"{OAI}/responses/{reply.id}").status_code == 404


def test_a_stored_response_is_its_users_alone_until_it_is_deleted(client, keyed_server):
    import openai

    short = {"model": "tiny", "max_output_tokens": 2}
    first = client.responses.create(input="One", instructions="Only for the first.", metadata={"a": "b"}, **short)
    second = client.responses.create(input="Two", previous_response_id=first.id, **short)
    assert client.responses.retrieve(first.id) == first

    def check_missing(user):
        for method in (user.responses.retrieve, user.responses.delete, user.responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                method(first.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            user.responses.create(input="Two", previous_response_id=first.id, **short)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
        with pytest.raises(openai.BadRequestError, match=r"input\[0\] refers to"):
            user.responses.create(input=[{"id": first.output[0].id}], **short)

    with client_of(keyed_server, KEYS["bob"]) as bob:
        check_missing(bob)
    client.responses.delete(first.id)
    check_missing(client)

    listed = client.responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.content[0].text for item in listed] == ["One", first.output_text, "Two"]
    whole = [{"role": "user", "content": "One"}, *first.output, {"role": "user", "content": "Two"}, *second.output]
    third = client.responses.create(previous_response_id=second.id, **short)
    assert third.usage.input_tokens == client.responses.input_tokens.count(model="tiny", input=whole).input_tokens


def test_a_conversation_cannot_outgrow_the_limit_of_a_body(client):
    import openai

    padded = [{"role": "user", "content": "a", "metadata": "x" * 600_000}]
    previous = None
    for _ in range(2):
        previous = client.responses.create(
            model="tiny", input=padded, previous_response_id=previous, max_output_tokens=1
        ).id
    with pytest.raises(openai.BadRequestError, match="more than 1 MB"):
        client.responses.create(model="tiny", input="a", previous_response_id=previous)


@pytest.mark.parametrize(
    ("fields", "status", "said"),
    [
        ({"model": "gpt-5"}, 404, "gpt-5"),
        ({"tools": [{"type": "code_interpreter", "container": "a"}]}, 400, "'code_interpreter' is not supported"),
        ({"input": "a" * 5000, "truncation": "auto"}, 400, "context_length_exceeded"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, 400, "content[0]"),
    ],
)
def test_a_refused_stream_gets_openais_error(keyed_server, fields, status, said):
    reply = keyed_server.http.post(f"{OAI}/responses", json={"model": "tiny", "input": "a", "stream": True} | fields)
    assert reply.status_code == status
    assert said in json.dumps(reply.json()["error"])


def test_a_stream_outlives_its_worker_and_stored_responses_outlive_the_server(start_server):
    server = start_server()
    # The schema keeps the model from ending its reply.
    endless = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "array", "minItems": 400}}}
    with client_of(server, server.key) as client:
        kept = client.responses.create(model=server.model, input="One", max_output_tokens=2)
        stream = client.responses.create(model=server.model, input="One", text=endless, stream=True)
        begun = next(stream).response
        server.kill_worker()
        events = list(stream)
        ended = events[-1].response
        assert ended.id == begun.id and ended.status in ("completed", "incomplete")
        assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == ended.output_text

        server.restart()
        assert client.responses.retrieve(kept.id) == kept
        assert client.responses.retrieve(ended.id).output_text == ended.output_text
