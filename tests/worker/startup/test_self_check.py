"""The start-up check refuses a serving path that is wrong, and a promise that cannot be kept."""

import dataclasses
import logging

import numpy as np
import pytest
import torch
import transformers
from structlog.testing import capture_logs

from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.records.wire import Inspect
from engine.worker.batch.packed import Mode
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.model.backends import choose_numerics
from engine.worker.startup.self_check import self_check
from tests.tiny import save_tiny_model
from tests.worker.families import NATIVE, save_family
from tests.worker.harness import Rig, backpropagate, train

pytestmark = pytest.mark.slow

STAGES = [(Mode.SCORE, "training"), (Mode.PREFILL, "sampling"), (Mode.DECODE, "sampling")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("checked")
    return {name: save_family(root / name, name) for name in ("qwen2", "qwen3_5_text")}


def plant(monkeypatch, mode, operation, fault):
    """In passes of that mode, `fault(right, batch)` stands in for the operation."""
    make_context = TorchKernels.context

    def faulty(kernels, batch, *arguments):
        context = make_context(kernels, batch, *arguments)
        changes = {operation: fault(getattr(context, operation), batch)} if batch.mode is mode else {}
        return dataclasses.replace(context, **changes)

    monkeypatch.setattr(TorchKernels, "context", faulty)


@pytest.mark.parametrize(("mode", "stage"), STAGES)
@pytest.mark.parametrize(("family", "operation"), [("qwen2", "attention"), ("qwen3_5_text", "recurrence")])
def test_a_faint_leak_between_sequences_is_refused(models, tmp_path, monkeypatch, family, operation, mode, stage):
    plant(monkeypatch, mode, operation, lambda right, _: lambda x, *rest: right(x + 1e-9 * x.roll(1, 0), *rest))
    with pytest.raises(StartupError, match=f"{family} is not supported: one sequence's values reach .*, in {stage}"):
        Rig(models[family], tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("mode", "stage"), STAGES)
def test_an_ignored_window_is_refused(models, tmp_path, monkeypatch, mode, stage, dtype):
    def unwindowed(right, _):
        return lambda x, spec, *rest: right(x, dataclasses.replace(spec, window=NO_WINDOW), *rest)

    plant(monkeypatch, mode, "attention", unwindowed)
    with pytest.raises(StartupError, match=f"it ignores the sliding window, in {stage}"):
        Rig(models["qwen2"], tmp_path, dtype=dtype)


@pytest.mark.parametrize(("mode", "stage"), STAGES)
def test_layers_that_ignore_the_adapter_are_refused(models, tmp_path, monkeypatch, mode, stage):
    plant(monkeypatch, mode, "lora", lambda *_: LoopedLora([]))
    with pytest.raises(StartupError, match=f"qwen2 is not supported: .*, in {stage}"):
        Rig(models["qwen2"], tmp_path)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"quantize": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=lambda each: str(each)
)
def test_rounding_is_not_taken_for_a_fault(models, tmp_path, settings):
    for model in models.values():
        Rig(model, tmp_path, **settings).tenant()


@pytest.mark.parametrize(
    ("has_kernels", "not_native", "cause"),
    [
        (False, None, "needs the GPU kernels"),
        (True, "its activation is relu", "transformers backend: its activation is relu"),
    ],
)
def test_exact_is_refused_by_name_where_auto_is_not_exact(has_kernels, not_native, cause):
    assert not choose_numerics(WorkerSettings(), has_kernels, not_native)
    with pytest.raises(StartupError, match=f"--numerics exact cannot be kept here, since .*{cause}"):
        choose_numerics(WorkerSettings(numerics="exact"), has_kernels, not_native)


def test_exact_is_refused_on_a_cpu_and_for_full_fine_tuning(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="--numerics exact cannot be kept here"):
        Rig(tiny_model, tmp_path, numerics="exact")
    monkeypatch.setattr("engine.worker.model.model.choose_numerics", lambda *_: True)
    with pytest.raises(StartupError, match="training and sampling give different bits"):
        Rig(tiny_model, tmp_path, numerics="exact")
    monkeypatch.setattr("engine.worker.worker.self_check", lambda *_: None)
    (refused,) = Rig(tiny_model, tmp_path, numerics="exact").run(Attach("full", AdapterSpec(0, 0)))
    assert refused.message.startswith("full fine-tuning does not support --numerics exact")


def test_the_default_starts_where_the_bits_differ_and_says_that_it_is_not_exact(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.worker.model.model.choose_numerics", lambda *_: True)
    assert Rig(tiny_model, tmp_path).do(Inspect()).exact is False


def test_the_check_makes_no_copy_of_the_head_which_might_not_fit(tmp_path):
    worker = Rig(save_tiny_model(tmp_path / "model", "qwen3", vocab_size=20000), tmp_path).worker

    with torch.profiler.profile(profile_memory=True) as profile:
        self_check(worker.model, worker.cache)

    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < worker.model.module.get_output_embeddings().weight.nbytes / 2


@pytest.mark.parametrize(("family", "is_advised"), [("qwen3_5_moe_text", False), ("qwen3_next", True)])
def test_faster_libraries_are_advised_only_for_layers_that_will_serve(
    tmp_path, monkeypatch, caplog, family, is_advised
):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    transformers.logging.warning_once.cache_clear()

    Rig(save_tiny_model(tmp_path / "model", family, **NATIVE["qwen3_5_moe_text"]), tmp_path)

    assert ("flash-linear-attention" in caplog.text) == is_advised


def test_capped_attention_is_checked_with_its_cap_where_transformers_would_take_sdpa(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)  # as in 5.17
    rig = Rig(save_tiny_model(tmp_path / "model", "gemma2", attn_logit_softcapping=0.1), tmp_path)
    tenant = rig.tenant()
    command = train(tenant[0], [30])

    np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(rig.oracle(*tenant), command), atol=1e-4)


def test_fp8_may_be_further_off_where_logits_spread_widely_but_not_as_far_as_a_fault(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=8, initializer_range=0.4)
    with capture_logs() as lines:
        Rig(model, tmp_path, quantize="fp8")
    assert max(line.get("error", 0) for line in lines) > 0.8, lines

    plant(monkeypatch, Mode.SCORE, "attention", lambda right, _: lambda *arguments: -right(*arguments))
    with pytest.raises(StartupError, match="in training"):
        Rig(model, tmp_path, quantize="fp8")
