"""Gives what replicas send each other the size that it has with the real model."""

import threading
import time
from collections.abc import Iterable
from functools import cache
from unittest.mock import patch

import torch
from torch import Tensor

from engine.bench.simulation import times
from engine.bench.simulation.device import sleep_until
from engine.bench.simulation.model import SimulatedModel
from engine.worker.distributed.network import Transfer
from engine.worker.weights.parcel import Parcel


class SimulatedLink:
    """One replica's link to the others. It moves the real number of bytes, or with a speed only takes their time."""

    def __init__(self, model: SimulatedModel, bytes_a_second: float | None) -> None:
        self._model = model
        self._bytes_a_second = bytes_a_second
        self._lock = threading.Lock()
        self._free_at_s = 0.0

    def install(self) -> None:
        """Has this process's transfers, and their copies to and from the device, go through the link."""
        send, receive, parcel_of, copy_to = Transfer.send, Transfer.receive, Parcel.of, Parcel.copy_to
        patch.multiple(
            Transfer,
            send=lambda transfer, tensors: send(transfer, self._carrying(tensors)),
            receive=lambda transfer, tensors: receive(transfer, self._carrying(tensors)),
        ).start()
        patch.multiple(
            Parcel,
            of=lambda flat, shard: parcel_of(self._over_bus(flat), shard),
            copy_to=lambda parcel, flat, shard: copy_to(parcel, self._over_bus(flat), shard),
        ).start()

    def _carrying(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Returns the tensors with padding up to their real size, or else waits for as long as that would take."""
        own = list(tensors)
        size_bytes = self._model.real_bytes(own)
        if self._bytes_a_second is None:
            return [*own, _padding(size_bytes)]
        # A replica's transfers take turns, in whichever direction they go.
        with self._lock:
            ends_at_s = self._free_at_s = max(self._free_at_s, time.perf_counter()) + size_bytes / self._bytes_a_second
        sleep_until(ends_at_s)
        return own

    def _over_bus(self, flat: Tensor) -> Tensor:
        """Returns the buffer, and keeps the device busy with a copy of it to or from the host."""
        self._model.device.launch(self._model.real_bytes([flat]) / times.BUS_BYTES_A_SECOND)
        return flat


@cache
def _padding(size_bytes: int) -> Tensor:
    return torch.ones(size_bytes, dtype=torch.uint8)
