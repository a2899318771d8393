"""Spreads an RL step's episodes over several client processes.

The SDK spends about 2 ms of one thread on each sample, so one process cannot keep many replicas busy with short turns.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import numpy as np
import tinker

from engine.bench.target import TargetServer
from engine.bench.workloads.episodes import Episode

Play: TypeAlias = Callable[[tinker.SamplingClient, np.random.Generator], list[Episode]]


@contextmanager
def in_processes(plays: list[Play], target: TargetServer) -> Iterator[Play]:
    """Yields a function that runs all the plays at once, each in a process of its own, and joins their episodes.

    It forks, so it must be entered before the SDK has started its threads.
    """
    if len(plays) == 1:
        yield plays[0]
        return
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(len(plays) + 1)

    def warm_up() -> None:
        try:
            # The first connection imports much of the SDK.
            with target.connect() as service:
                service.create_sampling_client(base_model=target.model).result()
        finally:
            ready.wait()

    def play_all(sampler: tinker.SamplingClient, random: np.random.Generator) -> list[Episode]:
        tasks = [partial(play, sampler, own) for play, own in zip(plays, random.spawn(len(plays)), strict=True)]
        results = [pool.apply_async(task) for task in tasks]
        return [episode for result in results for episode in result.get()]

    with context.Pool(len(plays), warm_up) as pool:
        ready.wait()
        yield play_all
