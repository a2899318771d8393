"""Runs the benchmark. Workloads share one server, and each baseline has the device to itself."""

import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from engine.bench.baselines import VLLM_SAMPLER, generate, training, unsloth, vllm
from engine.bench.children import stream_from_child
from engine.bench.floors import CARDS, Floors
from engine.bench.model import BenchModel, prepare_model
from engine.bench.presets import Plan, Preset, TrainingShape
from engine.bench.replicas import labelled, sized_for
from engine.bench.report import Figure, Report
from engine.bench.rig import Rig
from engine.bench.shapes import text_config
from engine.bench.tokenizer import write_tokenizer
from engine.bench.workloads import (
    copying,
    deep,
    durability,
    growth,
    latency,
    memory,
    neighbours,
    numerics,
    rl_step,
    routing,
    throughput,
    tools,
)
from engine.records.errors import StartupError

# Only these workloads need a tokenizer, which takes seconds to make and to load.
_CHATTING = frozenset({"tools", "rollouts"})


def _served(workload: Callable[[Rig], Iterable[Figure]]) -> Callable[[Rig], Iterable[Figure]]:
    def measure(rig: Rig) -> Iterable[Figure]:
        rig.serve()
        return workload(rig)

    return measure


def _alone(baseline: Callable[[Preset, BenchModel], Iterable[Figure]], rig: Rig) -> Iterator[Figure]:
    rig.stop()
    return stream_from_child(partial(baseline, rig.preset, rig.model), rig.timeout_s, rig.preset.device)


def _training_workloads(rig: Rig) -> dict[int, dict[str, TrainingShape]]:
    """Returns this run's training workloads, or else both, by rank. Each rank takes a baseline a process of its own."""
    both = {"tenants": rig.preset.tenants, "solo": rig.preset.solo}
    by_rank: dict[int, dict[str, TrainingShape]] = {}
    for name in [name for name in both if name in rig.plan.names] or both:
        by_rank.setdefault(both[name].rank or rig.preset.rank, {})[name] = both[name]
    return by_rank


def _training_baseline(
    baseline: Callable[[int, dict[str, TrainingShape], Preset, BenchModel], Iterable[Figure]], rig: Rig
) -> Iterator[Figure]:
    for rank, workloads in _training_workloads(rig).items():
        yield from _alone(partial(baseline, rank, workloads), rig)


def _unsloth(rig: Rig) -> Iterator[Figure]:
    for rank, workloads in _training_workloads(rig).items():
        yield from unsloth.unsloth(rig, rank, workloads)


def _vllm_sampler(rig: Rig) -> list[Figure]:
    """Measures the same server and requests with vLLM as the sampler. vLLM pads every adapter to the rank limit."""
    rig.serve("--sampler", "vllm", "--max-lora-rank", str(rig.preset.rank))
    return [throughput.sample(rig, rig.preset.decode).figure("decode", VLLM_SAMPLER)]


MEASUREMENTS: dict[str, Callable[[Rig], Iterable[Figure]]] = {
    "start": _served(latency.start),
    "latency": _served(latency.latency),
    "numerics": _served(numerics.numerics),
    "tenants": _served(throughput.tenants),
    "solo": _served(throughput.solo),
    "decode": _served(throughput.decode),
    "top-p": _served(throughput.top_p),
    "ladder": _served(throughput.ladder),
    "deep": _served(deep.deep),
    "tools": _served(tools.tools),
    "reason": _served(rl_step.reason),
    "agent": _served(rl_step.agent),
    "tail": _served(rl_step.tail),
    "turns": _served(rl_step.turns),
    "rollouts": _served(rl_step.rollouts),
    "deepest": _served(deep.deepest),
    "copy": copying.copying,
    "rl": _served(throughput.rl),
    "sweep": _served(throughput.sweep),
    "growth": _served(growth.growth),
    "requests": _served(throughput.requests),
    "neighbours": _served(neighbours.neighbours),
    "longest": _served(memory.longest),
    "crowd": _served(memory.crowd),
    "memory": _served(memory.memory),
    "restart": _served(latency.restart),
    "durability": _served(durability.durability),
    "routing": partial(_alone, routing.routing),
    "peft": partial(_training_baseline, training.plain),
    "tuned-peft": partial(_training_baseline, training.tuned),
    "generate": partial(_alone, generate.generate),
    "vllm": vllm.vllm,
    "unsloth": _unsloth,
    "vllm-sampler": _vllm_sampler,
}


def run(plan: Plan) -> Report:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    preset, timeout_s = plan.preset, plan.timeout_s
    setup = _describe_machine(preset.device)
    report = Report(plan.output, setup | {"preset": asdict(preset), "server_flags": plan.server_flags})
    with tempfile.TemporaryDirectory(prefix="warmloop-bench-") as scratch:
        shared_weights = "numerics" in plan.names and preset.oracle_fits
        model = prepare_model(preset, Path(scratch, "model"), shared_weights=shared_weights, timeout_s=timeout_s)
        if _CHATTING.intersection(plan.names) and not isinstance(preset.source, str):
            write_tokenizer(Path(model.source), model.vocab_size, text_config(preset.source)["eos_token_id"])
        rig = Rig(plan, model, Path(scratch))
        for card in [card for name, card in CARDS.items() if name in setup["hardware"]]:
            for floor in Floors(model.source, card, plan.server_flags).figures(preset):
                if floor.workload in plan.names:
                    report.add(floor)
        try:
            for rig.replicas, name in product(preset.replicas or [None], plan.names):
                rig.preset = replace(sized_for(preset, rig.replicas), laps=plan.laps.get(name, preset.laps))
                _take(name, rig, report, console)
        finally:
            rig.stop()
    return report


def _take(name: str, rig: Rig, report: Report, console: Console) -> None:
    console.print(f"{time.strftime('%X')} {name}")
    try:
        for figure in MEASUREMENTS[name](rig):
            if rig.replicas:
                figure = labelled(figure, rig.replicas, rig.preset.replicas[0])
            if rig.plan.simulated_acceptance or rig.preset.is_simulated:
                figure = replace(figure, unit=f"{figure.unit} (simulated)")
            report.add(figure)
            console.print(f"  {report.line(figure)}")
    except Exception as error:
        report.fail(name, f"{type(error).__name__}: {error}")
        console.print(f"  failed: {report.failures[name]}")
        # What it left behind on the server would distort the next one.
        rig.stop()


def _describe_machine(device: str) -> dict[str, Any]:
    if device == "cuda" and not torch.cuda.is_available():
        raise StartupError("this preset needs a GPU, and torch finds none; use `--preset cpu`")
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    versions = {package: version(package) for package in ("torch", "transformers", "peft", "tinker")}
    return {"hardware": hardware, "python": platform.python_version(), **versions}
