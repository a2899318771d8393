import json
import socket
from itertools import groupby
from typing import Literal

import numpy as np
import pytest

from tests.api.routes import KEYS, OAI
from tests.sdk.steps import assert_differ, assert_same, chosen, sample, table, train
from tests.server import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # the client says so of completions

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
ENDLESS = {"ignore_eos": True}


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


@pytest.fixture
def client(keyed_server):
    import openai

    with openai.OpenAI(base_url=keyed_server.url + OAI, api_key=KEYS["ada"], max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def reference(tiny_model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model).eval()


@pytest.fixture(scope="module")
def greeter(keyed_server, tokenizer):
    """The path of a checkpoint that answers MESSAGES with "Ahoy é!"."""
    asked = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    with keyed_server.client() as service:
        run = service.create_lora_training_client("tiny", rank=16, seed=0).result()
        for _ in range(10):
            train(run, 4, tokens=asked + tokenizer.encode("Ahoy é!<|end|>"))
        return run.save_weights_for_sampler("greeter").result().path


def test_models_are_the_base_model_and_sampler_checkpoints(client, greeter):
    assert [model.id for model in client.models.list()][:2] == ["tiny", greeter]
    assert client.models.retrieve(greeter).owned_by == "ada"


def test_chat_answers_from_a_checkpoint_with_logprobs(client, greeter, tokenizer):
    reply = client.chat.completions.create(
        model=greeter, messages=MESSAGES, temperature=0, logprobs=True, top_logprobs=3
    )
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Ahoy é!", "stop")
    asked = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(asked), 9)
    first = choice.logprobs.content[0]
    assert (first.token, first.bytes, len(first.top_logprobs)) == ("A", [65], 3)
    assert (first.top_logprobs[0].token, first.top_logprobs[0].logprob) == ("A", first.logprob)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == "Ahoy é!<|end|>".encode()


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "Ahoy é!", "stop"),
        ({"stop": ["y é", "hoX"]}, "Aho", "stop"),
        ({"max_completion_tokens": 2}, "Ah", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"stop": "!<|end|>"}, "Ahoy é", "stop"),
        ({"stop": "y é", "extra_body": {"include_stop_str_in_output": True}}, "Ahoy é", "stop"),
        ({"max_tokens": 9, "extra_body": ENDLESS | {"skip_special_tokens": False}}, "Ahoy é!<|end|>", "length"),
    ],
)
def test_a_chat_stream_has_the_whole_replys_text(client, greeter, options, text, reason):
    request = {"model": greeter, "messages": MESSAGES, "temperature": 0, "n": 2} | options
    whole = client.chat.completions.create(**request)
    assert [(each.message.content, each.finish_reason) for each in whole.choices] == [(text, reason)] * 2

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(each.delta.content for each in own) == text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [reason]
        assert own[0].delta.role == "assistant"


def test_a_completion_draws_what_the_sdk_draws(client, keyed_server, tokenizer):
    with keyed_server.client() as service:
        sampler = service.create_sampling_client(base_model="tiny").result()
        expected = [sample(sampler, tokenizer.encode(text), n=2, seed=3, top_p=0.9) for text in ("one", "three")]
    sequences = [sequence for response in expected for sequence in response.sequences]
    request = {"prompt": ["one", "three"], "n": 2, "seed": 3, "top_p": 0.9, "max_tokens": 8, "logprobs": 0}
    whole = client.completions.create(model="tiny", **request, extra_body=ENDLESS).choices
    chunks = [
        each.choices[0] for each in client.completions.create(model="tiny", **request, extra_body=ENDLESS, stream=True)
    ]
    for index, (choice, sequence) in enumerate(zip(whole, sequences, strict=True)):
        # The bytes on the two sides of a special token are not one character, even where it is left out.
        runs = groupby(sequence.tokens, tokenizer.added_tokens_decoder.__contains__)
        text = "".join(tokenizer.decode(list(run), skip_special_tokens=True) for _, run in runs)
        assert (choice.index, choice.text) == (index, text)
        assert_same(choice.logprobs.token_logprobs, sequence.logprobs)
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [token for chunk in own for token in chunk.logprobs.tokens] == choice.logprobs.tokens


def test_echo_scores_the_prompt(client, tokenizer, reference):
    ids = tokenizer.encode("abc")
    [choice] = client.completions.create(model="tiny", prompt=ids, max_tokens=1, echo=True, logprobs=2).choices
    assert choice.text.startswith("abc")
    assert (choice.logprobs.tokens[:3], choice.logprobs.text_offset) == (["a", "b", "c"], [0, 1, 2, 3])
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert_same(choice.logprobs.token_logprobs[1:3], chosen(reference, ids))


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_prompt_is_scored_without_sampling(client, tokenizer, reference, as_ids):
    ids = tokenizer.encode(" aé!")
    prompt, extra = ids if as_ids else " aé!", {"prompt_logprobs": 2}
    reply = client.completions.create(
        model="tiny", prompt=prompt, max_tokens=0, echo=True, logprobs=1, extra_body=extra
    )
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (" aé!", "length", 0)
    assert choice.logprobs.tokens == [" ", "a", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3]
    assert_same(choice.logprobs.token_logprobs[1:], chosen(reference, ids))
    assert choice.prompt_logprobs[0] is None
    for given, row, token in zip(choice.prompt_logprobs[1:], table(reference, ids), ids[1:], strict=False):
        best = np.argsort(-row)[:2].tolist()
        assert set(map(int, given)) == {token, *best}
        assert [given[str(each)]["rank"] for each in best] == [1, 2]
        assert_same([entry["logprob"] for entry in given.values()], row[list(map(int, given))])


def test_best_of_returns_the_likeliest(client):
    request = {"model": "tiny", "prompt": "a", "seed": 1, "max_tokens": 4, "logprobs": 0}
    drawn, best = (
        client.completions.create(**request, **count).choices for count in ({"n": 6}, {"n": 2, "best_of": 6})
    )
    drawn.sort(key=lambda choice: -np.mean(choice.logprobs.token_logprobs))
    assert [choice.logprobs.tokens for choice in best] == [choice.logprobs.tokens for choice in drawn[:2]]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, "xyz"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, "abc"),
        ({"truncate_prompt_tokens": -1}, "." * 1019 + "xyz"),
    ],
    ids=["left", "right", "to fit"],
)
def test_a_prompt_is_truncated_on_request(client, tokenizer, options, kept):
    prompt, extra = "abc" + "." * 50_000 + "xyz", options | {"return_token_ids": True}
    [choice] = client.completions.create(model="tiny", prompt=prompt, max_tokens=2, extra_body=extra).choices
    assert choice.prompt_token_ids == tokenizer.encode(kept)


def test_an_agent_gets_reasoning_and_a_tool_call_and_sends_its_result(client, keyed_server):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(keyed_server.model)
    request = {"messages": MESSAGES[1:], "tools": [{"type": "function", "function": {"name": "f"}}], "temperature": 0}
    asked = tokenizer.apply_chat_template(request["messages"], request["tools"], add_generation_prompt=True)
    written = '<think>Hm</think>\n<tool_call>{"name":"f","arguments":{"x":1}}</tool_call>'
    with keyed_server.client() as service:
        run = service.create_lora_training_client("tiny", rank=32, seed=0).result()
        train(run, 60, tokens=asked["input_ids"] + tokenizer.encode(written + "<|end|>"))
        request["model"] = run.save_weights_for_sampler("agent").result().path

    [choice] = client.chat.completions.create(**request).choices
    assert (choice.message.content, choice.message.reasoning_content, choice.finish_reason) == (
        None,
        "Hm",
        "tool_calls",
    )
    [call] = choice.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("f", '{"x": 1}')

    deltas = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(getattr(each.delta, "reasoning", "") for each in deltas) == "Hm"
    calls = [one for each in deltas for one in each.delta.tool_calls or ()]
    assert [(one.index, one.function.arguments) for one in calls] == [(0, '{"x": 1}')]
    assert ("".join(each.delta.content for each in deltas), deltas[-1].finish_reason) == ("", "tool_calls")

    raw = client.chat.completions.create(**request, tool_choice="none", extra_body={"separate_reasoning": False})
    assert raw.choices[0].message.content == written
    assert (
        "reasoning"
        not in client.chat.completions.create(**request, extra_body={"include_reasoning": False})
        .choices[0]
        .message.model_extra
    )

    request["messages"] += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "42"}]
    reply = client.chat.completions.create(**request, max_tokens=1, extra_body={"return_prompt_text": True})
    assert '"arguments": {"x": 1}}</tool_call><|end|><|im_start|>tool\n42' in reply.prompt_text


def test_a_random_model_is_held_to_a_schema_and_to_a_call(client):
    import openai
    import pydantic

    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dög"]
        legs: int = pydantic.Field(ge=0, le=8)

    request = {"model": "tiny", "messages": MESSAGES, "n": 4, "seed": 0}
    pets = [each.message.parsed for each in client.chat.completions.parse(**request, response_format=Pet).choices]
    assert len({(pet.kind, pet.legs) for pet in pets}) > 1
    for choice in client.completions.create(
        model="tiny", prompt="a", n=4, max_tokens=40, extra_body=shaped(Pet.model_json_schema())
    ).choices:
        Pet.model_validate_json(choice.text)

    forced = {"tools": [openai.pydantic_function_tool(Pet)], "tool_choice": "required", "parallel_tool_calls": False}
    no_reasoning = {"logit_bias": {"71": -100}}  # the "h" of <think>
    with client.chat.completions.stream(**request, **forced, **no_reasoning) as stream:
        for choice in stream.get_final_completion().choices:
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Pet)


def test_a_tool_that_is_not_strict_is_called_though_its_schema_does_not_compile(client):
    properties = {
        "size": {"enum": [1, 2]},
        "on": {"type": "boolean", "minimum": "x"},
        "no": {"type": "null", "$ref": "b"},
    }
    parameters = {"properties": properties, "required": list(properties), "additionalProperties": False}
    reply = client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        logit_bias={"71": -100},  # the "h" of <think>
        n=8,
        seed=0,
    )
    calls = [json.loads(choice.message.tool_calls[0].function.arguments) for choice in reply.choices]
    assert all(call["size"] in (1, 2) and type(call["on"]) is bool and call["no"] is None for call in calls)
    assert len({tuple(call) for call in calls}) > 1  # the arguments came in several orders


@pytest.mark.parametrize("options", [{"presence_penalty": -2}, {"frequency_penalty": -1.5}, {"min_p": 1}])
def test_penalties_and_min_p_choose_as_defined(client, tokenizer, reference, options):
    def greedy(presence_penalty=0, frequency_penalty=0, **_):
        ids, counts = tokenizer.encode("abc"), np.zeros(reference.config.vocab_size)
        for _ in range(12):
            scores = table(reference, ids)[-1] - presence_penalty * (counts > 0) - frequency_penalty * counts
            ids.append(int(scores.argmax()))
            counts[ids[-1]] += 1
        return chosen(reference, ids)[2:]

    options = options if "min_p" in options else options | {"temperature": 0}
    reply = client.completions.create(
        model="tiny", prompt="abc", max_tokens=12, logprobs=0, extra_body=ENDLESS | options
    )
    assert_same(reply.choices[0].logprobs.token_logprobs, greedy(**options))
    if "min_p" not in options:
        assert_differ(greedy(**options), greedy())


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_client_that_disconnects_frees_its_sequences(keyed_server, stream):
    def usage():
        return keyed_server.status()["usage"] or {"sequences": 0, "sampled_tokens": 0}

    wait_until(lambda: usage()["sequences"] == 0)
    before = usage()["sampled_tokens"]
    body = f'{{"model": "tiny", "prompt": "a", "n": 256, "max_tokens": 1000, "ignore_eos": true, "stream": {stream}}}'
    head = f"POST {OAI}/completions HTTP/1.1\r\nHost: test\r\nX-API-Key: {KEYS['ada']}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", keyed_server.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: usage()["sequences"])
    wait_until(lambda: usage()["sequences"] == 0)
    assert usage()["sampled_tokens"] - before < 256 * 1000


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"model": "gpt-4"}, 404, "'gpt-4' is not served here"),
        ({"model": "tinker://run/sampler_weights/none"}, 404, "no checkpoint"),
        ({"model": "tiny;tinker://run/sampler_weights/none"}, 404, "no checkpoint"),
        ({"tool_choice": "required"}, 400, "not among the tools"),
        ({"tool_choice": "any"}, 400, "tool_choice is 'any'"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format: json_schema goes with"),
        (shaped({"type": "array", "uniqueItems": True}), 400, 'Unimplemented keys: ["uniqueItems"]'),
        (shaped({"const": "a"}) | {"extra_body": ENDLESS}, 400, "response_format is not supported with ignore_eos"),
        ({"logit_bias": {"272": 1}}, 400, "logit_bias[0] is 272"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias.a"),
        ({"extra_body": {"allowed_token_ids": [1, -1]}}, 400, "allowed_token_ids[1] is -1"),
        ({"extra_body": {"allowed_token_ids": []}}, 400, "allowed_token_ids is []"),
        ({"extra_body": {"min_tokens": 3}, "max_tokens": 2}, 400, "min_tokens is 3, but may be at most 2"),
        ({"extra_body": {"min_tokens": 3}, "stop": "a"}, 400, "min_tokens is not supported with stop strings"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, 400, "cannot set 'messages'"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0]: content is missing"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "needs the field image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "content[0].type is 'file'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": ""}}]}]},
            400,
            "only text",
        ),
        ({"max_tokens": 1024, "stream": True}, 400, "max_tokens is 1024"),
        ({"messages": [{"role": "user", "content": "a" * 100_000}]}, 400, "characters, which is too many"),
        ({"n": 257}, 400, "--max-samples-per-request"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "at most 20"),
        ({"presence_penalty": 3}, 400, "presence_penalty is 3"),
    ],
)
def test_what_is_refused_is_named_in_openais_form(client, options, status, cause):
    import openai

    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES} | options)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert cause in caught.value.body["message"]


def test_a_checkpoint_may_follow_its_base_model_as_on_hosted_tinker(client, greeter):
    import openai

    reply = client.chat.completions.create(model=f"tiny;{greeter}", messages=MESSAGES, temperature=0)
    assert reply.choices[0].message.content == "Ahoy é!"
    with pytest.raises(openai.NotFoundError, match="'other' is not served here"):
        client.chat.completions.create(model=f"other;{greeter}", messages=MESSAGES)


@pytest.mark.parametrize(("characters", "max_tokens"), [(2000, None), (100_000, None), (900, 900)])
def test_a_full_context_has_the_words_and_the_code_that_clients_look_for(client, characters, max_tokens):
    import openai

    messages = [{"role": "user", "content": "a" * characters}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024 tokens") as caught:
        client.chat.completions.create(model="tiny", messages=messages, max_tokens=max_tokens)
    assert "this model's maximum context length is" in caught.value.body["message"]
    assert caught.value.code == "context_length_exceeded"
