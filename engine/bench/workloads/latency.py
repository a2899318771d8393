"""Measures how long one client waits on an otherwise idle server."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import tinker

from engine.bench.data import model_input, supervised
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.target import TargetServer, fixed_length
from engine.bench.workloads.tenants import submit_step

_TRIES = 11
_TINY_TOKENS = 8


def elapsed_ms(call: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - started_s)


def start(rig: Rig) -> Iterator[Figure]:
    yield _cold_start(rig)


def latency(rig: Rig) -> Iterator[Figure]:
    yield _cold_start(rig)
    stalls_ms = rig.client(_stalls_ms)
    yield Figure("latency", "longest stall for a new shape", "ms", [max(stalls_ms.values())], details=stalls_ms)
    for name, times_ms in rig.client(_round_trips_ms).items():
        yield Figure("latency", name, "ms", times_ms)


def restart(rig: Rig) -> Iterator[Figure]:
    """Times a second cold start, which finds what the first one compiled."""
    if not _has_compiled(rig):
        rig.client(_first_tokens_ms)
    yield _cold_start(rig)


def _has_compiled(rig: Rig) -> bool:
    return any(path.is_file() for path in rig.compile_cache.rglob("*"))


def _cold_start(rig: Rig) -> Figure:
    rig.admin("POST", "runtime/unload")
    cache = "with" if _has_compiled(rig) else "without"
    times_ms = rig.client(_first_tokens_ms)
    return Figure("latency", f"cold create, {cache} compile cache", "ms", [times_ms["create"]], details=times_ms)


def _first_tokens_ms(target: TargetServer) -> dict[str, float]:
    with target.connect() as service:
        return _visit_ms(target, service, target.preset.rank, _TINY_TOKENS, seed=0)


def _visit_ms(
    target: TargetServer, service: tinker.ServiceClient, rank: int, length: int, seed: int
) -> dict[str, float]:
    """Returns the time of a new tenant's first creation, step and sample."""
    tokens = np.random.default_rng(seed).integers(target.vocab_size, size=length + 1)
    started_s = time.perf_counter()
    trainer = target.create(service, rank)
    return {
        "create": 1000 * (time.perf_counter() - started_s),
        "step": elapsed_ms(lambda: submit_step(trainer, supervised([tokens]))()),
        "sample": elapsed_ms(lambda: _publish_and_sample(trainer, model_input(tokens), samples=1 + length % 5, new=3)),
    }


def _publish_and_sample(trainer: tinker.TrainingClient, prompt: tinker.ModelInput, samples: int, new: int) -> None:
    trainer.save_weights_and_get_sampling_client().result().sample(prompt, samples, fixed_length(new)).result()


def _stalls_ms(target: TargetServer) -> dict[str, float]:
    """Returns how much longer each call takes the first time that a rank and length are met than the second time."""
    stalls_ms: dict[str, float] = {}
    for rank, length in target.preset.new_shapes:
        with target.connect() as service:
            # This opens the session before anything is timed.
            service.create_sampling_client(base_model=target.model).result()
            first, again = (_visit_ms(target, service, rank, length, seed) for seed in range(2))
        stalls_ms |= {f"rank {rank}, {length} tokens: {call}": first[call] - again[call] for call in first}
    return stalls_ms


def _round_trips_ms(target: TargetServer) -> dict[str, list[float]]:
    tokens = np.arange(_TINY_TOKENS + 1)
    with target.connect() as service:
        trainer = target.create(service)
        calls: dict[str, Callable[[], object]] = {
            "tiny step": lambda: submit_step(trainer, supervised([tokens]))(),
            "publish to first token": lambda: _publish_and_sample(trainer, model_input(tokens), samples=1, new=1),
            "warm create": lambda: target.create(service),
        }
        return {name: [elapsed_ms(call) for _ in range(_TRIES + 1)][1:] for name, call in calls.items()}
