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
# A recurrent state advances by whole chunks of this many tokens.
CHUNK_TOKENS = 32
NO_PARENT = -1
# A prefill that only fills the cache has at least this many rows. With fewer, skipping layers would save less than it
# costs a second pass to read the other layers' weights again.
LEAST_FILLING_ROWS = 512


class Mode(Enum):
    """What a forward pass is for."""

    # A backward pass follows.
    TRAIN = auto()
    # The spans make up whole sequences, and no backward pass follows.
    SCORE = auto()
    # The spans are pieces of sequences, which read and extend the KV cache.
    PREFILL = auto()
    # This is like `PREFILL`, with one token in each span, or that token and a draft. In a model with recurrent layers,
    # a span lies within one chunk.
    DECODE = auto()


class Segment(NamedTuple):
    """Consecutive rows that use one set of weights, where None is the base model.

    Each segment's gradient is summed by itself.
    """

    start: int
    end: int
    weights: Weights | None


class LayerCache(NamedTuple):
    """One attention layer's part of the KV cache. Keys and values are [pages, PAGE_TOKENS, kv heads, head size].

    They cover the cache's first slab. Kernels reach the other slabs by page addresses that lie beyond it.
    """

    keys: Tensor
    values: Tensor
    # The layer finds its pages in the page tables of this group of layers.
    group: int
    window: int
    # Sparse attention also keeps its indexer's key of each block, as [pages, blocks in a page, the indexer's size].
    index_keys: Tensor | None = None


class CacheView(NamedTuple):
    """Where the sequences of a prefill or a decoding step keep their past."""

    layers: Sequence[LayerCache]
    # This has the address of each page, with each group's page tables end to end.
    pages: Array  # [groups, entries]
    table_starts: Array  # [spans]
    # For each span, this many leading tokens lie in the same pages as those of the span before it, in the layers
    # that have no window.
    shared: Array
    # If the model has recurrent layers, each span has a state of shape [those layers, state size].
    states: Sequence[Tensor]
    # Each span has a dictionary, in which the transformers backend keeps its own cache.
    private: Sequence[dict[str, Any]]

    def locate(self, group: int, span: Array, position: Array) -> tuple[Array, Array]:
        """Returns the address of the page that holds each position, and the position's place in that page."""
        return self.pages[group][self.table_starts[span] + position // PAGE_TOKENS], position % PAGE_TOKENS


class Embeddings(NamedTuple):
    """Inputs that stand in for some tokens' embeddings."""

    rows: Tensor  # int64 [count]
    # The shape is [levels, count, hidden]. The first level replaces the embeddings, and each further one is added after
    # a layer.
    values: Tensor


@dataclass(frozen=True)
class PackedBatch:
    """The tokens of one forward pass, with their spans, their adapters and any cache."""

    mode: Mode
    tokens: Tensor  # int64 [rows], on the device
    lengths: Array  # [spans]
    # This is the position of each span's first token in its sequence.
    firsts: Array
    segments: Sequence[Segment]
    cache: CacheView | None = None
    # Each span continues the span that is named here, or has NO_PARENT. Spans are in depth-first order.
    parents: Array | None = None
    embeddings: Embeddings | None = None
    # These are [axes, rows], and are given only if they differ from the tokens' own positions.
    rotary_positions: Array | None = None
    # These are [spans], and are given instead if they differ by a constant within each span.
    rotary_offsets: Array | None = None
    # The first span's recurrent state passes through the caller, in `Recurrence.hand_over`, and not to its children.
    hands_over: bool = False
    # Nobody reads this prefill's hidden states, so it may stop after the last layer that writes to the cache.
    only_fills_cache: bool = False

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
        """The row at which each span's last descendant ends."""
        ends = self.ends.copy()
        for path in self.ancestry if self.parents is not None else ():
            ends[path] = self.ends[path[-1]]
        return ends

    @cached_property
    def positions(self) -> Array:
        positions: Array = np.arange(len(self.tokens)) + np.repeat(self.firsts - self.starts, self.lengths)
        return positions

    @cached_property
    def owners(self) -> Array:
        """The span of each row."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def kv_slots(self, group: int) -> tuple[Array, Array]:
        """Returns the page that each token's key and value go to in this group of layers, and their place in it."""
        assert self.cache
        return self.cache.locate(group, self.owners, self.positions)

    @cached_property
    def ancestry(self) -> list[list[int]]:
        """The path to each span: the spans of its sequence, from the first up to itself."""
        paths: list[list[int]] = []
        for span, parent in enumerate([NO_PARENT] * len(self.lengths) if self.parents is None else self.parents):
            paths.append([span] if parent == NO_PARENT else [*paths[parent], span])
        return paths

    @property
    def full_weights(self) -> Weights | None:
        """The weights of a fully fine-tuned model, if the batch uses one. It shares a batch with nothing else."""
        weights = self.segments[0].weights
        return weights if weights and weights.is_full else None


def adapts(segments: Iterable[Segment], section: Section) -> bool:
    """Returns whether any segment has LoRA matrices in this section."""
    return any(weights and weights.starts[section] is not None for _, _, weights in segments)


def segments_of(spans: Iterable[tuple[Weights | None, int]], merges: bool = True) -> list[Segment]:
    """Returns the segments for spans of these weights and lengths. With `merges`, equal neighbours become one."""
    segments: list[Segment] = []
    end = 0
    for weights, length in spans:
        start = segments.pop().start if merges and segments and segments[-1].weights is weights else end
        end += length
        segments.append(Segment(start, end, weights))
    return segments


def clip(segments: Iterable[Segment], start: int, end: int) -> list[Segment]:
    """Returns the segments of the rows from `start` up to `end`, counted from `start`."""
    return [
        Segment(max(segment.start, start) - start, min(segment.end, end) - start, segment.weights)
        for segment in segments
        if segment.start < end and segment.end > start
    ]
