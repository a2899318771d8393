"""Each stated limit, on each route that it bounds: a request exactly at it succeeds, and one past it is refused."""

import json
from functools import partial

import numpy as np
import pytest

from engine.api.chat import sampling as chat_sampling
from engine.api.chat.tokenizer import Prompt
from engine.api.common import checks
from engine.api.common.bodies import parse_json
from engine.api.openai.requests import CompletionRequest
from engine.api.tinker.batches import MAX_DATUMS, forward_backward
from engine.api.tinker.fields import MAX_METADATA_BYTES, MAX_TTL_S
from engine.api.tinker.samples import SampleRequest
from engine.api.tinker.steps import SaveState
from engine.records.errors import UserError
from tests.api.routes import API, CHECKPOINT, OAI, Call
from tests.api.wire import MODEL, batch_request, datum, sample_request, sparse
from tests.tiny import CONTEXT_LENGTH, VOCAB_SIZE

pytestmark = pytest.mark.slow

MAX_SAMPLES = 256  # the keyed server's
CHAT_OVERHEAD = len("user: .assistant: ")  # tokens; the dot is the end of the turn


def post(path, body):
    return Call("POST", API + path, body)


def asample(things, prompt=(1,), params=None, **fields):
    return post("/asample", things.sample(prompt=prompt, params={"max_tokens": 1} | (params or {}), **fields))


def completion(_things, **fields):
    return Call("POST", f"{OAI}/completions", {"model": "tiny", "prompt": "a", "max_tokens": 1} | fields)


def chat(_things, content="a", **fields):
    body = {"model": "tiny", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return Call("POST", f"{OAI}/chat/completions", body | fields)


def batch(things, *data):
    return post("/forward_backward", batch_request(*data, **things.numbered()).SerializeToString())


def session(**fields):
    return post("/create_session", {"sdk_version": "test"} | fields)


def stops(count):
    return [f"stop {n}" for n in range(count)]


def long_prompt(room):
    return CONTEXT_LENGTH - room


# A name, the limit, a word of the refusal, and the request for a value.
BOUNDS = [
    ("tokens of a datum", CONTEXT_LENGTH, "1 to 1024", lambda t, n: batch(t, datum([1] * n))),
    ("input token", VOCAB_SIZE - 1, "token ids", lambda t, n: batch(t, datum([n]))),
    ("target token", VOCAB_SIZE - 1, "token ids", lambda t, n: batch(t, datum([1], target_tokens=[n]))),
    ("prompt", CONTEXT_LENGTH - 1, "no room", lambda t, n: asample(t, [1] * n)),
    ("prompt", CONTEXT_LENGTH - 1, "no room", lambda t, n: completion(t, prompt="a" * n)),
    (
        "prompt",
        CONTEXT_LENGTH,
        "no room",
        lambda t, n: completion(t, prompt="a" * n, max_tokens=0, echo=True, logprobs=1),
    ),
    ("prompt", CONTEXT_LENGTH - 1, "no room", lambda t, n: chat(t, "a" * (n - CHAT_OVERHEAD))),
    ("max_tokens", 3, "max_tokens", lambda t, n: asample(t, [1] * long_prompt(3), {"max_tokens": n})),
    ("max_tokens", 3, "max_tokens", lambda t, n: completion(t, prompt=[1] * long_prompt(3), max_tokens=n)),
    ("max_tokens", 3, "max_tokens", lambda t, n: chat(t, "a" * (long_prompt(3) - CHAT_OVERHEAD), max_tokens=n)),
    ("prompt token", VOCAB_SIZE - 1, "token ids", lambda t, n: asample(t, [n])),
    ("prompt token", VOCAB_SIZE - 1, "token ids", lambda t, n: completion(t, prompt=[n])),
    ("stop token", VOCAB_SIZE - 1, "token ids", lambda t, n: asample(t, params={"stop": [n]})),
    ("samples", MAX_SAMPLES, "--max-samples", lambda t, n: asample(t, num_samples=n)),
    ("best_of", MAX_SAMPLES, "--max-samples", lambda t, n: completion(t, best_of=n)),
    ("samples of two prompts", MAX_SAMPLES // 2, "--max-samples", lambda t, n: completion(t, prompt=["a", "b"], n=n)),
    ("stop strings", checks.MAX_STOPS, "256", lambda t, n: asample(t, params={"stop": stops(n)})),
    ("stop length", checks.MAX_STOP_LENGTH, "1 to 1024", lambda t, n: asample(t, params={"stop": "a" * n})),
    ("top", VOCAB_SIZE, "vocabulary", lambda t, n: asample(t, topk_sample_logprobs=n)),
    ("prompt's top", VOCAB_SIZE, "vocabulary", lambda t, n: asample(t, [1, 2], topk_prompt_logprobs=n)),
    ("draws", VOCAB_SIZE, "vocabulary", lambda t, n: asample(t, [1, 2], prompt_alt_tokens_k=n)),
    ("last_n", 2, "last_n", lambda t, n: asample(t, [1, 2, 3], prompt_logprobs=True, prompt_logprobs_last_n=n)),
    ("top", chat_sampling.MAX_TOP_LOGPROBS, "at most 20", lambda t, n: completion(t, logprobs=n)),
    ("top", chat_sampling.MAX_TOP_LOGPROBS, "at most 20", lambda t, n: chat(t, logprobs=True, top_logprobs=n)),
    *(
        bound
        for route in (completion, chat)
        for bound in (
            ("samples", MAX_SAMPLES, "--max-samples", lambda t, n, route=route: route(t, n=n)),
            ("stop strings", checks.MAX_STOPS, "256", lambda t, n, route=route: route(t, stop=stops(n))),
            ("stop length", checks.MAX_STOP_LENGTH, "1 to 1024", lambda t, n, route=route: route(t, stop="a" * n)),
            ("stop token", VOCAB_SIZE - 1, "token ids", lambda t, n, route=route: route(t, stop_token_ids=[n])),
            ("prompt's top", 20, "at most 20", lambda t, n, route=route: route(t, prompt_logprobs=n)),
        )
    ),
    ("rank", 128, "--max-lora-rank", lambda t, n: post("/create_model", t.new_run(lora_config={"rank": n}))),
    *(
        bound
        for path in ("/save_weights", "/save_weights_for_sampler", "/save_weights_external")
        for bound in (
            ("name", 200, "1 to 200", lambda t, n, path=path: post(path, t.numbered(path="a" * n))),
            ("ttl", MAX_TTL_S, "ttl", lambda t, n, path=path: post(path, t.numbered(path="ttl", ttl_seconds=n))),
        )
    ),
    ("ttl", MAX_TTL_S, "ttl", lambda t, n: Call("PUT", f"{CHECKPOINT}/ttl", {"ttl_seconds": n})),
    ("ttl", MAX_TTL_S, "ttl", lambda t, n: post("/copy_weights", {"source_path": t.path, "ttl_seconds": n})),
    ("tags", 1000, "tags", lambda t, n: session(tags=["a"] * n)),
    ("label", 1024, "display_name", lambda t, n: session(display_name="a" * n)),
    ("page", 200, "limit", lambda t, n: post("/sessions/search", {"limit": n})),
    ("page", 200, "limit", lambda t, n: post("/checkpoints/search", {"limit": n})),
]


def refusal(things, call):
    """None if the request succeeds."""
    reply = things.send(call)
    if reply.is_success and '"request_id"' in reply.text:
        poll = post("/retrieve_future", {"request_id": reply.json()["request_id"]})
        while (reply := things.send(poll)).status_code == 408:
            pass
    return reply.text if reply.is_error or reply.content.startswith(b'{"error"') else None


def test_limits_of_the_routes(things):
    for name, limit, cause, request in BOUNDS:
        past = request(things, limit + 1)
        assert cause in (refusal(things, past) or ""), (name, past.path)
        assert refusal(things, request(things, limit)) is None, (name, past.path)


def test_the_size_of_a_body_is_limited_on_every_route_that_reads_one(things):
    calls = [call for call in things.calls_on_things() + things.calls_of_anyone() if call.body is not None]
    for call in calls:
        sizes = [things.send(call._replace(body=b" " * size)).status_code for size in (1 << 20, (1 << 20) + 1)]
        assert sizes in ([400, 413], [404, 413]), call.path


def parsed(kind, **body):
    return parse_json(json.dumps(body).encode(), kind)


def elements_of_a_batch(count):
    table = partial(sparse, row_starts=[0, 1], columns=[0], shape=[1, count])
    return forward_backward(batch_request(datum([1], target_tokens=table([1]), weights=table([1.0]))), MODEL)


def elements_of_a_sample(count):
    request = sample_request(params={"max_tokens": 1}, num_samples=count, topk_sample_logprobs=1)
    return parsed(SampleRequest, **request).checked(MODEL, np.inf)


def logprobs_of_a_reply(count):
    request = parsed(CompletionRequest, model="tiny", prompt="a", max_tokens=1, logprobs=0, n=count)
    return request.sampling("logprobs").samples([Prompt([1])], MODEL)


@pytest.mark.parametrize(
    ("limit", "check"),
    [
        (MAX_DATUMS, lambda n: forward_backward(batch_request(*[datum([1])] * n), MODEL)),
        (checks.MAX_ELEMENTS, elements_of_a_batch),
        (checks.MAX_ELEMENTS, elements_of_a_sample),
        (chat_sampling.MAX_LOGPROBS, logprobs_of_a_reply),
        (MAX_METADATA_BYTES, lambda n: parsed(SaveState, model_id="", seq_id=1, path="a", user_metadata={"": "a" * n})),
    ],
)
def test_limits_that_are_too_large_to_run(limit, check):
    assert check(limit)
    with pytest.raises(UserError, match=r"at most|may hold|larger than"):
        check(limit + 1)
