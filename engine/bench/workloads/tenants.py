"""Defines what one tenant does, step after step, in each kind of workload."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tinker

from engine.bench.data import batches, datum, model_input, supervised, token_count
from engine.bench.laps import Loop
from engine.bench.presets import DecodingShape, RolloutShape, TrainingShape
from engine.bench.target import ADAM, TargetServer, fixed_length
from engine.records.base import Array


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

    def step() -> int:
        prompts = random.integers(target.vocab_size, size=(shape.sequences // shape.adapters, shape.prompt_tokens))
        params = fixed_length(shape.new_tokens, shape.top_p)
        futures = [sampler.sample(model_input(prompt), 1, params) for prompt in prompts]
        return sum(len(future.result().sequences[0].tokens) for future in futures)

    return _repeat(step)


def reinforcing(target: TargetServer, service: tinker.ServiceClient, index: int) -> Loop:
    """Returns a loop that samples and then trains on its samples. Only the sampled tokens are counted."""
    trainer = target.create(service)
    random = np.random.default_rng(index)

    def step() -> int:
        rollouts = sample_groups(target, trainer, target.preset.rl, random)
        data = [rollout_datum(prompt, sample, advantage=random.normal()) for prompt, sample in rollouts]
        submit_step(trainer, data, "importance_sampling")()
        return sum(len(sample.tokens) for _, sample in rollouts)

    return _repeat(step)


def sample_groups(
    target: TargetServer, trainer: tinker.TrainingClient, shape: RolloutShape, random: np.random.Generator
) -> list[tuple[Array, tinker.SampledSequence]]:
    """Publishes the weights, and returns each sample beside its prompt."""
    sampler = trainer.save_weights_and_get_sampling_client().result()
    prompts = random.integers(target.vocab_size, size=(shape.prompts, shape.prompt_tokens))
    futures = [sampler.sample(model_input(p), shape.samples, fixed_length(shape.new_tokens)) for p in prompts]
    return [(p, each) for p, f in zip(prompts, futures, strict=True) for each in f.result().sequences]


def rollout_datum(prompt: Array, sample: tinker.SampledSequence, advantage: float) -> tinker.Datum:
    logprobs = np.array(sample.logprobs, np.float32)
    before = (len(prompt) - 1, 0)
    return datum(
        np.concatenate([prompt, sample.tokens]),
        logprobs=np.pad(logprobs, before),
        advantages=np.pad(np.full_like(logprobs, advantage), before),
    )


def _repeat(step: Callable[[], int]) -> Loop:
    def loop(running: Callable[[], bool]) -> Iterator[int]:
        yield step()
        while running():
            yield step()

    return loop
