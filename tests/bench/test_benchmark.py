"""The benchmark's arithmetic, and that one failure loses no other figure."""

import json
import os
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from rich.console import Console

from engine.bench import run
from engine.bench.baselines import training
from engine.bench.children import BenchError, in_child
from engine.bench.data import batches, supervised, token_count
from engine.bench.floors import Card
from engine.bench.laps import Laps, TimedStep
from engine.bench.model import skeleton
from engine.bench.presets import MEASUREMENT_NAMES, PRESETS, Plan
from engine.bench.report import RATE, Figure, Report
from engine.bench.rig import Reading
from engine.cli import main
from engine.records.wire import Usage


def reading(at_s, trained_tokens, **busy_s):
    usage = Usage("cpu", 0, 7, 0, (), 0, (), 0, trained_tokens, 0, busy_s)
    return Reading(at_s, usage, server_cpu_s=at_s / 10, written_bytes=0, snapshots=0, snapshot_bytes=0)


def test_a_laps_rate_is_all_tokens_over_the_time_until_the_last_tenant_ends():
    fast = [TimedStep(0, 0, 1, 100), TimedStep(0, 1, 2, 100), TimedStep(1, 5, 6, 50)]
    slow = [TimedStep(0, 0, 4, 200), TimedStep(1, 5, 7, 50)]
    readings = [reading(0, 1000, train=9), reading(5, 1400, train=10, steps=1), reading(10, 1500, train=11, steps=1)]
    laps = Laps([fast, slow], readings)

    assert laps.rates == [100, 50]
    assert laps.worker_rates == [200, 100]
    assert laps.shares == {"train": 0.2, "steps": 0.1, "server_cpu": 0.1}
    assert laps.figure("tenants", "x").step_ms == [1000, 3000]


def test_the_tokens_counted_are_those_sent():
    batch = next(batches(PRESETS["qwen3-8b"].tenants, 100, tenant=0))
    assert token_count(batch) == sum(datum.model_input.length for datum in supervised(batch))


def test_a_ratio_is_against_the_baseline_of_the_same_workload(tmp_path):
    report = Report(tmp_path / "bench.json", {})
    report.add(Figure("solo", "ours", RATE, [10, 30, 1000], against=("PEFT", "not run")))
    report.add(Figure("solo", "PEFT", RATE, [15]))
    report.add(Figure("tenants", "PEFT", RATE, [1]))

    assert json.loads(report.path.read_text())["figures"][0]["ratios"] == {"PEFT": 2}
    console = Console(width=200, record=True)
    console.print(report.table())
    assert "30 tokens/s  10 to 1,000  2.00x PEFT" in console.export_text()


def planned(monkeypatch, tmp_path, *words):
    plans = []
    monkeypatch.setattr("engine.cli.commands.bench.start_importing", lambda: None)
    monkeypatch.setattr(run, "run", lambda plan: plans.append(plan) or Report(plan.output, {}))
    main(["bench", "--output", str(tmp_path / "bench.json"), *words])
    return plans[0]


def test_the_command_cuts_a_shape_and_gives_a_workload_its_own_laps(monkeypatch, tmp_path):
    words = ["--preset", "qwen3.6-35b-a3b", "--layers", "4", "--rank", "16", "--serve-flags=--no-compile --no-fsync"]
    plan = planned(
        monkeypatch,
        tmp_path,
        *words,
        "--decode-tokens",
        "16",
        "32",
        "--only",
        "tenants",
        "solo",
        "reason:1",
        "--skip",
        "solo",
    )

    assert (plan.names, plan.laps) == (("tenants", "reason"), {"reason": 1})
    assert plan.server_flags[-2:] == ("--no-compile", "--no-fsync")
    text = plan.preset.source["text_config"]
    assert text["num_hidden_layers"] == 4
    assert text["layer_types"] == ["linear_attention"] * 3 + ["full_attention"]
    assert (plan.preset.rank, plan.preset.tenants.rank, plan.preset.decode.rank) == (16, None, None)
    assert (plan.preset.decode.prompt_tokens, plan.preset.decode.new_tokens, plan.preset.generated_tokens) == (
        16,
        32,
        32,
    )


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--only reasons", "'reasons' is not one of"),
        ("--only reason:0", "'0' is not a whole number"),
        ("--vllm-python no-python", "'no-python' is not a program"),
        ("--vllm-options []", "'[]' is not a JSON object"),
        ("--preset tiny --layers 3", "tiny has 2"),
        ("--preset cpu --layers 3", "only a preset's model of random weights"),
    ],
)
def test_a_wrong_choice_is_named(monkeypatch, tmp_path, capsys, words, reason):
    with pytest.raises(SystemExit) as exit_:
        planned(monkeypatch, tmp_path, *words.split())
    assert reason in f"{exit_.value.code} {capsys.readouterr().err}"


def test_a_peer_runs_by_default_only_where_it_is_installed(monkeypatch, tmp_path):
    (tmp_path / "unsloth.py").touch()
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} -S "$@"')
    python.chmod(0o700)
    pythons = ["--vllm-python", str(python), "--unsloth-python", str(python)]
    plan = planned(monkeypatch, tmp_path, "--preset", "qwen3-8b", *pythons)
    assert {"vllm", "unsloth"} & set(plan.names) == {"unsloth"}


def test_a_peft_baseline_names_the_package_that_a_hybrid_model_needs_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "fla", None)
    preset = replace(PRESETS["tiny-hybrid"], device="cuda")
    (tmp_path / "config.json").write_text(json.dumps(preset.source))
    model = SimpleNamespace(load=lambda *_: skeleton(str(tmp_path)))
    with pytest.raises(BenchError, match="pip install flash-linear-attention"):
        next(training.plain(2, {"solo": preset.solo}, preset, model))


def test_the_command_offers_every_measurement():
    assert tuple(run.MEASUREMENTS) == MEASUREMENT_NAMES


def test_a_failing_workload_keeps_its_figures_and_the_next_still_runs(tmp_path, monkeypatch):
    def failing(_rig):
        yield Figure("tenants", "before", RATE, [1])
        raise RuntimeError("out of memory")

    monkeypatch.setattr(
        run, "MEASUREMENTS", {"tenants": failing, "solo": lambda _: [Figure("solo", "next", RATE, [2])]}
    )
    run.run(Plan(PRESETS["tiny"], ("tenants", "solo"), tmp_path / "bench.json", timeout_s=60))

    written = json.loads((tmp_path / "bench.json").read_text())
    assert [figure["name"] for figure in written["figures"]] == ["before", "next"]
    assert written["failures"] == {"tenants": "RuntimeError: out of memory"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "timeout_s", "reason"),
    [
        (partial(int, "x"), 300, "ValueError: invalid literal"),
        (partial(os._exit, 1), 300, "died"),
        (partial(time.sleep, 300), 0.1, "no result after"),
    ],
)
def test_a_child_that_raises_dies_or_hangs_is_one_failure(call, timeout_s, reason):
    with pytest.raises(BenchError, match=reason):
        in_child(call, timeout_s, "cpu")


@pytest.mark.slow
def test_the_command_measures_a_real_server_beside_its_baselines(tmp_path, capsys, monkeypatch):
    # The first four would start seven more workers, and `memory` is `longest` and `crowd`.
    left_out = ("start", "copy", "durability", "restart", "memory", "routing", "vllm", "unsloth", "vllm-sampler")
    names = [name for name in MEASUREMENT_NAMES if name not in left_out]
    names.sort(key=lambda name: name != "reason")  # any workload can come first, on a cold server
    monkeypatch.setattr(run, "CARDS", {"cores": Card(1e12, 1e11)})
    output, plot = tmp_path / "bench.json", tmp_path / "sweep.png"
    brief = ["--laps", "1", "--lap-seconds", "0", "--long-sequences", "1024", "50000"]
    main(["bench", "--preset", "tiny", *brief, "--output", str(output), "--plot", str(plot), "--only", *names])

    figures = {(each["workload"], each["name"]): each for each in json.loads(output.read_text())["figures"]}
    assert {workload for workload, _ in figures} == set(names) - {"top-p", "peft", "tuned-peft", "generate"}
    assert figures["tenants", "next step queued"]["ratios"].keys() == {"floor", "PEFT", "tuned PEFT"}
    decoding = {"floor", "PEFT generate", "PEFT generate, one adapter"}
    assert figures["decode", "built-in sampler"]["ratios"].keys() == decoding
    assert figures["decode", "top-p 0.95"]["ratios"].keys() == {"built-in sampler"}
    assert figures["agent", "step"]["ratios"]["floor"] > 1
    for workload in ("reason", "tail", "turns", "rollouts"):
        assert figures[workload, "sampler against trainer"]["median"] < 1e-4
    assert 50 < figures["turns", "prompts from the cache"]["median"] < 100
    assert figures["ladder", "4 sequences"]["ratios"].keys() == {"floor, 4 sequences"}
    assert figures["deep", "2 sequences"]["ratios"].keys() == {"floor, 2 sequences"}
    assert figures["deepest", "1 sequence, prefill"]["median"] > 0
    assert figures["tools", "strict tools"]["ratios"].keys() == {"tools that are not strict"}
    assert figures["longest", "longest that trained"]["median"] == 1024
    assert figures["longest", "longest that trained"]["details"]["refused_tokens"] == 50000
    assert figures["neighbours", "slowest small request"]["median"] >= figures["neighbours", "small step"]["median"] > 0
    assert len(figures["neighbours", "finishing a greedy session"]["values"]) == 8
    assert ("crowd", "6 tenants of rank 8, 4 resident") in figures
    assert figures["numerics", "sampler against trainer"]["median"] < 1e-4
    assert figures["numerics", "logprobs against float32 PEFT"]["median"] < 1e-4
    assert figures["numerics", "gradients against float32 PEFT"]["median"] < 0.01
    assert "worker alone" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
