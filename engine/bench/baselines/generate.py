"""Measures sampling with PEFT's `generate`, on one batch of mixed adapters and on the same batch with one adapter."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from engine.bench.baselines import GENERATE, GENERATE_ONE
from engine.bench.baselines.common import time_rounds, with_adapters
from engine.bench.model import BenchModel, expert_modules
from engine.bench.presets import Preset
from engine.bench.report import Figure


def generate(preset: Preset, model: BenchModel) -> Iterator[Figure]:
    """Yields both figures. PEFT cannot mix adapters on experts, so there it yields one, for a merged adapter."""
    shape = preset.decode
    base = model.load(preset.device, preset.dtype).eval()
    # A merged adapter keeps the base's shapes, and so the base's speed stands for it.
    merged = bool(expert_modules(base))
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
        # The warm-up is a whole round, because attention is planned anew for each length that it has not met.
        whole_round()
        return time_rounds("decode", name, preset, whole_round)

    if not merged:
        yield measure(GENERATE, adapter_names=[str(index % shape.adapters) for index in range(shape.sequences)])
    yield measure(GENERATE_ONE)
