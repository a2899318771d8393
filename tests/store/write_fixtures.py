"""Has a release write the data folders that later ones must carry on from. Run it once for each stored format:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/store/write_fixtures.py tests/store/format_N

Each family gets `model/`, `data/` as a killed server leaves it, and `expected.json`: what the release answered when it
went on undisturbed. A family that already has its folder is left alone.
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

import anyio
from carry_on import ADAM, SAMPLE, batch, carry_on, config, outcome

from engine.records.errors import Failure
from engine.records.requests import PublishSampler, SaveCheckpoint
from engine.records.training import OptimStep
from engine.records.weights import AdapterSpec
from engine.service import open_service
from engine.store.store import DATABASE
from statemachine import Delete

# No adapted matrix is square, so a transposed one cannot pass.
TEXT = {
    "vocab_size": 32,
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "eos_token_id": 1,
    "initializer_range": 0.2,
}
FAMILIES = {
    "qwen3_5": {
        "text_config": TEXT
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
                "mrope_interleaved": True,
            },
            "tie_word_embeddings": True,
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "patch_size": 2,
            "out_hidden_size": 24,
            "num_position_embeddings": 16,
        },
        "image_token_id": 28,
        "video_token_id": 29,
        "vision_start_token_id": 30,
        "vision_end_token_id": 31,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt_oss": TEXT
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 8,
        "sliding_window": 4,
        "max_position_embeddings": 131072,
    },
}


def save_model(family, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    shape = FAMILIES[family]
    published = AutoModelForImageTextToText if "vision_config" in shape else AutoModelForCausalLM
    model = published.from_config(AutoConfig.for_model(family, **shape))
    for parameter in model.parameters():  # norms and biases start at constants, which would hide their misuse
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()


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
        self.outcomes = {}
        self.seqs = count(1)

    async def wait(self, request_id):
        ended = await outcome(self.service, request_id)
        assert not isinstance(ended, Failure), ended
        self.outcomes[request_id] = type(ended).__name__
        return ended

    async def create(self, spec):
        return (
            await self.wait(await self.service.scheduler.training.create(self.session, next(self.seqs), spec))
        ).run_id

    async def submit(self, run, request):
        return await self.service.scheduler.training.submit(run, next(self.seqs), request)

    async def do(self, run, request):
        return await self.wait(await self.submit(run, request))

    async def train(self, run, shift):
        await self.do(run, batch(run, shift))
        await self.do(run, OptimStep(run, ADAM))

    async def publish(self, run):
        return (await self.do(run, PublishSampler(next(self.seqs)))).sampler_id

    async def open_sampler(self, path):
        checkpoint = self.service.store.checkpoints.get(path)
        return await self.service.scheduler.sampling.create(self.session, next(self.seqs), checkpoint)


async def fine_tune_fully(service):
    client = Client(service, await service.scheduler.open_session("ada"))
    run = await client.create(AdapterSpec(0, 0))
    await client.train(run, 0)
    saved = await client.do(run, SaveCheckpoint("sampler_weights", "full"))
    for tenant in await service.scheduler.finish_session(client.session, "success"):
        await service.lifecycle.submit(Delete(tenant))
    return saved.path


async def fill(service):
    """Returns what the test needs to know. It ends with requests that are journaled and not yet run."""
    full = await fine_tune_fully(service)
    client = Client(service, await service.scheduler.open_session("ada"))
    samplers = {"full weights": await client.open_sampler(full)}

    snapshotted = await client.create(AdapterSpec(3, 1))
    await client.train(snapshotted, 1)
    samplers["version on disk"] = await client.publish(snapshotted)
    await client.do(snapshotted, batch(snapshotted, 2))
    await service.scheduler.tenants.find(snapshotted).training.snapshot(False)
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

    sampler = service.store.samplers.get(samplers["version in the journal"])
    refused = await client.submit(seeded, Failure("user", "refused"))
    names = {
        "pending batch": await client.submit(snapshotted, batch(snapshotted, 8)),
        "pending sample": await service.scheduler.sampling.submit(sampler, 0, SAMPLE),
        "samplers": samplers,
        "checkpoint": state.path,
        "runs": {"snapshotted": snapshotted, "seeded": seeded, "untouched": untouched},
    }
    assert sum(entry.pending for entry in service.store.journal.entries()) == 2
    assert [run.id for run in service.store.runs.unclosed() if run.snapshot] == [snapshotted]
    return {"names": names, "stored outcomes": client.outcomes, "refused": refused}


def copy_as_if_killed(data_dir, into):
    shutil.copytree(data_dir, into, ignore=shutil.ignore_patterns(f"{DATABASE}*", "*.lock", "*.scratch"))
    with closing(sqlite3.connect(data_dir / DATABASE)) as live, closing(sqlite3.connect(into / DATABASE)) as copy:
        live.backup(copy)


async def write(family, into, data_dir):
    into.mkdir(parents=True)
    save_model(family, into / "model")
    cache_under_hub_name(into / "model", f"tiny/{family}")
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
