"""Defines what one tenant does, step after step, in each kind of workload."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import tinker

from engine.bench.data import batches, model_input, supervised, token_count
from engine.bench.laps import Loop
from engine.bench.presets import DecodingShape, TrainingShape
from engine.bench.target import ADAM, WARM_UP_TOKENS, TargetServer, fixed_length
from engine.bench.workloads.episodes import sample_episodes


def submit_step(
    trainer: tinker.TrainingClient, data: list[tinker.Datum], loss: Any = "cross_entropy"
) -> Callable[[], object]:
    """Sends a `forward_backward` and an `optim_step`, and returns a function that waits for both."""
    futures: list[tinker.APIFuture[Any]] = [trainer.forward_backward(data, loss), trainer.optim_step(ADAM)]
    return lambda: [future.result() for future in futures]


def training(
    shape: TrainingShape, in_flight: int, target: TargetServer, service: tinker.ServiceClient, index: int
) -> Loop:
    trainer = target.create(service, shape.rank)
    data = batches(shape, target.vocab_size, index)

    def submit() -> tuple[Callable[[], object], int]:
        batch = next(data)
        return submit_step(trainer, supervised(batch)), token_count(batch)

    def loop(running: Callable[[], bool]) -> Iterator[int]:
        pending = deque(submit() for _ in range(in_flight))
        while pending:
            wait, tokens = pending.popleft()
            wait()
            yield tokens
            if running():
                pending.append(submit())

    return loop


def decoding(shape: DecodingShape, target: TargetServer, service: tinker.ServiceClient, index: int) -> Loop:
    sampler = target.create(service, shape.rank).save_weights_and_get_sampling_client().result()
    random = np.random.default_rng(index)

    def step(new_tokens: int) -> int:
        prompts = random.integers(target.vocab_size, size=(shape.sequences // shape.adapters, shape.prompt_tokens))
        params = fixed_length(new_tokens, shape.top_p)
        futures = [sampler.sample(model_input(prompt), 1, params) for prompt in prompts]
        return sum(len(future.result().sequences[0].tokens) for future in futures)

    return sampling_loop(step, shape.new_tokens)


def sampling_loop(step: Callable[[int], int], new_tokens: int) -> Loop:
    """Returns a loop of steps that sample this many tokens. In the first lap, which only warms up, they sample few."""
    lengths = chain([min(new_tokens, WARM_UP_TOKENS)], repeat(new_tokens))
    return lambda running: _repeat(partial(step, next(lengths)))(running)


def reinforcing(target: TargetServer, service: tinker.ServiceClient, index: int) -> Loop:
    """Returns a loop that samples and then trains on its samples. Only the sampled tokens are counted."""
    trainer = target.create(service)
    random = np.random.default_rng(index)

    def step() -> int:
        sampler = trainer.save_weights_and_get_sampling_client().result()
        episodes = sample_episodes(target.preset.rl, target.vocab_size, sampler, random)
        submit_step(trainer, [each.datum(advantage=random.normal()) for each in episodes], "importance_sampling")()
        return sum(len(each.sampled) for each in episodes)

    return _repeat(step)


def _repeat(step: Callable[[], int]) -> Loop:
    def loop(running: Callable[[], bool]) -> Iterator[int]:
        yield step()
        while running():
            yield step()

    return loop
