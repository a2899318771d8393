"""The states of recurrent layers: one for each running sequence, and cached ones that later sequences start from.

A state cannot be rolled back past the start of its open chunk, so a cached state has the key of the page that ends
there.
"""

import torch
from torch import Tensor

from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.pages import PageKey
from engine.worker.memory.plan import state_shape
from engine.worker.model.model import Model


class StatePool:
    """Allocates recurrent states, and counts them for the memory budget."""

    def __init__(self, model: Model, budget: MemoryBudget) -> None:
        self._budget = budget
        self._where = model.device.where
        self._shape = state_shape(model)
        self.size_bytes = self._shape.numel() * 4
        self.running = 0
        # The least recently used state is first.
        self._cached: dict[PageKey, Tensor] = {}

    def __contains__(self, key: PageKey) -> bool:
        return key in self._cached

    def take(self, key: PageKey | None = None) -> Tensor | None:
        """Returns a state for one sequence until `release`, or None if there is no room.

        With a key, it starts as that cached state. Without one it is uninitialised, since prefill does not read it at
        position 0.
        """
        cached = None if key is None else self._cached.pop(key)
        if not self._budget.make_room(self.size_bytes * (1 if cached is None else 2), Cost.IDLE_SLOTS):
            # There is no room for a copy, so the sequence takes the cached state itself.
            state = cached
        elif cached is None or key is None:
            state = torch.empty(self._shape, device=self._where)
        else:
            state = cached.clone()
            self._cached[key] = cached
        if state is not None:
            self.running += 1
        return state

    def release(self) -> None:
        self.running -= 1

    def remember(self, key: PageKey, state: Tensor) -> None:
        """Caches a copy of the state, if room can be made at no greater cost than other idle prefixes."""
        if key not in self._cached and self._budget.make_room(self.size_bytes, Cost.IDLE_PREFIXES):
            self._cached[key] = state.clone()

    def forget(self, serial: int | None = None) -> None:
        """Drops the cached states of the version with this serial, or of all versions."""
        self._cached = {key: state for key, state in self._cached.items() if serial not in (None, key[0])}

    @property
    def device_bytes(self) -> int:
        return (self.running + len(self._cached)) * self.size_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        if up_to is Cost.RUNNING_SEQUENCES:
            return self.device_bytes
        return len(self._cached) * self.size_bytes if up_to >= Cost.IDLE_PREFIXES else 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.IDLE_PREFIXES or not self._cached:
            return False
        del self._cached[next(iter(self._cached))]
        return True
