"""Builds the batches on which the sampler's CUDA graphs are captured and timed.

They have no adapter, and their keys and values go to the cache's blank page, which no sequence owns.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.worker.batch.packed import LEAST_FILLING_ROWS, PAGE_TOKENS, CacheView, Mode, PackedBatch, Segment
from engine.worker.memory.kv_cache import KvCache
from engine.worker.model.model import Model

# In one variant of decoding, the example sequences share a prompt of this length.
_SHARED_TOKENS = 1024


def example_batches(model: Model, cache: KvCache, mode: Mode, rows: int) -> Iterator[PackedBatch]:
    """Yields a batch of `rows` tokens for each variant of the kernels.

    Decoding has a second one, whose sequences share a prompt. So has a hybrid's prefill, in which a sequence decodes,
    and the prefill of a model with KV-shared layers, which skips them.
    """
    tokens = torch.zeros(rows, dtype=torch.int64, device=model.device.where)
    variants = [([1] * rows, 0), ([1] * rows, _SHARED_TOKENS)] if mode is Mode.DECODE else [([rows], 0)]
    if mode is Mode.PREFILL and model.is_recurrent:
        variants.append(([rows - 1, 1], 0))
    for spans, first in variants:
        yield example_batch(model, cache, mode, tokens, spans, first)
    if mode is Mode.PREFILL and model.has_kv_shared_layers and rows >= LEAST_FILLING_ROWS:
        yield replace(example_batch(model, cache, mode, tokens, [rows], 0), only_fills_cache=True)


def example_batch(
    model: Model, cache: KvCache, mode: Mode, tokens: Tensor, spans: list[int], first: int
) -> PackedBatch:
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
