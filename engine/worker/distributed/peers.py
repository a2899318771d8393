"""The processes of one replica. They keep in step by running the same commands in the same order.

Every rank holds whole adapters. A rank's gradient is its part of a sum, which is added up only when it is needed.
"""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from engine.records.launch import Launch
from engine.worker.device import Device
from engine.worker.distributed.rendezvous import meet
from engine.worker.layers.sharding import Shard

T = TypeVar("T")

# Followers wait for as long as the leader is idle. It is the server that notices a dead rank.
_FOR_EVER = timedelta(days=3650)
# The timeout of collectives is long, because `--worker-timeout` tells a hang from a slow rank.
_PATIENCE = timedelta(days=1)


class Peers:
    """This process's view of its replica's ranks. Rank 0 is the leader, and the only one that talks to the server."""

    def __init__(self, launch: Launch, device: Device) -> None:
        self.leads = launch.rank == 0
        self.count = launch.settings.tensor_parallel_size
        self.shard = Shard()
        if self.count == 1:
            return
        store = meet(launch, self.count, _PATIENCE)
        dist.init_process_group(
            "nccl" if device.is_gpu else "gloo", store=store, rank=launch.rank, world_size=self.count, timeout=_PATIENCE
        )
        self._control = dist.new_group(backend="gloo", timeout=_FOR_EVER)
        self.shard = Shard(launch.rank, self.count, dist.group.WORLD)

    def from_leader(self, message: T) -> T:
        """Returns the leader's message on every rank. The other ranks' arguments are ignored."""
        box = [message]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self._control)
        return box[0]

    def gather(self, own: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        if self.count == 1:
            return [own]
        everyone: list[Any] = [None] * self.count
        dist.all_gather_object(everyone, own, group=self._control)
        return everyone

    def sum_to_all(self, gradient: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(gradient)

    def sum_to_leader(self, gradient: Tensor) -> None:
        """Leaves the sum on the leader and zeros on the other ranks, so that the parts still add up to it."""
        self.sum_to_all(gradient)
        if not self.leads:
            torch.zero_(gradient)
