"""Agents that speak Responses, under a rollout. A reply that they send back extends the rollout's one sequence."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.openai.responses import codex
from tests.api.openai.responses.conftest import ANSWER, ASKED, CALL
from tests.api.routes import API

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[4] / "examples" / "train_agent.py"
F = {"type": "function", "name": "f", "parameters": {"type": "object"}}


@pytest.fixture
def open_rollout(keyed_server, agent_model):
    opened = []

    def open_one():
        body = {"model": agent_model, "sampling_params": {"temperature": 0, "max_tokens": 100}}
        opened.append(keyed_server.http.post(f"{API}/rollouts", json=body).raise_for_status().json())
        return opened[-1]

    yield open_one
    for rollout in opened:
        keyed_server.http.delete(f"{API}/rollouts/{rollout['id']}")


@pytest.fixture
def check_one_sequence(keyed_server, tiny_model):
    """The model samples line breaks in its call that the template lacks, so a prompt rendered again would differ."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def check(rollout):
        [sequence] = keyed_server.http.get(f"{API}/rollouts/{rollout['id']}").json()["sequences"]
        assert tokenizer.decode(sequence["tokens"]) == f"f;{ASKED}{CALL}{ANSWER}"
        chosen = [token for token, is_chosen in zip(sequence["tokens"], sequence["mask"], strict=True) if is_chosen]
        assert tokenizer.decode(chosen) == f"{CALL}Done é<|end|>"

    return check


@pytest.mark.anyio
@pytest.mark.parametrize("chains", [False, True], ids=["whole history", "previous response"])
@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
async def test_the_agents_sdk_runs_on_its_default_model(open_rollout, check_one_sequence, streams, chains):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
    from openai import AsyncOpenAI

    @function_tool
    def f(x: int) -> int:
        return x + 41

    rollout = open_rollout()
    # The SDK's shared HTTP client would outlive this test's event loop.
    client = AsyncOpenAI(base_url=f"{rollout['base_url']}/v1", api_key="any")
    provider = OpenAIProvider(openai_client=client)
    agent = Agent(name="Test", tools=[f])
    options = {
        "run_config": RunConfig(model_provider=provider, tracing_disabled=True),
        "auto_previous_response_id": chains,
    }
    if streams:
        result = Runner.run_streamed(agent, "Hello", **options)
        assert "run_item_stream_event" in {event.type async for event in result.stream_events()}
    else:
        result = await Runner.run(agent, "Hello", **options)
    await client.close()
    assert result.final_output == "Done é"
    check_one_sequence(rollout)


def test_a_reply_that_codex_sends_back_extends_the_sequence(keyed_server, open_rollout, check_one_sequence):
    from tests.api.openai.responses.events import checked_response

    rollout = open_rollout()
    items = [codex.said("user", "Hello")]

    def turn():
        body = codex.request(items, model="gpt-5-codex", instructions="", tools=[F], reasoning={"effort": "medium"})
        reply = keyed_server.http.post(f"{rollout['base_url']}/v1/responses", json=body).raise_for_status()
        return checked_response(reply.content)

    items += [codex.kept(item.to_dict()) for item in turn().output]
    items.append({"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "42"})
    assert turn().output_text == "Done é"
    check_one_sequence(rollout)


def test_a_rollout_reaches_only_its_own_stored_responses(keyed_server, open_rollout):
    http = keyed_server.http
    urls = [f"{root}/v1/responses" for root in (open_rollout()["base_url"], open_rollout()["base_url"], "/oai/api")]
    ids = [http.post(url, json={"model": "tiny", "input": "a", "max_output_tokens": 1}).json()["id"] for url in urls]
    found = [[http.get(f"{url}/{each}").is_success for each in ids] for url in urls]
    assert found == [[True, False, False], [False, True, False], [False, False, True]]


def test_the_example_trains_its_agent(server, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    monkeypatch.setenv("TINKER_API_KEY", server.key)
    command = [sys.executable, EXAMPLE, "--model", server.model, "--steps", "2", "--group-size", "2"]
    open_before = server.http.get(f"{API}/rollouts").json()
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert printed.returncode == 0, printed.stderr
    assert re.fullmatch(r"(step \d: reward \S+, 8 sequences\n){2}saved tinker://\S+\n", printed.stdout)
    assert server.http.get(f"{API}/rollouts").json() == open_before
