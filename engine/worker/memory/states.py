"""Recurrent states: one for each running sequence, and snapshots that later sequences with the same prefix start from.

A state cannot be rolled back past the start of its open chunk, so a snapshot is known by the page that ends there.
"""

import torch
from torch import Tensor

from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.pages import Key
from engine.worker.memory.plan import state_shape
from engine.worker.model.model import Model


class States:
    def __init__(self, model: Model, budget: MemoryBudget) -> None:
        self._budget, self._where, self._shape = budget, model.device.where, state_shape(model)
        self.size_bytes = self._shape.numel() * 4
        self.running = 0
        self._snapshots: dict[Key, Tensor] = {}  # least recently used first

    def __contains__(self, key: Key) -> bool:
        return key in self._snapshots

    def take(self, key: Key | None = None) -> Tensor | None:
        """A sequence's own, until `release`. Without a snapshot's key it needs no contents."""
        snapshot = None if key is None else self._snapshots.pop(key)
        if not self._budget.make_room(self.size_bytes * (1 if snapshot is None else 2), Cost.IDLE_SLOTS):
            state = snapshot  # with no room for a copy, it takes the snapshot itself
        elif snapshot is None or key is None:
            state = torch.empty(self._shape, device=self._where)
        else:
            state, self._snapshots[key] = snapshot.clone(), snapshot
        self.running += state is not None
        return state

    def release(self) -> None:
        self.running -= 1

    def remember(self, key: Key, state: Tensor) -> None:
        if key not in self._snapshots and self._budget.make_room(self.size_bytes, Cost.IDLE_PREFIXES):
            self._snapshots[key] = state.clone()

    def forget(self, serial: int | None = None) -> None:
        """One version's snapshots, or all."""
        self._snapshots = {key: state for key, state in self._snapshots.items() if serial not in (None, key[0])}

    @property
    def device_bytes(self) -> int:
        return (self.running + len(self._snapshots)) * self.size_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        if up_to is Cost.RUNNING_SEQUENCES:
            return self.device_bytes
        return len(self._snapshots) * self.size_bytes if up_to >= Cost.IDLE_PREFIXES else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.IDLE_PREFIXES or not self._snapshots:
            return False
        del self._snapshots[next(iter(self._snapshots))]
        return True
