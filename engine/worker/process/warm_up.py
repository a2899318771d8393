"""Compiles every kernel before the first tenant comes, so that no tenant, rank or length waits for one."""

import time

import numpy as np
import structlog

from engine.records.errors import Failure, StartupError
from engine.records.sampling import PromptScoring, Sample, SamplingParams
from engine.records.training import AdamParams, Attach, Batch, Detach, ForwardBackward, OptimStep, Publish
from engine.records.weights import AdapterSpec, Version
from engine.records.wire import Command, OpenTrainer
from engine.worker.request import Request
from engine.worker.worker import Worker

log = structlog.get_logger()

_TENANT = "warm-up"


def warm_up(worker: Worker) -> None:
    started = time.perf_counter()
    graphs = worker.trainer.passes.graphs
    graphs.captures_on_demand = False
    _rehearse(worker)
    graphs.captures_on_demand = True
    worker.device.wait()
    worker.trainer.trained_tokens = worker.sampler.sampled_tokens = 0
    worker.device.then(worker.device.busy_s.clear)
    log.info("warmed up", duration_s=round(time.perf_counter() - started, 1))


def _rehearse(worker: Worker) -> None:
    """Runs a tenant from its creation to its end, which loads the kernels that capturing the graphs has not."""
    spec = AdapterSpec(rank=1, seed=0, expert_layout="shared_outer")
    prompt = np.zeros(8, np.int32)
    version = Version(_TENANT, spec, "")
    params = SamplingParams(max_tokens=2, seed=0, top_p=0.5, presence_penalty=1.0)
    plan = worker.plan
    # Small micro-batches, large ones and those that are too large for a graph each take different kernels.
    lengths = (
        [8, 100, min(max(plan.graph_tokens + 1, 2048), plan.longest_sequence)] if worker.model.has_kernels else [8]
    )
    adam = AdamParams(grad_clip_norm=1.0)
    steps: list[list[Command]] = [[_training(length), OptimStep(_TENANT, adam)] for length in lengths]
    acts: list[list[Command]] = [
        [OpenTrainer(), Attach(_TENANT, spec)],
        *steps,
        [Publish(_TENANT, version)],
        [Sample(_TENANT, version, prompt, params, top_logprobs=1, scoring=PromptScoring(), epoch=worker.epoch)],
        [Detach(_TENANT)],
    ]
    outcomes: list[object] = []
    for act in acts:
        worker.step(Request(0, "", command, outcomes.append) for command in act)
        while worker.peers.from_leader(worker.has_work):
            worker.step()
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            raise StartupError(f"{worker.model.name} failed its trial run: {outcome.message}")


def _training(length: int) -> ForwardBackward:
    tokens = np.zeros(length, np.int32)
    lengths = np.array([length], np.int32)
    batch = Batch(lengths, lengths * 0, tokens, tokens[:, None], {"weights": np.ones((length, 1), np.float32)})
    return ForwardBackward(_TENANT, batch, "cross_entropy", {})
