"""Tensor parallelism as in Megatron-LM: a block's first product is split by outputs, and its last by inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from engine.records.errors import StartupError
from engine.worker.kernels.autograd import Linear


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1
    group: dist.ProcessGroup | None = None

    def of(self, size: int, what: str) -> range:
        """This rank's share."""
        if size % self.ranks:
            raise StartupError(f"--tensor-parallel-size {self.ranks} must divide the model's {size} {what}")
        return range(size // self.ranks * self.rank, size // self.ranks * (self.rank + 1))

    def enter(self, x: Tensor) -> Tensor:
        return Linear.of(x, torch.clone, self.total) if self.group else x

    def leave(self, partial: Tensor) -> Tensor:
        return Linear.of(partial, self.total, lambda dy: dy) if self.group else partial

    def total(self, partial: Tensor) -> Tensor:
        total = partial.clone()
        dist.all_reduce(total, group=self.group)
        return total


def scaled(heads: range, size: int, offset: int = 0) -> range:
    """The columns of some heads."""
    return range(offset + heads.start * size, offset + heads.stop * size)


def take(tensor: Tensor, ranges: Sequence[range], dim: int = 0) -> Tensor:
    """The tensor itself if they cover it, so that a fully fine-tuned model can stand in for it."""
    if sum(map(len, ranges)) == tensor.shape[dim]:
        return tensor
    return torch.cat([tensor.narrow(dim, each.start, len(each)) for each in ranges], dim)
