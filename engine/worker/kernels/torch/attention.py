"""Attention in plain torch, which keeps the sequences of a batch apart by making one call for each span.

Queries are [tokens, heads, head size]; keys and values are [tokens, kv heads, head size].
"""

import math
import warnings
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from engine.worker.batch.packed import PAGE_TOKENS, LayerCache, Mode, PackedBatch
from engine.worker.device import Device
from engine.worker.kernels.autograd import LinearMap
from engine.worker.kernels.base_weight import FP8, FP8_MAX
from engine.worker.kernels.interface import Attention
from engine.worker.kernels.specs import INDEX_BLOCK_TOKENS, AttentionSpec, Rotation
from engine.worker.kernels.torch.norm import rms_norm

_GATHER_TOKENS = 1 << 16
# A mask, or a matrix of scores that is written out, has at most this many elements.
_BLOCK_SCORES = 1 << 22


def attention_for(batch: PackedBatch, device: Device) -> Attention:
    if batch.cache is None:
        return _UncachedAttention(batch, device)
    rows = len(batch.tokens)
    # A long draft is better served by reading its sequence's keys once for all its rows.
    small = rows <= 2 * len(batch.lengths) and rows * (batch.firsts.max() + 1) <= _GATHER_TOKENS
    return (_DecodeAttention if batch.mode is Mode.DECODE and small else _PrefillAttention)(batch, device)


def store_kv(qkv: Tensor, spec: AttentionSpec, rotation: Rotation, cache: LayerCache, slots: Tensor) -> None:
    _, _, k, v = _prepared_heads(qkv, spec, _widen(rotation, qkv.dtype))
    written = slots[1:].view(-1, 2).unbind(1)
    cache.keys[written] = k.to(cache.keys.dtype)
    cache.values[written] = v.to(cache.values.dtype)


def rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """Returns [rows, heads, head size] after the rotary embedding."""
    return _rotate(heads, *_widen(rotation, heads.dtype))


def _prepared_heads(qkv: Tensor, spec: AttentionSpec, widened: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Returns the queries, gates, keys and values after their norms, their rotation and any rounding to FP8."""
    q, gate, k, v = spec.split(qkv)
    if spec.q_norm and spec.k_norm:
        q = rms_norm(q, spec.q_norm)
        k = rms_norm(k, spec.k_norm)
        if spec.normalizes_values:
            v = torch.rms_norm(v.float(), v.shape[-1:], eps=spec.k_norm.eps).to(v.dtype)
    q, k = (_rotate(each, *widened) for each in (q, k))
    if spec.kv_format.dtype == FP8:
        _, key_scale, value_scale = spec.kv_format
        k, v = (LinearMap.of(each, _round_to_fp8, lambda dy: dy) for each in (k * key_scale, v * value_scale))
    return q, gate, k, v


class _TorchAttention(ABC):
    """Prepares the heads and gates the result. A subclass finds the keys and values that each query reads."""

    def __init__(self, batch: PackedBatch, device: Device) -> None:
        self._batch = batch
        self._device = device
        self._lengths = batch.lengths.tolist()
        self._widened: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, keeps_little: bool, selection: Tensor | None = None
    ) -> Tensor:
        # The cosines and sines are widened once for all layers.
        if rotation.cos not in self._widened:
            self._widened[rotation.cos] = _widen(rotation, qkv.dtype)
        q, gate, k, v = _prepared_heads(qkv, spec, self._widened[rotation.cos])
        if rotation.query_scales is not None:
            q = q * rotation.query_scales[:, None, None].to(q.dtype)
        if spec.kv_format.dtype == FP8:
            _, key_scale, value_scale = spec.kv_format
            out = self._attend(q / key_scale, k, v, spec, selection) / value_scale
        else:
            out = self._attend(q, k, v, spec, selection)
        return (out * gate.sigmoid() if spec.gated else out).flatten(1)

    @abstractmethod
    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, selection: Tensor | None) -> Tensor: ...


class _UncachedAttention(_TorchAttention):
    """Attention for training and scoring, in which a span reads its own keys and those of its ancestors."""

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, selection: Tensor | None) -> Tensor:
        queries, keys, values = (each.split(self._lengths) for each in (q, k, v))

        def along(path: list[int], by_span: tuple[Tensor, ...]) -> Tensor:
            return torch.cat([by_span[span] for span in path]) if len(path) > 1 else by_span[path[0]]

        spans = zip(queries, self._batch.ancestry, _split(selection, self._lengths), strict=True)
        return torch.cat([_one_span(q, along(path, keys), along(path, values), spec, own) for q, path, own in spans])


class _CachedAttention(_TorchAttention):
    def __init__(self, batch: PackedBatch, device: Device) -> None:
        super().__init__(batch, device)
        assert batch.cache
        self._cache = batch.cache
        groups = {layer.group for layer in batch.cache.layers}
        self._written = {group: tuple(map(device.upload, batch.kv_slots(group))) for group in groups}

    def _extend(self, k: Tensor, v: Tensor, spec: AttentionSpec) -> LayerCache:
        """Writes the new keys and values to their KV slots, and returns the layer's cache."""
        layer = self._cache.layers[spec.index]
        layer.keys[self._written[layer.group]] = k.to(layer.keys.dtype)
        layer.values[self._written[layer.group]] = v.to(layer.values.dtype)
        return layer


class _PrefillAttention(_CachedAttention):
    """Attention that gathers the pages of one span at a time."""

    def __init__(self, batch: PackedBatch, device: Device) -> None:
        super().__init__(batch, device)
        # Layers with the same group and window read the same pages.
        self._read: dict[tuple[int, int], list[tuple[Tensor, int]]] = {}

    def _pages_read(self, group: int, window: int) -> list[tuple[Tensor, int]]:
        """Returns each span's pages from the start of its first token's window, and the number of tokens in them."""
        read = []
        for span, (first, length) in enumerate(zip(self._batch.firsts.tolist(), self._lengths, strict=True)):
            start, end = max(0, first + 1 - window) // PAGE_TOKENS * PAGE_TOKENS, first + length
            pages, _ = self._cache.locate(group, np.array(span), np.arange(start, end, PAGE_TOKENS))
            read.append((self._device.upload(pages), end - start))
        return read

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, selection: Tensor | None) -> Tensor:
        keys, values, group, *_ = self._extend(k, v, spec)
        if (kind := (group, spec.window)) not in self._read:
            self._read[kind] = self._pages_read(*kind)
        outputs = []
        spans = zip(q.split(self._lengths), self._read[kind], _split(selection, self._lengths), strict=True)
        for own, (pages, end), blocks in spans:
            k, v = (cached.index_select(0, pages).flatten(0, 1)[:end].to(q.dtype) for cached in (keys, values))
            outputs.append(_one_span(own, k, v, spec, blocks))
        return torch.cat(outputs)


class _SlotsRead(NamedTuple):
    """The KV slots that each token reads, as [rows, slots], and which of them are not padding."""

    pages: Tensor
    within: Tensor
    mask: Tensor


class _Pattern(NamedTuple):
    """The keys that each query reads, as a sparse matrix of shape [rows * heads, `_as_rows` rows]."""

    # Its values are added to the scores: minus infinity for padding, and otherwise zero.
    matrix: Tensor
    columns: Tensor
    # Each query's columns start here.
    starts: Tensor


class _DecodeAttention(_CachedAttention):
    """Attention for a few tokens of each sequence, each by itself and all in one call."""

    def __init__(self, batch: PackedBatch, device: Device) -> None:
        super().__init__(batch, device)
        # Layers with the same group and window read the same KV slots.
        self._read: dict[tuple[int, int], _SlotsRead] = {}
        self._patterns: dict[tuple[int, ...], _Pattern] = {}

    def _slots_read(self, group: int, window: int) -> _SlotsRead:
        last = self._batch.positions[:, None]
        positions = np.maximum(last + 1 - window, 0) + np.arange(min(last.max() + 1, window))
        # A short sequence is padded with its own last token: a mask would not stop a NaN in another's page.
        pages, within = self._cache.locate(group, self._batch.owners[:, None], np.minimum(positions, last))
        upload = self._device.upload
        return _SlotsRead(upload(pages), upload(within), upload(positions <= last)[:, None, None])

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, selection: Tensor | None) -> Tensor:
        keys, values, group, *_ = self._extend(k, v, spec)
        if (kind := (group, spec.window)) not in self._read:
            self._read[kind] = self._slots_read(*kind)
        pages, within, mask = self._read[kind]
        if selection is not None:
            mask = mask & _selected_keys(selection, mask.shape[-1])[:, None, None]
        # The query heads that share a KV head are folded into the query axis, so that one call serves them all.
        q = q.unflatten(1, (spec.kv_heads, -1))
        sinks = None if spec.sinks is None else spec.sinks.view(spec.kv_heads, -1, 1)
        if keys.is_cpu and keys.dtype == torch.float32:
            # Sparse matmuls read the cache where it lies, which saves copying it at every step.
            pattern, columns, starts = self._pattern(keys, group, spec)
            is_plain = selection is None and not _is_explicit(spec)
            scale = spec.scale if is_plain else 1
            scores = torch.sparse.sampled_addmm(pattern, q.flatten(0, 2), _as_rows(keys).T, alpha=scale).values()
            scores = scores.view(*q.shape[:3], -1)
            weights = scores.softmax(-1) if is_plain else _weights(scores, mask, sinks, spec)
            out, *_ = torch.embedding_bag(_as_rows(values), columns, starts, per_sample_weights=weights.view(-1))
            return out.view(-1, spec.heads, spec.head_size)
        k, v = (cached[pages, within].to(q.dtype).transpose(1, 2) for cached in (keys, values))
        if _is_explicit(spec):
            return (_weights(q @ k.mT, mask, sinks, spec).to(v.dtype) @ v).flatten(1, 2)
        return scaled_dot_product_attention(q, k, v, mask, scale=spec.scale).flatten(1, 2)

    def _pattern(self, keys: Tensor, group: int, spec: AttentionSpec) -> _Pattern:
        kind = group, spec.window, spec.heads, spec.kv_heads, spec.head_size
        if kind not in self._patterns:
            kv_head = torch.arange(spec.heads)[:, None] // (spec.heads // spec.kv_heads)
            pages, within, mask = self._read[group, spec.window]
            first_rows = pages * (keys.stride(0) // spec.head_size) + within * spec.kv_heads
            columns = (first_rows[:, None] + kv_head).flatten(0, 1)
            starts = torch.arange(len(columns) + 1) * columns.shape[1]
            shape = (len(columns), len(_as_rows(keys)))
            biases = torch.where(mask, 0.0, -math.inf).expand(-1, -1, spec.heads, -1).ravel()
            # torch warns that this layout is in beta.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                # The check is off because the columns are in the sequence's order, and its padding repeats one.
                matrix = torch.sparse_csr_tensor(starts, columns.ravel(), biases, shape, check_invariants=False)
            self._patterns[kind] = _Pattern(matrix, columns.ravel(), starts[:-1])
        return self._patterns[kind]


def _as_rows(cached: Tensor) -> Tensor:
    """Views a layer's keys or values as a matrix with a row for each head. The other layers' rows lie in between."""
    pages, tokens, heads, size = cached.shape
    return cached.as_strided(((pages - 1) * cached.stride(0) // size + tokens * heads, size), (size, 1))


def _round_to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8).to(x.dtype)


def _widen(rotation: Rotation, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cos, sin = (each[:, None].to(dtype) for each in (rotation.cos, rotation.sin))
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat([_rotate(x[..., :width], cos, signed_sin), x[..., width:]], -1)
    return torch.addcmul(x * cos, x.roll(width // 2, -1), signed_sin)


def _split(selection: Tensor | None, lengths: list[int]) -> list[Tensor | None]:
    return [None] * len(lengths) if selection is None else list(selection.split(lengths))


def _selected_keys(selection: Tensor, keys: int) -> Tensor:
    """Returns which of the first so many keys lie in each row's selected blocks. Later blocks are dropped."""
    blocks = -(-keys // INDEX_BLOCK_TOKENS)
    is_selected = selection.new_zeros(len(selection), blocks + 1, dtype=torch.bool)
    return is_selected.scatter_(1, selection.clamp(max=blocks), True).repeat_interleave(INDEX_BLOCK_TOKENS, 1)[:, :keys]


def _one_span(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, selection: Tensor | None) -> Tensor:
    """Returns attention for queries at the last of the keys' positions. Blocks of queries keep the memory linear."""
    rows = max(16, _BLOCK_SCORES // (len(k) * (spec.heads if _is_explicit(spec) else 1)))
    if len(q) <= rows or not _needs_mask(q, k, spec):
        return _one_block(q, k, v, spec, selection)
    attend = partial(checkpoint, _one_block, use_reentrant=False, preserve_rng_state=False)
    blocks = []
    end = len(k) - len(q)
    pieces = q.split(rows)
    for own, selected in zip(pieces, _split(selection, list(map(len, pieces))), strict=True):
        seen = slice(max(0, end + 1 - spec.window), end + len(own))
        end = end + len(own)
        blocks.append(attend(own, k[seen], v[seen], spec, selected))
    return torch.cat(blocks)


def _is_explicit(spec: AttentionSpec) -> bool:
    """Returns whether the scores must be written out. torch's fused attention has neither soft-capping nor sinks."""
    return bool(spec.softcap) or spec.sinks is not None


def _needs_mask(q: Tensor, k: Tensor, spec: AttentionSpec) -> bool:
    is_sparse = spec.indexer is not None and len(k) > spec.indexer.budget_blocks * INDEX_BLOCK_TOKENS
    return len(q) < len(k) or spec.window < len(k) or _is_explicit(spec) or is_sparse


def _one_block(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, selection: Tensor | None) -> Tensor:
    mask = None
    is_explicit = _is_explicit(spec)
    if _needs_mask(q, k, spec):
        positions = torch.arange(len(k), device=q.device)
        behind = positions[len(k) - len(q) :, None] - positions
        mask = (behind >= 0) & (behind < spec.window)
        if selection is not None:
            mask &= _selected_keys(selection, len(k))
    # Neither of these ways takes grouped heads.
    if q.is_cuda or is_explicit:
        k, v = (shared.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for shared in (k, v))
    q, k, v = (tokens_first.transpose(0, 1)[None] for tokens_first in (q, k, v))
    if is_explicit:
        assert mask is not None
        sinks = None if spec.sinks is None else spec.sinks[:, None, None]
        out = _weights(q @ k.mT, mask, sinks, spec).to(v.dtype) @ v
    else:
        out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=q.is_cpu)
    return out[0].transpose(0, 1)


def _weights(dot_products: Tensor, mask: Tensor, sinks: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Returns the attention weights, given the dot products of queries and keys."""
    scores = dot_products.float() * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = scores.masked_fill(~mask, -math.inf)
    if sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks.float())).exp()
