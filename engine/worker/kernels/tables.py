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
from engine.worker.kernels.interface import DoesNotFitGraphError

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
    """Tables for CUDA graphs. Each name has one buffer, which is rewritten before a replay."""

    is_static = True

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, Tensor] = {}
        self._contents: dict[str, Array] = {}

    def put(self, name: str, values: Array) -> Tensor:
        """Rewrites a table, after the work launched so far.

        It skips the copy if the values are the same, as most are between decoding steps.
        """
        if name not in self._buffers:
            capacity = _PAGES_CAPACITY if name.startswith("pages") else _CAPACITY
            self._buffers[name] = torch.zeros(capacity, dtype=torch.int64, device=self._device.where)
        buffer = self._buffers[name]
        values = np.ascontiguousarray(values, np.int64).ravel()
        if len(values) > len(buffer):
            raise DoesNotFitGraphError
        if name not in self._contents or not np.array_equal(self._contents[name], values):
            host = torch.from_numpy(values)
            buffer[: len(values)].copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)
            self._contents[name] = values
        return buffer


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
