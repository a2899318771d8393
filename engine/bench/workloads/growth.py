"""Measures whether a token costs more, or the scheduler takes a larger share, under ten times the load."""

from collections.abc import Iterator
from dataclasses import replace

from engine.bench.laps import Laps
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.workloads.throughput import NEXT_STEP_QUEUED, sample, train

_TIMES = 10


def growth(rig: Rig) -> Iterator[Figure]:
    training, decoding = rig.preset.tenants, rig.preset.decode
    more_tenants = replace(training, tenants=_TIMES * training.tenants)
    more_sequences = replace(decoding, sequences=_TIMES * decoding.sequences)
    yield from _figures("training", train(rig, training))
    yield from _figures(f"{_TIMES}x tenants", train(rig, more_tenants), "training")
    yield from _figures(f"{_TIMES}x queued requests", train(rig, training, _TIMES * NEXT_STEP_QUEUED), "training")
    yield from _figures("decoding", sample(rig, decoding))
    yield from _figures(f"{_TIMES}x sequences", sample(rig, more_sequences), "decoding")


def _figures(name: str, laps: Laps, *against: str) -> Iterator[Figure]:
    yield laps.figure("growth", name, against)
    yield Figure("growth", f"{name}: worker's scheduler", "% of the time", [100 * laps.shares["scheduling"]])
    yield Figure("growth", f"{name}: server process", "% of a core", [100 * laps.shares["server_cpu"]])
