"""Captures the sampler's CUDA graphs on example batches, and times those that decode.

The examples have no adapter, and their keys and values go to a page of the cache that no sequence owns.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.worker.batch.packed import LEAST_FILLING_ROWS, PAGE_TOKENS, CacheView, Mode, PackedBatch, Segment
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.planner import MOST_PREFILL_GRAPH_ROWS
from engine.worker.model.model import Model

# In one variant of decoding, the example sequences share a prompt of this length.
_SHARED_TOKENS = 1024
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
            model.graphs.capture(mode, rows, partial(_examples, model, cache, mode))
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
            batch = _example(model, cache, Mode.DECODE, tokens[:rows], [_TIMED_SPAN] * (rows // _TIMED_SPAN), first=0)
            # The first round is a warm-up.
            for repeats in (1, _TIMED_REPEATS):
                started_s = time.perf_counter()
                for _ in range(repeats):
                    model.head.logits(model.forward(batch).hidden, None)
                model.device.wait()
                durations_s[rows] = (time.perf_counter() - started_s) / repeats
    cache.clear_blank_page()
    return durations_s


def _examples(model: Model, cache: KvCache, mode: Mode, rows: int) -> Iterator[PackedBatch]:
    """Yields a batch of `rows` tokens for each variant.

    Decoding has a second one, whose sequences share a prompt. So has a hybrid's prefill, in which a sequence decodes,
    and the prefill of a model with KV-shared layers, which skips them.
    """
    tokens = torch.zeros(rows, dtype=torch.int64, device=model.device.where)
    variants = [([1] * rows, 0), ([1] * rows, _SHARED_TOKENS)] if mode is Mode.DECODE else [([rows], 0)]
    if mode is Mode.PREFILL and model.is_recurrent:
        variants.append(([rows - 1, 1], 0))
    for spans, first in variants:
        yield _example(model, cache, mode, tokens, spans, first)
    if mode is Mode.PREFILL and model.has_kv_shared_layers and rows >= LEAST_FILLING_ROWS:
        yield replace(_example(model, cache, mode, tokens, [rows], 0), only_fills_cache=True)


def _example(model: Model, cache: KvCache, mode: Mode, tokens: Tensor, spans: list[int], first: int) -> PackedBatch:
    """Returns a batch with spans of these lengths, which all start at the position `first`."""
    rows = len(tokens)
    lengths = np.array(spans)
    firsts = np.full_like(lengths, first)
    pages = cache.addresses(np.full((len(cache.windows), (first + rows) // PAGE_TOKENS + 1), cache.blank_page))
    states = [torch.zeros(model.state_shape, device=tokens.device)] * len(lengths)
    # Each sequence but the first shares its earlier tokens with the one before it.
    shared = firsts.copy()
    shared[0] = 0
    view = CacheView(cache.layers, pages, np.zeros_like(lengths), shared, states, [])
    return PackedBatch(mode, tokens, lengths, firsts, [Segment(0, rows, None)], view)
