"""Images through the real SDK, the OpenAI client and the cookbook, on one server with a tiny Qwen3.5."""

import base64
import json

import numpy as np
import pytest

from engine.store import Store
from tests.photos import Reference, photo, picture, saved
from tests.sdk.clients import needs_sdks, run_client
from tests.sdk.steps import adam
from tests.server import Server, wait_until
from tests.tiny import save_qwen3_5

pytestmark = pytest.mark.slow

CAT, DOG = saved(picture(0, 20, 30), "JPEG"), photo(1, 20, 30)
QWEN_TOKENS = {0: "<|im_start|>", 1: "<|im_end|>", 2: "<think>", 3: "</think>", 11: "<|image_pad|>"}
QWEN_TOKENS |= {13: "<|vision_start|>", 14: "<|vision_end|>"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}assistant: "
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_qwen3_5(tmp_path_factory.mktemp("models") / "qwen")
    for file in model.glob("tokenizer*.json"):
        for spare, token in QWEN_TOKENS.items():
            file.write_bytes(file.read_bytes().replace(f"<|spare{spare}|>".encode(), token.encode()))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    with Server(tmp_path_factory.mktemp("server"), model, "--prewarm-inference") as own:
        yield own


@pytest.fixture(scope="module")
def reference(server):
    return Reference(server.model)


@pytest.fixture(scope="module")
def base(server):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(server.model).requires_grad_(False)


def model_input(reference, parts):
    from tinker import types

    def chunk(part):
        if isinstance(part, bytes):
            return types.ImageChunk(data=part, format="png", expected_tokens=len(reference.tokens([part])))
        return types.EncodedTextChunk(tokens=part)

    return types.ModelInput(chunks=list(map(chunk, parts)))


def datum(given):
    import tinker

    return tinker.Datum(given, {"target_tokens": [5] * given.length, "weights": [1.0] * given.length})


def scores(future):
    return [output["logprobs"].to_numpy() for output in future.result().loss_fn_outputs]


def stored_images(server):
    with Store.open(server.data_dir, server=False) as store:
        return sorted(store.database.column("SELECT content FROM images"))


def test_the_sdk_trains_and_samples_on_images_and_a_wrong_one_harms_nothing(server, service, reference, base):
    import tinker

    sequences = [[[1, 2], CAT, [3, 4]], [[9, 8, 7]], [[1], DOG, [2], CAT, [3]]]
    run = service.create_lora_training_client(server.model, rank=4).result()
    sampler = service.create_sampling_client(base_model=server.model).result()
    # Without a seed, the random model now and then draws the image token, which transformers cannot score as text.
    params = tinker.SamplingParams(max_tokens=5, stop=[], seed=0)
    wrong = {"is a damaged image": (CAT[:-40], 40), "expected_tokens is 39, but this image has 40": (CAT, 39)}
    for cause, (content, count) in wrong.items():
        given = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=content, format="jpeg", expected_tokens=count)])
        for future in (run.forward_backward([datum(given)], "cross_entropy"), sampler.sample(given, 1, params)):
            with pytest.raises(Exception, match=cause):
                future.result()

    scored = scores(run.forward_backward([datum(model_input(reference, each)) for each in sequences], "cross_entropy"))
    [sampled] = sampler.sample(model_input(reference, sequences[2]), 1, params).result().sequences

    for found, parts in zip(scored, sequences, strict=True):
        np.testing.assert_allclose(found, reference.logprobs(base, parts)[:, 5], atol=1e-4)
    np.testing.assert_allclose(sampled.logprobs, reference.continuation(base, sequences[2], sampled.tokens), atol=1e-4)


def test_messages_takes_the_images_that_chat_takes(server):
    import anthropic

    data = base64.b64encode(CAT).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
    same = {"type": "image_url", "image_url": f"data:image/jpeg;base64,{data}"}
    linked = {"type": "image", "source": {"type": "url", "url": f"{server.url}/cat.png"}}

    def request(part):
        return {"model": str(server.model), "messages": [{"role": "user", "content": [part]}]}

    chat = server.http.post("/oai/api/v1/chat/completions", json=request(same) | {"max_tokens": 8, "temperature": 0})
    with anthropic.Anthropic(base_url=f"{server.url}/anthropic/api", api_key=server.key) as client:
        reply = client.messages.create(**request(image), max_tokens=8, extra_body={"temperature": 0})
        assert reply.content[0].text == chat.json()["choices"][0]["message"]["content"]
        assert client.messages.count_tokens(**request(image)).input_tokens == chat.json()["usage"]["prompt_tokens"]
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\] .* fetches no URL"):
            client.messages.create(**request(linked), max_tokens=1)


def test_responses_takes_the_images_that_chat_takes_and_stores_them(server):
    def reply(route, **fields):
        body = {"model": str(server.model), "temperature": 0} | fields
        return server.http.post(f"/oai/api/v1/{route}", json=body).raise_for_status().json()

    def asking(kind):
        url = f"data:image/jpeg;base64,{base64.b64encode(CAT).decode()}"
        return [{"role": "user", "content": [{"type": kind, "image_url": url}]}]

    chat = reply("chat/completions", messages=asking("image_url"), max_tokens=8)
    first = reply("responses", input=asking("input_image"), max_output_tokens=8)
    assert first["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert first["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    whole = reply("responses/input_tokens", input=asking("input_image") + first["output"])
    assert reply("responses/input_tokens", previous_response_id=first["id"]) == whole


def test_chat_takes_images_as_data_urls_and_fetches_no_other(server, reference, base):
    import openai
    from transformers import AutoTokenizer

    client = openai.OpenAI(base_url=f"{server.url}/oai/api/v1", api_key=server.key)

    def chat(*urls, text="Which?", **extra):
        content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
        options = {"max_tokens": 4, "logprobs": True, "extra_body": {"return_token_ids": True, **extra}}
        return client.chat.completions.create(
            model=server.model, messages=[{"role": "user", "content": content}], **options
        )

    cat, dog = (f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in (CAT, DOG))
    reply, ids = chat(cat, dog), AutoTokenizer.from_pretrained(server.model).encode

    parts = [ids("user: <|vision_start|>"), CAT, ids("<|vision_end|><|vision_start|>"), DOG]
    parts.append(ids("<|vision_end|>Which?<|im_end|>assistant: "))
    assert reply.usage.prompt_tokens == len(reference.tokens(parts))
    expected = reference.continuation(base, parts, reply.choices[0].token_ids)
    np.testing.assert_allclose([each.logprob for each in reply.choices[0].logprobs.content], expected, atol=1e-4)
    spelled = chat(cat, text="<|image_pad|>").usage.prompt_tokens
    assert spelled == chat(cat, text="<|image_abc|>").usage.prompt_tokens
    refused = {
        r"messages\[0\].content\[1\] .* fetches no URL": lambda: chat(cat, f"{server.url}/cat.png"),
        "is a damaged image": lambda: chat(cat[:-60]),
        "cannot cut a prompt with images": lambda: chat(cat, truncate_prompt_tokens=9),
        "mm_processor_kwargs is not supported": lambda: chat(cat, mm_processor_kwargs={"max_pixels": 64}),
        "media_io_kwargs is not supported": lambda: chat(cat, media_io_kwargs={"image": {"image_mode": "L"}}),
    }
    for cause, request in refused.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            request()


@needs_sdks
def test_the_cookbooks_image_classifier_trains_and_evaluates(server, tmp_path):
    packages = ["cookbook", "cookbook-dependencies/site-packages"]
    run_client(server, packages, "cookbook_images.py", server.model, tmp_path)

    [metrics] = tmp_path.glob("logs/*/metrics.jsonl")
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert len(rows) == 4
    assert rows[-1]["train_mean_nll"] < rows[0]["train_mean_nll"] * 0.8
    assert any(name.endswith("accuracy") for name in rows[-1])


def test_a_run_with_images_survives_a_killed_server_and_its_images_go_with_it(server, reference):
    with server.client() as service:
        run = service.create_lora_training_client(server.model, rank=4).result()
        data = [datum(model_input(reference, [[1], image, [token]])) for image in (CAT, DOG) for token in (2, 3)]
        untrained = scores(run.forward_backward(data, "cross_entropy"))
        run.forward_backward(data, "cross_entropy")
        run.optim_step(adam())
        before = scores(run.forward(data, "cross_entropy"))
        assert stored_images(server) == sorted([CAT, DOG])  # each once

        server.restart()

        np.testing.assert_allclose(scores(run.forward(data, "cross_entropy")), before, atol=1e-5)
        assert np.mean(before) > np.mean(untrained) + 0.5
    wait_until(lambda: not stored_images(server))
