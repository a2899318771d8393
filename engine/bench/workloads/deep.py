"""Measures the server's decoding after a long context."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from engine.bench.after_prefill import after_prefill
from engine.bench.baselines import VLLM
from engine.bench.children import stream_from_child
from engine.bench.data import model_input
from engine.bench.floors import FLOOR
from engine.bench.presets import DecodingShape
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.target import TargetServer, fixed_length
from engine.records.base import Array


def deep(rig: Rig) -> Iterator[Figure]:
    return _through_server(rig, "deep", rig.preset.deep)


def deepest(rig: Rig) -> Iterator[Figure]:
    return _through_server(rig, "deepest", rig.preset.deepest)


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
            yield from after_prefill(
                sample, workload, shape, target.vocab_size, target.preset.laps, against=(FLOOR, VLLM)
            )
