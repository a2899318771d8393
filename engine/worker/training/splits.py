"""Runs a tenant's large requests as sub-batches, here and on any helpers, and adds their gradients up in order.

A split covers all the large requests that follow each other at the head of a lane, because they use the same weights.
So the replicas do not wait for each other between the requests into which the SDK cuts a batch.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from engine.records.errors import Failure
from engine.worker.distributed.network import Network
from engine.worker.distributed.peers import Peers
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.model.model import Model
from engine.worker.request import Request
from engine.worker.schedule import Schedule
from engine.worker.training.dealer import Dealer
from engine.worker.training.lanes import CommandQueues, PreparedJob, SplitJob
from engine.worker.training.sub_batches import SubBatch
from engine.worker.weights.parcel import Parcel
from engine.worker.weights.slot import Slot
from engine.worker.weights.slots import SlotCache, not_attached
from engine.worker.weights.transfers import HostCopy

T = TypeVar("T")


class WithMemory(Protocol):
    """Runs an action that allocates, and tries again after freeing memory if there was none."""

    def __call__(self, action: Callable[[], T], /) -> T: ...


@dataclass(eq=False)
class _Split:
    """The progress of one tenant's large requests."""

    tenant: str
    dealer: Dealer
    # Each rank holds this many of the tenant's weights.
    elements: int
    # This is the tenant's gradient so far. It is kept out of the slot, where the home's sub-batches start from zero.
    total: Tensor | HostCopy | None = None
    # It is taken out only when that is needed, or else every tenant with a large request would be paged in at once.
    is_set_aside: bool = False
    # These sub-batches have not been added to it. They are in order, each with its job's place in the lane.
    remaining: dict[SubBatch, SplitJob] = field(default_factory=dict)
    # Some of them have been computed. Here are their gradients by number, or None for one that has none.
    computed: dict[int, Tensor | Parcel | None] = field(default_factory=dict)
    # The home has been computing this one since that time.
    own: SubBatch | None = None
    own_since_s: float = 0.0
    # The helpers are sent this copy of the weights.
    weights: Parcel | None = None
    numbers: Iterator[int] = field(default_factory=count)


class Splits:
    """All tenants' splits. To the memory budget it is the consumer that holds their gradients."""

    def __init__(
        self,
        model: Model,
        peers: Peers,
        network: Network,
        budget: MemoryBudget,
        schedule: Schedule,
        slots: SlotCache,
        lanes: CommandQueues,
        with_memory: WithMemory,
    ) -> None:
        self._model = model
        self._peers = peers
        self._network = network
        self._budget = budget
        self._schedule = schedule
        self._slots = slots
        self._lanes = lanes
        self._with_memory = with_memory
        self._splits: dict[str, _Split] = {}

    def __bool__(self) -> bool:
        return bool(self._splits)

    def advance(self) -> None:
        """Starts the splits that are due, adds what helpers have sent, and queues each run's next own sub-batch."""
        for tenant, user in self._lanes.due_to_split():
            spec = self._slots.specs[tenant]
            dealer = Dealer(self._model, self._network, user, spec)
            self._splits[tenant] = _Split(tenant, dealer, self._model.layout.size(spec))
        for split in list(self._splits.values()):
            if split.tenant in self._slots.specs:
                self._take_arrivals(split)
                self._deal(split)
                self._add_up(split)
            else:
                self._abandon(split)

    def set_gradient_aside(self, tenant: str) -> None:
        """Empties the slot's gradient for the tenant's sub-batches, if it has a split and that is yet to be done."""
        if (split := self._splits.get(tenant)) and not split.is_set_aside:
            split.total, split.is_set_aside = self._slot(tenant).take_gradient(), True

    def finish_own(self, tenant: str, gradient: Tensor | None) -> None:
        """Takes the gradient of the sub-batch whose last unit the home has just launched."""
        split = self._splits[tenant]
        own, split.own = split.own, None
        assert own
        self._model.device.then(partial(split.dealer.note_home_time, own, split.own_since_s))
        is_next = own is next(iter(split.remaining))
        split.computed[own.number] = gradient if gradient is None or is_next else Parcel.of(gradient, self._model.shard)
        self._add_up(split)

    def withdraw(self, tenant: str, request: Request) -> None:
        """Forgets the sub-batches of a request that has left its lane."""
        if (split := self._splits.get(tenant)) is None:
            return
        if split.own and split.own.job.request is request:
            split.own = None
            if split.is_set_aside and tenant in self._slots.specs:
                self._slot(tenant).drop_gradient()
        for sub_batch in [each for each in split.remaining if each.job.request is request]:
            self._forget(split, sub_batch)
        if tenant in self._slots.specs:
            self._add_up(split)
        else:
            self._abandon(split)

    @property
    def device_bytes(self) -> int:
        return sum(split.total.nbytes for split in self._splits.values() if isinstance(split.total, Tensor))

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return self.device_bytes if up_to >= Cost.IDLE_SLOTS else 0

    def reclaim(self, cost: Cost) -> bool:
        for split in self._splits.values() if cost is Cost.IDLE_SLOTS else ():
            if isinstance(split.total, Tensor):
                split.total = HostCopy(split.total)
                return True
        return False

    def _take_arrivals(self, split: _Split) -> None:
        arrivals = {each.sub_batch.number: each for each in split.dealer.take_arrivals()}
        for number, has_gradient in self._peers.from_leader([(n, bool(a.gradient)) for n, a in arrivals.items()]):
            # The other ranks get their shares of a parcel when it is unpacked.
            split.computed[number] = Parcel([]) if has_gradient else None
        for number, arrival in arrivals.items():
            arrival.sub_batch.record(arrival.scores)
            split.computed[number] = arrival.gradient
            self._schedule.add_device_s(split.tenant, arrival.device_s)

    def _deal(self, split: _Split) -> None:
        """Cuts the requests that have newly come within reach, and queues a sub-batch at home if none is queued."""
        new = {
            SubBatch(next(split.numbers), units): entry
            for entry, sub_batches in self._lanes.split_next(split.tenant)
            for units in sub_batches
        }
        split.remaining |= new
        chosen = split.dealer.deal(new, home_is_free=split.own is None)
        if (number := self._peers.from_leader(chosen and chosen.number)) is not None:
            own = split.own = next(each for each in split.remaining if each.number == number)
            split.own_since_s = time.monotonic()
            self._lanes.put_back(split.tenant, PreparedJob.of(own.job, own.units, is_sub_batch=True))
        if any(each is not split.own and each.job.command.helpers for each in new):
            split.weights = split.weights or Parcel.of(self._slot(split.tenant).frozen.values, self._model.shard)
            if self._peers.leads:
                split.dealer.invite(split.weights, split.elements)

    def _add_up(self, split: _Split) -> None:
        """Adds the computed sub-batches that are next in order, answers the jobs that are whole, and ends the split."""
        while (sub_batch := next(iter(split.remaining), None)) and sub_batch.number in split.computed:
            entry = split.remaining[sub_batch]
            if (gradient := split.computed[sub_batch.number]) is not None:
                self.set_gradient_aside(split.tenant)
                total = self._take_total(split)
                gradient = self._on_device(split, gradient)
                split.total = gradient if total is None else total.add_(gradient)
                entry.has_added_gradient = True
            self._forget(split, sub_batch)
            if next(iter(split.remaining.values()), None) is not entry:
                self._lanes.remove(split.tenant, entry.request)
                self._model.device.then(entry.job.finish)
        if not split.remaining:
            if (total := self._take_total(split)) is not None:
                self._slot(split.tenant).put_gradient(total)
            self._close(split)

    def _abandon(self, split: _Split) -> None:
        """Fails the requests of a tenant whose slot has been dropped."""
        for entry in dict.fromkeys(split.remaining.values()):
            self._lanes.remove(split.tenant, entry.request)
            entry.request.answer(Failure.of(not_attached(split.tenant)))
        for sub_batch in list(split.remaining):
            self._forget(split, sub_batch)
        self._close(split)

    def _forget(self, split: _Split, sub_batch: SubBatch) -> None:
        del split.remaining[sub_batch]
        split.computed.pop(sub_batch.number, None)
        split.dealer.remove(sub_batch)

    def _close(self, split: _Split) -> None:
        split.dealer.close()
        del self._splits[split.tenant]

    def _take_total(self, split: _Split) -> Tensor | None:
        """Takes the gradient so far out of the split, so that making room for anything else cannot evict it."""
        total, split.total = split.total, None
        return None if total is None else self._on_device(split, total)

    def _on_device(self, split: _Split, gradient: Tensor | HostCopy | Parcel) -> Tensor:
        if isinstance(gradient, Tensor):
            return gradient
        # The room is for this gradient and for the one that it is added to.
        self._budget.make_room(2 * split.elements * torch.float32.itemsize, Cost.RUNNING_SEQUENCES)
        flat = self._with_memory(lambda: torch.empty(split.elements, device=self._model.device.where))
        if isinstance(gradient, Parcel):
            gradient.copy_to(flat, self._model.shard)
        else:
            gradient.copy_to(flat)
        return flat

    def _slot(self, tenant: str) -> Slot:
        with self._slots.pinned([tenant]):
            return self._with_memory(lambda: self._slots.get(tenant))
