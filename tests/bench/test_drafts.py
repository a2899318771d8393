"""The benchmark's simulated acceptance, and its scripts for a trained head."""

import json
from itertools import pairwise

import pytest
import torch

from engine.bench import served_head, train_head
from engine.bench.coupling import agreement
from engine.bench.presets import PRESETS
from engine.bench.simulated_drafts import PUBLISHED_ACCEPTANCE, temperature_for
from engine.records.launch import WorkerSettings
from engine.worker.device import Device
from tests.bench.test_benchmark import planned


@pytest.mark.parametrize("acceptance", [0.5, PUBLISHED_ACCEPTANCE])
def test_the_temperature_gives_unrelated_logits_the_rate_that_was_asked_for(acceptance):
    torch.manual_seed(0)
    target, draft = torch.randn(2, 512, 8192) * 1.28 / temperature_for(acceptance, 1.28)
    rates = agreement([(target, draft)], Device(WorkerSettings(device="cpu"), 0))
    assert rates["shared noise, the server's two rounds"] == pytest.approx(acceptance, abs=0.02)
    assert rates["shared noise, one round"] == pytest.approx(acceptance, abs=0.02)
    assert rates["independent noise"] < 0.001


def test_a_trained_head_is_saved_so_that_a_worker_drafts_with_it(tiny_model, tmp_path, monkeypatch, capsys):
    flags = ["--base-model", str(tiny_model), "--samples", "1", "--new-tokens", "4", "--seconds", "0.1"]
    monkeypatch.setattr("sys.argv", ["train_head", str(tmp_path / "model"), *flags])
    train_head.main()
    rates = json.loads(capsys.readouterr().out)
    assert rates["independent noise"] < rates["shared noise, one round"] < rates["bound, 1 - TV"]
    monkeypatch.setattr("sys.argv", ["served_head", str(tmp_path / "model"), "--samples", "2", "--new-tokens", "24"])
    served_head.main()
    served = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert served["depth 1"]["drafts"] > 50
    assert served["depth 3"]["accepted"] < served["depth 1"]["accepted"] < 1


@pytest.mark.parametrize(
    ("flags", "speculation"),
    [
        (["--preset", "gemma4-31b"], ["off"]),
        (["--preset", "gemma4-31b", "--serve-flags=--speculation auto"], ["off", "auto"]),
        (["--preset", "qwen3.5-9b", "--simulated-acceptance"], []),
        (["--preset", "cpu"], []),
    ],
)
def test_random_weights_take_no_drafts_unless_that_is_asked_for(flags, speculation, monkeypatch, tmp_path):
    given = planned(monkeypatch, tmp_path, *flags).server_flags
    assert [value for flag, value in pairwise(given) if flag == "--speculation"] == speculation


def test_simulated_acceptance_adds_a_head_and_is_only_for_rl_steps(monkeypatch, tmp_path):
    plan = planned(monkeypatch, tmp_path, "--preset", "qwen3.5-9b", "--simulated-acceptance")
    assert {"tail", "turns", "reason"} <= set(plan.names) <= {"tail", "turns", "reason", "agent"}
    assert plan.preset.source["text_config"]["mtp_num_hidden_layers"] == 1
    assert plan.preset.tail.temperature > PRESETS["qwen3.5-9b"].tail.temperature == 1
