"""Measures one tenant's RL step at a real size, in which it publishes, samples episodes and trains on them."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tinker

from engine.bench.floors import FLOOR
from engine.bench.presets import RolloutShape
from engine.bench.report import RATE, SECONDS, Figure
from engine.bench.rig import Rig
from engine.bench.target import ADAM, WARM_UP_TOKENS, TargetServer
from engine.bench.workloads.agent_processes import Play, in_processes
from engine.bench.workloads.episodes import logprob_gaps, sample_episodes
from engine.bench.workloads.recorded_episodes import Agents


class _RlStep(NamedTuple):
    # This includes publishing the weights.
    sampling_s: float
    training_s: float
    # This is the mean gap between the sampler's and the trainer's logprobs.
    logprob_gap: float
    # This is the share of sampled tokens that have any gap.
    mismatched: float
    # This is the share of prompt tokens that came from the cache, or from another sample of the same request.
    cached: float
    # This counts the tokens of all its episodes.
    tokens: int
    client_cpu_s: float


def reason(rig: Rig) -> Iterator[Figure]:
    return _figures(rig, "reason", rig.preset.reason)


def agent(rig: Rig) -> Iterator[Figure]:
    return _figures(rig, "agent", rig.preset.agent)


def tail(rig: Rig) -> Iterator[Figure]:
    return _figures(rig, "tail", rig.preset.tail)


def turns(rig: Rig) -> Iterator[Figure]:
    return _figures(rig, "turns", rig.preset.turns)


def rollouts(rig: Rig) -> Iterator[Figure]:
    """Measures the step of `turns` in text, through Chat Completions under rollouts."""
    return _figures(rig, "rollouts", rig.preset.turns, through_rollouts=True)


def _warm_up(shape: RolloutShape) -> RolloutShape:
    """Returns a very small step, so that whatever a first large one stalls on counts against the server."""
    return RolloutShape(1, 2, shape.prompt_tokens, WARM_UP_TOKENS)


def _figures(rig: Rig, workload: str, shape: RolloutShape, *, through_rollouts: bool = False) -> Iterator[Figure]:
    take_steps = partial(_steps, through_rollouts=through_rollouts)
    rig.client(partial(take_steps, _warm_up(shape), 1))
    before = rig.read()
    steps = rig.client(partial(take_steps, shape, rig.preset.laps))
    after = rig.read()
    yield Figure(
        workload,
        "step",
        SECONDS,
        [step.sampling_s + step.training_s for step in steps],
        against=(FLOOR,),
        peak_memory_bytes=after.usage.peak_memory_bytes,
        details={"worker_busy_s": after.busy_since(before), "tokens": steps[-1].tokens},
    )
    yield Figure(workload, "sampling", SECONDS, [step.sampling_s for step in steps])
    yield Figure(workload, "training", SECONDS, [step.training_s for step in steps])
    if rig.replicas:
        rates = [step.tokens / (step.sampling_s + step.training_s) for step in steps]
        yield Figure(workload, "episodes", RATE, rates)
        server_s = (after.server_cpu_s - before.server_cpu_s) / len(steps)
        yield Figure(workload, "server's CPU time", "s a step", [server_s])
        yield Figure(workload, "training client's CPU time", "s a step", [step.client_cpu_s for step in steps])
    for drafter, counts in after.drafts_since(before).items():
        tokens = 1 + counts["accepted_tokens"] / counts["drafts"]
        yield Figure(workload, f"a pass with a draft by {drafter}", "tokens", [tokens], details=counts)
    yield Figure(workload, "prompts from the cache", "% of tokens", [100 * step.cached for step in steps])
    if rig.preset.is_simulated:
        # The logprobs are made up.
        return
    yield Figure(workload, "sampler against trainer", "mean logprob gap", [step.logprob_gap for step in steps])
    yield Figure(workload, "logprobs that differ", "% of tokens", [100 * step.mismatched for step in steps])


def _steps(shape: RolloutShape, count: int, target: TargetServer, *, through_rollouts: bool = False) -> list[_RlStep]:
    def play_of(prompts: int) -> Play:
        own = replace(shape, prompts=prompts)
        return Agents(target, own).episodes if through_rollouts else partial(sample_episodes, own, target.vocab_size)

    random = np.random.default_rng(0)
    shares = np.array_split(range(shape.prompts), min(target.preset.agent_processes, shape.prompts))
    with in_processes([play_of(len(share)) for share in shares], target) as play, target.connect() as service:
        trainer = target.create(service)
        return [_step(trainer, play, random) for _ in range(count)]


def _step(trainer: tinker.TrainingClient, play: Play, random: np.random.Generator) -> _RlStep:
    started_s, started_cpu_s = time.perf_counter(), time.process_time()
    episodes = play(trainer.save_weights_and_get_sampling_client().result(), random)
    sampled_s = time.perf_counter()
    data = [each.datum(advantage=random.normal()) for each in episodes]
    backward, stepped = trainer.forward_backward(data, "importance_sampling"), trainer.optim_step(ADAM)
    trained = backward.result()
    stepped.result()
    ended_s, ended_cpu_s = time.perf_counter(), time.process_time()
    gaps = logprob_gaps(episodes, trained)
    return _RlStep(
        sampling_s=sampled_s - started_s,
        training_s=ended_s - sampled_s,
        logprob_gap=float(gaps.mean()),
        mismatched=float((gaps != 0).mean()),
        cached=sum(each.cached_tokens for each in episodes) / sum(each.prompt_tokens for each in episodes),
        tokens=sum(len(each.tokens) for each in episodes),
        client_cpu_s=ended_cpu_s - started_cpu_s,
    )
