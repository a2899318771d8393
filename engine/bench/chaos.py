"""Runs the same tenants' scripts against a server that meets faults and one that does not, and compares them.

A tenant's twin is its copy on the undisturbed server.
"""

import json
import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from safetensors.numpy import load_file

from engine.bench.chaos_script import MODEL_NAME, TOKEN_IDS, Round, Script
from engine.bench.child_server import API_KEY, ChildServer
from engine.bench.presets import Preset
from engine.records.errors import ServerError
from engine.store import Store

TOLERANCE = 1e-4

_PATIENCE_S = 600
_POLL_S = 0.02
# The disk stays full for long enough that a snapshot fails too.
_FULL_DISK_S = 1.5
# These flags let both servers fit on one device.
_ROOM_FOR_TWO = ("--memory-fraction", "0.3", "--vllm-memory-fraction", "0.15")
_TINY_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": TOKEN_IDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}


@dataclass
class ChaosReport:
    """What a chaos run did, and how far the tenants ended up from their twins."""

    faults: Counter[str] = field(default_factory=Counter)
    # Each time runs from a fault until every tenant has finished a round.
    recovery_s: list[float] = field(default_factory=list)
    rounds: int = 0
    # This counts the requests that a full disk refused.
    refused: int = 0
    # If the workers' numerics are exact, twins must agree in every bit.
    exact: bool = False
    # This is the largest gap between twins in any result that they received.
    result_gap: float = 0
    # This is the largest gap in their final weights, moments and step counts.
    state_gap: float = 0
    # These count the numbers that were compared, sampled tokens included, and those whose bits differ.
    numbers: int = 0
    other_bits: int = 0

    @property
    def twins_agree(self) -> bool:
        return max(self.result_gap, self.state_gap) <= TOLERANCE and not (self.exact and self.other_bits)

    def compare_round(self, found: Round, expected: Round) -> None:
        self.rounds += 1
        self.result_gap = max(self.result_gap, gap(found.computed, expected.computed))
        for pair in zip(found, expected, strict=True):
            self._compare_bits(*pair)

    def compare_state(self, found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
        for name, values in expected.items():
            self.state_gap = max(self.state_gap, gap(found[name], values))
            self._compare_bits(found[name], values)

    def _compare_bits(self, found: np.ndarray, expected: np.ndarray) -> None:
        bits = f"u{expected.itemsize}"
        comparable = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        self.numbers += expected.size
        self.other_bits += int((found.view(bits) != expected.view(bits)).sum()) if comparable else expected.size


def run_chaos(
    folder: Path,
    *,
    preset: Preset | None,
    faults: Counter[str],
    tenants: int,
    seed: int,
    reinforces: bool,
    flags: Sequence[str],
    on_fault: Callable[[], None],
) -> ChaosReport:
    """Runs the tenants and their twins. `faults` says how many of `kill`, `hang` and `full disk` to inject."""
    flags = [*_model_flags(folder / "model", preset), *_ROOM_FOR_TWO, *flags]
    # Snapshots are frequent and slots too few, so that kills also land in the middle of snapshots and paging.
    troubled = ["--snapshot-interval", "1", "--max-resident-adapters", str(max(1, tenants // 2)), *flags]
    if faults["hang"]:
        troubled = ["--worker-timeout", "15" if preset else "2", *troubled]
    # With a preset, sequences span several of the kernels' tiles and chunks.
    longest = 400 if preset else 32
    report = ChaosReport()
    over = threading.Event()
    with (
        ChildServer(folder / "troubled", folder / "troubled.log", troubled) as server,
        ChildServer(folder / "calm", folder / "calm.log", flags) as calm,
        httpx.Client(
            base_url=f"{server.url}/api/v1", headers={"X-API-Key": API_KEY}, timeout=_PATIENCE_S, trust_env=False
        ) as http,
    ):
        seeds = [f"{seed}/{tenant}" for tenant in range(tenants)]
        runners = [
            _ScriptRunner(server, Script(server.url, one, longest, reinforces), lambda _: over.is_set())
            for one in seeds
        ]
        twins = [_ScriptRunner(calm, replace(each.script, url=calm.url, seen=[]), each.ends_after) for each in runners]
        _FaultInjector(server, http, runners, random.Random(seed), report).inflict(faults, on_fault)
        over.set()
        for runner, twin in zip(runners, twins, strict=True):
            report.compare_state(runner.final_state(), twin.final_state())
            report.refused += len(runner.script.refused)
            for rounds in zip(runner.script.seen, twin.script.seen, strict=True):
                report.compare_round(*rounds)
    return report


def _model_flags(folder: Path, preset: Preset | None) -> list[str]:
    named = ["--served-model-name", MODEL_NAME]
    placed = ["--device", preset.device, "--dtype", preset.dtype] if preset else ["--dtype", "float32", "--no-compile"]
    source = preset.source if preset else _TINY_MODEL
    if isinstance(source, str):
        return ["--base-model", source, *named, *placed]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(source))
    return ["--base-model", str(folder), "--random-weights", *named, *placed]


def gap(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference as a share of the largest expected value, or infinity for NaN or another shape."""
    if found.shape != expected.shape or not np.isfinite([found, expected]).all():
        return float("inf")
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30))


class _ScriptRunner:
    """Runs one tenant's script in a thread.

    That is a daemon, since the SDK retries for ever once the server is gone.
    """

    def __init__(self, server: ChildServer, script: Script, is_over: Callable[[int], bool]) -> None:
        self.script = script
        self._server = server
        self._final_path: Future[str] = Future()
        threading.Thread(target=self._play, args=[is_over], daemon=True).start()

    def _play(self, is_over: Callable[[int], bool]) -> None:
        try:
            self._final_path.set_result(self.script.play(is_over))
        except Exception as error:
            self._final_path.set_exception(ServerError(f"tenant {self.script.seed} failed: {error!r}"))

    def wait_past(self, rounds: int) -> None:
        """Waits until the script has finished more than this many rounds, or has ended."""
        _wait(lambda: len(self.script.seen) > rounds or self._final_path.done(), f"tenant {self.script.seed}")
        if self._final_path.done():
            self._final_path.result()

    def ends_after(self, rounds: int) -> bool:
        """Returns whether the script ends after this many rounds.

        It waits to know, so a twin follows a round behind.
        """
        self.wait_past(rounds)
        return len(self.script.seen) == rounds

    def final_state(self) -> dict[str, np.ndarray]:
        while not self._final_path.done():
            self.wait_past(len(self.script.seen))
        with Store.open(self._server.data_dir, server=False) as store:
            folder = Path(store.folders.get(store.checkpoints.get(self._final_path.result()).folder).folder)
        return {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}


@dataclass
class _FaultInjector:
    """Injects faults into a server in a random order, and times each recovery."""

    server: ChildServer
    http: httpx.Client
    runners: list[_ScriptRunner]
    rng: random.Random
    report: ChaosReport

    def inflict(self, faults: Counter[str], on_fault: Callable[[], None]) -> None:
        self._wait_for_progress()
        _wait(self._read_numerics, "the worker's numerics")
        left = list(faults.elements())
        self.rng.shuffle(left)
        while left:
            time.sleep(self.rng.uniform(0, 1.5))
            if self.rng.random() < 0.1:
                self._drain()
            for _ in range(min(len(left), 2 if self.rng.random() < 0.25 else 1)):
                # A second fault comes just after the next worker is up, and so in the middle of the recovery.
                workers = self._workers()
                time.sleep(self.rng.uniform(0, 0.1))
                struck_at = time.monotonic()
                self._strike(left.pop(), workers)
                on_fault()
            self._wait_for_progress()
            self.report.recovery_s.append(time.monotonic() - struck_at)

    def _strike(self, fault: str, workers: list[int]) -> None:
        fault = self.rng.choice(["worker", "server"]) if fault == "kill" else fault
        self.report.faults[fault] += 1
        if fault == "server":
            self.server.kill()
            self.server.start()
        elif fault == "full disk":
            self._limit_files(0)
            time.sleep(_FULL_DISK_S)
            self._limit_files(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
            # Until the tenants go on, the refusals may be only in the server's memory, where a kill would lose them.
            self._wait_for_progress()
        else:
            with suppress(ProcessLookupError):
                os.kill(self.rng.choice(workers), signal.SIGSTOP if fault == "hang" else signal.SIGKILL)
            _wait(lambda: self._request("GET", "runtime")["worker_pids"] != workers, "the loss of a worker")

    def _limit_files(self, size_bytes: int) -> None:
        """Limits the size of the files that the server and its workers write.

        At 0, every write fails, the log's too, as on a full disk. Filling a real disk would harm others.
        """
        for pid in (self.server.process.pid, *self._request("GET", "runtime")["worker_pids"]):
            with suppress(psutil.NoSuchProcess):
                hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
                psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE, (size_bytes, hard))

    def _read_numerics(self) -> bool:
        usage = self._request("GET", "status")["usage"]
        self.report.exact = bool(usage and usage["exact"])
        return usage is not None

    def _drain(self) -> None:
        self.report.faults["drain"] += 1
        self._request("POST", "runtime/unload")
        self._wait_for_progress()

    def _workers(self) -> list[int]:
        _wait(lambda: self._request("GET", "runtime")["state"] == "SERVING_N_TENANTS", "a worker")
        return list(self._request("GET", "runtime")["worker_pids"])

    def _wait_for_progress(self) -> None:
        # The round under way may need nothing more from a worker, so it takes the next one to show a recovery.
        for runner, rounds in [(runner, len(runner.script.seen)) for runner in self.runners]:
            runner.wait_past(rounds + 1)

    def _request(self, method: str, route: str) -> Any:
        return self.http.request(method, route, headers={"Connection": "close"}).raise_for_status().json()


def _wait(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise ServerError(f"gave up waiting for {what} after {_PATIENCE_S} s")
        time.sleep(_POLL_S)
