"""Captures the sampler's CUDA graphs on example batches, and times those that decode."""

import time
from functools import partial

import numpy as np

from engine.worker.batch.packed import Mode
from engine.worker.memory.example_batches import example_batch, example_batches
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.planner import MOST_PREFILL_GRAPH_ROWS
from engine.worker.model.model import Model

_TIMED_ROWS = (8, 64, 128, 256, 512)
# A timed span is a token and a typical draft.
_TIMED_SPAN = 4
_TIMED_REPEATS = 3


def capture_sampling(model: Model, plan: MemoryPlan, cache: KvCache) -> None:
    """Captures the graphs that decode and those that prefill, if the model uses graphs."""
    if model.graphs:
        # Each sequence can add a row to a prefill: the token that it decodes.
        prefill_rows = min(plan.micro_batch_tokens + plan.max_sequences, MOST_PREFILL_GRAPH_ROWS)
        for mode, rows in ((Mode.DECODE, plan.max_sequences), (Mode.PREFILL, prefill_rows)):
            model.graphs.capture(mode, rows, partial(example_batches, model, cache, mode))
        cache.clear_blank_page()


def time_decoding(model: Model, cache: KvCache) -> dict[int, float]:
    """Returns the seconds that a forward pass with its logits takes, by its rows. It is empty without CUDA graphs."""
    if not (model.graphs and model.device.is_gpu):
        return {}
    # Random tokens spread over the experts, as real ones do.
    tokens = model.device.upload(np.random.default_rng(0).integers(model.head.vocabulary, size=max(_TIMED_ROWS)))
    durations_s = {}
    for rows in _TIMED_ROWS:
        if rows <= model.graphs.most_rows(Mode.DECODE):
            spans = [_TIMED_SPAN] * (rows // _TIMED_SPAN)
            batch = example_batch(model, cache, Mode.DECODE, tokens[:rows], spans, first=0)
            # The first round is a warm-up.
            for repeats in (1, _TIMED_REPEATS):
                started_s = time.perf_counter()
                for _ in range(repeats):
                    model.head.logits(model.forward(batch).hidden, None)
                model.device.wait()
                durations_s[rows] = (time.perf_counter() - started_s) / repeats
    cache.clear_blank_page()
    return durations_s
