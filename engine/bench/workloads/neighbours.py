"""Measures how long one user's small requests take while other users ask for as much as the limits allow."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.synchronize import Barrier, Event
from threading import BrokenBarrierError
from typing import Any, TypeAlias

import numpy as np
import tinker

from engine.bench.children import CONTEXT, child
from engine.bench.data import model_input, supervised
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.target import ADAM, NEIGHBOURS, TargetServer, fixed_length
from engine.bench.workloads.latency import elapsed_ms
from engine.bench.workloads.tenants import submit_step
from engine.records.base import Array

_SEED = 0
_SMALL_TOKENS = 32
_SMALL_NEW_TOKENS = 8
_POLL_S = 0.05

Futures: TypeAlias = list[tinker.APIFuture[Any]]


class _Neighbour:
    """One greedy session. Each method sends one round of a kind of load, in sizes that `random` draws."""

    def __init__(self, target: TargetServer, service: tinker.ServiceClient, random: np.random.Generator) -> None:
        self._target = target
        self._random = random
        self._trainer = target.create(service)
        self._sampler = self._trainer.save_weights_and_get_sampling_client().result()

    def long_samples(self) -> Futures:
        return [self._sample(self._up_to(2000), 1, 1000) for _ in range(self._up_to(256))]

    def huge_request(self) -> Futures:
        return [self._sample(self._up_to(64), 1024, 512)]

    def long_prompts(self) -> Futures:
        return [self._sample(self._up_to(8192), 1, 1, include_prompt_logprobs=True) for _ in range(8)]

    def alt_tokens(self) -> Futures:
        return [self._sample(1000, 1, 1, prompt_alt_tokens_k=min(self._up_to(4000), self._target.vocab_size))]

    def top_tokens(self) -> Futures:
        return [self._sample(self._up_to(64), 1, 64, topk_sample_logprobs=min(49152, self._target.vocab_size))]

    def training(self) -> Futures:
        batch = [self._tokens(self._up_to(2048) + 1) for _ in range(96)]
        return [self._trainer.forward_backward(supervised(batch), "cross_entropy"), self._trainer.optim_step(ADAM)]

    def long_sequence(self) -> Futures:
        batch = [self._tokens(self._target.preset.long_sequences[0])]
        return [self._trainer.forward_backward(supervised(batch), "cross_entropy"), self._trainer.optim_step(ADAM)]

    def steps_and_saves(self) -> Futures:
        futures: Futures = [self._trainer.optim_step(ADAM) for _ in range(self._up_to(64))]
        return [*futures, self._trainer.save_state("greedy", overwrite=True)]

    def _sample(self, prompt_tokens: int, samples: int, new_tokens: int, **options: Any) -> tinker.APIFuture[Any]:
        prompt = model_input(self._tokens(prompt_tokens))
        return self._sampler.sample(prompt, samples, fixed_length(new_tokens), **options)

    def _up_to(self, most: int) -> int:
        return int(self._random.integers(most // 2, most + 1))

    def _tokens(self, count: int) -> Array:
        return self._random.integers(self._target.vocab_size, size=count)


_Load: TypeAlias = Callable[[_Neighbour], Futures]

_LOADS: tuple[_Load, ...] = (
    _Neighbour.long_samples,
    _Neighbour.huge_request,
    _Neighbour.long_prompts,
    _Neighbour.alt_tokens,
    _Neighbour.top_tokens,
    _Neighbour.training,
    _Neighbour.long_sequence,
    _Neighbour.steps_and_saves,
)


def neighbours(rig: Rig) -> Iterator[Figure]:
    """Times small requests beside all the loads, which are dealt to the users at random, each in its own session."""
    order = np.random.default_rng(_SEED).permutation(len(_LOADS)).tolist()
    hands = {user: order[place :: len(NEIGHBOURS)] for place, user in enumerate(NEIGHBOURS)}
    loaded, done = CONTEXT.Barrier(len(_LOADS) + 1, timeout=rig.timeout_s), CONTEXT.Event()
    with ExitStack() as stack:
        scripts = [
            partial(_be_greedy, replace(rig.target, user=user), hand, loaded, done) for user, hand in hands.items()
        ]
        results = [stack.enter_context(child(script, rig.timeout_s)) for script in scripts]
        try:
            times_ms = rig.client(partial(_small_requests_ms, loaded, 2 * rig.preset.laps * rig.preset.lap_s))
        finally:
            loaded.abort()
            done.set()
            finishes_ms = [each for result in results for each in result()]
    details = {user: [_LOADS[number].__name__ for number in hand] for user, hand in hands.items()}
    yield Figure("neighbours", "slowest small request", "ms", [max(map(max, times_ms.values()))], details=details)
    for name, values in times_ms.items():
        yield Figure("neighbours", name, "ms", values)
    yield Figure("neighbours", "finishing a greedy session", "ms", finishes_ms)


def _small_requests_ms(loaded: Barrier, duration_s: float, target: TargetServer) -> dict[str, list[float]]:
    random = np.random.default_rng(_SEED)

    def tokens() -> Array:
        return random.integers(target.vocab_size, size=_SMALL_TOKENS)

    with target.connect() as service:
        trainer = target.create(service)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        calls: dict[str, Callable[[], object]] = {
            "small sample": lambda: sampler.sample(model_input(tokens()), 1, fixed_length(_SMALL_NEW_TOKENS)).result(),
            "small step": lambda: submit_step(trainer, supervised([tokens()]))(),
        }
        for call in calls.values():
            call()
        # The first barrier passes when all neighbours are set up, and the second when they have sent their first round.
        loaded.wait()
        loaded.wait()
        times_ms: dict[str, list[float]] = {name: [] for name in calls}
        deadline_s = time.monotonic() + duration_s
        while True:
            for name, call in calls.items():
                # The pause is random, so that a request can come at any moment of the others' turns.
                time.sleep(random.uniform(0.1, 0.5))
                times_ms[name].append(elapsed_ms(call))
            if time.monotonic() > deadline_s:
                return times_ms


def _be_greedy(target: TargetServer, hand: list[int], loaded: Barrier, done: Event) -> list[float]:
    # The SDK would log each request that finishing the session ends.
    logging.getLogger("tinker").setLevel(logging.CRITICAL)
    with ThreadPoolExecutor(len(hand)) as threads:
        return list(threads.map(partial(_keep_loading, target, loaded, done), hand))


def _keep_loading(target: TargetServer, loaded: Barrier, done: Event, number: int) -> float:
    """Keeps one load going until `done`. Returns how long its session then took to finish, with work still pending."""
    service = target.connect()
    try:
        load = partial(_LOADS[number], _Neighbour(target, service, np.random.default_rng([_SEED, number])))
        loaded.wait()
        pending = load()
        loaded.wait()
        while not done.wait(_POLL_S):
            while pending and pending[0].future().done():
                pending.pop(0).result()
            pending = pending or load()
    except BrokenBarrierError:
        # Whoever broke the barrier reports the reason.
        pass
    except Exception:
        loaded.abort()
        raise
    return elapsed_ms(lambda: service.close("interrupted").result())
