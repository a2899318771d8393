import json
import re
import sys
from unittest.mock import Mock

import pytest

from engine.bench import shapes
from engine.cli import main
from engine.cli.doctor.machine import Gpu
from engine.cli.doctor.planning import PlannedWorker
from engine.records.errors import UserError
from engine.records.launch import WorkerSettings
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.system import toolchain
from engine.system.host import memory_bytes
from engine.worker.model.model import Model
from tests.runtime.rig import placement_for, started
from tests.tiny import CONTEXT_LENGTH, PUBLISHED, save_tiny_model
from tests.worker.harness import train

H100 = Gpu("H100", 79 << 30, (9, 0))

needs_kernels = pytest.mark.skipif(
    bool(toolchain.why_no_kernels((9, 0))), reason="needs Triton, a compiler and Python.h"
)


def first_number(finding):
    return int(re.search(r"[\d,]+", finding[1])[0].replace(",", ""))


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Returns the findings, as `topic: (verdict, text)`, and the line that it exited with."""
    monkeypatch.setattr("engine.cli.commands.doctor.configure_logs", lambda style: None)

    def run(*flags, gpus=(), shape=None):
        monkeypatch.setattr("engine.cli.doctor.machine.find_gpus", lambda: list(gpus))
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
    assert findings["backend"] == ("warn", "native, with plain torch; numerics are fast")


@needs_kernels
@pytest.mark.parametrize("shape", [shapes.QWEN3_5_4B, shapes.QWEN4_35B_A3B], ids=["Qwen3.5", "Qwen4"])
def test_the_plan_is_that_of_a_model_with_the_real_kernels(tmp_path, monkeypatch, shape):
    (tmp_path / "config.json").write_text(json.dumps(shape))
    settings = WorkerSettings(base_model=str(tmp_path), random_weights=True, max_sequence_length=65536)
    planned = PlannedWorker(settings, H100).plan(H100.memory_bytes)
    monkeypatch.setattr("engine.cli.doctor.planning._PlannedModel", Model)
    assert PlannedWorker(settings, H100).plan(H100.memory_bytes) == planned


def test_a_large_model_is_planned_from_its_config_alone_on_a_machine_without_triton(doctor, monkeypatch):
    monkeypatch.setattr(toolchain, "lacks_triton", lambda: "Triton is not installed")
    monkeypatch.setitem(sys.modules, "engine.worker.kernels.triton.kernels", None)
    findings, refusal = doctor("--gpu-gib", 79.2, shape=shapes.QWEN3_30B_A3B)
    assert refusal is None and "56.9 GiB in bfloat16" in findings["model"][1]
    assert findings["backend"] == ("ok", "native, with GPU kernels and CUDA graphs; numerics are exact")
    assert findings["ranks"][0] == "warn" and findings["full fine-tune"][1].startswith("refused")

    findings, refusal = doctor("--gpu-gib", 40, shape=shapes.QWEN3_30B_A3B)
    assert refusal.endswith("see model") and "too large" in findings["model"][1]


def test_the_plain_path_is_a_warning_with_its_reason(doctor, tmp_path):
    findings, _ = doctor("--base-model", save_tiny_model(tmp_path / "model", "olmo2"))
    assert findings["backend"][0] == "warn" and "olmo2 is not among the native" in findings["backend"][1]


def test_a_plain_model_with_experts_is_planned(doctor, tmp_path):
    model = save_tiny_model(tmp_path / "model", "mixtral", num_local_experts=4, num_experts_per_tok=2)
    assert doctor("--base-model", model)[1] is None


@needs_kernels
def test_a_27b_model_in_nvfp4_is_planned_at_its_codes_its_scales_and_one_unpacked_matrix(doctor):
    findings, refusal = doctor("--quantize", "nvfp4", gpus=[H100], shape=shapes.QWEN3_8_27B)
    # The layers have 24.4 billion weights, the embeddings and the output layer 2.5, and the largest matrix 0.18.
    assert refusal is None and "takes 17.9 GiB in NVFP4" in findings["model"][1]


def test_mxfp4_is_planned_from_a_config(doctor):
    findings, refusal = doctor("--gpu-gib", 24, "--quantize", "mxfp4", shape=shapes.GPT_OSS_20B)
    assert refusal is None and "in MXFP4" in findings["model"][1] and findings["weights"][0] == "warn"


@needs_kernels
def test_a_rank_that_does_not_fit_comes_with_flags_under_which_it_does(doctor):
    def ranks(*flags):
        return doctor("--gpu-gib", 72, *flags, shape=shapes.QWEN3_6_35B_A3B, gpus=[H100] * 2)[0]["ranks"]

    advice = ranks()[1].partition("; rank 32 fits with ")[2].split(" or ")
    assert first_number(ranks()) < 32 and "--quantize fp8" in advice
    assert all(first_number(ranks(*flags.split())) >= 32 for flags in advice)


@needs_kernels
def test_an_fp8_cache_is_promised_only_where_no_key_bias_can_rule_it_out(doctor):
    def gain(shape):
        plain, fp8 = (doctor("--gpu-gib", 24, "--kv-cache-dtype", each, shape=shape)[0] for each in ("auto", "fp8"))
        plain, fp8 = (int(each["sampling"][1].split()[-1].replace(",", "")) for each in (plain, fp8))
        return fp8 / plain

    qwen2 = shapes.QWEN3_0_6B | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    assert gain(qwen2) == 1 and gain(shapes.QWEN3_0_6B) > 1.9


@needs_kernels
def test_sampling_is_promised_no_longer_than_the_context_that_the_server_lowers_to(doctor):
    findings, _ = doctor("--gpu-gib", 24, shape=shapes.QWEN3_5_9B)
    assert first_number(findings["sampling"]) == first_number(findings["training"]) < 20_000

    findings, _ = doctor("--gpu-gib", 24, "--max-sequence-length", 20_000, shape=shapes.QWEN3_5_9B)
    assert first_number(findings["training"]) < first_number(findings["sampling"]) == 20_000


@needs_kernels
@pytest.mark.parametrize(
    ("gpu", "flags", "advice"),
    [
        (
            H100,
            "--memory-fraction 0.5",
            "raise --memory-fraction, or use --tensor-parallel-size 2, or use --quantize fp8",
        ),
        (H100, "--dtype float32", "use --tensor-parallel-size 2, or use --quantize fp8, or use --dtype bfloat16"),
        (Gpu("L4", 24 << 30, (8, 9)), "--quantize fp8", "use --tensor-parallel-size 2, or use --quantize mxfp4"),
        (Gpu("A100", 40 << 30, (8, 0)), "--quantize fp8", None),
        (Gpu("A100", 40 << 30, (8, 0)), "", "use --tensor-parallel-size 2, or use --quantize mxfp4"),
        (Gpu("small", 4 << 30, (8, 9)), "--quantize mxfp4", ""),
    ],
)
def test_advice_names_only_what_would_make_the_model_fit(doctor, gpu, flags, advice):
    verdict, text = doctor(*flags.split(), gpus=[gpu], shape=shapes.QWEN3_30B_A3B)[0]["model"]
    if advice is None:
        assert verdict == "fail" and text.startswith("FP8 needs an Ada GPU")
    else:
        assert text.partition("; ")[2] == ", or ".join(filter(None, [advice, "choose a smaller model"]))


@needs_kernels
def test_more_shards_than_key_value_heads_hold_more_tenants_with_graphs_and_exact_numerics(doctor):
    one, eight = (
        doctor("--tensor-parallel-size", count, gpus=[H100] * count, shape=shapes.QWEN3_5_9B)[0] for count in (1, 8)
    )
    assert eight["backend"] == ("ok", "native, with GPU kernels and CUDA graphs; numerics are exact")
    assert 8 < first_number(eight["tenants"]) / first_number(one["tenants"]) < 12


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_layouts_have_the_weights_that_their_configs_describe(doctor, tmp_path, family):
    findings, refusal = doctor("--base-model", PUBLISHED[family](tmp_path / "model"))
    assert refusal is None and findings["weights"][0] == "ok"


@pytest.mark.parametrize(
    ("keys", "topic", "complaint"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "model", "describes a LlamaForSequenceClassification"),
        ({"num_hidden_layers": 1}, "weights", "would ignore, such as model.layers.1."),
        ({"num_hidden_layers": 3}, "weights", "lacks 9 of its weights"),
        ({"hidden_size": "64"}, "model", "expected int, got str"),
        ({"model_type": "t5"}, "model", "t5 is not supported: it is not a causal language model"),
    ],
)
def test_a_checkpoint_that_the_server_would_refuse_is_a_failure(doctor, tiny_model, tmp_path, keys, topic, complaint):
    (tmp_path / "model.safetensors").symlink_to(tiny_model / "model.safetensors")
    findings, refusal = doctor(shape=json.loads((tiny_model / "config.json").read_text()) | keys)
    assert refusal.endswith(f"see {topic}") and complaint in findings[topic][1]


def test_a_file_that_transformers_cannot_read_is_a_failure(doctor, monkeypatch):
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", Mock(side_effect=OSError("it cannot be read")))
    assert doctor(shape=shapes.TINY)[0]["model"] == ("fail", "it cannot be read")


@pytest.mark.slow
@pytest.mark.anyio
async def test_its_largest_rank_and_sequence_are_the_real_workers(doctor, tiny_model, tmp_path):
    fraction = 8e6 / memory_bytes()
    findings, _ = doctor("--base-model", tiny_model, "--memory-fraction", fraction, "--max-lora-rank", 512)
    rank, tokens = first_number(findings["ranks"]), first_number(findings["training"])
    settings = {"memory_fraction": fraction, "max_lora_rank": 512, "max_sequence_length": CONTEXT_LENGTH}
    async with placement_for(tiny_model, tmp_path, **settings) as placement, started(placement) as runtime:
        (trainer,) = await runtime.start_trainer()
        with pytest.raises(UserError, match=f"the largest rank that fits is {rank}, unless .* --dtype bfloat16$"):
            await trainer.send(Attach("a", AdapterSpec(rank + 1, 0))).result()
        assert await runtime.longest_sequence() == tokens == first_number(findings["sampling"])
        await trainer.send(Attach("a", AdapterSpec(int(findings["training"][1].split()[-1]), 0))).result()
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


def test_a_quantized_checkpoint_is_planned_at_its_own_size_from_its_config_alone(doctor):
    described = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"-:.*linear_attn.in_proj_[ab]": {}}}
    shape = shapes.QWEN3_8_27B
    findings, refusal = doctor("--gpu-gib", 23.6, shape=shape | {"quantization_config": described})
    assert refusal is None and " GiB in INT4, " in findings["model"][1] and findings["ranks"][0] != "fail"
    assert doctor("--gpu-gib", 23.6, shape=shape)[0]["model"][0] == "fail"
