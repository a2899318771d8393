"""Measures what fits on one device: a very long sequence, and more tenants than it has slots."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import tinker

from engine.bench.children import BenchError
from engine.bench.data import supervised
from engine.bench.floors import FLOOR
from engine.bench.laps import run_laps
from engine.bench.report import RATE, Figure
from engine.bench.rig import Rig
from engine.bench.target import TargetServer
from engine.bench.workloads.latency import elapsed_ms
from engine.bench.workloads.tenants import submit_step, training


def longest(rig: Rig) -> Iterator[Figure]:
    """Times one step at each length, shortest first, until the server refuses one."""
    trained = 0
    details = {}
    for tokens in sorted(rig.preset.long_sequences):
        outcome = rig.client(partial(_step_ms_or_refusal, tokens))
        if isinstance(outcome, str):
            if not trained:
                raise BenchError(f"a sequence of {tokens:,} tokens did not train: {outcome}")
            details = {"refused_tokens": tokens, "reason": outcome}
            break
        trained = tokens
        name = f"one sequence of {tokens:,} tokens"
        peak = rig.read().usage.peak_memory_bytes
        yield Figure("longest", name, RATE, [1000 * tokens / outcome], step_ms=[outcome], peak_memory_bytes=peak)
    yield Figure("longest", "longest that trained", "tokens", [trained], details=details)


def crowd(rig: Rig) -> Iterator[Figure]:
    """Measures many tenants that are all busy, and each take one step in a lap."""
    shape = replace(rig.preset.tenants, tenants=rig.preset.crowd_tenants)
    laps = run_laps(rig, partial(training, shape, 1), shape.tenants, lap_s=0)
    resident = max(len(reading.usage.resident) for reading in laps.readings)
    name = f"{shape.tenants} tenants of rank {shape.rank or rig.preset.rank}, {resident} resident"
    yield laps.figure("crowd", name, against=(FLOOR,))


def memory(rig: Rig) -> Iterator[Figure]:
    for workload in (longest, crowd):
        for figure in workload(rig):
            yield replace(figure, workload="memory")


def _step_ms_or_refusal(tokens: int, target: TargetServer) -> float | str:
    data = supervised([np.random.default_rng(0).integers(target.vocab_size, size=tokens + 1)])
    with target.connect() as service:
        trainer = target.create(service)
        try:
            return elapsed_ms(lambda: submit_step(trainer, data)())
        except (tinker.TinkerError, ValueError) as error:
            return str(error)
