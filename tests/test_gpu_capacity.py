"""Whole models at their published sizes take steps of RL through the SDK, on cards that they fill.

Each test needs an idle GPU of 80 GB to itself, and up to 20 GB of disk, so they run only with `TEST_WHOLE_GPU=1`.
`TEST_COMPILE_CACHE_DIR` may name a folder that already has their kernels.
"""

import json
import os
import shutil
import time

import numpy as np
import pytest
import tinker
import torch

from engine.bench import shapes
from engine.bench.data import datum, model_input
from engine.worker.memory.plan import GIB
from tests.quantized import save_random_mxfp4, save_random_nvfp4
from tests.worker.harness import needs_gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    needs_gpu,
    pytest.mark.skipif(not os.environ.get("TEST_WHOLE_GPU"), reason="needs a whole GPU, and TEST_WHOLE_GPU=1"),
]

NEW_TOKENS = 16
# The allocator is capped a little below what it gets on a card of 24 GB. That card has about 23.6 GiB, which must also
# hold CUDA's context, the kernels and the graphs' own records.
ALLOCATOR_BYTES, PROCESS_BYTES = 21 * GIB, 23 * GIB


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    yield tmp_path / "model"
    shutil.rmtree(tmp_path / "model")


@pytest.fixture
def serve(start_server, folder):
    """Starts a server for the model in `folder`, and prints its log at the end."""
    servers, cache = [], os.environ.get("TEST_COMPILE_CACHE_DIR")

    def start(*flags):
        servers.append(start_server(*flags, *(["--compile-cache-dir", cache] if cache else []), model=folder))
        return servers[-1]

    yield start
    print(*(server.log.read_text() for server in servers))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def used_bytes():
    free, total = torch.cuda.mem_get_info()
    return total - free


def take_rl_steps(server, rank, tokens):
    """Takes two steps on two samples of so many tokens, and returns the memory that the worker took at its most."""
    started, before = time.monotonic(), used_bytes()
    prompt = np.random.default_rng(0).integers(100_000, size=tokens - NEW_TOKENS)
    params = tinker.SamplingParams(max_tokens=NEW_TOKENS, stop=[], seed=0)
    with server.client() as service:
        trainer, drawn = service.create_lora_training_client(server.model, rank).result(), []
        for step in range(2):
            print(f"step {step} starts after {time.monotonic() - started:.1f} s", flush=True)
            sampler = trainer.save_weights_and_get_sampling_client().result()
            samples = sampler.sample(model_input(prompt), 2, params).result().sequences
            data = [learning_from(prompt, each, advantage) for each, advantage in zip(samples, (1, -1), strict=True)]
            trained = trainer.forward_backward(data, "ppo")
            stepped = trainer.optim_step(tinker.AdamParams(learning_rate=1e-4))
            for sample, outputs in zip(samples, trained.result().loss_fn_outputs, strict=True):
                assert outputs["logprobs"].to_numpy()[-NEW_TOKENS:].tolist() == list(sample.logprobs)
            stepped.result()
            drawn.append(list(samples[0].logprobs))
        usage = server.status()["usage"]
        outside_bytes = used_bytes() - before - usage["memory_bytes"]
    assert drawn[0] != drawn[1]
    assert not [record for record in server.log_records() if "out of memory" in record["event"]]
    peak_bytes = usage["peak_memory_bytes"] + outside_bytes
    print(f"{time.monotonic() - started:.1f} s, {peak_bytes / GIB:.2f} GiB, {outside_bytes / GIB:.2f} outside torch")
    return peak_bytes


def learning_from(prompt, sample, advantage):
    padding = np.zeros(len(prompt) - 1)
    logprobs, advantages = (np.float32([*padding, *each]) for each in (sample.logprobs, [advantage] * NEW_TOKENS))
    return datum(np.concatenate([prompt, sample.tokens]), logprobs=logprobs, advantages=advantages)


def capped():
    return "--memory-fraction", ALLOCATOR_BYTES / torch.cuda.mem_get_info()[1]


def test_qwen3_8_27b_in_4_bits_fits_24_gb(serve, folder):
    files = shapes.published_files(shapes.QWEN3_8_27B)
    save_random_nvfp4(folder, files.pop("config.json"), "cuda")
    write_files(folder, files)
    torch.cuda.empty_cache()
    assert take_rl_steps(serve(*capped()), rank=16, tokens=4096) <= PROCESS_BYTES


def test_gpt_oss_20b_fits_24_gb(serve, folder):
    save_random_mxfp4(folder, shapes.GPT_OSS_20B, "cuda")
    torch.cuda.empty_cache()
    assert take_rl_steps(serve(*capped()), rank=32, tokens=8192) <= PROCESS_BYTES


def test_gpt_oss_120b_in_mxfp4_fits_80_gb(serve, folder):
    write_files(folder, shapes.published_files(shapes.GPT_OSS_120B))
    take_rl_steps(serve("--random-weights", "--quantize", "mxfp4"), rank=8, tokens=4096)


def test_qwen3_6_35b_a3b_takes_rank_32_on_80_gb_by_default(serve, folder):
    write_files(folder, shapes.published_files(shapes.QWEN3_6_35B_A3B))
    take_rl_steps(serve("--random-weights"), rank=32, tokens=4096)
