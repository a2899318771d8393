"""Tensor parallelism as in Megatron-LM: a block's first matmul is split by outputs, and its last one by inputs.

An all-reduce adds its terms in an order that depends on a message's size, and on an element's place in it. Here the
collectives only move the terms, which are then added in the order of the ranks, so a row's bits do not depend on the
batch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from engine.records.errors import StartupError
from engine.worker.kernels.autograd import LinearMap
from engine.worker.kernels.torch.ordered_sum import sum_in_order

T = TypeVar("T")

# Once all ranks' terms are this large together, each rank adds up only its own piece. That takes a second collective,
# but moves no more bytes than an all-reduce.
_SCATTERED_BYTES = 1 << 22
# torch 2.13 renamed this collective.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Repeated(NamedTuple):
    """Columns that so many consecutive ranks all hold, as they do a key-value head if there are more ranks than heads.

    The first of those ranks owns the columns: it alone has their gradient, which is zero on the others.
    """

    columns: range = range(0)
    copies: int = 1

    def __bool__(self) -> bool:
        return self.copies > 1 and len(self.columns) > 0

    def within(self, start: int, count: int) -> "Repeated":
        """Returns those that lie among `count` columns from `start` on, counted from there."""
        columns = range(max(self.columns.start - start, 0), min(self.columns.stop - start, count))
        return self._replace(columns=columns)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[..., self.columns.start : self.columns.stop]


class Shard(NamedTuple):
    """This process's place among the tensor-parallel ranks. The groups are None if it is the only one."""

    rank: int = 0
    ranks: int = 1
    # This group moves tensors between the devices.
    group: dist.ProcessGroup | None = None
    # These two move objects and tensors between the hosts: one for the worker's own thread, and one for another thread.
    control: dist.ProcessGroup | None = None
    background: dist.ProcessGroup | None = None
    sum_in_order: Callable[[Tensor], Tensor] = sum_in_order

    def of(self, size: int, what: str) -> range:
        """Returns this rank's share of `size` things. `what` names them in the error if they do not divide."""
        if size % self.ranks:
            raise StartupError(f"--tensor-parallel-size {self.ranks} must divide the model's {size} {what}")
        return range(size // self.ranks * self.rank, size // self.ranks * (self.rank + 1))

    def of_or_copy(self, size: int, what: str) -> tuple[range, int]:
        """Returns this rank's share of things that may be fewer than the ranks, and how many ranks hold that share."""
        if size % self.ranks == 0:
            return self.of(size, what), 1
        if self.ranks % size:
            raise StartupError(
                f"--tensor-parallel-size {self.ranks} must divide the model's {size} {what}, or be a multiple of that"
            )
        copies = self.ranks // size
        return range(self.rank // copies, self.rank // copies + 1), copies

    def from_leader(self, message: T) -> T:
        """Returns the first rank's message on every rank. The other ranks' arguments are ignored."""
        box = [message]
        if self.control:
            dist.broadcast_object_list(box, group=self.control, group_src=0)
        return box[0]

    def gather(self, own: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        if not self.control:
            return [own]
        everyone: list[Any] = [None] * self.ranks
        dist.all_gather_object(everyone, own, group=self.control)
        return everyone

    def enter(self, x: Tensor) -> Tensor:
        """Marks a block's input, whose gradient is summed over the ranks in the backward pass."""
        if self.group and x.requires_grad:
            x.register_hook(self.total)
        return x

    def leave(self, partial: Tensor) -> Tensor:
        """Returns a block's output, which is the sum of the ranks' partial results."""
        return LinearMap.of(partial, self.total, lambda dy: dy) if self.group else partial

    def exchange(self, partial: Tensor) -> Tensor:
        """Returns a sum over the ranks inside a block. Each rank uses it for its own share, so gradients add up too."""
        return LinearMap.of(partial, self.total, self.total) if self.group and partial.numel() else partial

    def collect_gradient(self, y: Tensor, repeated: Repeated) -> None:
        """Has the backward pass add up the copies' gradients of `y`'s repeated columns on the rank that owns them."""
        if self.group and repeated and y.requires_grad:
            y.register_hook(lambda dy: self._collected(dy, repeated))

    def stack(self, own: Tensor) -> Tensor:
        """Returns every rank's tensor, stacked in the order of the ranks."""
        everyone = own.new_empty(self.ranks, *own.shape)
        _all_gather(everyone.view(-1), own.contiguous().view(-1), group=self.group)
        return everyone

    def total(self, partial: Tensor) -> Tensor:
        """Returns the sum over the ranks. It has the same bits on each of them, and by either of the two routes."""
        if self.ranks == 2 or self.ranks * partial.nbytes < _SCATTERED_BYTES or partial.numel() % self.ranks:
            return self.sum_in_order(self.stack(partial))
        terms = partial.new_empty(self.ranks, partial.numel() // self.ranks)
        dist.all_to_all_single(terms, partial.contiguous().view_as(terms), group=self.group)
        total = partial.new_empty(partial.shape)
        _all_gather(total.view(-1), self.sum_in_order(terms), group=self.group)
        return total

    def _collected(self, dy: Tensor, repeated: Repeated) -> Tensor:
        terms = self.stack(repeated.of(dy))
        dy = dy.clone()
        if self.rank % repeated.copies:
            repeated.of(dy).zero_()
        else:
            repeated.of(dy).copy_(self.sum_in_order(terms[self.rank : self.rank + repeated.copies]))
        return dy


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
