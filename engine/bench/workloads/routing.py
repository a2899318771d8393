"""Measures whether a model's routers spread tokens over its experts.

If they did not, decoding would read too few weights, and look faster than it is.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from engine.bench.model import BenchModel, expert_modules
from engine.bench.presets import Preset
from engine.bench.report import Figure


def routing(preset: Preset, model: BenchModel) -> Iterator[Figure]:
    """Runs the prompts of `decode` through transformers, and yields figures with one value for each layer."""
    shape = preset.decode
    base = model.load(preset.device, preset.dtype)
    read: list[float] = []
    load: list[float] = []

    def count(experts: Any, arguments: tuple[Tensor, ...]) -> None:
        chosen, total = arguments[1], len(experts.down_proj)  # [tokens, experts a token]
        last_tokens = chosen.view(shape.sequences, shape.prompt_tokens, -1)[:, -1]
        read.append(100 * len(set(last_tokens.flatten().tolist())) / total)
        load.append(int(chosen.flatten().bincount().max()) * total / chosen.numel())

    for experts in expert_modules(base).values():
        experts.register_forward_pre_hook(count)
    with torch.no_grad():
        prompts = torch.randint(model.vocab_size, (shape.sequences, shape.prompt_tokens), device=preset.device)
        base.get_decoder()(prompts, use_cache=False)
    if read:
        yield Figure("routing", "experts that a decoding step reads", "%", read)
        yield Figure("routing", "busiest expert in a prefill", "times the mean", load)
