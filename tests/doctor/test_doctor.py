import json
import re

import pytest

from engine import toolchain
from engine.bench import shapes
from engine.cli import main
from engine.doctor.machine import Gpu
from engine.host import memory_bytes
from engine.records.errors import UserError
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from tests.placement.rig import placement_for, started
from tests.tiny import CONTEXT_LENGTH, save_tiny_model
from tests.worker.harness import train

H100 = Gpu("H100", 79 << 30, (9, 0))


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Returns the findings, as `topic: (verdict, text)`, and the line that it exited with."""
    monkeypatch.setattr("engine.cli.doctor.configure_logs", lambda style: None)

    def run(*flags, gpus=(), shape=None):
        monkeypatch.setattr("engine.doctor.machine.find_gpus", lambda: list(gpus))
        if shape:
            (tmp_path / "config.json").write_text(json.dumps(shape))
        refusal, model = None, ["--base-model", tmp_path] if shape else []
        try:
            main(["doctor", *map(str, ["--data-dir", tmp_path / "data", *model, *flags])])
        except SystemExit as ended:
            refusal = ended.code
        lines = capsys.readouterr().out.splitlines()
        return {line[6:21].strip(): (line[:5].strip(), line[22:]) for line in lines}, refusal

    return run


def test_it_changes_nothing_and_looks_at_no_model_unasked(doctor, tmp_path):
    findings, refusal = doctor("--device", "cpu")
    assert refusal is None and not list(tmp_path.iterdir())
    assert list(findings) == ["Triton", "compiler", "Python.h", "open files", "memory", "disk"]


def test_what_stops_a_server_is_a_failure(doctor, tmp_path):
    (tmp_path / "file").touch()
    flags = ["--device", "cuda", "--data-dir", tmp_path / "file" / "data", "--base-model", tmp_path / "tiyn"]
    _, refusal = doctor(*flags, "--sampler", "vllm", "--vllm-executable", "no-vllm")
    assert refusal.endswith("would not work here: see driver, vLLM, disk, model")
    assert doctor("--trainer-replicas", 2, gpus=[H100])[0]["GPUs"] == ("fail", "these settings need 2, and there are 1")


@pytest.mark.parametrize(("lack", "topic"), [("generation", "GPU 0"), ("compiler", "compiler"), ("header", "Python.h")])
def test_what_the_kernels_lack_is_named_and_changes_the_path(doctor, monkeypatch, tmp_path, lack, topic):
    if lack == "compiler":
        monkeypatch.setenv("CC", "no-such-cc")
    if lack == "header":
        monkeypatch.setattr(toolchain, "python_header", lambda: tmp_path / "Python.h")
    gpu = Gpu("T4", 16 << 30, (7, 5)) if lack == "generation" else H100
    findings, refusal = doctor(gpus=[gpu], shape=shapes.TINY)
    assert refusal is None and findings[topic][0] == "warn"
    assert findings["path"] == ("warn", "packed, with plain torch; numerics are fast")


@pytest.mark.skipif(bool(toolchain.why_no_kernels((9, 0))), reason="needs Triton, a compiler and Python.h")
def test_a_large_model_is_planned_from_its_config_alone(doctor):
    findings, refusal = doctor("--gpu-gib", 79.2, shape=shapes.QWEN3_30B_A3B)
    assert refusal is None and "56.9 GiB in bfloat16" in findings["model"][1]
    assert findings["path"] == ("ok", "packed, with GPU kernels and CUDA graphs; numerics are exact")
    assert findings["ranks"][0] == "warn" and findings["full fine-tune"][1].startswith("refused")

    findings, refusal = doctor("--gpu-gib", 40, shape=shapes.QWEN3_30B_A3B)
    assert refusal.endswith("see model") and "too large" in findings["model"][1]


def test_the_plain_path_is_a_warning_with_its_reason(doctor, tmp_path):
    findings, _ = doctor("--base-model", save_tiny_model(tmp_path / "model", "olmo2"))
    assert findings["path"][0] == "warn" and "olmo2 is not among the packed" in findings["path"][1]


@pytest.mark.slow
@pytest.mark.anyio
async def test_its_largest_rank_and_sequence_are_the_real_workers(doctor, tiny_model, tmp_path):
    fraction = 8e6 / memory_bytes()
    findings, _ = doctor("--base-model", tiny_model, "--memory-fraction", fraction, "--max-lora-rank", 512)
    rank, tokens = (
        int(re.search(r"[\d,]+", findings[topic][1])[0].replace(",", "")) for topic in ("ranks", "training")
    )
    settings = {"memory_fraction": fraction, "max_lora_rank": 512, "max_sequence_length": CONTEXT_LENGTH}
    async with placement_for(tiny_model, tmp_path, **settings) as placement, started(placement) as runtime:
        trainer = await runtime.start_trainer()
        with pytest.raises(UserError, match=f"the largest rank that fits is {rank}$"):
            await trainer.send(Attach("a", AdapterSpec(rank + 1, 0))).result()
        await trainer.send(Attach("a", AdapterSpec(1, 0))).result()
        await trainer.send(train("a", [tokens])).result()
        with pytest.raises(UserError, match="does not fit"):
            await trainer.send(train("a", [tokens + 1])).result()


@pytest.mark.parametrize(
    ("gpu_gib", "verdict", "text"),
    [(79.2, "ok", "all models can be warm at once"), (24, "warn", "take turns: their shares of GPU 0")],
)
def test_it_says_whether_models_fit_together(doctor, tiny_model, gpu_gib, verdict, text):
    findings, refusal = doctor("--extra-model", tiny_model, "--gpu-gib", gpu_gib, shape=shapes.QWEN3_8B)
    assert refusal is None and findings["model"][1].startswith(str(tiny_model))
    assert findings["sharing"][0] == verdict and text in findings["sharing"][1]
