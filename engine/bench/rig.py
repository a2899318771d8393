"""Runs the server under measurement. One process serves workload after workload, until other flags are needed."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from engine.bench.child_server import API_KEY, CLI, ChildServer
from engine.bench.children import BenchError, in_child
from engine.bench.model import BenchModel
from engine.bench.presets import Plan
from engine.bench.target import KEYS, TargetServer
from engine.records.wire import Usage

T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    """The server's counters at one moment."""

    at_s: float
    usage: Usage
    server_cpu_s: float
    # This counts the server's and its workers' writes. It is 0 on macOS, which does not count them.
    written_bytes: int
    snapshots: int
    snapshot_bytes: int

    def busy_since(self, earlier: "Reading") -> dict[str, float]:
        return {kind: spent_s - earlier.usage.busy_s.get(kind, 0) for kind, spent_s in self.usage.busy_s.items()}

    def drafts_since(self, earlier: "Reading") -> dict[str, dict[str, int]]:
        """Returns the counts of each drafter that has made drafts."""
        names = ("drafts", "drafted_tokens", "accepted_tokens")
        return {
            drafter: {
                name: getattr(self.usage, name)[drafter] - getattr(earlier.usage, name).get(drafter, 0)
                for name in names
            }
            for drafter, drafts in self.usage.drafts.items()
            if drafts > earlier.usage.drafts.get(drafter, 0)
        }


class Rig:
    """What a workload works with: the server, the preset, and client processes."""

    def __init__(self, plan: Plan, model: BenchModel, scratch: Path) -> None:
        self.plan = plan
        self.preset = preset = plan.preset
        self.model = model
        self.scratch = scratch
        # If this is set, the next server has so many replicas.
        self.replicas: int | None = None
        self.timeout_s = plan.timeout_s
        self.compile_cache = plan.compile_cache or scratch / "compiled"
        self._data_dir = scratch / "data"
        self._log = plan.output.with_suffix(".log")
        keys = scratch / "keys.toml"
        keys.touch(mode=0o600)
        keys.write_text("".join(f'[users.{user}]\nkey = "{key}"\nadmin = true\n' for user, key in KEYS.items()))
        self._flags = ["--base-model", model.source, "--device", preset.device, "--dtype", preset.dtype]
        if model.random_weights:
            self._flags.append("--random-weights")
        self._flags += ["--compile-cache-dir", str(self.compile_cache), "--api-keys-file", str(keys)]
        self._flags += [*preset.server_flags, *plan.server_flags]
        # One client takes all readings, since making one takes 50 ms. It keeps no connection to a server that may be
        # gone.
        headers = {"X-API-Key": API_KEY, "Connection": "close"}
        self._http = httpx.Client(headers=headers, timeout=plan.timeout_s, trust_env=False)
        self._running: tuple[tuple[str, ...], ChildServer] | None = None

    @property
    def server(self) -> ChildServer:
        assert self._running is not None
        return self._running[1]

    @property
    def target(self) -> TargetServer:
        return TargetServer(self.server.url, self.model.source, self.model.vocab_size, self.preset)

    def serve(self, *flags: str) -> None:
        """Starts a server with these further flags, unless the present one has them."""
        if self.replicas:
            flags += ("--trainer-replicas", str(self.replicas))
        if self._running is None or self._running[0] != flags:
            self.stop()
            module = "engine.bench.simulation.server" if self.preset.is_simulated else CLI
            server = ChildServer(self._data_dir, self._log, [*self._flags, *flags], module=module, cores=self._cores())
            server.start()
            self._running = flags, server

    def _cores(self) -> list[int]:
        """Returns the cores to which the server is confined, or none if it may use all."""
        if not (self.replicas and self.preset.has_one_core_each):
            return []
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < self.replicas:
            raise BenchError(f"{self.replicas} replicas need a core each, but there are {len(cores)}")
        return cores[: self.replicas]

    def stop(self) -> None:
        """Kills the server. Its data is of no further use, so it is given no time to save it."""
        if self._running is not None:
            workers = self._processes()[1:]
            self.server.kill()
            # The workers hold the device's memory until they have ended.
            psutil.wait_procs(workers, timeout=self.timeout_s)
            shutil.rmtree(self._data_dir, ignore_errors=True)
            self._running = None

    def _processes(self) -> list[psutil.Process]:
        """Returns the server's process followed by all that it started, or nothing if it has died."""
        if self.server.process.poll() is not None:
            return []
        server = psutil.Process(self.server.process.pid)
        return [server, *server.children(recursive=True)]

    def cpu_s(self) -> float:
        """Returns the CPU time that the server and its workers have used."""
        times = [process.cpu_times() for process in self._processes()]
        return sum(each.user + each.system for each in times)

    def client(self, script: Callable[[TargetServer], T], device: str = "cpu") -> T:
        return in_child(partial(script, self.target), self.timeout_s, device)

    def admin(self, method: str, route: str) -> Any:
        return self._http.request(method, f"{self.server.url}/api/v1/{route}").raise_for_status().json()

    def read(self) -> Reading:
        usage = msgspec.convert(self.admin("GET", "status")["usage"], Usage)
        processes = self._processes()
        cpu = processes[0].cpu_times()
        written = 0
        for process in processes if psutil.LINUX else ():
            # The compiler's helper processes come and go.
            with suppress(psutil.NoSuchProcess):
                written += process.io_counters().write_bytes
        metrics = text_string_to_metric_families(self._http.get(f"{self.server.url}/metrics").text)
        totals = {family.name: int(family.samples[0].value) for family in metrics if "snapshot" in family.name}
        snapshots, snapshot_bytes = totals["warmloop_snapshots"], totals["warmloop_snapshot_bytes"]
        return Reading(time.monotonic(), usage, cpu.user + cpu.system, written, snapshots, snapshot_bytes)
