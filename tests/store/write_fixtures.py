"""Has a release write the data folders that later ones must carry on from. Run it once for each stored format:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/store/write_fixtures.py tests/store/format_N

Each family gets `data/` as a killed server leaves it, and `expected.json`: what the release answered when it went on
undisturbed. A family that already has its folder is left alone. All formats share the base models in `format_1/`.
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from itertools import count
from pathlib import Path

import anyio
import numpy as np
from carry_on import SAMPLE, TOKENS, batch, carry_on, config, model_of, outcome, step
from msgspec.structs import replace

from engine.records.errors import Failure
from engine.records.requests import PublishSampler, SaveCheckpoint
from engine.records.sampling import RECORDED_TOP, Candidates
from engine.records.training import IS_SAMPLED, LOSSES, STABLE_REINFORCE
from engine.records.weights import AdapterSpec
from engine.service import open_service
from engine.store.store import DATABASE

FAMILIES = ("qwen3_5", "qwen3_moe")


def cache_under_hub_name(folder, name):
    """Checkpoints record where their base model came from. A Hub name keeps this machine's paths out of them."""
    cached, revision = Path(os.environ["HF_HUB_CACHE"], f"models--{name.replace('/', '--')}"), "0" * 40
    shutil.copytree(folder, cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(revision)


class Client:
    """One session, which waits for each request and notes the kind of its outcome."""

    def __init__(self, service, session):
        self.service, self.session = service, session.id
        self.lanes = service.models.first.lanes
        self.outcomes = {}
        self.seqs = count(1)
        self.seqs_of = defaultdict(lambda: count(1))  # by run

    async def wait(self, request_id):
        ended = await outcome(self.service, request_id)
        assert not isinstance(ended, Failure), ended
        self.outcomes[request_id] = type(ended).__name__
        return ended

    async def create(self, spec, **options):
        return (
            await self.wait(await self.lanes.training.create(self.session, next(self.seqs), spec, **options))
        ).run_id

    async def submit(self, run, request):
        return await self.lanes.training.submit(run, next(self.seqs_of[run]), request)

    async def do(self, run, request):
        return await self.wait(await self.submit(run, request))

    async def train(self, run, shift):
        await self.do(run, batch(run, shift))
        await self.do(run, step(self.service, run))

    async def publish(self, run):
        return (await self.do(run, PublishSampler(next(self.seqs)))).sampler_id

    async def open_sampler(self, path):
        checkpoint = self.service.store.checkpoints.get(path)
        return await self.lanes.sampling.create(self.session, next(self.seqs), checkpoint)


async def fine_tune_fully(service):
    client = Client(service, await service.scheduler.open_session("ada"))
    run = await client.create(AdapterSpec(0, 0))
    await client.train(run, 0)
    saved = await client.do(run, SaveCheckpoint("sampler_weights", "full"))
    await service.models.delete(await service.scheduler.finish_session(client.session, "success"))
    return saved.path


def reinforcing_batch(run):
    """Returns a batch that carries the sampler's likeliest tokens, as it is journaled."""
    plain, ones = batch(run, 10), np.ones((len(TOKENS), 1), np.float32)
    likeliest = (TOKENS[:, None] + np.arange(RECORDED_TOP)).astype(np.int32)
    top = Candidates(likeliest, np.full(likeliest.shape, -3, np.float32))
    inputs = {"logprobs": -3 * ones, "advantages": ones, IS_SAMPLED: ones > 0}
    data = replace(plain.batch, inputs=inputs, sampler_top=top)
    return replace(plain, batch=data, loss=STABLE_REINFORCE, config=LOSSES[STABLE_REINFORCE].defaults)


async def fill(service):
    """Returns what the test needs to know. It ends with requests that are journaled and not yet run."""
    full = await fine_tune_fully(service)
    client = Client(service, await service.scheduler.open_session("ada"))
    samplers = {"full weights": await client.open_sampler(full)}

    snapshotted = await client.create(AdapterSpec(3, 1))
    await client.train(snapshotted, 1)
    samplers["version on disk"] = await client.publish(snapshotted)
    await client.do(snapshotted, batch(snapshotted, 2))
    await client.lanes.tenants.find(snapshotted).snapshotter.take()
    await client.train(snapshotted, 3)
    samplers["version in the journal"] = await client.publish(snapshotted)
    await client.do(snapshotted, batch(snapshotted, 4))

    seeded = await client.create(AdapterSpec(2, 2))
    await client.train(seeded, 5)
    await client.train(seeded, 6)
    state = await client.do(seeded, SaveCheckpoint("weights", "state"))
    named = await client.do(seeded, SaveCheckpoint("sampler_weights", "named"))
    samplers["named weights"] = await client.open_sampler(named.path)
    await client.do(seeded, batch(seeded, 7))

    untouched = await client.create(AdapterSpec(5, 3, train_attn=False))

    dimuon = await client.create(AdapterSpec(2, 4), optimizer="dimuon")
    await client.train(dimuon, 8)
    await client.lanes.tenants.find(dimuon).snapshotter.take()
    await client.train(dimuon, 9)
    await client.do(dimuon, reinforcing_batch(dimuon))

    sampler = service.store.samplers.get(samplers["version in the journal"])
    await client.wait(await client.lanes.sampling.submit(sampler, 1, replace(SAMPLE, is_recorded=True)))
    service.store.usage.write()
    refused = await client.submit(seeded, Failure("user", "refused"))
    names = {
        "pending batch": await client.submit(snapshotted, batch(snapshotted, 8)),
        "pending sample": await client.lanes.sampling.submit(sampler, 0, SAMPLE),
        "samplers": samplers,
        "checkpoint": state.path,
        "runs": {"snapshotted": snapshotted, "seeded": seeded, "untouched": untouched, "dimuon": dimuon},
    }
    assert sum(entry.pending for entry in service.store.journal.entries()) == 2
    assert {run.id for run in service.store.runs.unclosed() if run.snapshot} == {snapshotted, dimuon}
    return {"names": names, "stored outcomes": client.outcomes, "refused": refused}


def copy_as_if_killed(data_dir, into):
    shutil.copytree(data_dir, into, ignore=shutil.ignore_patterns(f"{DATABASE}*", "*.lock", "*.scratch", "reserve"))
    with closing(sqlite3.connect(data_dir / DATABASE)) as live, closing(sqlite3.connect(into / DATABASE)) as copy:
        live.backup(copy)


async def write(family, into, data_dir):
    into.mkdir(parents=True)
    cache_under_hub_name(model_of(family), f"tiny/{family}")
    async with open_service(config(data_dir, f"tiny/{family}")) as service:
        expected = await fill(service)
        copy_as_if_killed(data_dir, into / "data")
        expected["answers"] = await carry_on(service, expected["names"])
    (into / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HF_HUB_CACHE": f"{scratch}/hub", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        for family in FAMILIES:
            if not (into := Path(sys.argv[1], family)).exists():
                anyio.run(write, family, into, Path(scratch, family))
