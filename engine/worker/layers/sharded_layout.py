"""One tensor-parallel rank's share of every adapter, and the ways between the shares and a whole adapter.

As in S-LoRA, both factors of a target are split by their columns, and the ranks add up `lora_hidden` between the two.
The factors that each expert has to itself are split by expert instead. A rank's buffer is laid out like a whole one,
with narrower matrices, so slots, versions and kernels treat both alike. Whole adapters exist only in host memory.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from engine.records.weights import AdapterSpec
from engine.worker.layers.sharding import Repeated, Shard
from engine.worker.layout import Layout, Target

# For each rank, this has the ranges of a factor's columns that it holds.
ColumnSplit = tuple[tuple[range, ...], ...]


class FactorShare(NamedTuple):
    """The columns and experts of a factor that one rank holds. `repeated` counts among those columns."""

    columns: tuple[range, ...]
    experts: range = range(1)
    repeated: Repeated = Repeated()

    @property
    def width(self) -> int:
        return sum(map(len, self.columns))


class ShardedLayout(Layout):
    """The layout of this rank's buffers, which grows as the layers say what they `hold`.

    All ranks' buffers have the same size. Only `whole` can name a checkpoint's tensors.
    """

    def __init__(self, whole: Layout, shard: Shard) -> None:
        super().__init__({}, whole.per_expert_is_format_1)
        self.whole = whole
        self._shard = shard
        self._by_name: dict[str, Target] = {}
        # These are this rank's shares of A and B by the target's name, and after `finish` every rank's.
        self._shares: dict[str, tuple[FactorShare, FactorShare]] = {}
        self._by_rank = [self._shares]
        # One thread gathers, so that all ranks do so in the same order.
        self._gatherer = ThreadPoolExecutor(1, "adapter-gathers")

    def hold(self, target: Target, a: FactorShare, b: FactorShare) -> Target:
        """Returns where this rank keeps those shares of one of the whole layout's targets."""
        if target.name not in self._by_name:
            self._shares[target.name] = a, b
            experts = len(a.experts), len(b.experts)
            own = self.add(target.name, target.section, (a.width, b.width), experts, target.parameter)
            self._by_name[target.name] = own
        return self._by_name[target.name]

    def finish(self) -> None:
        """Learns the other ranks' shares, once this one holds its share of every target."""
        assert len(self.targets) == len(self.whole.targets)
        self._by_rank = self._shard.gather(self._shares)

    def seed(self, spec: AdapterSpec, flat: Tensor) -> None:
        initial_values = self.whole.initial_values(spec, flat.device)
        whole_a = {target.name: a for target, a, _ in self.whole.factors(spec, self._without_memory(spec))}
        for target, own, _ in self.factors(spec, flat):
            share, a = self._shares[target.name][0], whole_a[target.name]
            experts, ranks, columns = (
                torch.arange(each.start, each.stop, device=flat.device)
                for each in (share.experts, range(spec.rank), *share.columns)
            )
            places = experts[:, None, None] * a.stride(0) + ranks[:, None] * a.stride(1) + columns
            own.copy_(initial_values(places + int(a.storage_offset())))

    def fill(self, spec: AdapterSpec, flat: Tensor, tensors: Mapping[str, Tensor]) -> None:
        whole = torch.empty(self.whole.size(spec), dtype=flat.dtype)
        for own, place in self._pieces(spec, flat.cpu(), whole, self._shard.rank):
            place.copy_(own)
        self.whole.fill(spec, whole, tensors)
        flat.copy_(self.share_of(spec, whole))

    def share_of(self, spec: AdapterSpec, whole: Tensor, rank: int | None = None) -> Tensor:
        """Returns a rank's buffer, by default this one's, given the whole one."""
        flat = whole.new_zeros(self.size(spec))
        for own, place in self._pieces(spec, flat, whole, self._shard.rank if rank is None else rank):
            own.copy_(place)
        return flat

    def scatter(self, spec: AdapterSpec, whole: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Returns this rank's buffer on the host, given the whole one on the first rank."""
        flat = torch.empty(self.size(spec), dtype=dtype)
        shares = None if whole is None else [self.share_of(spec, whole, rank) for rank in range(self._shard.ranks)]
        dist.scatter(flat, shares, group=self._shard.control, group_src=0)
        return flat

    def gather_later(self, spec: AdapterSpec, fetch: Callable[[], Tensor]) -> Future[Tensor]:
        """Starts to put a whole buffer together on the first rank's host. The other ranks get an empty tensor.

        `fetch` waits for this rank's buffer on the host. All ranks must make the same calls in the same order.
        """
        return self._gatherer.submit(self._gather, spec, fetch)

    def drop_repeated(self, spec: AdapterSpec, gradient: Tensor) -> None:
        """Zeroes the gradient of the repeated columns that another rank owns, as a backward pass leaves it."""
        for view, copies in self._repeated(spec, gradient):
            if self._shard.rank % copies:
                view.zero_()

    def spread_repeated(self, spec: AdapterSpec, gradient: Tensor) -> None:
        """Copies the gradient of repeated columns from their owners, so that all their copies take the same step."""
        if repeated := list(self._repeated(spec, gradient)):
            by_rank = self._shard.stack(torch.cat([view.flatten() for view, _ in repeated]))
            by_view = by_rank.split([view.numel() for view, _ in repeated], 1)
            for (view, copies), found in zip(repeated, by_view, strict=True):
                view.copy_(found[self._shard.rank // copies * copies].view_as(view))

    def column_splits(self, spec: AdapterSpec) -> Iterator[ColumnSplit | None]:
        """Yields how each of `matrices` is split by columns, or None if this rank has all its columns."""
        for target in self.targets_of(spec):
            for factor in range(2):
                split = tuple(shares[target.name][factor].columns for shares in self._by_rank)
                yield split if len(set(split)) > 1 else None

    def join_columns(self, own: Tensor, split: ColumnSplit) -> Tensor:
        """Returns whole matrices on the device, given each rank's columns of them."""
        whole = own.new_empty(*own.shape[:-1], max(each.stop for columns in split for each in columns))
        for matrices, columns in zip(self._shard.stack(own), split, strict=True):
            for piece, place in _column_pieces(matrices, whole, columns):
                place.copy_(piece)
        return whole

    def _gather(self, spec: AdapterSpec, fetch: Callable[[], Tensor]) -> Tensor:
        flat = fetch()
        by_rank = None if self._shard.rank else [torch.empty_like(flat) for _ in self._by_rank]
        dist.gather(flat, by_rank, group=self._shard.background, group_dst=0)
        whole = flat.new_zeros(self.whole.size(spec) if by_rank else 0)
        # The owner of repeated columns comes last, since only it has their gradient.
        while by_rank:
            last = by_rank.pop()
            for own, place in self._pieces(spec, last, whole, len(by_rank)):
                place.copy_(own)
        return whole

    def _pieces(self, spec: AdapterSpec, flat: Tensor, whole: Tensor, rank: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields pairs of views, of a rank's buffer and of the whole one, that stand for the same weights."""
        whole_factors = {target.name: factors for target, *factors in self.whole.factors(spec, whole)}
        shares = self._shares if rank == self._shard.rank else self._by_rank[rank]
        for target, *factors in self.factors(spec, flat):
            for own, matrices, share in zip(factors, whole_factors[target.name], shares[target.name], strict=True):
                yield from _column_pieces(own, matrices[share.experts.start : share.experts.stop], share.columns)

    def _repeated(self, spec: AdapterSpec, flat: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Yields a view of each factor's repeated columns, and how many ranks hold them."""
        for target, *factors in self.factors(spec, flat):
            for own, share in zip(factors, self._shares[target.name], strict=True):
                if share.repeated:
                    yield share.repeated.of(own), share.repeated.copies

    def _without_memory(self, spec: AdapterSpec) -> Tensor:
        """Returns a whole buffer whose views have only their offsets and strides."""
        return torch.empty(self.whole.size(spec), device="meta")


def _column_pieces(own: Tensor, whole: Tensor, columns: tuple[range, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    for piece, each in zip(own.split([len(each) for each in columns], -1), columns, strict=True):
        yield piece, whole[..., each.start : each.stop]
