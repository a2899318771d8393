"""Rollouts through a real server, from the agent's calls to the trainer's step."""

import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.api.rollouts.episodes import TOOLS, Episode, save_harmony, save_qwen, token_id, user
from tests.api.routes import KEYS, OAI
from tests.photos import photo
from tests.sdk.steps import adam, assert_differ, assert_same, datum, train
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

ADMIN = {"X-API-Key": KEYS["root"]}
EPISODES = 6
HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with a tiny Qwen3.5 and its published template. It keeps as few unnamed versions as it can."""
    folder = tmp_path_factory.mktemp("rollouts")
    (folder / "keys.toml").write_text(
        "".join(f'[users.{name}]\nkey = "{key}"\n' for name, key in KEYS.items()) + "admin = true"
    )
    flags = ["--api-keys-file", folder / "keys.toml", "--served-model-name", "tiny", "--version-disk-gb", 0]
    with Server(folder, save_qwen(folder / "model"), *flags, key=KEYS["ada"]) as own:
        yield own


@pytest.fixture
def run(server):
    with server.client() as service:
        yield service.create_lora_training_client("tiny", rank=2, seed=0).result()


def handle_of(run):
    return run.save_weights_and_get_sampling_client().result().get_sampler_handle()


def calling(server, end_of_reasoning="</think>"):
    """The fields with which a random model soon ends its reasoning, and then calls the tool."""
    bias = {token_id(server, end_of_reasoning): 5}
    return {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "logit_bias": bias}


def play(episode, turns, **fields):
    """Plays an agent that sends replies back without their reasoning, with other ids and re-encoded arguments."""
    messages, exchanges = [{"role": "system", "content": "Look words up."}, *HELLO], []
    for turn in range(turns):
        reply, prompt, sampled = episode.chat(messages, max_tokens=300, **fields)
        [call] = reply["tool_calls"]
        arguments = json.dumps(json.loads(call["function"]["arguments"]), indent=1)
        call = {"id": f"c{turn}", "type": "function", "function": call["function"] | {"arguments": arguments}}
        messages.append({"role": "assistant", "content": reply["content"], "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{turn}", "content": f"Result {turn}"})
        exchanges.append((prompt, sampled))
    return exchanges


def assert_episodes_are_whole(server, fields):
    def check(seed):
        episode = Episode(server, sampling_params={"temperature": 1, "seed": seed})
        exchanges = play(episode, 6, **fields)
        read = episode.read()
        [sequence] = read["sequences"]
        for (prompt, sampled), call in zip(exchanges, read["calls"], strict=True):
            assert (call["start"], sequence["tokens"][: call["end"]]) == (len(prompt), prompt + sampled)
        assert [len(call["messages"]) for call in read["calls"]] == [2, 4, 6, 8, 10, 12]
        return tuple(sequence["tokens"])

    with ThreadPoolExecutor(EPISODES) as pool:
        assert len(set(pool.map(check, range(EPISODES)))) == EPISODES


def test_episodes_with_tools_are_one_sequence_each_on_qwens_template(server):
    assert_episodes_are_whole(server, calling(server))


def test_episodes_on_harmony_are_whole_too_and_rollouts_are_limited_until_they_expire(tmp_path):
    model, flags = save_harmony(tmp_path / "model"), ["--served-model-name", "tiny", "--max-open-rollouts", EPISODES]
    with Server(tmp_path, model, *flags) as server:
        assert_episodes_are_whole(server, calling(server, "<|end|>"))
        assert "--max-open-rollouts" in server.http.post("/api/v1/rollouts", json={"model": "tiny"}).text
        assert server.http.get("/api/v1/usage").json()["stored"][0]["disk_bytes"] > 4 * 1000 * EPISODES
    with Server(tmp_path, model, *flags, "--rollout-lifetime", 0.1) as server:
        wait_until(lambda: not server.http.get("/api/v1/rollouts").json()["rollouts"])
        assert server.http.get("/api/v1/usage").json()["stored"] == []


def test_a_new_user_turn_starts_a_sequence_only_if_the_template_would_drop_reasoning(server):
    thinking = {"logit_bias": {token_id(server, "</think>"): -100}, "allowed_token_ids": list(range(60, 80))}
    plain = {"chat_template_kwargs": {"enable_thinking": False}, "allowed_token_ids": list(range(60, 80))}
    for fields, options, sequences in ((thinking, {}, 2), (thinking, {"keep_reasoning": True}, 1), (plain, {}, 1)):
        episode = Episode(server, **options)
        reply, *_ = episode.chat(HELLO, **fields)
        _, prompt, _ = episode.chat([*HELLO, reply, user("More")], **fields)
        assert len(episode.read()["sequences"]) == sequences
        if sequences == 2:
            body = {"model": "tiny", "messages": [*HELLO, reply, user("More")], "return_token_ids": True}
            rendered = server.http.post(f"{OAI}/chat/completions", json=body | {"max_tokens": 1}).json()
            assert prompt == rendered["prompt_token_ids"]


def test_a_retry_branches_with_its_own_noise_and_a_shared_reply_is_trained_on_once(server):
    def branched():
        episode = Episode(server, sampling_params={"seed": 3, "temperature": 1}, keep_reasoning=True, metadata={"a": 1})
        reply, _, first = episode.chat(HELLO, temperature=0)
        tries = [episode.chat([*HELLO, reply, user("More")], temperature=0, seed=1)[2] for _ in range(2)]
        return episode, first, tries

    episode, first, tries = branched()
    assert tries[0] != tries[1] and branched()[1:] == (first, tries)
    read = episode.read(messages="new")
    trained = [np.compress(each["mask"], each["tokens"]).tolist() for each in read["sequences"]]
    assert trained == [tries[0], first + tries[1]]
    assert [sum(each is not None for each in one["logprobs"]) for one in read["sequences"]] == [
        len(first + each) for each in tries
    ]
    assert [(call["sequence"], call["follows"], len(call["messages"])) for call in read["calls"]] == [
        (1, None, 1),
        (0, 0, 1),
        (1, 0, 1),
    ]
    assert read["metadata"] == {"a": 1}


def test_equal_calls_that_overlap_are_not_taken_for_retries(server):
    episode = Episode(server, sampling_params={"seed": 3, "temperature": 1})
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: episode.chat(HELLO, max_tokens=4 + n % 3), range(48)))
    recorded = sorted(sequence["tokens"] for sequence in episode.read()["sequences"])
    assert recorded == sorted(prompt + sampled for _, prompt, sampled in replies)
    assert len({tuple(sampled[:4]) for *_, sampled in replies}) == 48


def stable_reinforce(run, sequence):
    """Returns the result of a backward pass on the sequence, whose logprobs must be the trainer's."""
    from tinker import PromptProvenanceSpan, SampledProvenanceSpan

    def spans(described):
        kinds = {"prompt": PromptProvenanceSpan, "sampled": SampledProvenanceSpan}
        return [kinds[span.pop("type")](**span) for span in described]

    mask, logprobs = np.array(sequence["mask"][1:], float), [each or 0.0 for each in sequence["logprobs"][1:]]
    data = datum(sequence["tokens"], logprobs=logprobs, advantages=mask.tolist()).with_provenance(
        spans(sequence["model_input_spans"]), spans(sequence["loss_fn_input_spans"])
    )
    result = run.forward_backward([data], "stable_reinforce").result()
    assert_same(result.loss_fn_outputs[0]["logprobs"].to_numpy()[mask == 1], np.array(logprobs)[mask == 1])
    return result


def test_a_sequence_trains_with_stable_reinforce_after_its_rollout_is_deleted(server, run):
    train(run)
    episode = Episode(server, handle_of(run), record_stability_info=True)
    play(episode, 2, **calling(server))
    [sequence] = episode.read()["sequences"]
    episode.delete()
    # A random model would hardly ever write a call by itself, so the grammar overrode most of one.
    sampled = sum(each is not None for each in sequence["logprobs"])
    assert 0 < sum(sequence["mask"]) < sampled - 80
    stable_reinforce(run, sequence)
    assert run.optim_step(adam()).result().metrics["grad_norm:mean"] > 0


def test_a_drafted_reply_is_recorded_as_one_that_was_sampled_token_by_token(server, run):
    def accepted():
        return sum(server.status()["usage"]["accepted_tokens"].values())

    def recorded(**fields):
        # A tiny model's greedy reply soon repeats itself, and is then drafted.
        episode, before = Episode(server, handle, record_stability_info=True), accepted()
        episode.chat(HELLO, temperature=0, max_tokens=120, ignore_eos=True, **fields)
        [sequence] = episode.read()["sequences"]
        return sequence, stable_reinforce(run, sequence).metrics["loss:sum"], accepted() - before

    handle = handle_of(run)
    # These are too long to occur, and a reply with such costly stop strings is never drafted.
    plain, plain_loss, plain_accepted = recorded(stop=[letter * 1000 for letter in "abcdefgh"])
    drafted, drafted_loss, drafted_accepted = recorded()
    assert plain_accepted == 0 < drafted_accepted
    assert (drafted["tokens"], drafted["mask"]) == (plain["tokens"], plain["mask"]) and sum(drafted["mask"]) == 120
    assert drafted_loss == pytest.approx(plain_loss, rel=1e-4)


def test_an_image_stays_in_its_sequence(server, run):
    import tinker

    def shown(seed):
        url = f"data:image/png;base64,{base64.b64encode(photo(seed, 20, 30)).decode()}"
        return user([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}])

    episode = Episode(server, keep_reasoning=True)
    text_only = {"allowed_token_ids": list(range(60, 80))}
    reply, *_ = episode.chat([shown(0)], **text_only)
    episode.chat([shown(0), reply, shown(1)], **text_only)
    [sequence] = episode.read()["sequences"]
    tokens, chunks, at = sequence["tokens"], [], 0
    for seed, image in enumerate(sequence["images"]):
        assert base64.b64decode(image["data"]) == photo(seed, 20, 30)
        chunks.append(tinker.types.EncodedTextChunk(tokens=tokens[at : image["start"]]))
        size = image["end"] - image["start"]
        chunks.append(tinker.types.ImageChunk(data=photo(seed, 20, 30), format="png", expected_tokens=size))
        at = image["end"]
    chunks.append(tinker.types.EncodedTextChunk(tokens=tokens[at:]))
    sampler = run.save_weights_and_get_sampling_client().result()
    scored = sampler.compute_logprobs(tinker.ModelInput(chunks=chunks)).result()
    pairs = [(ours, theirs) for ours, theirs in zip(sequence["logprobs"], scored, strict=True) if ours is not None]
    assert len(sequence["images"]) == 2 and len(pairs) == 12
    assert_same(*np.array(pairs).T)


def test_all_three_protocols_extend_one_sequence_and_count_as_usage(server):
    import anthropic
    import openai

    def sampled_tokens():
        days = server.http.get("/api/v1/usage").json()["days"]
        return sum(model["sampled_tokens"] for day in days for model in day["models"])

    before = sampled_tokens()
    episode = Episode(server, keep_reasoning=True, sampling_params={"max_tokens": 5, "seed": 1})
    options = {"api_key": "any", "max_retries": 0}
    with anthropic.Anthropic(base_url=episode.base_url, **options) as client:
        with client.messages.stream(
            model="claude", max_tokens=64000, messages=HELLO, thinking={"type": "disabled"}
        ) as stream:
            first = stream.get_final_message()
        assert [model.id for model in client.models.list()] == ["tiny"]
    text = "".join(block.text for block in first.content if block.type == "text")
    with openai.OpenAI(base_url=f"{episode.base_url}/v1", **options) as client:
        chat = [*HELLO, {"role": "assistant", "content": text}, user("More")]
        second = client.responses.create(model="gpt-5", input=chat, reasoning={"effort": "none"})
        chat += [{"role": "assistant", "content": second.output_text}, user("Again")]
        list(client.chat.completions.create(model="gpt-5", messages=chat, reasoning_effort="none", stream=True))
    [sequence] = episode.read()["sequences"]
    assert sequence["calls"] == [0, 1, 2]
    assert sampled_tokens() - before == sum(sequence["mask"])


def test_a_dropped_stream_leaves_nothing_and_deleting_ends_a_running_call(server):
    episode = Episode(server)
    url = f"{episode.base_url}/v1/chat/completions"
    endless = {"model": "any", "messages": HELLO, "stream": True, "ignore_eos": True}
    with server.http.stream("POST", url, json=endless) as stream:
        next(stream.iter_lines())
    _, prompt, sampled = episode.chat(HELLO)
    assert [each["tokens"] for each in episode.read()["sequences"]] == [prompt + sampled]
    with server.http.stream("POST", url, json=endless) as stream:
        lines = stream.iter_lines()
        next(lines)
        episode.delete()
        assert "no such rollout" in "".join(lines)
    assert episode.post("/chat/completions", {"messages": HELLO}).status_code == 404


def test_a_call_outlives_a_killed_worker(server):
    episode = Episode(server, sampling_params={"seed": None})
    episode.chat(HELLO)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(episode.chat, [user("Long")], max_tokens=200, ignore_eos=True)
        os.kill(server.http.get("/api/v1/runtime", headers=ADMIN).json()["worker_pids"][0], signal.SIGKILL)
        _, prompt, sampled = running.result()
    assert [each["tokens"] for each in episode.read()["sequences"]][1:] == [prompt + sampled]


def test_the_secret_opens_its_rollout_and_nothing_else(server, run):
    episode, other = Episode(server), Episode(server)
    secret = episode.base_url.rpartition("/")[2]
    signature = secret.partition("-")[2]
    for wrong in (episode.id, f"{other.id}-{signature}", f"{secret}é"):
        assert server.http.get(f"/rollouts/{wrong}/v1/models").status_code == 404
    assert server.http.get(f"/api/v1/rollouts/{episode.id}", headers={"X-API-Key": secret}).status_code == 401
    assert episode.post("/completions", {"prompt": "a"}).status_code == 404
    bob = {"X-API-Key": KEYS["bob"]}
    for method in ("GET", "DELETE"):
        assert server.http.request(method, f"/api/v1/rollouts/{episode.id}", headers=bob).status_code == 404
    assert server.http.get("/api/v1/rollouts", headers=bob).json() == {"rollouts": []}
    assert server.http.post("/api/v1/rollouts", json={"model": handle_of(run)}, headers=bob).status_code == 404
    assert episode.post("/chat/completions", {"messages": []}).status_code == 400
    errors = [episode.post(path, {"messages": 1}).text for path in ("/messages", "/responses", "/models", "/none")]
    pages = [server.http.get(path, headers=ADMIN).text for path in ("/metrics", "/api/v1/runtime", "/api/v1/rollouts")]
    assert episode.read()["sequences"] == [] and signature not in "".join([server.log.read_text(), *errors, *pages])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"sampling_params": {"temperature": -1}}, "sampling_params.temperature"),
        ({"sampling_params": {"stop": [10**6]}}, "token ids run from"),
        ({"sampling_params": {"tempo": 1}}, "'tempo' is not supported"),
        ({"metadata": {"a": "x" * 70_000}}, "larger than 65,536 bytes"),
    ],
)
def test_bad_settings_are_refused_when_the_rollout_is_opened(server, body, cause):
    reply = server.http.post("/api/v1/rollouts", json={"model": "tiny"} | body)
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_a_rollout_keeps_its_version_and_its_tokens_through_an_unload_and_a_killed_server(server, run):
    def greedy(model):
        body = {"model": model, "messages": HELLO, "temperature": 0, "max_tokens": 6, "logprobs": True}
        [choice] = server.http.post(f"{OAI}/chat/completions", json=body).raise_for_status().json()["choices"]
        return [entry["logprob"] for entry in choice["logprobs"]["content"]]

    handle_of(run), train(run)
    handle = handle_of(run)
    expected = greedy(handle)
    episode = Episode(server, handle, sampling_params={"temperature": 0}, keep_reasoning=True)
    for _ in range(6):
        train(run)
        newest = handle_of(run)
    assert_differ(greedy(newest), expected)
    # Unloading writes the run's versions, of which a budget of 0 leaves only the last one and those that are pinned.
    assert server.http.post("/api/v1/runtime/unload", headers=ADMIN).is_success
    server.wait_for(state="COLD")
    reply, prompt, sampled = episode.chat(HELLO)
    server.restart()
    _, second_prompt, second = episode.chat([*HELLO, reply, user("More")])
    [sequence] = episode.read()["sequences"]
    assert sequence["tokens"] == second_prompt + second and second_prompt[: len(prompt + sampled)] == prompt + sampled
    assert_same(sequence["logprobs"][len(prompt) :][: len(expected)], expected)
