"""Sampling with PEFT's `generate`: one batch of mixed adapters, and the same batch on one adapter."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from engine.bench.baselines import GENERATE, GENERATE_ONE
from engine.bench.baselines.common import time_rounds, with_adapters
from engine.bench.model import Model, expert_modules
from engine.bench.presets import Preset
from engine.bench.report import Figure


def generate(preset: Preset, model: Model) -> Iterator[Figure]:
    """PEFT cannot mix adapters on experts, so there the one adapter is merged, and is the only figure."""
    shape = preset.decode
    base = model.load(preset.device, preset.dtype).eval()
    merged = bool(expert_modules(base))  # a merged adapter leaves the base's shapes, and so its speed
    peft = base if merged else with_adapters(base, shape.rank or preset.rank, shape.adapters).eval()

    def run_round(new_tokens: int, **options: Any) -> int:
        prompts = torch.randint(model.vocab_size, (shape.sequences, shape.prompt_tokens), device=preset.device)
        output = peft.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            pad_token_id=0,
            **options,
        )
        return int(output.numel() - prompts.numel())

    def measure(name: str, **options: Any) -> Figure:
        whole_round = partial(run_round, preset.generated_tokens, **options)
        whole_round()  # attention is planned anew for each length that it has not met
        return time_rounds("decode", name, preset, whole_round)

    if not merged:
        yield measure(GENERATE, adapter_names=[str(index % shape.adapters) for index in range(shape.sequences)])
    yield measure(GENERATE_ONE)
