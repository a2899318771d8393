"""What vLLM is asked and how its replies are read, without vLLM. `test_samplers.py` runs it where it is installed."""

import msgspec
import pytest

from engine.records.errors import ServerError
from engine.runtime.vllm.completions import Response, Transcript, request_body
from tests.worker.harness import sample, tokens_of


def reply(top):
    logprobs = {"token_logprobs": [-1.0], "top_logprobs": [top]}
    choice = {"index": 0, "token_ids": [7], "logprobs": logprobs, "finish_reason": "length"}
    return msgspec.convert({"choices": [choice]}, Response)


def test_the_seed_depends_on_the_prompt_and_the_cache_salt_on_the_user():
    asked = [([1, 2], "ada"), ([1, 3], "ada"), ([1, 2], "")]
    first, other_prompt, other_user = (request_body(sample(None, prompt), "base", user) for prompt, user in asked)
    assert first["seed"] == other_user["seed"] != other_prompt["seed"]
    assert first["cache_salt"] == other_prompt["cache_salt"] != other_user["cache_salt"] != ""


def test_a_top_k_of_one_is_asked_for_as_greedy():
    command = sample(None, 3, num_samples=2, params={"top_k": 1})
    body, transcript = request_body(command, "base", "ada"), Transcript(command)
    transcript.add(reply({}))
    assert (body["temperature"], body["n"], tokens_of(transcript.samples())) == (0, 1, [[7], [7]])


def test_a_top_logprob_that_is_not_finite_fails_the_sample():
    with pytest.raises(ServerError, match="not finite"):
        Transcript(sample(None, 3, top_logprobs=1)).add(reply({"token_id:7": -1.0, "token_id:8": None}))
