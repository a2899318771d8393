"""Runs many tenants at once through the SDK, and times them in laps.

All tenants start a lap together and take steps until its time is up. Its rate is all their tokens over the time until
the last one has finished, so filling and emptying the queues counts against it. The first lap only warms up.
"""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple, TypeAlias

import tinker

from engine.bench.children import CONTEXT, BenchError, child
from engine.bench.report import RATE, Figure
from engine.bench.rig import Reading, Rig
from engine.bench.target import TargetServer

# A loop takes at least one step, and more while its argument returns true. It yields each step's tokens as that ends.
Loop: TypeAlias = Callable[[Callable[[], bool]], Iterator[int]]
# This sets up the tenant with the given index, and returns its loop.
TenantSetup: TypeAlias = Callable[[TargetServer, tinker.ServiceClient, int], Loop]


class TimedStep(NamedTuple):
    lap: int
    # Both times are on the monotonic clock, which all processes share.
    started_s: float
    ended_s: float
    tokens: int


@dataclass(frozen=True)
class Laps:
    """The steps that tenants took in the timed laps, and the server's readings between them."""

    # There is one list for each tenant.
    steps: list[list[TimedStep]]
    # There is a reading before each lap, and one after the last.
    readings: list[Reading]

    @property
    def rates(self) -> list[float]:
        laps = [[s for steps in self.steps for s in steps if s.lap == lap] for lap in range(len(self.readings) - 1)]
        return [
            sum(s.tokens for s in lap) / (max(s.ended_s for s in lap) - min(s.started_s for s in lap)) for lap in laps
        ]

    @property
    def worker_rates(self) -> list[float]:
        """Each lap's trained tokens, divided by the time that the worker says it was busy."""
        return [
            (after.usage.trained_tokens - before.usage.trained_tokens) / sum(after.busy_since(before).values())
            for before, after in zip(self.readings, self.readings[1:], strict=False)
        ]

    @property
    def shares(self) -> dict[str, float]:
        """The share of the laps' time that each kind of work took in the worker, and the server process's CPU time."""
        first, last = self.readings[0], self.readings[-1]
        spent_s = last.busy_since(first) | {"server_cpu": last.server_cpu_s - first.server_cpu_s}
        return {kind: seconds / (last.at_s - first.at_s) for kind, seconds in spent_s.items()}

    def figure(self, workload: str, name: str, against: tuple[str, ...] = (), **details: Any) -> Figure:
        step_ms = [1000 * statistics.median(s.ended_s - s.started_s for s in steps) for steps in self.steps]
        details |= {"tenants": len(self.steps), "time_shares": self.shares}
        peak = self.readings[-1].usage.peak_memory_bytes
        return Figure(workload, name, RATE, self.rates, against, step_ms, peak, details)


def run_laps(rig: Rig, tenant: TenantSetup, tenants: int, *, lap_s: float | None = None) -> Laps:
    lap_s = rig.preset.lap_s if lap_s is None else lap_s
    durations_s = [lap_s / 4, *[lap_s] * rig.preset.laps]
    # The SDK does its work on one thread of each process, which a fast server would wait for.
    processes = min(tenants, max(1, (os.cpu_count() or 1) - 4))
    barrier = CONTEXT.Barrier(tenants + 1, timeout=rig.timeout_s)
    host = partial(_host_tenants, rig.target, tenant, barrier, durations_s)
    readings = []
    with ExitStack() as stack:
        shares = [range(first, tenants, processes) for first in range(processes)]
        results = [stack.enter_context(child(partial(host, share), rig.timeout_s)) for share in shares]
        with suppress(threading.BrokenBarrierError):
            for _ in range(len(durations_s) + 1):
                barrier.wait()
                readings.append(rig.read())
                barrier.wait()
        steps = [steps for result in results for steps in result()]
    if barrier.broken:
        raise BenchError(f"a lap took more than {rig.timeout_s:g} s")
    return Laps(steps, readings[1:])


def _host_tenants(
    target: TargetServer, tenant: TenantSetup, barrier: Barrier, durations_s: list[float], indices: range
) -> list[list[TimedStep]]:
    with ThreadPoolExecutor(len(indices)) as threads:
        return list(threads.map(partial(_run_tenant, target, tenant, barrier, durations_s), indices))


def _run_tenant(
    target: TargetServer, tenant: TenantSetup, barrier: Barrier, durations_s: list[float], index: int
) -> list[TimedStep]:
    def line_up() -> None:
        barrier.wait()
        # The server is read between the two barriers.
        barrier.wait()

    steps = []
    try:
        with target.connect() as service:
            loop = tenant(target, service, index)
            for lap, duration_s in enumerate(durations_s, start=-1):
                line_up()
                steps += _run_lap(loop, lap, duration_s)
            line_up()
    except threading.BrokenBarrierError:
        # Whoever broke the barrier reports the reason.
        pass
    except Exception:
        barrier.abort()
        raise
    return [step for step in steps if step.lap >= 0]


def _run_lap(loop: Loop, lap: int, duration_s: float) -> list[TimedStep]:
    steps = []
    started_s = time.monotonic()
    deadline_s = started_s + duration_s
    for tokens in loop(lambda: time.monotonic() < deadline_s):
        steps.append(TimedStep(lap, started_s, time.monotonic(), tokens))
        started_s = steps[-1].ended_s
    return steps
