"""The operations of `LookBack` in plain torch, one span at a time."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import PAGE_TOKENS, PackedBatch
from engine.worker.device import Device
from engine.worker.kernels.look_back import (
    ConvolutionSpec,
    LookBack,
    NgramSpec,
    keys_with_angles,
    ring_floats,
    ring_rows,
)
from engine.worker.kernels.specs import INDEX_BLOCK_TOKENS, IndexerSpec, Ring, Rotation
from engine.worker.kernels.torch.attention import rotated
from engine.worker.kernels.torch.norm import rms_norm

# The indexer holds at most about this many scores at once.
_MOST_SCORES = 1 << 24


class LoopedLookBack:
    """`rings` says where each ring buffer starts in a sequence's state, in float32s."""

    def __init__(self, batch: PackedBatch, rings: Mapping[Ring, int], device: Device) -> None:
        self._batch, self._rings, self._device = batch, rings, device

    @property
    def operations(self) -> LookBack:
        return LookBack(self.embed_ngrams, self.convolve, self.select_blocks)

    def embed_ngrams(self, tokens: Tensor, spec: NgramSpec) -> Tensor:
        spans = self._with_history(tokens[:, None], spec.ring, spec.end_token)
        latest_first = torch.cat([span[:, 0].unfold(0, spec.ring.reach + 1, 1) for span in spans]).flip(1)
        is_ended = (latest_first[:, 1:] == spec.end_token).cumsum(1) > 0
        latest_first[:, 1:].masked_fill_(is_ended, spec.end_token)
        total, *products = (latest_first * spec.multipliers).unbind(1)
        hashes = torch.stack([total := total ^ product for product in products], 1)
        rows = hashes.repeat_interleave(spec.heads_per_length, 1) % spec.head_rows + spec.first_rows
        return functional.embedding(rows, spec.table).flatten(1)

    def convolve(self, x: Tensor, spec: ConvolutionSpec) -> Tensor:
        totals = []
        for span in self._with_history(x, spec.ring):
            count = len(span) - spec.ring.reach
            taps = enumerate(spec.weight[:, 0].float().unbind(1))
            totals.append(sum(span.narrow(0, tap * spec.dilation, count) * weights for tap, weights in taps))
        return functional.silu(torch.cat(totals)).to(x.dtype)  # type: ignore[arg-type]

    @torch.no_grad()
    def select_blocks(self, projected: Tensor, spec: IndexerSpec, rotation: Rotation) -> Tensor:
        """Returns the indices of each row's blocks. Any of them may lie after the row, or be repeated."""
        batch = self._batch
        heads = projected[:, : -spec.head_size].unflatten(1, (spec.heads, -1))
        queries = rotated(rms_norm(heads, spec.q_norm), rotation).to(spec.dtype).float()
        spans = self._with_history(keys_with_angles(projected, spec, rotation), spec.ring)
        new_keys = [_block_keys(span, first, spec) for span, first in zip(spans, batch.firsts.tolist(), strict=True)]
        complete = self._device.upload((batch.positions[:, None] + 1) // INDEX_BLOCK_TOKENS)
        # A row always reads the block that is not yet complete.
        selection = complete.repeat(1, spec.budget_blocks + 1)
        for span, path in enumerate(batch.ancestry):
            if batch.cache:
                keys = self._extend(span, new_keys[span], spec).float()
            else:
                keys = torch.cat([new_keys[each] for each in path]).float()
            step = max(1, _MOST_SCORES // (spec.heads * len(keys) + 1))
            for start in range(batch.starts[span], batch.ends[span], step):
                rows = slice(start, min(start + step, batch.ends[span]))
                scores = (queries[rows] @ keys.T).relu().sum(1)
                scores.masked_fill_(torch.arange(len(keys), device=keys.device) >= complete[rows], -math.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.budget_blocks]
                selection[rows, : best.shape[1]] = best
        return selection

    def _extend(self, span: int, new_keys: Tensor, spec: IndexerSpec) -> Tensor:
        """Writes the keys of a span's new blocks to the cache, and returns those of all its sequence's blocks."""
        cache = self._batch.cache
        assert cache
        layer = cache.layers[spec.index]
        assert layer.index_keys is not None
        count = (self._batch.firsts[span] + self._batch.lengths[span]) // INDEX_BLOCK_TOKENS
        positions = np.arange(count) * INDEX_BLOCK_TOKENS
        pages = self._device.upload(cache.locate(layer.group, np.array(span), positions)[0])
        places = self._device.upload(positions % PAGE_TOKENS // INDEX_BLOCK_TOKENS)
        layer.index_keys[pages[count - len(new_keys) :], places[count - len(new_keys) :]] = new_keys
        return layer.index_keys[pages, places]

    def _with_history(self, x: Tensor, ring: Ring, padding: int = 0) -> list[Tensor]:
        """Returns each span's rows with the `ring.reach` rows before them, and updates any ring buffers."""
        batch = self._batch
        spans = x.split(batch.lengths.tolist())
        extended = []
        for index, (span, first) in enumerate(zip(spans, batch.firsts.tolist(), strict=True)):
            if batch.cache:
                floats = batch.cache.states[index].view(-1).narrow(0, self._rings[ring], ring_floats(ring))
                kept = floats.view(ring.dtype)[: ring_rows(ring) * ring.width].view(-1, ring.width)
                before = kept[torch.arange(max(first - ring.reach, 0), first, device=x.device) % len(kept)]
                end, latest = first + len(span), span[-len(kept) :]
                kept[torch.arange(end - len(latest), end, device=x.device) % len(kept)] = latest
            else:
                path = batch.ancestry[index]
                before = spans[path[-2]][-ring.reach :] if len(path) > 1 else span[:0]
            missing = ring.reach - len(before)
            extended.append(functional.pad(torch.cat([before, span]), (0, 0, missing, 0), value=padding))
        return extended


def _block_keys(with_history: Tensor, first: int, spec: IndexerSpec) -> Tensor:
    """Returns the keys of the blocks that end in a span, whose first token has the position `first`."""
    rows = with_history[spec.ring.reach - first % INDEX_BLOCK_TOKENS :]
    count = len(rows) // INDEX_BLOCK_TOKENS
    blocks = rows[: count * INDEX_BLOCK_TOKENS].view(count, INDEX_BLOCK_TOKENS, spec.ring.width)
    means = blocks[:, :, : spec.head_size].mean(1, keepdim=True)
    rotation = Rotation(*blocks[:, 0, spec.head_size :].tensor_split(2, 1))
    return rotated(rms_norm(means, spec.k_norm), rotation)[:, 0].to(spec.dtype)
