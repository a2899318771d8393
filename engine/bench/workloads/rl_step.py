"""Measures one tenant's RL step at a real size, in which it publishes, samples groups and trains on them."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tinker

from engine.bench.floors import FLOOR
from engine.bench.presets import RolloutShape
from engine.bench.report import SECONDS, Figure
from engine.bench.rig import Rig
from engine.bench.target import ADAM, TargetServer
from engine.bench.workloads.tenants import rollout_datum, sample_groups

_WARM_UP_TOKENS = 8


class _RlStep(NamedTuple):
    # This includes publishing the weights.
    sampling_s: float
    training_s: float
    # This is the mean gap between the sampler's and the trainer's logprobs.
    logprob_gap: float
    # This is the share of sampled tokens that have any gap.
    mismatched: float


def reason(rig: Rig) -> Iterator[Figure]:
    return _figures(rig, "reason", rig.preset.reason)


def agent(rig: Rig) -> Iterator[Figure]:
    return _figures(rig, "agent", rig.preset.agent)


def _figures(rig: Rig, workload: str, shape: RolloutShape) -> Iterator[Figure]:
    # The warm-up is a very small step, so whatever a first large one stalls on counts against the server.
    rig.client(partial(_steps, replace(shape, prompts=1, samples=2, new_tokens=_WARM_UP_TOKENS), 1))
    before = rig.read()
    steps = rig.client(partial(_steps, shape, rig.preset.laps))
    after = rig.read()
    yield Figure(
        workload,
        "step",
        SECONDS,
        [step.sampling_s + step.training_s for step in steps],
        against=(FLOOR,),
        peak_memory_bytes=after.usage.peak_memory_bytes,
        details={"worker_busy_s": after.busy_since(before)},
    )
    yield Figure(workload, "sampling", SECONDS, [step.sampling_s for step in steps])
    yield Figure(workload, "training", SECONDS, [step.training_s for step in steps])
    yield Figure(workload, "sampler against trainer", "mean logprob gap", [step.logprob_gap for step in steps])
    yield Figure(workload, "logprobs that differ", "% of tokens", [100 * step.mismatched for step in steps])


def _steps(shape: RolloutShape, count: int, target: TargetServer) -> list[_RlStep]:
    random = np.random.default_rng(0)
    with target.connect() as service:
        trainer = target.create(service)
        return [_step(target, trainer, shape, random) for _ in range(count)]


def _step(
    target: TargetServer, trainer: tinker.TrainingClient, shape: RolloutShape, random: np.random.Generator
) -> _RlStep:
    started_s = time.perf_counter()
    rollouts = sample_groups(target, trainer, shape, random)
    sampled_s = time.perf_counter()
    data = [rollout_datum(prompt, sample, advantage=random.normal()) for prompt, sample in rollouts]
    backward, stepped = trainer.forward_backward(data, "importance_sampling"), trainer.optim_step(ADAM)
    outputs = backward.result().loss_fn_outputs
    stepped.result()
    ended_s = time.perf_counter()
    trained = np.array([output["logprobs"].to_numpy()[-shape.new_tokens :] for output in outputs], np.float32)
    gaps = np.abs(trained - np.array([sample.logprobs for _, sample in rollouts], np.float32))
    return _RlStep(sampled_s - started_s, ended_s - sampled_s, float(gaps.mean()), float((gaps != 0).mean()))
