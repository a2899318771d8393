"""Agents with strict tools are trained by RL on two replicas of a 4-bit hybrid that drafts, while processes are killed.

The twin is an undisturbed server with one replica and no speculation. On a GPU, every number has the twin's bits. On a
CPU, sums depend on the batch, so only tokens, masks and counts are equal, and logprobs and weights are close.
"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import httpx
import numpy as np
import pytest
import tinker
import torch
from safetensors.torch import load_file, save_file

from tests.quantized import save_random_nvfp4
from tests.runtime.replicas.script import replicas
from tests.server import wait_until
from tests.tiny import save_qwen3_5

pytestmark = pytest.mark.slow

STEPS = 3
TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The prompt shows these titles, so `lookup` can draft the rest of one.
TITLES = ["A Winter Among the Lighthouse Keepers", "Bread and Salt on the Northern Road", "Clocks of the Old Harbour"]
SCHEMA = {"type": "object", "properties": {"title": {"enum": TITLES}}, "required": ["title"]}
SCHEMA |= {"additionalProperties": False}
TOOL = {"name": "find", "description": "Finds a book.", "strict": True}
QUESTION = {"role": "user", "content": "Where is my book?"}


def save_model(folder, layers, width):
    """Saves a Qwen3.5 in NVFP4 whose MTP head is often right, since both draw from flat logits with the same noise."""
    shape = {
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
    }
    shape |= {"hidden_size": width, "intermediate_size": 2 * width, "mtp_num_hidden_layers": 1}
    (save_qwen3_5(folder, tie_word_embeddings=False, **shape) / "model.safetensors").unlink()
    save_random_nvfp4(folder, json.loads((folder / "config.json").read_text()))
    [file] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    # These norms multiply by one plus their weight.
    for name in ("model.language_model.norm.weight", "mtp.norm.weight"):
        tensors[name].fill_(-0.85)
    # Beside small embeddings, random layers would amplify a CPU's rounding from step to step.
    tensors["model.language_model.embed_tokens.weight"] *= 4 * width**0.5
    save_file(tensors, file, {"format": "pt"})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def persistently(call):
    """Repeats a call for as long as the server is away, as the SDKs do for a while."""
    import anthropic
    import openai

    def attempt():
        try:
            return [call()]
        except (httpx.TransportError, openai.APIConnectionError, anthropic.APIConnectionError):
            return None

    return wait_until(attempt, timeout_s=600)[0]


def streamed(create, on_event):
    """Reads a whole stream, and calls `on_event` at its fifth event."""

    def read():
        for number, _ in enumerate(create(stream=True)):
            if number == 4:
                on_event()

    persistently(read)


def chat_agent(base_url, while_answering):
    """Calls the tool, streams an answer, and returns the call's arguments. So do the two agents below."""
    import openai

    with openai.OpenAI(base_url=f"{base_url}/v1", api_key="unused", max_retries=0) as client:
        create, messages = client.chat.completions.create, [QUESTION]
        fields = {"model": "any", "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]}
        fields |= {"messages": messages, "parallel_tool_calls": False}
        reply = persistently(lambda: create(tool_choice="required", max_tokens=200, **fields)).choices[0].message
        [call] = reply.tool_calls
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": "Shelf 4"}]
        streamed(lambda stream: create(tool_choice="none", max_tokens=40, stream=stream, **fields), while_answering)
    return json.loads(call.function.arguments)


def responses_agent(base_url, while_answering):
    import openai

    with openai.OpenAI(base_url=f"{base_url}/v1", api_key="unused", max_retries=0) as client:
        create = client.responses.create
        fields = {"model": "any", "tools": [TOOL | {"type": "function", "parameters": SCHEMA}]}
        fields |= {"parallel_tool_calls": False}
        reply = persistently(lambda: create(input=[QUESTION], tool_choice="required", max_output_tokens=200, **fields))
        [call] = reply.output
        fields |= {"previous_response_id": reply.id, "tool_choice": "none", "max_output_tokens": 40}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Shelf 4"}
        streamed(lambda stream: create(input=[result], stream=stream, **fields), while_answering)
    return json.loads(call.arguments)


def messages_agent(base_url, while_answering):
    import anthropic

    with anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0) as client:
        create, messages = client.messages.create, [QUESTION]
        fields = {"model": "any", "messages": messages, "tools": [TOOL | {"input_schema": SCHEMA}]}
        once = {"type": "any", "disable_parallel_tool_use": True}
        [call] = persistently(lambda: create(tool_choice=once, max_tokens=200, **fields)).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Shelf 4"}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        fields |= {"tool_choice": {"type": "none"}, "max_tokens": 40}
        streamed(lambda stream: create(stream=stream, **fields), while_answering)
    return call.input


AGENTS = (chat_agent, responses_agent, messages_agent)


def episode(server, sampler, agent, seed, while_answering):
    """Returns the one sequence of an episode, with its reward."""
    body = {"model": sampler.get_sampler_handle(), "sampling_params": {"temperature": 1, "seed": seed}}
    rollout = persistently(lambda: server.http.post("/api/v1/rollouts", json=body)).raise_for_status().json()
    arguments = agent(rollout["base_url"], while_answering)
    read = persistently(lambda: server.http.get(f"/api/v1/rollouts/{rollout['id']}")).raise_for_status().json()
    assert [sequence["calls"] for sequence in read["sequences"]] == [[0, 1]]
    return read["sequences"][0] | {"reward": TITLES.index(arguments["title"]) - 0.75}


def datum(sequence):
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(sequence["tokens"][:-1]),
        loss_fn_inputs={
            "target_tokens": sequence["tokens"][1:],
            "logprobs": [logprob or 0.0 for logprob in sequence["logprobs"][1:]],
            "advantages": [sequence["reward"] * is_chosen for is_chosen in sequence["mask"][1:]],
        },
    )


def trained_logprobs(future):
    return np.concatenate([each["logprobs"].tolist() for each in future.result().loss_fn_outputs])


def play(server, faults, seed=0):
    """Trains two runs, and returns what must be equal and what may be rounded.

    `faults` has functions by step and moment. Each is called once, and is then taken out.
    """
    counts, numbers = [], {"sampled": [], "trained": [], "grad_norm": [], "before": [], "after": []}
    # With a small `eps`, Adam would turn the rounding in a gradient near zero into a whole step.
    adam = tinker.AdamParams(learning_rate=0.01, eps=0.1)

    def at(moment):
        faults.pop((step, moment), lambda: None)()

    with server.client() as service, ThreadPoolExecutor(2 * len(AGENTS)) as pool:
        options = {"rank": 4, "train_unembed": False}
        runs = [service.create_lora_training_client(server.model, seed=seed + n, **options).result() for n in (0, 1)]
        for step in range(STEPS):
            samplers = [run.save_weights_and_get_sampling_client().result() for run in runs]
            at("published")
            groups = [
                [
                    pool.submit(
                        episode, server, sampler, agent, hash((seed, step, n, m)) % 2**31, lambda: at("streaming")
                    )
                    for m, agent in enumerate(AGENTS)
                ]
                for n, sampler in enumerate(samplers)
            ]
            at("started")
            groups = [[future.result() for future in group] for group in groups]
            data = [list(map(datum, group)) for group in groups]
            backward = [run.forward_backward(own, "importance_sampling") for run, own in zip(runs, data, strict=True)]
            trained = list(map(trained_logprobs, backward))
            at("accumulated")
            numbers["grad_norm"] += [run.optim_step(adam).result().metrics["grad_norm:mean"] for run in runs]
            for group, logprobs in zip(groups, trained, strict=True):
                counts += [(each["tokens"], each["mask"], each["reward"]) for each in group]
                sampled = np.array([logprob for each in group for logprob in each["logprobs"][1:]], float)
                numbers["sampled"] += sampled[~np.isnan(sampled)].tolist()
                numbers["trained"] += logprobs[~np.isnan(sampled)].tolist()
        for run, own, before in zip(runs, data, trained, strict=True):
            numbers["before"] += before.tolist()
            numbers["after"] += trained_logprobs(run.forward(own, "importance_sampling")).tolist()
            history = persistently(lambda run=run: server.http.get(f"/api/v1/runs/{run.model_id}/history")).json()
            counts.append([(row["step"], row["tokens"]) for row in history["steps"]])
    return counts, numbers


def assert_twins(found, expected, tolerance):
    (counts, numbers), (expected_counts, expected_numbers) = found, expected
    assert counts == expected_counts
    for name, values in numbers.items():
        # A gradient's rounding is far larger than a logprob's.
        allowed = 100 * tolerance if name == "grad_norm" else tolerance
        np.testing.assert_allclose(values, expected_numbers[name], rtol=allowed, atol=0, err_msg=name)
    np.testing.assert_allclose(numbers["sampled"], numbers["trained"], rtol=tolerance, atol=0)
    # One step moves the logprobs by far more than the tolerance, so a lost or doubled one would show.
    assert np.abs(np.divide(numbers["after"], numbers["before"]) - 1).mean() > max(20 * tolerance, 1e-4)


def assert_kills_change_nothing(start_server, model, flags, placement, tolerance):
    twin = start_server(*flags, "--speculation", "off", "--prewarm-inference", model=model)
    server = start_server(*flags, *placement, "--trainer-replicas", 2, model=model, module="tests.dying_server")
    server.prewarm()
    expected = play(twin, {})
    twin.stop()

    def workers():
        wait_until(lambda: [each["phase"] for each in replicas(server)] == ["up"] * 2, timeout_s=600)
        return [each["worker_pids"][0] for each in replicas(server)]

    def check_work_and_kill_second_worker():
        accepted = server.status()["usage"]["accepted_tokens"]
        assert accepted.get("lookup") and accepted.get("mtp"), accepted
        assert all(each["routed_sequences"] for each in replicas(server))
        os.kill(workers()[1], signal.SIGKILL)

    def restart_once_dead():
        assert server.process.wait(600) == -signal.SIGKILL
        server.start()

    first, _ = workers()
    faults = {
        # Both runs have a gradient that is in no snapshot.
        (0, "accumulated"): check_work_and_kill_second_worker,
        # The first worker is by now the home of both runs, and has the only copies of the versions that are streaming.
        (1, "published"): workers,
        (1, "streaming"): lambda: os.kill(first, signal.SIGKILL),
        (2, "published"): lambda: server.process.send_signal(signal.SIGUSR1),
        (2, "started"): restart_once_dead,
    }
    assert_twins(play(server, faults), expected, tolerance)
    assert not faults


def test_rl_through_kills_gives_the_twins_tokens_and_its_numbers_up_to_rounding(start_server, tmp_path):
    assert_kills_change_nothing(start_server, save_model(tmp_path, 8, 64), [], [], tolerance=2e-5)


@pytest.mark.gpu
@pytest.mark.skipif(not (os.environ.get("TEST_GPU") and find_spec("ray")), reason="needs `make test-gpu` and Ray")
def test_rl_through_kills_on_one_gpu_gives_the_twins_bits(start_server, tmp_path):
    # Without a GPU this runs on the CPU, so that its own faults can be found there.
    is_gpu = torch.cuda.is_available()
    # On a GPU, the head drafts only if a decode step takes longer than the host needs after each verification.
    model = save_model(tmp_path, 64, 128) if is_gpu else save_model(tmp_path, 8, 64)
    flags = ["--max-lora-rank", 16, "--micro-batch-tokens", 1024, *(["--memory-fraction", 0.05] if is_gpu else [])]
    placement = ["--placement", "ray", "--ray-gpu-share", 0.5]
    assert_kills_change_nothing(start_server, model, flags, placement, tolerance=0 if is_gpu else 2e-5)
