"""Decides whether a forward pass runs as a CUDA graph, and captures and replays the graphs.

For a small batch, launching kernels one by one takes longer than running them. There is one graph for each bucket of
batch sizes. A graph holds no tenant, rank or length: its kernels read those from tables that each forward pass
rewrites. Its padding rows hold leftovers, which are in no table and which no real row reads.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.worker.batch.packed import Mode, PackedBatch, Segment, adapts
from engine.worker.device import Device
from engine.worker.kernels.interface import DoesNotFitGraphError
from engine.worker.kernels.tables import StaticTables
from engine.worker.layout import Section
from engine.worker.model.decoder import Forward, Inputs, NativeDecoder
from engine.worker.model.stepwise import KEEP_ALL, Recompute

T = TypeVar("T")
# A function of this type launches kernels, and its result is of no interest.
DeviceWork: TypeAlias = Callable[[], object]

# Each mode has a smallest bucket, and a number of buckets for each doubling of the size.
_SPACING = {Mode.TRAIN: (128, 8), Mode.PREFILL: (64, 2), Mode.DECODE: (8, 4)}
_MOST_ROWS = 1 << 16


class Recorded(NamedTuple):
    """The functions that replay one bucket's forward graph and its backward graph."""

    forward: Callable[[], Tensor]
    backward: DeviceWork


class _WrittenTables(NamedTuple):
    """The batch and the size of graph for which the kernels' tables were written."""

    batch: PackedBatch
    rows: int
    # This is None if the batch suits no graph of that size.
    inputs: Inputs | None


class GraphedDecoder:
    """Runs a batch as a CUDA graph if `accepts` says so, and otherwise eagerly."""

    def __init__(self, eager: NativeDecoder, device: Device, hidden_size: int) -> None:
        self._eager = eager
        self.tables = StaticTables(device)
        self._tokens = torch.zeros(_MOST_ROWS, dtype=torch.int64, device=device.where)
        # All training graphs write their result here, and read its gradient from here. Nothing then stays allocated in
        # their pool, so they can be captured in any order without fragmenting it.
        self._hidden = self._d_hidden = torch.zeros(0, hidden_size, dtype=device.dtype, device=device.where)
        self._recorded: defaultdict[Mode, dict[tuple[int, Hashable], Recorded]] = defaultdict(dict)
        self._most_rows: dict[Mode, int] = {}
        self._training_pool: Any = None
        # Only the first training graph has a warm-up. A later one would need its memory beside the pool.
        self._is_warm = False
        # The tables hold this batch, until `forward` runs it.
        self._prepared: _WrittenTables | None = None

    def most_rows(self, mode: Mode) -> int:
        """Returns the size of the mode's largest graph, or 0 if it has none."""
        return self._most_rows.get(mode, 0)

    def accepts(self, batch: PackedBatch) -> bool:
        """Returns whether the batch runs as a graph, provided that its caller asks to recompute no layers.

        Only writing the kernels' tables shows whether they fit. A `forward` of the same batch reuses them.
        """
        return self._graph_for(batch) is not None

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        recorded = None if recompute.layers else self._graph_for(batch)
        self._prepared = None
        return self._replay(batch, recorded) if recorded else self._eager.forward(batch, recompute)

    def capture(self, mode: Mode, most_rows: int, examples: Callable[[int], Iterable[PackedBatch]]) -> None:
        """Captures a sampling mode's graphs. `examples(rows)` gives one batch for each variant of the kernels."""
        pool = new_pool()
        warmed: set[Hashable] = set()
        # The largest graph is captured first, so that the others fit in the memory that it leaves.
        for rows in reversed(bucket_sizes(mode, most_rows)):
            for batch in examples(rows):
                inputs = self._example_inputs(batch)
                run = partial(self._eager.run, inputs, mode)
                self._add(mode, inputs, run, None, pool, None if inputs.variant in warmed else run)
                warmed.add(inputs.variant)

    def reserve_for_training(self, most_rows: int) -> None:
        """Allocates the buffers of the training graphs, which can then have up to so many rows."""
        self._hidden, self._d_hidden = self._hidden.new_zeros(2, most_rows, self._hidden.shape[1])

    def training_rows(self, batch: PackedBatch) -> int | None:
        """Returns the size of the smallest training graph that could run the batch, or None if no graph could."""
        rows = bucket_of(Mode.TRAIN, len(batch.tokens))
        return rows if rows <= len(self._hidden) and self._write_tables(batch, rows) else None

    def padded_rows(self, rows: int) -> int:
        """Returns the size of the smallest captured training graph with room for so many rows, or else `rows`."""
        return min((size for size, _ in self._recorded[Mode.TRAIN] if size >= rows), default=rows)

    def capture_training(self, rows: int, recompute: Recompute) -> None:
        """Captures the forward and backward pass of so many rows, in place of any earlier graphs of that size."""
        self._training_pool = self._training_pool or new_pool(is_for_training=True)
        spans = np.array([rows]), np.array([0]), [Segment(0, rows, None)]
        inputs = self._example_inputs(PackedBatch(Mode.TRAIN, self._tokens[:rows], *spans))

        started: list[Forward] = []

        def run() -> Tensor:
            started[:] = [self._eager.run_with_backward(inputs, Mode.TRAIN, recompute)]
            return self._hidden[:rows].copy_(started[0].hidden)

        def backward() -> None:
            started.pop().backward(self._d_hidden[:rows])

        def warm_up() -> None:
            # This launches the same kernels in the least memory, since it cannot use the pool's. The last layer
            # launches those of a layer that keeps little.
            all_but_one = Recompute(len(self._eager.layers) - 1)
            self._eager.run_with_backward(inputs, Mode.TRAIN, all_but_one).backward(self._d_hidden[:rows])

        self._add(Mode.TRAIN, inputs, run, backward, self._training_pool, None if self._is_warm else warm_up)
        self._is_warm = True

    def release_training(self) -> None:
        """Drops the training graphs. The device must have finished replaying them, since their memory is freed."""
        self._prepared = self._training_pool = None
        self._most_rows.pop(Mode.TRAIN, None)
        self._recorded.pop(Mode.TRAIN, None)

    def _example_inputs(self, batch: PackedBatch) -> Inputs:
        self._prepared = None
        rows = len(batch.tokens)
        inputs = self._eager.prepare(batch, rows, self.tables)._replace(tokens=self._tokens[:rows])
        self.tables.flush()
        return inputs

    def _add(
        self,
        mode: Mode,
        inputs: Inputs,
        run: Callable[[], Tensor],
        backward: DeviceWork | None,
        pool: Any,
        warm_up: DeviceWork | None,
    ) -> None:
        rows = len(inputs.tokens)
        with _without_collecting():
            self._recorded[mode][rows, inputs.variant] = record(run, backward, pool, warm_up)
        self._most_rows[mode] = max(self.most_rows(mode), rows)

    def _graph_for(self, batch: PackedBatch) -> Recorded | None:
        mode = Mode.TRAIN if batch.mode is Mode.SCORE else batch.mode
        rows = bucket_of(mode, len(batch.tokens))
        if batch.mode is Mode.TRAIN:
            rows = self.padded_rows(rows)
        inputs = self._write_tables(batch, rows) if rows <= self.most_rows(mode) else None
        return self._recorded[mode].get((rows, inputs.variant)) if inputs else None

    def _write_tables(self, batch: PackedBatch, rows: int) -> Inputs | None:
        """Returns the batch's inputs to a graph of so many rows, or None if it does not suit one."""
        if not (self._prepared and self._prepared.batch is batch and self._prepared.rows == rows):
            self._prepared = _WrittenTables(batch, rows, None)
            with suppress(DoesNotFitGraphError):
                if not self._needs_other_kernels(batch):
                    self._prepared = _WrittenTables(batch, rows, self._eager.prepare(batch, rows, self.tables))
        return self._prepared.inputs

    def _needs_other_kernels(self, batch: PackedBatch) -> bool:
        """Returns whether the batch launches other kernels than those that the graphs were captured with."""
        has_images = batch.embeddings or batch.rotary_positions is not None
        shares_recurrent_states = batch.parents is not None and self._eager.recurrent
        has_adapter_per_expert = any(adapts(batch.segments, each) for each in (Section.PER_EXPERT, Section.AUXILIARY))
        return bool(batch.full_weights or has_images or shares_recurrent_states or has_adapter_per_expert)

    def _replay(self, batch: PackedBatch, recorded: Recorded) -> Forward:
        count = len(batch.tokens)
        self.tables.flush()
        self._tokens[:count] = batch.tokens

        def backward(d_hidden: Tensor) -> None:
            self._d_hidden[:count] = d_hidden
            recorded.backward()

        return Forward(recorded.forward()[:count], backward)


def bucket_of(mode: Mode, rows: int) -> int:
    """Returns the smallest bucket that has room for so many rows."""
    smallest, per_doubling = _SPACING[mode]
    step = max(smallest, (1 << (rows.bit_length() - 1)) // per_doubling)
    return -(-rows // step) * step


def bucket_sizes(mode: Mode, most_rows: int) -> list[int]:
    sizes: list[int] = []
    while (size := bucket_of(mode, sizes[-1] + 1 if sizes else 1)) <= min(most_rows, _MOST_ROWS):
        sizes.append(size)
    return sizes


def record_in_one_pool(runs: Iterable[Callable[[], Tensor]]) -> list[Callable[[], Tensor]]:
    """Captures the functions, the largest first, and returns those that replay them.

    A replay's result is valid only until the next replay of any of them.
    """
    pool = new_pool()
    with _without_collecting():
        return [record(run, None, pool, None if index else run).forward for index, run in enumerate(runs)]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Turns the garbage collector off, because destroying a released graph during a capture ruins it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def new_pool(is_for_training: bool = False) -> Any:
    """Returns a memory pool for graphs to share, and the stream that they are captured on."""
    return torch.cuda.graph_pool_handle(), _training_stream() if is_for_training else torch.cuda.Stream()


@cache
def _training_stream() -> torch.cuda.Stream:
    """Returns the stream of all training pools, since torch has only 32 and then hands out those in use again."""
    return torch.cuda.Stream()


def record(run: Callable[[], Tensor], backward: DeviceWork | None, pool: Any, warm_up: DeviceWork | None) -> Recorded:
    """Captures `run` as a graph, and the `backward` pass that follows it, if there is one, as another.

    `warm_up` runs first and without a graph, so that libraries can set up what they need on first use. It is on another
    stream, so cuBLAS's workspace for the capture's stream lies in the pool, and lasts as long as any graph there.
    """
    handle, stream = pool

    def graph_of(launch: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        # Other threads may copy tensors and wait for the device during the capture.
        graph.capture_begin(handle, capture_error_mode="thread_local")
        try:
            return graph, launch()
        finally:
            graph.capture_end()

    if warm_up:
        warm_up()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward, output = graph_of(run)
        replay_backward = graph_of(backward)[0].replay if backward else forward.replay

    def replay() -> Tensor:
        forward.replay()
        return output

    return Recorded(replay, replay_backward)
