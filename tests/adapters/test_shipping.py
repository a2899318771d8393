"""An adapter that trains a tied output layer, as the SDK's defaults do, reaches each tool in a form that it takes."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import tinker
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from engine.adapters.convert import comparing, merging
from engine.cli import main
from engine.config import Config
from tests.adapters.exports import gaps_in
from tests.adapters.oracle import CLOSE, logprobs_of, peft_logprobs, published, save_hosted_adapter, save_peft_adapter
from tests.server import Server, wait_until
from tests.tiny import PUBLISHED, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture
def export(warmloop, tmp_path, capsys):
    """Exports an adapter on a tied model of a family. Returns the folder, the messages and the adapter's logprobs."""

    def run(model_type, *flags, targets=("q_proj", "lm_head")):
        base = save_tiny_model(tmp_path / "model", model_type, tie_word_embeddings=True)
        expected = save_peft_adapter(base, tmp_path / "adapter", target_modules=list(targets))
        place = ["--data-dir", str(tmp_path / "data"), "--base-model", str(base)]
        main(["export", warmloop("import", tmp_path / "adapter", *place), str(tmp_path / "out"), *place, *flags])
        return tmp_path / "out", capsys.readouterr().err, expected

    return run


@pytest.mark.parametrize("tool", ["--llama-cpp", "--tinker"])
def test_a_tool_that_needs_an_output_layer_of_its_own_gets_an_untied_base_model(export, tmp_path, tool):
    out, printed, expected = export("llama", tool)

    weights = load_file(out / "base" / "model.safetensors")
    assert torch.equal(weights.pop("lm_head.weight"), weights["model.embed_tokens.weight"])
    torch.testing.assert_close(weights, load_file(tmp_path / "model" / "model.safetensors"), atol=0, rtol=0)
    assert json.loads((out / "base" / "config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(peft_logprobs(out / "base", out), expected, **CLOSE)
    assert "untied copy of the base model in base/" in printed
    assert gaps_in(printed)[1] < 1e-4


@pytest.mark.parametrize(
    ("model_type", "tool", "targets", "is_merged"),
    [
        ("llama", "--vllm", ["q_proj", "lm_head"], False),
        ("qwen2", "--vllm", ["q_proj", "lm_head"], True),
        ("qwen2", "--vllm", ["q_proj"], False),
        ("llama", "--llama-cpp", ["q_proj"], False),
        ("gemma2", "--llama-cpp", ["q_proj"], True),
    ],
)
def test_an_adapter_is_merged_only_if_the_tool_cannot_take_it(export, tmp_path, model_type, tool, targets, is_merged):
    out, printed, expected = export(model_type, tool, targets=targets)

    found = logprobs_of(published(out)) if is_merged else peft_logprobs(tmp_path / "model", out)
    torch.testing.assert_close(found, expected, **CLOSE)
    assert (out / "config.json").exists() == ("is a merged" in printed) == is_merged
    assert not (out / "base").exists()
    assert gaps_in(printed)[1] < 1e-4


def test_an_output_layer_that_llama_cpp_would_drop_is_refused(export):
    with pytest.raises(SystemExit, match="train_unembed=False"):
        export("gemma2", "--llama-cpp")


def test_the_comparison_notices_a_change_that_reached_the_input_embeddings(export, monkeypatch):
    def save_tied(tensors, path):
        save_file(tensors | {"model.embed_tokens.weight": tensors["lm_head.weight"].clone()}, path)

    monkeypatch.setattr(merging, "_save", save_tied)
    assert gaps_in(export("llama", "--merge")[1])[0] > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"), [("gpt_oss", []), ("qwen3_fp8", ["--merge", "--dtype", "float32"]), ("nemotron_h", ["--vllm"])]
)
def test_quantized_models_and_layers_that_peft_refuses_are_compared_too(warmloop, tmp_path, capsys, family, flags):
    plain = {} if family == "nemotron_h" else {"plain": tmp_path / "plain"}
    base = PUBLISHED[family](tmp_path / "base", **plain)
    save_hosted_adapter(plain.get("plain", base), tmp_path / "adapter")
    place = ["--data-dir", str(tmp_path / "data"), "--base-model", str(base)]

    main(["export", warmloop("import", tmp_path / "adapter", *place), str(tmp_path / "out"), *place, *flags])

    _, largest, base_mean = gaps_in(capsys.readouterr().err)
    assert largest < 1e-4 < 1e-2 < base_mean


def test_an_export_that_is_too_large_to_compare_is_kept(export, monkeypatch):
    monkeypatch.setattr(comparing.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 40, available=1000))
    out, printed, expected = export("llama", "--merge")

    assert "not compared with the checkpoint: that needs" in printed
    torch.testing.assert_close(logprobs_of(published(out)), expected, **CLOSE)


@contextmanager
def llama_server(installed, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [installed / "bin" / "llama-server", "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--offline", "--threads", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]

    def is_ready():
        assert process.poll() is None, "llama-server has exited"
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    with http, subprocess.Popen(command) as process:
        try:
            wait_until(is_ready)
            yield http
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.skipif(
    "TEST_LLAMA_CPP" not in os.environ, reason="run .ci/install-llama-cpp FOLDER and set TEST_LLAMA_CPP"
)
def test_llama_cpp_gives_the_samplers_greedy_answers(warmloop, tmp_path):
    installed = Path(os.environ["TEST_LLAMA_CPP"])
    # The converter takes only tokenizers that it knows.
    tokenizer = AutoTokenizer.from_pretrained(Config().base_model)
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    base = save_tiny_model(tmp_path / "base", **shape)
    tokenizer.save_pretrained(base)
    lesson = tokenizer.encode("The office cat is called Professor Waffles.")
    datum = tinker.Datum(
        tinker.ModelInput.from_ints(lesson[:-1]), {"target_tokens": lesson[1:], "weights": [1.0] * len(lesson[1:])}
    )
    prompts = [tokenizer.encode(text) for text in ("The office cat", "Three rivers are", "def add(a, b):")]

    def greedy(sampler):
        options = tinker.SamplingParams(max_tokens=12, temperature=0)
        replies = [sampler.sample(tinker.ModelInput.from_ints(prompt), 1, options) for prompt in prompts]
        return [list(reply.result().sequences[0].tokens) for reply in replies]

    with Server(tmp_path / "server", base) as server, server.client() as service:
        trainer = service.create_lora_training_client(str(base), seed=0).result()
        untrained = greedy(service.create_sampling_client(base_model=str(base)).result())
        for _ in range(4):
            trainer.forward_backward([datum], "cross_entropy")
            trainer.optim_step(tinker.AdamParams(learning_rate=1e-2))
        path = trainer.save_weights_for_sampler("best").result().path
        expected = greedy(service.create_sampling_client(model_path=path).result())
        merged = warmloop("export", path, tmp_path / "merged", "--merge", "--url", server.url)
    converter, gguf = installed / "bin" / "convert_hf_to_gguf.py", tmp_path / "model.gguf"
    subprocess.run(
        [sys.executable, converter, merged, "--outfile", gguf, "--outtype", "f32"],
        env=os.environ | {"PYTHONPATH": str(installed / "python")},
        check=True,
    )

    with llama_server(installed, gguf) as http:
        options = {"n_predict": 12, "temperature": 0, "return_tokens": True}
        answers = [http.post("/completion", json=options | {"prompt": prompt}).json()["tokens"] for prompt in prompts]

    assert answers == expected != untrained
