"""Small integer tables that tell kernels what is in a forward pass.

A counted table holds its number of rows, followed by the rows. A kernel's programs share the rows among them, so a
launch whose grid was fixed in a CUDA graph serves any number of tenants and sequences.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.device import Device
from engine.worker.kernels.interface import DoesNotFitGraphError, Tables

# A static table has room for so many numbers. Page tables get more, because they grow with the context.
_CAPACITY = 1 << 16
_PAGES_CAPACITY = 1 << 21


class FreshTables:
    """Tables for a forward pass without a CUDA graph. Each is a new tensor, which lives as long as the context."""

    is_static = False

    def __init__(self, device: Device) -> None:
        self._device = device

    def put(self, name: str, values: Array) -> Tensor:
        return self._device.upload(np.ascontiguousarray(values, np.int64).ravel())


class StaticTables:
    """Tables for CUDA graphs. Each name has one buffer, which `flush` rewrites before a replay."""

    is_static = True

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, Tensor] = {}
        self._contents: dict[str, Array] = {}
        self._changed: dict[str, Array] = {}

    def put(self, name: str, values: Array) -> Tensor:
        """Notes a table's next values, unless they are the same, as most are between decoding steps.

        It keeps `values` to compare the next ones with, so the caller must not change them afterwards.
        """
        if name not in self._buffers:
            capacity = _PAGES_CAPACITY if name.startswith("pages") else _CAPACITY
            self._buffers[name] = torch.zeros(capacity, dtype=torch.int64, device=self._device.where)
        buffer = self._buffers[name]
        values = np.ascontiguousarray(values, np.int64).ravel()
        if len(values) > len(buffer):
            raise DoesNotFitGraphError
        if name not in self._contents or not np.array_equal(self._contents[name], values):
            self._contents[name] = self._changed[name] = values
        return buffer

    def flush(self) -> None:
        """Rewrites the tables that have changed, after the work launched so far.

        It takes one upload and one kernel, because the GPU idles around each copy from the host.
        """
        if changed := {name: values for name, values in self._changed.items() if len(values)}:
            uploaded = self._device.upload(np.concatenate(list(changed.values())))
            places = [self._buffers[name][: len(values)] for name, values in changed.items()]
            torch._foreach_copy_(places, uploaded.split_with_sizes([len(values) for values in changed.values()]))
        self._changed.clear()


class PrefixedTables:
    """A view of other tables under names of its own, so that two graphs can share one upload."""

    def __init__(self, tables: Tables, prefix: str) -> None:
        self._tables, self._prefix = tables, prefix
        self.is_static = tables.is_static

    def put(self, name: str, values: Array) -> Tensor:
        return self._tables.put(self._prefix + name, values)


def cut(lengths: Array, size: int) -> tuple[Array, Array]:
    """Cuts ranges of these lengths into tiles of at most `size`. Returns each tile's range and its offset in it."""
    counts = -(-lengths // size)
    runs = np.repeat(np.arange(len(lengths)), counts)
    return runs, (np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]) * size


def counted(*columns: Array) -> Array:
    """Returns a counted table with these columns."""
    return np.concatenate([[len(columns[0])], np.transpose(columns).ravel()], dtype=np.int64)


def counted_rows(rows: Sequence[tuple[int, ...]]) -> Array:
    """Returns a counted table with these rows."""
    return np.array([len(rows), *chain.from_iterable(rows)], np.int64)
