"""Agents on real clients call a tool and read its result. Under a rollout, the whole episode is one sequence."""

import json

import pytest

from tests.api.anthropic import claude_code
from tests.api.anthropic.claude_code import CACHED, text
from tests.api.rollouts.episodes import Episode
from tests.api.routes import API, KEYS, OAI
from tests.sdk.clients import needs_sdks, run_client

pytestmark = pytest.mark.slow

WRITTEN = '<think>Hm</think>So.<tool_call>{"name":"f","arguments":{"x":1}}</tool_call><|end|>Done é!<|end|>'


@pytest.fixture
def new_rollout(keyed_server, policy):
    opened = []

    def new():
        body = {"model": policy, "sampling_params": {"temperature": 0}}
        opened.append(keyed_server.http.post(f"{API}/rollouts", json=body).raise_for_status().json())
        return opened[-1]

    yield new
    for rollout in opened:
        keyed_server.http.delete(f"{API}/rollouts/{rollout['id']}").raise_for_status()


def sampled_texts(server, rollout):
    """Returns the text of each sequence's sampled tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(server.model)
    sequences = server.http.get(f"{API}/rollouts/{rollout['id']}").raise_for_status().json()["sequences"]
    return [
        tokenizer.decode([token for token, mask in zip(each["tokens"], each["mask"], strict=True) if mask])
        for each in sequences
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_claude_codes_requests_extend_one_sequence(keyed_server, new_rollout, stream, display):
    import anthropic

    rollout = new_rollout()
    client = anthropic.Anthropic(
        base_url=rollout["base_url"], api_key="any", default_headers=claude_code.HEADERS, timeout=60
    )

    def reply(messages):
        request = claude_code.request("claude-opus", messages) | {"thinking": {"type": "adaptive", "display": display}}
        counted = {name: value for name, value in request.items() if name not in ("max_tokens", "metadata")}
        count = client.beta.messages.count_tokens(**counted).input_tokens
        if stream:
            with client.beta.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = client.beta.messages.create(**request)
        assert count == message.usage.input_tokens + message.usage.cache_read_input_tokens
        return message

    with client:
        first = reply([{"role": "user", "content": [text("Hello", **CACHED)]}])
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": [text("42")], **CACHED}
        # The cache's marker moves on, and a text without one becomes a string.
        history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": first.content}]
        second = reply([*history, {"role": "user", "content": [result]}])
    assert (second.content[0].text, second.stop_reason) == ("Done é!", "end_turn")
    assert sampled_texts(keyed_server, rollout) == [WRITTEN]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_for_no_tokens_warms_the_next_prompt_and_is_no_turn(keyed_server, policy, stream):
    import anthropic

    episode = Episode(keyed_server, policy, sampling_params={"temperature": 0, "max_tokens": 200})
    with anthropic.Anthropic(base_url=episode.base_url, api_key="any", timeout=60) as client:

        def reply(messages, max_tokens):
            request = claude_code.request("claude-opus", messages) | {"max_tokens": max_tokens}
            if not stream:
                return client.beta.messages.create(**request)
            with client.beta.messages.stream(**request) as events:
                return events.get_final_message()

        messages = [{"role": "user", "content": "Hello"}]
        first = reply(messages, 1)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "42"}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        warming = reply(messages, 0)
        assert (warming.content, warming.usage.output_tokens, len(episode.read()["calls"])) == ([], 0, 1)
        reply(messages, 1)
    _, second = episode.read()["calls"]
    assert warming.usage.input_tokens + warming.usage.cache_read_input_tokens == second["start"]
    episode.delete()


def test_a_rollout_lists_its_model_and_fails_in_a_form_that_each_client_reads(new_rollout):
    import anthropic
    import openai

    url = new_rollout()["base_url"]
    with (
        anthropic.Anthropic(base_url=url, api_key="any") as ours,
        openai.OpenAI(base_url=f"{url}/v1", api_key="any") as theirs,
    ):
        assert (
            [model.display_name for model in ours.models.list()]
            == [model.id for model in theirs.models.list()]
            == ["tiny"]
        )
        with pytest.raises(anthropic.BadRequestError) as refused:
            ours.messages.create(model="any", messages=[], max_tokens=1)
    assert refused.value.body["type"] == "error"


def test_a_stream_that_fails_ends_in_an_error_event(keyed_server):
    import anthropic

    body = {"model": "tiny", "sampling_params": {"stop": [], "max_tokens": 990, "temperature": 0}}
    rollout = keyed_server.http.post(f"{API}/rollouts", json=body).raise_for_status().json()
    with anthropic.Anthropic(base_url=rollout["base_url"], api_key="any") as client:
        events = client.messages.create(
            model="any", messages=[{"role": "user", "content": "a"}], max_tokens=990, stream=True
        )
        assert next(events).type == "message_start"
        keyed_server.http.delete(f"{API}/rollouts/{rollout['id']}").raise_for_status()
        with pytest.raises(anthropic.APIStatusError) as failed:
            list(events)
    assert (failed.value.status_code, failed.value.body["type"]) == (200, "error")


@needs_sdks
def test_litellm_runs_an_episode_in_every_protocol_plainly_and_under_a_rollout(keyed_server, policy, new_rollout):
    episodes, rollouts = [], []
    for provider in ("openai", "openai/responses", "anthropic"):
        for stream in (False, True):
            rollouts.append(new_rollout())
            plain, suffix = ("/anthropic/api", "") if provider == "anthropic" else (OAI, "/v1")
            episodes += [
                {
                    "model": f"{provider}/{policy}",
                    "api_base": keyed_server.url + plain,
                    "api_key": KEYS["ada"],
                    "stream": stream,
                },
                {
                    "model": f"{provider}/any",
                    "api_base": rollouts[-1]["base_url"] + suffix,
                    "api_key": "any",
                    "stream": stream,
                },
            ]
    printed = run_client(keyed_server, ["litellm"], "litellm_agent.py", json.dumps(episodes))
    replies = json.loads(printed)
    # Over Responses, LiteLLM takes its text only from an item's summary, and this server has the reasoning in content.
    thoughts = [(None, 1) if "/responses/" in each["model"] else ("Hm", 0) for each in episodes]
    assert [tuple(each[3:]) for each in replies] == thoughts
    # A plain route renders the call again, and the policy has not learned to answer after those tokens.
    assert [each[:2] for each in replies[::2]] == [["So.", {"x": 1}]] * len(rollouts)
    assert [each[:3] for each in replies[1::2]] == [["So.", {"x": 1}, "Done é!"]] * len(rollouts)
    assert [sampled_texts(keyed_server, rollout) for rollout in rollouts] == [[WRITTEN]] * len(rollouts)
