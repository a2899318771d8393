"""The benchmark's comparison of numbers of replicas, and the simulated workers that stand in for H100s."""

import json
from dataclasses import replace

import pytest

from engine.bench import run
from engine.bench.presets import PRESETS, Plan, RolloutShape
from engine.bench.replicas import labelled, sized_for
from engine.bench.report import RATE, SECONDS, Figure, Report


def test_weak_scaling_multiplies_the_work_and_only_rates_are_compared(tmp_path):
    node, cpu = PRESETS["simulated-node"], PRESETS["cpu-replicas"]
    assert sized_for(node, 8).turns == replace(PRESETS["qwen3.5-9b"].turns, prompts=64)
    assert sized_for(cpu, 2).decode == PRESETS["cpu"].decode

    report = Report(tmp_path / "bench.json", {})
    for replicas, rate, step_s in ((1, 100, 20), (8, 750, 21)):
        report.add(labelled(Figure("turns", "episodes", RATE, [rate]), replicas, 1))
        report.add(labelled(Figure("turns", "step", SECONDS, [step_s]), replicas, 1))
    assert list(map(report.ratios, report.figures)) == [{}, {}, {"episodes, 1 replica": 7.5}, {}]


@pytest.mark.slow
def test_two_simulated_replicas_take_an_h100s_time_for_an_rl_step(tmp_path):
    # Each task is large enough to be a sub-batch, so weights, a version and a gradient all pass between the replicas.
    shape = RolloutShape(prompts=1, samples=8, prompt_tokens=1024, new_tokens=8, turns=2, tool_tokens=1600)
    preset = replace(PRESETS["simulated-node"], turns=shape, replicas=(2,), agent_processes=2)
    run.run(Plan(preset, ("turns",), tmp_path / "bench.json", timeout_s=200))

    written = json.loads((tmp_path / "bench.json").read_text())
    assert written["failures"] == {}
    figures = {each["name"].removesuffix(", 2 replicas"): each for each in written["figures"]}
    assert all(each["unit"].endswith("(simulated)") for each in figures.values())
    assert figures["step"]["details"]["tokens"] == 16 * (1024 + 1600 + 2 * 8)
    assert figures["prompts from the cache"]["median"] > 40
    # A busy machine can only add to the devices' time. An H100 trains fewer than 16,000 tokens a second.
    assert figures["step"]["details"]["worker_busy_s"]["train"] > 2 * (1024 + 8 * 1600) / 16_000
    assert "gave up" not in (tmp_path / "bench.log").read_text()
