"""Several base models behind one real server."""

import json
import os
import signal

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine.cli import main
from tests.sdk.clients import needs_sdks, run_client
from tests.sdk.steps import TOKENS, assert_same, chosen, datum, logprobs, sample, sampler_logprobs, table, train
from tests.server import Server, wait_until
from tests.tiny import CONTEXT_LENGTH, VOCAB_SIZE, save_tiny_model

pytestmark = pytest.mark.slow

CONFIG = """
memory_fraction = {share}

[[extra_model]]
base_model = "{folder}"
served_model_name = "teacher"
alias = ["judge"]
max_lora_rank = 4
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Another family, shape, vocabulary and context than the tiny Llama's."""
    shape = {"hidden_size": 32, "vocab_size": VOCAB_SIZE + 16, "max_position_embeddings": 512}
    return save_tiny_model(tmp_path_factory.mktemp("models") / "teacher", "qwen3", **shape)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model, teacher):
    folder = tmp_path_factory.mktemp("two-models")
    (folder / "config.toml").write_text(CONFIG.format(share=0.25, folder=teacher))
    with Server(folder, tiny_model, "--config", folder / "config.toml", "--prewarm-inference") as started:
        yield started


def runtimes(server):
    return server.runtime()["models"]


def command(server, capsys, *words):
    main([*map(str, words), "--url", server.url])
    return capsys.readouterr().out


def test_each_name_leads_to_its_own_model(server, service, tiny_model, teacher):
    from transformers import AutoModelForCausalLM

    listed = server.http.get("/api/v1/get_server_capabilities").json()["supported_models"]
    contexts = {server.model: CONTEXT_LENGTH, "teacher": 512, "judge": 512}
    assert {model["model_name"]: model["max_context_length"] for model in listed} == contexts
    expected = {folder: chosen(AutoModelForCausalLM.from_pretrained(folder)) for folder in (tiny_model, teacher)}
    for name in (server.model, f"{server.model}:peft:262144", "teacher", "judge:peft:65536"):
        found = sampler_logprobs(service.create_sampling_client(base_model=name).result())
        assert_same(found, expected[tiny_model if name.startswith(server.model) else teacher])

    run = service.create_lora_training_client("judge", rank=4, seed=0).result()
    assert (run.get_info().model_data.model_name, run.get_info().model_data.arch) == ("teacher", "qwen3")
    assert_same(logprobs(run), expected[teacher])
    train(run, tokens=[VOCAB_SIZE, *TOKENS])
    state, path = run.save_state("a").result().path, run.save_weights_for_sampler("a").result().path
    assert_same(logprobs(service.create_training_client_from_state(state).result()), logprobs(run))
    assert_same(sampler_logprobs(service.create_sampling_client(model_path=path).result()), logprobs(run))

    assert [one["id"] for one in server.http.get("/oai/api/v1/models").json()["data"]] == [*contexts, path]
    for name, answer in ((server.model, expected[tiny_model]), ("judge", expected[teacher]), (path, logprobs(run))):
        body = {"model": name, "prompt": TOKENS, "max_tokens": 1, "echo": True, "logprobs": 0}
        [choice] = server.http.post("/oai/api/v1/completions", json=body).raise_for_status().json()["choices"]
        assert_same(choice["logprobs"]["token_logprobs"][1 : len(TOKENS)], answer)

    student = service.create_lora_training_client(server.model, rank=8).result()
    for message, mistake in {
        "base models are .*tiny', 'teacher'": lambda: service.create_lora_training_client("nobody").result(),
        "may be at most 4": lambda: service.create_lora_training_client("teacher", rank=8).result(),
        "cannot be used with": lambda: service.create_sampling_client(path, base_model=server.model).result(),
        "token ids run from": lambda: student.forward([datum([VOCAB_SIZE, *TOKENS])], "cross_entropy").result(),
    }.items():
        with pytest.raises(Exception, match=message):
            mistake()


def test_the_operator_sees_and_stops_work_on_every_model(server, service, capsys):
    before = [each["tenants"] for each in runtimes(server)]

    def tenants():
        return [each["tenants"] - count for each, count in zip(runtimes(server), before, strict=True)]

    names = [server.model, "teacher"]
    runs = [service.create_lora_training_client(name, rank=2).result() for name in names]
    for run, name in zip(runs, names, strict=True):
        train(run)
        sample(service.create_sampling_client(base_model=name).result())
    session = service.holder.get_session_id()
    assert tenants() == [2, 2]

    families = {family.name: family for family in text_string_to_metric_families(server.http.get("/metrics").text)}
    for name in ("warmloop_epoch", "warmloop_memory_bytes", "warmloop_queue_depth"):
        assert [one.labels for one in families[name].samples] == [{"model": name} for name in names]
    assert all(one.value for one in families["warmloop_tokens"].samples)
    assert all(f"{name}: SERVING_N_TENANTS" in command(server, capsys, "status") for name in names)
    status = json.loads(command(server, capsys, "status", "--model", "judge", "--json"))
    assert [tenant["id"] for tenant in status["tenant_list"][-2:]] == [runs[1].model_id, f"{session}:sampling"]
    assert {record["model"] for record in server.log_records() if "row" in record} == set(names)
    ready = [server.http.get("/api/v1/readyz", params=query) for query in ({}, {"model": "judge"}, {"model": "x"})]
    assert [reply.status_code for reply in ready] == [200, 200, 503] and "teacher" not in ready[2].text

    command(server, capsys, "stop", runs[1].model_id)
    assert tenants() == [2, 1]
    command(server, capsys, "stop", session)
    assert tenants() == [0, 0]
    days = json.loads(command(server, capsys, "usage", "--json"))["days"]
    assert {work["model"] for day in days for work in day["models"] if work["trained_tokens"]} == set(names)


@needs_sdks
def test_the_cookbook_distils_one_model_into_the_other(server, service, tiny_model, teacher, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    packages = ["cookbook", "cookbook-dependencies/site-packages"]
    run_client(server, packages, "cookbook_distillation.py", server.model, "teacher", tmp_path / "log")
    rows = [json.loads(line) for line in (tmp_path / "log" / "metrics.jsonl").read_text().splitlines()]
    assert len(rows) == 6 and rows[0]["teacher_kl"] > 0

    # The recipe's own figure is a noisy estimate, so the divergence of its one sampled token is worked out here.
    asked = AutoTokenizer.from_pretrained(tiny_model).encode("User: What is 2 + 2?\n\nAssistant:")
    before, wanted = (table(AutoModelForCausalLM.from_pretrained(each), asked)[-1] for each in (tiny_model, teacher))
    final = json.loads((tmp_path / "log" / "checkpoints.jsonl").read_text().splitlines()[-1])["state_path"]
    student = service.create_training_client_from_state(final).result()
    outputs = student.forward([datum([*asked, token]) for token in range(VOCAB_SIZE)], "cross_entropy").result()
    after = np.array([output["logprobs"].to_numpy()[-1] for output in outputs.loss_fn_outputs])
    first, last = (np.exp(each) @ (each - wanted[:VOCAB_SIZE]) for each in (before, after))
    assert last < 0.75 * first


def test_runs_outlive_a_neighbours_crash_and_a_killed_server_whose_models_then_take_turns(server, service, teacher):
    runs = [service.create_lora_training_client(name, rank=4).result() for name in (server.model, "teacher")]
    for run in runs:
        train(run, 2)
    expected = [logprobs(run) for run in runs]
    samplers = [run.save_weights_and_get_sampling_client().result() for run in runs]

    first, second = runtimes(server)
    os.kill(second["worker_pids"][0], signal.SIGKILL)
    wait_until(lambda: runtimes(server)[1]["state"] == "COLD")
    assert server.http.get("/api/v1/readyz").status_code == 200
    assert server.http.get("/api/v1/readyz", params={"model": "teacher"}).status_code == 503
    assert_same(logprobs(runs[0]), expected[0])
    assert runtimes(server)[0] == first

    server.log.with_name("config.toml").write_text(CONFIG.format(share=0.6, folder=teacher))
    server.restart()
    for index, (run, sampler) in enumerate(zip(runs, samplers, strict=True)):
        assert_same(logprobs(run), expected[index])
        assert_same(sampler_logprobs(sampler), expected[index])
        assert [bool(each["worker_pids"]) for each in runtimes(server)] == [index == 0, index == 1]
    assert "to make room for teacher" in [step["cause"] for step in server.status()["transitions"]]
    assert [each["state"] for each in server.unload()["models"]] == ["COLD", "COLD"]
