"""The presets' shapes, their floors, and the baselines on hybrids and experts."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine.bench.baselines import generate, training
from engine.bench.baselines.experts import add_expert_adapters
from engine.bench.floors import CARDS, Floors
from engine.bench.model import expert_modules, prepare_model
from engine.bench.presets import PRESETS
from engine.bench.shapes import GEMMA4_E4B, QWEN4_35B_A3B, TINY_HYBRID, first_layers, with_text_config
from engine.bench.workloads.episodes import reply_lengths
from engine.bench.workloads.routing import routing
from engine.records.weights import LORA_ALPHA

WITH_EXPERTS = ["tiny-hybrid", "tiny-gpt-oss", "tiny-gemma4"]


def model_of(name, tmp_path):
    return prepare_model(PRESETS[name], tmp_path / "model", shared_weights=False, timeout_s=60)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-0.6b", 0.596),
        ("qwen3-8b", 8.19),
        ("qwen3.5-4b", 4.21),
        ("qwen3.5-9b", 8.95),
        ("qwen3.8-27b", 26.9),
        ("qwen3.6-35b-a3b", 34.7),
        ("qwen4-35b-a3b", 55.6),  # with 20.5 in its n-gram table, and transformers' default sizes
        ("qwen3-30b-a3b", 30.5),
        ("gpt-oss-20b", 20.9),
        ("ministral-3-8b", 8.49),
        ("mistral-small-24b", 23.57),
        ("gemma4-e4b", 7.46),
        ("gemma4-31b", 30.7),
        ("gemma4-26b-a4b", 25.2),
    ],
)
def test_the_gpu_presets_have_the_published_sizes(name, billions, tmp_path):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_of(name, tmp_path).source))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=2e-3)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("qwen3-8b", "", {"tenants": 22700, "decode": 10100, "reason": 24.3, "agent": 1.62}),
        ("qwen3.5-4b", "", {"tenants": 40800, "decode": 16400}),
        ("gemma4-e4b", "", {"tenants": 36900, "decode": 16700, "reason": 14.9}),
        ("gpt-oss-20b", "", {"tenants": 47500, "decode": 4550}),
        ("gpt-oss-20b", "--quantize=mxfp4", {"tenants": 47500, "decode": 13600}),
        ("qwen3-8b", "--no-fsync --quantize fp8 --kv-cache-dtype fp8", {"tenants": 41900, "decode": 17700}),
    ],
)
def test_floors_are_those_worked_out_on_paper(name, flags, expected, tmp_path):
    floors = Floors(model_of(name, tmp_path).source, CARDS["H100 80GB HBM3"], flags.split()).figures(PRESETS[name])
    assert {each.workload: each.median for each in floors if each.workload in expected} == pytest.approx(
        expected, rel=0.02
    )


@pytest.mark.parametrize(("layers", "shared"), [(4, 0), (8, 2), (12, 5), (42, 18)])
def test_a_cut_of_the_e_series_has_layers_to_take_its_shared_keys_from(layers, shared):
    config = AutoConfig.for_model(**first_layers(GEMMA4_E4B, layers))
    assert config.kv_sharing_modes.count("reuse") == shared


def test_the_tail_has_the_lengths_that_the_manual_states():
    lengths = reply_lengths(PRESETS["qwen3.5-9b"].tail)
    assert (lengths.shape, lengths.sum(), lengths.max()) == ((16, 8), 96_630, 3_500)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_grouped_adapters_equal_experts_with_the_adapters_merged(name, tmp_path):
    source, rank = model_of(name, tmp_path), 4
    adapted, merged = source.load("cpu", "float32"), source.load("cpu", "float32")
    add_expert_adapters(adapted, rank)
    tokens = torch.arange(40).view(2, 20)
    with torch.no_grad():
        before = merged(tokens).logits
        for ours, theirs in zip(expert_modules(adapted).values(), expert_modules(merged).values(), strict=True):
            gate_up = ours.gate_up_a @ ours.gate_up_b.normal_(std=0.02)
            down = ours.down_a @ ours.down_b.normal_(std=0.02)
            for weight, change in ((theirs.gate_up_proj, gate_up), (theirs.down_proj, down)):
                weight += LORA_ALPHA / rank * (change if theirs.is_transposed else change.mT)
        expected = merged(tokens).logits
        assert not torch.allclose(before, expected, atol=1e-2)
        torch.testing.assert_close(adapted(tokens).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_every_baseline_runs_on_hybrids_and_experts(name, tmp_path):
    preset, model = replace(PRESETS[name], laps=1), model_of(name, tmp_path)
    figures = [
        *training.plain(4, {"tenants": preset.tenants}, preset, model),
        *training.tuned(4, {"solo": preset.solo}, preset, model),
        *generate.generate(preset, model),
    ]
    assert [each.name for each in figures] == ["PEFT", "tuned PEFT", "PEFT generate, one adapter"]
    read, load = routing(preset, model)
    assert 25 <= read.median <= 100
    assert 1 <= load.median < 4


def test_the_baselines_run_on_gated_streams(tmp_path):
    source = TINY_HYBRID | {"architectures": QWEN4_35B_A3B["architectures"], "model_type": "qwen4_moe"}
    ngrams = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 100}
    preset = replace(
        PRESETS["tiny-hybrid"], laps=1, source=with_text_config(source, model_type="qwen4_moe_text", **ngrams)
    )
    model = prepare_model(preset, tmp_path / "model", shared_weights=False, timeout_s=60)
    figures = [*training.tuned(4, {"tenants": preset.tenants}, preset, model), *generate.generate(preset, model)]
    assert [each.name for each in figures] == ["tuned PEFT", "PEFT generate, one adapter"]


def test_a_baseline_that_runs_out_of_memory_recomputes_its_activations(tmp_path, monkeypatch):
    learn = training._learn

    def fail_once(*_):
        monkeypatch.setattr(training, "_learn", learn)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(training, "_learn", fail_once)
    preset = replace(PRESETS["tiny-hybrid"], laps=1)
    (figure,) = training.tuned(4, {"solo": preset.solo}, preset, model_of("tiny-hybrid", tmp_path))
    assert figure.details == {"recomputes_activations": True}
