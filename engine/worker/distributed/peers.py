"""The processes of one replica. They keep in step by running the same commands in the same order."""

from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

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
        control, background = (dist.new_group(backend="gloo", timeout=_FOR_EVER) for _ in range(2))
        self.shard = Shard(launch.rank, self.count, dist.group.WORLD, control, background)

    def from_leader(self, message: T) -> T:
        return self.shard.from_leader(message)

    def gather(self, own: T) -> list[T]:
        return self.shard.gather(own)
