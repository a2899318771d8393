"""Adds adapters and times rounds for all the PEFT baselines."""

import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from engine.bench.model import adapted_linears, expert_modules
from engine.bench.presets import Preset
from engine.bench.report import RATE, Figure
from engine.records.weights import LORA_ALPHA


def with_adapters(base: Any, rank: int, count: int, *, on_experts: bool = True) -> Any:
    """Returns a PEFT model with adapters named "0", "1" and so on.

    They keep the base's dtype, which is faster than PEFT's default.
    """
    stacked = ["experts.gate_up_proj", "experts.down_proj"] if on_experts and expert_modules(base) else []
    # The targets are given as a pattern, since PEFT takes some names in a list to mean the experts too.
    linears = "|".join(map(re.escape, adapted_linears(base)))
    config = LoraConfig(r=rank, lora_alpha=LORA_ALPHA, target_modules=linears, target_parameters=stacked)
    model = get_peft_model(base, config, adapter_name="0", autocast_adapter_dtype=False)
    for index in range(1, count):
        model.add_adapter(str(index), config, autocast_adapter_dtype=False)
    return model


def time_rounds(workload: str, name: str, preset: Preset, run_round: Callable[[], int]) -> Figure:
    """Times `run_round`, which is already warm and returns its tokens. If rounds are slow, fewer are timed."""
    on_gpu = preset.device == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    rates: list[float] = []
    rounds_s: list[float] = []
    while len(rates) < preset.laps and sum(rounds_s) <= 2 * preset.laps * preset.lap_s:
        started_s = time.perf_counter()
        tokens = run_round()
        if on_gpu:
            torch.cuda.synchronize()
        rounds_s.append(time.perf_counter() - started_s)
        rates.append(tokens / rounds_s[-1])
    step_ms = [1000 * statistics.median(rounds_s)]
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return Figure(workload, name, RATE, rates, step_ms=step_ms, peak_memory_bytes=peak)
