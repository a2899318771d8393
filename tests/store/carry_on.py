"""What is asked of a stored data folder: first by the release that writes it, then by each later one."""

from pathlib import Path

import numpy as np

from engine.config import Config
from engine.records.requests import LoadCheckpoint
from engine.records.sampling import PromptScoring, Sample, SamplingParams
from engine.records.training import AdamParams, Batch, DimuonParams, ForwardBackward, OptimStep

SERVED_NAME = "format-1"
TOKENS = np.arange(3, 13, dtype=np.int32)
ADAM = AdamParams(learning_rate=1e-2, eps=1e-3)
SAMPLE = Sample("", None, TOKENS, SamplingParams(max_tokens=1, seed=0), scoring=PromptScoring())


def batch(run, shift=0, forward_only=False):
    inputs = {"weights": np.ones((len(TOKENS), 1), np.float32)}
    data = Batch(np.array([len(TOKENS)], np.int32), np.zeros(1, np.int32), TOKENS + shift, TOKENS[:, None], inputs)
    return ForwardBackward(run, data, "cross_entropy", {}, forward_only)


def step(service, run):
    return OptimStep(run, DimuonParams(1e-2) if service.store.runs.get(run).optimizer == "dimuon" else ADAM)


def model_of(family):
    return Path(__file__).with_name("format_1") / family / "model"


def config(data_dir, model):
    return Config(data_dir=data_dir, base_model=str(model), served_model_name=SERVED_NAME, device="cpu", fsync=False)


async def outcome(service, request_id):
    return (await service.scheduler.futures.wait(request_id, None, 300)).outcome


async def carry_on(service, names):
    scheduler, found = service.scheduler, {}
    lanes = service.models.first.lanes
    found["pending sample"] = (await outcome(service, names["pending sample"])).scores.logprobs
    found["pending batch"] = (await outcome(service, names["pending batch"])).logprobs
    for name, sampler_id in names["samplers"].items():
        request_id = await lanes.sampling.submit(service.store.samplers.get(sampler_id), 100, SAMPLE)
        found[name] = (await outcome(service, request_id)).scores.logprobs
    checkpoint = service.store.checkpoints.get(names["checkpoint"])
    session = await scheduler.open_session(checkpoint.owner)
    created = await lanes.training.create(session.id, 0, checkpoint.spec, source=LoadCheckpoint(checkpoint.path, True))
    for name, run in (names["runs"] | {"resumed": (await outcome(service, created)).run_id}).items():
        # The fixtures' runs share one counter, and an older format does not count a refused request in `last_seq`.
        refused = [seq for seq in range(100) if scheduler.futures.find(f"{run}:{seq}")]
        seq = max([service.store.runs.get(run).last_seq, *refused]) + 1
        await lanes.training.submit(run, seq, batch(run, 9))
        stepped = await outcome(service, await lanes.training.submit(run, seq + 1, step(service, run)))
        after = await outcome(service, await lanes.training.submit(run, seq + 2, batch(run, forward_only=True)))
        found[name] = np.append(after.logprobs, [stepped.step, stepped.grad_norm])
    return {name: values.ravel().tolist() for name, values in found.items()}
