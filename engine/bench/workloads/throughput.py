"""Measures tokens a second in training, in sampling and in both at once."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from engine.bench.baselines import DECODING_BASELINES, TRAINING_BASELINES, VLLM
from engine.bench.floors import FLOOR
from engine.bench.laps import Laps, run_laps
from engine.bench.presets import DecodingShape, TrainingShape
from engine.bench.report import RATE, Figure
from engine.bench.rig import Rig
from engine.bench.workloads.tenants import decoding, reinforcing, training

NEXT_STEP_QUEUED = 2

_SAMPLER = "built-in sampler"
_TOP_P = 0.95


def train(rig: Rig, shape: TrainingShape, in_flight: int = NEXT_STEP_QUEUED) -> Laps:
    return run_laps(rig, partial(training, shape, in_flight), shape.tenants)


def sample(rig: Rig, shape: DecodingShape) -> Laps:
    return run_laps(rig, partial(decoding, shape), shape.adapters)


def tenants(rig: Rig) -> Iterator[Figure]:
    return _three_ways(rig, "tenants", rig.preset.tenants)


def solo(rig: Rig) -> Iterator[Figure]:
    return _three_ways(rig, "solo", rig.preset.solo)


def _three_ways(rig: Rig, workload: str, shape: TrainingShape) -> Iterator[Figure]:
    queued = train(rig, shape)
    yield queued.figure(workload, "next step queued", (FLOOR, *TRAINING_BASELINES))
    if rig.replicas:
        # One figure is enough to compare numbers of replicas.
        return
    yield Figure(workload, "worker alone", RATE, queued.worker_rates, TRAINING_BASELINES)
    yield train(rig, shape, in_flight=1).figure(workload, "one step at a time", TRAINING_BASELINES)


def decode(rig: Rig) -> Iterator[Figure]:
    yield sample(rig, rig.preset.decode).figure("decode", _SAMPLER, (FLOOR, *DECODING_BASELINES))


def ladder(rig: Rig) -> Iterator[Figure]:
    for shape in rig.preset.ladder:
        laps = run_laps(rig, partial(decoding, shape), shape.adapters, lap_s=0)
        yield laps.figure("ladder", shape.label(), (shape.label(FLOOR), shape.label(VLLM)))


def top_p(rig: Rig) -> Iterator[Figure]:
    yield sample(rig, replace(rig.preset.decode, top_p=_TOP_P)).figure("decode", f"top-p {_TOP_P}", (_SAMPLER,))


def rl(rig: Rig) -> Iterator[Figure]:
    for count in rig.preset.rl_tenants:
        laps = run_laps(rig, reinforcing, count)
        yield laps.figure("rl", _count(count), against=(_count(1),))


def sweep(rig: Rig) -> Iterator[Figure]:
    for count in rig.preset.sweep_tenants:
        laps = train(rig, replace(rig.preset.tenants, tenants=count))
        yield laps.figure("sweep", _count(count), against=(_count(1),))


def requests(rig: Rig) -> Iterator[Figure]:
    """Measures the server process's own limit, with one-token samples that never fill the worker."""
    laps = sample(rig, replace(rig.preset.decode, adapters=8, sequences=256, prompt_tokens=1, new_tokens=1))
    yield Figure("requests", "one-token samples", "requests/s", laps.rates, details=laps.shares)
    yield Figure("requests", "server process", "% of a core", [100 * laps.shares["server_cpu"]])
    cpu_s = laps.readings[-1].server_cpu_s - laps.readings[0].server_cpu_s
    answered = sum(step.tokens for steps in laps.steps for step in steps)
    yield Figure("requests", "server's CPU time", "ms a request", [1000 * cpu_s / answered])


def _count(tenants: int) -> str:
    return "1 tenant" if tenants == 1 else f"{tenants} tenants"
