"""Measures vLLM with as many adapters as the server has, in a process of its own and with no HTTP in between."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from engine.adapters.serve.pairs import key
from engine.bench.after_prefill import TimedSampler, after_prefill
from engine.bench.baselines import VLLM
from engine.bench.baselines.other_python import program
from engine.bench.model import adapted_linears, adapted_names, skeleton
from engine.bench.presets import DecodingShape
from engine.bench.report import RATE, Figure
from engine.bench.rig import Rig
from engine.bench.target import WARM_UP_TOKENS
from engine.records.base import Array
from engine.records.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LORA_ALPHA
from engine.runtime.vllm.slots import slot_rank

# The weights are large enough to change what the model says, which shows that vLLM has applied them.
_WEIGHT_SPREAD = 0.1


def vllm(rig: Rig) -> Iterator[Figure]:
    """Yields vLLM's figures for this run's decoding workloads, or else for `decode`, `ladder` and `deep`."""
    preset, model = rig.preset, rig.model
    known = {"decode": (preset.decode,), "ladder": preset.ladder, "deep": preset.deep, "deepest": preset.deepest}
    workloads = [name for name in known if name in rig.plan.names] or ["decode", "ladder", "deep"]
    shapes = [shape for name in workloads for shape in known[name]]
    rank = preset.decode.rank or preset.rank
    options = {
        "model": model.source,
        "dtype": preset.dtype,
        "load_format": "dummy" if model.random_weights else "auto",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "generation_config": "vllm",
        "max_model_len": max(shape.prompt_tokens + shape.new_tokens for shape in shapes) + 1,
        "max_num_seqs": max(shape.sequences for shape in shapes),
        "enable_lora": True,
        "max_loras": max(shape.adapters for shape in shapes),
        "max_lora_rank": slot_rank(rank),
    }
    rig.stop()
    adapter = _write_adapter(model.source, rank, rig.scratch / "adapter")
    settings = {"options": options | rig.plan.vllm_options, "adapter": str(adapter)}
    with program(rig, rig.plan.vllm_python, "sample_with_vllm", **settings) as ask:
        for workload in workloads:
            for shape in known[workload]:
                sample = partial(_sample, ask, shape.adapters)
                if workload in ("deep", "deepest"):
                    yield from after_prefill(sample, workload, shape, model.vocab_size, preset.laps, by=VLLM)
                else:
                    name = VLLM if workload == "decode" else shape.label(VLLM)
                    yield Figure(workload, name, RATE, _rates(sample, shape, model.vocab_size, preset.laps))


def _sample(ask: Callable[..., float], adapters: int, prompts: Array, new_tokens: int) -> float:
    return ask(prompts=prompts.tolist(), adapters=adapters, new_tokens=new_tokens)


def _rates(sample: TimedSampler, shape: DecodingShape, vocab_size: int, laps: int) -> list[float]:
    random = np.random.default_rng()
    warm_up, *timed = random.integers(vocab_size, size=(1 + laps, shape.sequences, shape.prompt_tokens))
    sample(warm_up, min(WARM_UP_TOKENS, shape.new_tokens))
    return [shape.sequences * shape.new_tokens / sample(prompts, shape.new_tokens) for prompts in timed]


def _write_adapter(source: str, rank: int, folder: Path) -> Path:
    """Writes a random adapter in PEFT's format, on the layers that the server adapts, but for any experts."""
    model = skeleton(source)
    # vLLM knows the modules by their published names, which are one level deeper beside a vision tower.
    root = "model.language_model." if hasattr(AutoConfig.from_pretrained(source), "vision_config") else "model."
    tensors = {}
    for path, linear in adapted_linears(model).items():
        for side, size in {"A": (rank, linear.in_features), "B": (linear.out_features, rank)}.items():
            tensors[key(root + path.removeprefix("model."), side)] = (_WEIGHT_SPREAD * torch.randn(size)).bfloat16()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"r": rank, "lora_alpha": LORA_ALPHA, "target_modules": adapted_names(model)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return folder
