"""Measures what each quantized format costs SmolLM2-135M, and whether a run on it learns and merges.

    TEST_SDKS=FOLDER python -m tests.measure_formats [FORMAT ...]

prints the figures of docs/reference/quantization.md for each format of `tests.quantizers`, for `none`, or for a flag
such as `--quantize=nvfp4`. Everything goes through a real server and the SDK.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.quantizers import FORMATS, quantize
from tests.sdk import steps
from tests.server import Server

_MODEL = "HuggingFaceTB/SmolLM2-135M"
# This is the largest usual size that divides the model's width of 576.
_GROUP = 64
_TOPICS = ("assignment", "booleans", "calls", "class", "exceptions", "import", "naming", "objects")
_WORDS = [
    "red",
    "blue",
    "green",
    "cat",
    "dog",
    "fish",
    "tree",
    "house",
    "book",
    "water",
    "fire",
    "stone",
    "king",
    "road",
    "star",
    "moon",
]
_STEPS, _BATCH = 12, 8


def _reversals(tokenizer, count, seed):
    """Returns examples of reversing four words, as their tokens and a weight for each target."""
    rng = random.Random(seed)
    for words in (rng.sample(_WORDS, 4) for _ in range(count)):
        question, answer = tokenizer.encode(" ".join(words) + " ->"), tokenizer.encode(" " + " ".join(words[::-1]))
        yield question + answer, [0.0] * (len(question) - 1) + [1 / len(answer) / count] * len(answer)


def _data(examples):
    return [steps.datum(tokens, weights=weights) for tokens, weights in examples]


def measure(name, source, scratch):
    base = source
    if name in FORMATS:
        quantize(_GROUP, [(name, source, base := scratch / name)])
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = [tokenizer.encode(topics[topic])[:129] for topic in _TOPICS]
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = np.concatenate([steps.chosen(reference, tokens) for tokens in texts])
    fresh = list(_reversals(tokenizer, 32, "fresh"))

    with Server(scratch / "server", base, *[name] * name.startswith("--")) as server, server.client() as client:
        run = client.create_lora_training_client(str(base), rank=8, seed=0).result()
        scored = run.forward(list(map(steps.datum, texts)), "cross_entropy").result().loss_fn_outputs
        found = np.concatenate([each["logprobs"].to_numpy() for each in scored])
        before = run.forward(_data(fresh), "cross_entropy").result().metrics["loss:sum"]
        for step in range(_STEPS):
            run.forward_backward(_data(_reversals(tokenizer, _BATCH, step)), "cross_entropy")
            run.optim_step(steps.adam(1e-3)).result()
        after = run.forward(_data(fresh), "cross_entropy").result().metrics["loss:sum"]
        path = run.save_state("trained").result().path
        export = ["export", path, scratch / "merged", "--merge", "--no-compare", "--data-dir", server.data_dir]
        subprocess.run([sys.executable, "-m", "engine.cli", *export], check=True, capture_output=True)

    model = AutoModelForCausalLM.from_pretrained(scratch / "merged", dtype=torch.float32)
    merged = -sum(steps.chosen(model, tokens) @ weights for tokens, weights in fresh)
    errors = np.abs(found - expected)
    figures = f"{errors.mean():.3f} | {errors.max():.1f} | {(expected - found).mean():+.3f}"
    return f"| {name} | {figures} | {before:.2f} | {after:.2f} | {merged:.2f} |"


if __name__ == "__main__":
    os.environ |= {"TINKER_TELEMETRY": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    weights = snapshot_download(_MODEL, allow_patterns=["config.json", "tokenizer*", "model.safetensors"])
    for chosen in sys.argv[1:] or ["none", *FORMATS]:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(chosen, Path(weights), Path(folder)), flush=True)
