"""Measures what it costs to lose nothing: throughput, disk writes, and the wait after a crash."""

import os
import signal
from collections.abc import Iterator
from functools import partial
from statistics import fmean

from engine.bench.children import BenchError
from engine.bench.data import batches, supervised
from engine.bench.laps import Laps, run_laps
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.target import TargetServer
from engine.bench.workloads.latency import elapsed_ms
from engine.bench.workloads.tenants import reinforcing, submit_step
from engine.bench.workloads.throughput import train
from engine.scheduling.training.snapshots import SHORTEST_INTERVAL_S, replay_s_worth

# A replay would repeat these kinds of a worker's work.
_REPLAYED_WORK = ("train", "steps")
_STEPS_BEFORE_CRASH = 10


def durability(rig: Rig) -> Iterator[Figure]:
    """Yields the cost of the default settings.

    No snapshot falls due in a short run, so one server takes them often, and their cost is scaled down.
    """
    journal = _measure(rig, "journal")
    recovery_ms = rig.client(partial(_recovery_ms, rig.admin("GET", "runtime")["worker_pids"]))
    yield Figure("durability", f"worker killed after {_STEPS_BEFORE_CRASH} steps, to the next", "ms", [recovery_ms])

    interval_s = rig.preset.lap_s
    rig.serve("--snapshot-interval", str(interval_s))
    snapshots = _measure(rig, f"journal, snapshot every {interval_s:g} s")
    rig.serve("--no-fsync", "--snapshot-interval", "1e9")
    unflushed = _measure(rig, "nothing flushed")

    for name in journal:
        figures = journal[name], snapshots[name]
        yield from (*figures, unflushed[name])
        # The scale uses the snapshots that were really taken. They go one at a time, so they are fewer than fell due.
        if not (taken_a_second := snapshots[name].details["snapshots_a_second"]):
            raise BenchError("no snapshot ended within the laps: raise --lap-seconds")
        scale = _default_snapshots_a_second(*figures) / taken_a_second
        weights = 1 - scale, scale
        kept = fmean([figure.median for figure in figures], weights) / unflushed[name].median
        written = fmean([figure.details["written_gb_an_hour"] for figure in figures], weights)
        yield Figure("durability", f"{name}: cost by default", "% of tokens/s", [100 * (1 - kept)])
        yield Figure("durability", f"{name}: written by default", "GB an hour", [written])


def _default_snapshots_a_second(journal: Figure, snapshots: Figure) -> float:
    """Returns the rate at which a long run of this workload takes them under default settings."""
    size_bytes = snapshots.details["snapshot_bytes_a_second"] / snapshots.details["snapshots_a_second"]
    training_share = sum(journal.details["time_shares"].get(kind, 0) for kind in _REPLAYED_WORK)
    return float(min(journal.details["tenants"] / SHORTEST_INTERVAL_S, training_share / replay_s_worth(size_bytes)))


def _measure(rig: Rig, setting: str) -> dict[str, Figure]:
    def figure(name: str, laps: Laps) -> Figure:
        first, last = laps.readings[0], laps.readings[-1]
        took_s = last.at_s - first.at_s
        return laps.figure(
            "durability",
            f"{name}: {setting}",
            written_gb_an_hour=(last.written_bytes - first.written_bytes) / took_s * 3600 / 1e9,
            snapshots_a_second=(last.snapshots - first.snapshots) / took_s,
            snapshot_bytes_a_second=(last.snapshot_bytes - first.snapshot_bytes) / took_s,
        )

    return {
        "tenants": figure("tenants", train(rig, rig.preset.tenants)),
        "rl": figure("rl", run_laps(rig, reinforcing, rig.preset.tenants.tenants)),
    }


def _recovery_ms(worker_pids: list[int], target: TargetServer) -> float:
    data = map(supervised, batches(target.preset.tenants, target.vocab_size, tenant=0))
    with target.connect() as service:
        trainer = target.create(service)
        for _ in range(_STEPS_BEFORE_CRASH):
            submit_step(trainer, next(data))()
        for pid in worker_pids:
            os.kill(pid, signal.SIGKILL)
        return elapsed_ms(submit_step(trainer, next(data)))
