"""A parcel is a tenant's weights or gradient in host memory, on its way from one replica to another.

Only the leading rank of a replica talks to other replicas, so it holds the buffers of all its ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from engine.worker.layers.sharding import Shard
from engine.worker.model.model import Model
from engine.worker.weights.transfers import HostCopy


class Parcel:
    """A copy of each rank's flat buffer on the leader, and nothing on the other ranks."""

    def __init__(self, by_rank: list[HostCopy]) -> None:
        self._by_rank = by_rank

    @classmethod
    def of(cls, flat: Tensor, shard: Shard) -> "Parcel":
        """Starts copying a buffer of the device, without waiting for it. All ranks call this together."""
        by_rank = [flat]
        if shard.group:
            by_rank = [torch.empty_like(flat) for _ in range(0 if shard.rank else shard.ranks)]
            dist.gather(flat, by_rank or None, group=shard.group, group_dst=0)
        return cls(list(map(HostCopy, by_rank)))

    @classmethod
    def empty(cls, model: Model, elements: int, dtype: torch.dtype) -> "Parcel":
        """Returns a parcel to receive into. Any thread of the leader may call this."""
        return cls([HostCopy.empty(elements, dtype, model.device.where) for _ in range(model.shard.ranks)])

    def tensors(self) -> list[Tensor]:
        """Returns its memory, after waiting for the copy from the device."""
        return [piece for copy in self._by_rank for piece in copy.pieces()]

    def copy_to(self, flat: Tensor, shard: Shard) -> None:
        """Starts copying each rank's values into its buffer. All ranks call this together."""
        by_rank = [torch.empty_like(flat) for _ in self._by_rank] if shard.group else [flat]
        for copy, place in zip(self._by_rank, by_rank, strict=True):
            copy.copy_to(place)
        if shard.group:
            dist.scatter(flat, by_rank or None, group=shard.group, group_src=0)
