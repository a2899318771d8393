"""Decides whether a forward pass runs as a CUDA graph, and captures and replays the graphs.

For a small batch, launching kernels one by one takes longer than running them. There is one graph for each bucket of
batch sizes. A graph holds no tenant, rank or length: its kernels read those from tables that each forward pass
rewrites. Its padding rows hold leftovers, which are in no table and which no real row reads.
"""

import gc
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from engine.worker.batch.packed import Mode, PackedBatch, adapts
from engine.worker.device import Device
from engine.worker.kernels.interface import DoesNotFitGraphError
from engine.worker.kernels.tables import StaticTables
from engine.worker.layout import Section
from engine.worker.model.decoder import Forward, NativeDecoder
from engine.worker.model.stepwise import KEEP_ALL, Recompute

T = TypeVar("T")

# Each mode has a smallest bucket, and a number of buckets for each doubling of the size.
_SPACING = {Mode.TRAIN: (128, 8), Mode.PREFILL: (64, 2), Mode.DECODE: (8, 4)}
_MOST_ROWS = 1 << 16


class Recorded(NamedTuple):
    """The functions that replay one bucket's forward graph and its backward graph."""

    forward: Callable[[], Tensor]
    backward: Callable[[], object]


class GraphedDecoder:
    """Runs a batch as a CUDA graph if `accepts` says so, and otherwise eagerly."""

    def __init__(self, eager: NativeDecoder, device: Device, hidden_size: int) -> None:
        self._eager = eager
        self.tables = StaticTables(device)
        self._tokens = torch.zeros(_MOST_ROWS, dtype=torch.int64, device=device.where)
        self._d_hidden = torch.zeros(0, hidden_size, dtype=device.dtype, device=device.where)
        self._sizes: dict[Mode, list[int]] = {}
        self._recorded: defaultdict[Mode, dict[tuple[int, Hashable], Recorded]] = defaultdict(dict)
        # This is the answer of `accepts` for the batch that the tables were last written for, until `forward` runs it.
        self._prepared: tuple[PackedBatch, Recorded | None] | None = None

    def most_rows(self, mode: Mode) -> int:
        """Returns the size of the mode's largest graph, or 0 if it has none."""
        return max(self._sizes.get(mode, [0]))

    def accepts(self, batch: PackedBatch) -> bool:
        """Returns whether the batch runs as a graph, provided that its caller recomputes no layers.

        Only writing the kernels' tables shows whether they fit. A `forward` of the same batch reuses them.
        """
        return self._graph_for(batch) is not None

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        recorded = None if recompute.layers else self._graph_for(batch)
        self._prepared = None
        return self._replay(batch, recorded) if recorded else self._eager.forward(batch, recompute)

    def capture(self, mode: Mode, most_rows: int, examples: Callable[[int], Iterable[PackedBatch]]) -> None:
        """Captures the mode's graphs. `examples(rows)` gives one batch for each variant of the kernels."""
        if mode in self._sizes or most_rows < _SPACING[mode][0]:
            return
        self._prepared = None
        sizes = bucket_sizes(mode, most_rows)
        pool = new_pool()
        warmed = set()
        if mode is Mode.TRAIN:
            self._d_hidden = self._d_hidden.new_zeros(sizes[-1], self._d_hidden.shape[1])
        # The largest graph is captured first, so that the others fit in the memory that it leaves.
        for rows in reversed(sizes):
            for batch in examples(rows):
                inputs = self._eager.prepare(batch, rows, self.tables)._replace(tokens=self._tokens[:rows])
                self.tables.flush()
                variant = inputs.context.variant
                d_hidden = self._d_hidden[:rows] if mode is Mode.TRAIN else None
                run = partial(self._eager.run, inputs, mode)
                with _without_collecting():
                    self._recorded[mode][rows, variant] = record(run, d_hidden, pool, warms=variant not in warmed)
                warmed.add(variant)
        self._sizes[mode] = sizes

    def release(self, mode: Mode) -> None:
        self._prepared = None
        self._sizes.pop(mode, None)
        self._recorded.pop(mode, None)

    def _graph_for(self, batch: PackedBatch) -> Recorded | None:
        if self._prepared and self._prepared[0] is batch:
            return self._prepared[1]
        self._prepared = None
        mode = Mode.TRAIN if batch.mode is Mode.SCORE else batch.mode
        if len(batch.tokens) > self.most_rows(mode) or self._needs_other_kernels(batch):
            return None
        sizes = self._sizes[mode]
        rows = sizes[bisect_left(sizes, len(batch.tokens))]
        try:
            variant = self._eager.prepare(batch, rows, self.tables).context.variant
        except DoesNotFitGraphError:
            recorded = None
        else:
            recorded = self._recorded[mode][rows, variant]
        self._prepared = batch, recorded
        return recorded

    def _needs_other_kernels(self, batch: PackedBatch) -> bool:
        """Returns whether the batch launches other kernels than those that the graphs were captured with."""
        has_images = batch.embeddings or batch.rotary_positions is not None
        shares_recurrent_states = batch.parents is not None and self._eager.recurrent
        has_adapter_per_expert = adapts(batch.segments, Section.PER_EXPERT)
        return bool(batch.full_weights or has_images or shares_recurrent_states or has_adapter_per_expert)

    def _replay(self, batch: PackedBatch, recorded: Recorded) -> Forward:
        count = len(batch.tokens)
        self.tables.flush()
        self._tokens[:count] = batch.tokens

        def backward(d_hidden: Tensor) -> None:
            self._d_hidden[:count] = d_hidden
            recorded.backward()

        return Forward(recorded.forward()[:count], backward)


def bucket_sizes(mode: Mode, most_rows: int) -> list[int]:
    smallest, per_doubling = _SPACING[mode]
    sizes = [smallest]
    while True:
        power_of_two = 1 << (sizes[-1].bit_length() - 1)
        size = sizes[-1] + max(smallest, power_of_two // per_doubling)
        if size > min(most_rows, _MOST_ROWS):
            return sizes
        sizes.append(size)


def record_in_one_pool(runs: Iterable[Callable[[], Tensor]]) -> list[Callable[[], Tensor]]:
    """Captures the functions, the largest first, and returns those that replay them.

    A replay's result is valid only until the next replay of any of them.
    """
    pool = new_pool()
    with _without_collecting():
        return [record(run, None, pool, warms=index == 0).forward for index, run in enumerate(runs)]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Turns the garbage collector off, because destroying a released graph during a capture ruins it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def new_pool() -> Any:
    """Returns a memory pool for graphs to share, and the stream that they are captured on."""
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream()


def record(run: Callable[..., Tensor], d_hidden: Tensor | None, pool: Any, warms: bool) -> Recorded:
    """Captures `run` as a graph, and also its backward pass if `d_hidden` is given.

    With `warms` it first runs without a graph, so that libraries can set up what they need on first use.
    """
    handle, stream = pool

    def graph_of(launch: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        # Other threads may copy tensors and wait for the device during the capture.
        graph.capture_begin(handle, capture_error_mode="thread_local")
        result = launch()
        graph.capture_end()
        return graph, result

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        if warms:
            run() if d_hidden is None else run().backward(d_hidden)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        forward, output = graph_of(run)
        backward = forward if d_hidden is None else graph_of(lambda: output.backward(d_hidden))[0]
    hidden = output.detach()

    def replay() -> Tensor:
        forward.replay()
        return hidden

    return Recorded(replay, backward.replay)
