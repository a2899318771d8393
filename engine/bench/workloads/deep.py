"""Measures decoding after a long context, with the prefill's time taken off."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from engine.bench.baselines import VLLM
from engine.bench.children import stream_from_child
from engine.bench.data import model_input
from engine.bench.floors import FLOOR
from engine.bench.presets import DecodingShape
from engine.bench.report import RATE, Figure
from engine.bench.rig import Rig
from engine.bench.target import TargetServer, fixed_length
from engine.records.base import Array

# This samples a number of tokens after each of some prompts, all at once, and returns the seconds that it took.
TimedSampler: TypeAlias = Callable[[Array, int], float]


def deep(rig: Rig) -> Iterator[Figure]:
    return _through_server(rig, "deep", rig.preset.deep)


def deepest(rig: Rig) -> Iterator[Figure]:
    return _through_server(rig, "deepest", rig.preset.deepest)


def after_prefill(
    sample: TimedSampler, workload: str, shape: DecodingShape, vocab_size: int, laps: int, by: str = ""
) -> Iterator[Figure]:
    """Yields the rates of the first prefill and of decoding. `by` names the baseline, if this is one.

    A lap takes the time of one new token from that of all, on the same prompts. The difference is decoding alone,
    whether or not the sampler has cached the prompts.
    """
    random = np.random.default_rng([shape.sequences, shape.prompt_tokens])
    prompts = random.integers(vocab_size, size=(shape.sequences, shape.prompt_tokens))
    # The second token warms decoding up.
    prefill_rate = prompts.size / sample(prompts, 2)
    yield Figure(workload, f"{shape.label(by)}, prefill", RATE, [prefill_rate], (f"{shape.label(VLLM)}, prefill",))
    steps_s = []
    for _ in range(laps):
        first_token_s = sample(prompts, 1)
        steps_s.append((sample(prompts, shape.new_tokens) - first_token_s) / (shape.new_tokens - 1))
    yield Figure(
        workload,
        shape.label(by),
        RATE,
        [shape.sequences / step_s for step_s in steps_s],
        against=(shape.label(FLOOR), shape.label(VLLM)),
        step_ms=[1000 * step_s for step_s in steps_s],
    )


def _through_server(rig: Rig, workload: str, shapes: tuple[DecodingShape, ...]) -> Iterator[Figure]:
    return stream_from_child(partial(_client, rig.target, workload, shapes), rig.timeout_s, "cpu")


def _client(target: TargetServer, workload: str, shapes: tuple[DecodingShape, ...]) -> Iterator[Figure]:
    with target.connect() as service:
        sampler = target.create(service).save_weights_and_get_sampling_client().result()

        def sample(prompts: Array, new_tokens: int) -> float:
            inputs = [model_input(prompt) for prompt in prompts]
            started_s = time.perf_counter()
            for future in [sampler.sample(each, 1, fixed_length(new_tokens)) for each in inputs]:
                future.result()
            return time.perf_counter() - started_s

        # The first sample loads the adapter, which is no part of a prefill.
        sample(np.zeros((1, 1), int), 2)
        for shape in shapes:
            yield from after_prefill(sample, workload, shape, target.vocab_size, target.preset.laps)
