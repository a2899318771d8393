"""Tensor parallelism as in Megatron-LM: a block's first matmul is split by outputs, and its last one by inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from engine.records.errors import StartupError
from engine.worker.kernels.autograd import Linear


class Shard(NamedTuple):
    """This process's place among the tensor-parallel ranks. `group` is None if it is the only one."""

    rank: int = 0
    ranks: int = 1
    group: dist.ProcessGroup | None = None

    def of(self, size: int, what: str) -> range:
        """Returns this rank's share of `size` things. `what` names them in the error if they do not divide."""
        if size % self.ranks:
            raise StartupError(f"--tensor-parallel-size {self.ranks} must divide the model's {size} {what}")
        return range(size // self.ranks * self.rank, size // self.ranks * (self.rank + 1))

    def enter(self, x: Tensor) -> Tensor:
        """Marks a block's input, whose gradient is summed over the ranks in the backward pass."""
        return Linear.of(x, torch.clone, self.total) if self.group else x

    def leave(self, partial: Tensor) -> Tensor:
        """Returns a block's output, which is the sum of the ranks' partial results."""
        return Linear.of(partial, self.total, lambda dy: dy) if self.group else partial

    def total(self, partial: Tensor) -> Tensor:
        total = partial.clone()
        dist.all_reduce(total, group=self.group)
        return total


def scaled(heads: range, size: int, offset: int = 0) -> range:
    """Returns the columns of some heads, each `size` wide, where head 0 starts at column `offset`."""
    return range(offset + heads.start * size, offset + heads.stop * size)


def take(tensor: Tensor, ranges: Sequence[range], dim: int = 0) -> Tensor:
    """Returns the given ranges of a tensor, joined together.

    If they cover it, the result is the tensor itself, so that a fully fine-tuned model's weights can take its place.
    """
    if sum(map(len, ranges)) == tensor.shape[dim]:
        return tensor
    return torch.cat([tensor.narrow(dim, each.start, len(each)) for each in ranges], dim)
