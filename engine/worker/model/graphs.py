"""Replays passes from CUDA graphs, one for each bucket of sizes. For a small pass, launching kernels one by one is
slower than running them.

A graph holds no tenant, rank or length: its kernels read those from tables that each pass rewrites. Its padding rows
hold leftovers, which are in no table and which no real row reads.
"""

import gc
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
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

# The smallest bucket, and the number of buckets for each doubling.
_SPACING = {Mode.TRAIN: (128, 8), Mode.PREFILL: (64, 2), Mode.DECODE: (8, 4)}
_MOST_ROWS = 1 << 16


class Recorded(NamedTuple):
    forward: Callable[[], Tensor]
    backward: Callable[[], object]


class GraphedDecoder:
    def __init__(self, eager: NativeDecoder, device: Device, hidden_size: int) -> None:
        self._eager, self._device, self._tables = eager, device, StaticTables(device)
        self._tokens = torch.zeros(_MOST_ROWS, dtype=torch.int64, device=device.where)
        self._d_hidden = torch.zeros(0, hidden_size, dtype=device.dtype, device=device.where)
        self._sizes: dict[Mode, list[int]] = {}
        self._recorded: defaultdict[Mode, dict[tuple[int, Hashable], Recorded]] = defaultdict(dict)

    def most_rows(self, mode: Mode) -> int:
        return max(self._sizes.get(mode, [0]))

    def has_room_for(self, batch: PackedBatch) -> bool:
        """Unless its tables turn out too long."""
        is_special = batch.full_weights or batch.embeddings or batch.rotary_positions is not None
        has_levels = batch.parents is not None and self._eager.recurrent
        fits = len(batch.tokens) <= self.most_rows(_mode_of(batch))
        return fits and not (is_special or has_levels or adapts(batch.segments, Section.PER_EXPERT))

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        if not recompute.layers and self.has_room_for(batch):
            with suppress(DoesNotFitGraphError):
                return self._replay(batch, _mode_of(batch))
        return self._eager.forward(batch, recompute)

    def capture(self, mode: Mode, most_rows: int, examples: Callable[[int], Iterable[PackedBatch]]) -> None:
        """`examples` gives a batch of that many rows for each variant."""
        if mode in self._sizes or most_rows < _SPACING[mode][0]:
            return
        sizes, pool, warmed = bucket_sizes(mode, most_rows), new_pool(), set()
        if mode is Mode.TRAIN:
            self._d_hidden = self._d_hidden.new_zeros(sizes[-1], self._d_hidden.shape[1])
        # Largest first, so that the others fit in the memory that it leaves.
        for rows in reversed(sizes):
            for batch in examples(rows):
                inputs = self._eager.prepare(batch, rows, self._tables)._replace(tokens=self._tokens[:rows])
                variant, d_hidden = inputs.context.variant, self._d_hidden[:rows] if mode is Mode.TRAIN else None
                run = partial(self._eager.run, inputs, mode)
                with _without_collecting():
                    self._recorded[mode][rows, variant] = record(run, d_hidden, pool, warms=variant not in warmed)
                warmed.add(variant)
        self._sizes[mode] = sizes

    def release(self, mode: Mode) -> None:
        self._sizes.pop(mode, None)
        self._recorded.pop(mode, None)

    def _replay(self, batch: PackedBatch, mode: Mode) -> Forward:
        count, sizes = len(batch.tokens), self._sizes[mode]
        rows = sizes[bisect_left(sizes, count)]
        recorded = self._recorded[mode][rows, self._eager.prepare(batch, rows, self._tables).context.variant]
        self._tokens[:count] = batch.tokens

        def backward(d_hidden: Tensor) -> None:
            self._d_hidden[:count] = d_hidden
            recorded.backward()

        return Forward(recorded.forward()[:count], backward)


def _mode_of(batch: PackedBatch) -> Mode:
    return Mode.TRAIN if batch.mode is Mode.SCORE else batch.mode


def bucket_sizes(mode: Mode, most_rows: int) -> list[int]:
    smallest, per_doubling = _SPACING[mode]
    sizes = [smallest]
    while (size := sizes[-1] + max(smallest, (1 << sizes[-1].bit_length() - 1) // per_doubling)) <= min(
        most_rows, _MOST_ROWS
    ):
        sizes.append(size)
    return sizes


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage may hold a released graph, and destroying one ruins a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def new_pool() -> Any:
    """Graphs that share their memory, and the stream that they are captured on."""
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream()


def record(run: Callable[..., Tensor], d_hidden: Tensor | None, pool: Any, warms: bool) -> Recorded:
    """With `warms` it first runs without a graph, for what libraries set up on first use."""
    handle, stream = pool

    def graph_of(launch: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(handle, capture_error_mode="thread_local")  # other threads may copy and wait meanwhile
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
