"""A parcel is a tenant's weights or gradient in host memory, on its way from one replica to another.

Only the leading rank of a replica talks to other replicas, so it holds the buffers of all its ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from engine.worker.layers.sharding import Shard
from engine.worker.model.model import Model
from engine.worker.weights.transfers import HostCopy

# The ranks' buffers cross the leader's device so many elements at a time, since it has no room for all of them.
_PIECE_ELEMENTS = 1 << 22


class Parcel:
    """A copy of each rank's flat buffer on the leader, and nothing on the other ranks."""

    def __init__(self, copies: list[HostCopy]) -> None:
        # These are each rank's first piece, then each rank's second piece, and so on.
        self._copies = copies

    @classmethod
    def of(cls, flat: Tensor, shard: Shard) -> "Parcel":
        """Starts copying a buffer of the device, without waiting for it. All ranks call this together."""
        if shard.ranks == 1:
            return cls([HostCopy(flat)])
        copies: list[HostCopy] = []
        for piece in flat.split(_PIECE_ELEMENTS):
            by_rank = _room_on_leader(piece, shard)
            dist.gather(piece, by_rank or None, group=shard.group, group_dst=0)
            copies += map(HostCopy, by_rank)
        return cls(copies)

    @classmethod
    def empty(cls, model: Model, elements: int, dtype: torch.dtype) -> "Parcel":
        """Returns a parcel to receive into. Any thread of the leader may call this."""
        ranks = model.shard.ranks
        most = elements if ranks == 1 else _PIECE_ELEMENTS
        sizes = (min(most, elements - start) for start in range(0, elements, most) for _ in range(ranks))
        return cls([HostCopy.empty(size, dtype, model.device.where) for size in sizes])

    def tensors(self) -> list[Tensor]:
        """Returns its memory, after waiting for the copy from the device."""
        return [piece for copy in self._copies for piece in copy.pieces()]

    def copy_to(self, flat: Tensor, shard: Shard) -> None:
        """Starts copying each rank's values into its buffer. All ranks call this together."""
        copies = iter(self._copies)
        if shard.ranks == 1:
            next(copies).copy_to(flat)
            return
        for piece in flat.split(_PIECE_ELEMENTS):
            by_rank = _room_on_leader(piece, shard)
            for place in by_rank:
                next(copies).copy_to(place)
            dist.scatter(piece, by_rank or None, group=shard.group, group_src=0)


def _room_on_leader(piece: Tensor, shard: Shard) -> list[Tensor]:
    return [torch.empty_like(piece) for _ in range(0 if shard.rank else shard.ranks)]
