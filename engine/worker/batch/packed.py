"""A packed batch: spans of tokens from any tenants, laid end to end without padding.

A span is consecutive tokens of one sequence. What comes before it is in the sampler's cache, or in its parent span.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from engine.records.base import Array
from engine.worker.layout import Section, Weights

PAGE_TOKENS = 16
CHUNK_TOKENS = 32  # a recurrent state advances by whole chunks
NO_PARENT = -1


class Mode(Enum):
    TRAIN = auto()  # a backward pass follows
    SCORE = auto()  # whole sequences, and no backward pass
    PREFILL = auto()  # pieces of sequences, which read and extend the cache
    DECODE = auto()  # the same with one token each


class Segment(NamedTuple):
    """Rows that use one set of weights. None is the base model. Each segment's gradient is summed by itself."""

    start: int
    end: int
    weights: Weights | None


class LayerCache(NamedTuple):
    """One attention layer's part of the KV cache. Both are [pages, PAGE_TOKENS, kv heads, head size].

    They cover the cache's first block. Kernels reach the other blocks by page addresses that lie beyond it.
    """

    keys: Tensor
    values: Tensor


class CacheView(NamedTuple):
    """Where the sequences of a sampling pass keep their past."""

    layers: Sequence[LayerCache]
    pages: Array  # the address of each page, for all the page tables end to end
    table_starts: Array  # [spans]
    shared: Array  # [spans]: how many leading tokens lie in the same pages as those of the span before
    states: Sequence[Tensor]  # for each span, if the model has recurrent layers: [those layers, state size]
    private: Sequence[dict[str, Any]]  # for each span; the plain path keeps transformers' own cache there

    def locate(self, span: Array, position: Array) -> tuple[Array, Array]:
        """Returns the address of the page that holds each position, and the position's place in that page."""
        return self.pages[self.table_starts[span] + position // PAGE_TOKENS], position % PAGE_TOKENS


class Embeddings(NamedTuple):
    """Inputs that stand in for some tokens' embeddings."""

    rows: Tensor  # int64 [count]
    values: Tensor  # [levels, count, hidden]: the first stands in, and each further one is added after a layer


@dataclass(frozen=True)
class PackedBatch:
    mode: Mode
    tokens: Tensor  # int64 [rows], on the device
    lengths: Array  # [spans]
    firsts: Array  # [spans]: the position of each one's first token
    segments: Sequence[Segment]
    cache: CacheView | None = None
    parents: Array | None = None  # [spans]: the span that each continues, or NO_PARENT; in depth-first order
    embeddings: Embeddings | None = None
    rotary_positions: Array | None = None  # [axes, rows], where they are not the tokens' own positions
    rotary_offsets: Array | None = None  # [spans]: instead, where they differ from those by a constant

    @cached_property
    def starts(self) -> Array:
        starts: Array = np.cumsum(self.lengths) - self.lengths
        return starts

    @cached_property
    def ends(self) -> Array:
        ends: Array = self.starts + self.lengths
        return ends

    @cached_property
    def subtree_ends(self) -> Array:
        """For each span, the end of the last span that continues it."""
        ends = self.ends.copy()
        for path in self.ancestry if self.parents is not None else ():
            ends[path] = self.ends[path[-1]]
        return ends

    @cached_property
    def positions(self) -> Array:
        positions: Array = np.arange(len(self.tokens)) + np.repeat(self.firsts - self.starts, self.lengths)
        return positions

    @property
    def kv_slots(self) -> tuple[Array, Array]:
        """The page that each token's key and value go to, and their place in it."""
        assert self.cache
        return self.cache.locate(np.repeat(np.arange(len(self.lengths)), self.lengths), self.positions)

    @cached_property
    def ancestry(self) -> list[list[int]]:
        """For each span, the spans of its sequence from the first up to itself."""
        paths: list[list[int]] = []
        for span, parent in enumerate([NO_PARENT] * len(self.lengths) if self.parents is None else self.parents):
            paths.append([span] if parent == NO_PARENT else [*paths[parent], span])
        return paths

    @property
    def full_weights(self) -> Weights | None:
        """A fully fine-tuned model shares a pass with nothing else."""
        weights = self.segments[0].weights
        return weights if weights and weights.is_full else None


def adapts(segments: Iterable[Segment], section: Section) -> bool:
    return any(weights and weights.starts[section] is not None for _, _, weights in segments)


def segments_of(spans: Iterable[tuple[Weights | None, int]], merges: bool = True) -> list[Segment]:
    """From each span's weights and length. With `merges`, neighbours that have the same weights become one."""
    segments: list[Segment] = []
    end = 0
    for weights, length in spans:
        start = segments.pop().start if merges and segments and segments[-1].weights is weights else end
        end += length
        segments.append(Segment(start, end, weights))
    return segments


def clip(segments: Iterable[Segment], start: int, end: int) -> list[Segment]:
    """The segments of rows `start` to `end`, counted from `start`."""
    return [
        Segment(max(segment.start, start) - start, min(segment.end, end) - start, segment.weights)
        for segment in segments
        if segment.start < end and segment.end > start
    ]
