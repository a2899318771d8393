"""The states of recurrent layers: one for each running sequence, and cached ones that later sequences start from.

A state cannot be rolled back past the start of its open chunk, so a cached state has the key of the page that ends
there. The state also holds that chunk's inputs, so a sequence whose next page is the same can start after that page.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import torch
from torch import Tensor

from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.pages import LEAST_CURRENT, EvictionRank, PrefixScope, Priority
from engine.worker.model.model import Model

StateKey: TypeAlias = tuple[PrefixScope, bytes]


class Origin(Enum):
    """Why a state is cached."""

    # A prompt ended or branched here, so any number of sequences may start from it.
    PROMPT = auto()
    # A reply ended here, and usually one next turn starts from it.
    REPLY = auto()
    # A running sequence may turn out to have stopped here, after its own state has gone on.
    POSSIBLE_STOP = auto()


@dataclass
class _CachedState:
    values: Tensor
    origin: Origin
    rank: EvictionRank
    # This is the hash of the open chunk's first page, if the state has taken all of that page in.
    open_page: bytes | None


class StatePool:
    """Allocates recurrent states, and counts them for the memory budget."""

    def __init__(self, model: Model, budget: MemoryBudget, rank_now: Callable[[Priority], EvictionRank]) -> None:
        self._budget = budget
        self._rank_now = rank_now
        self._where = model.device.where
        self._shape = model.state_shape
        self.size_bytes = self._shape.numel() * 4
        specs = model.native.recurrent if model.native else []
        self._matrices = slice(len(specs)), slice(specs[0].matrix_floats if specs else 0)
        self.running = 0
        self._cached: dict[StateKey, _CachedState] = {}

    def __contains__(self, key: StateKey) -> bool:
        return key in self._cached

    @property
    def least_rank(self) -> EvictionRank | None:
        """The rank of the cached state that is next to be evicted, if there is one."""
        return min((cached.rank for cached in self._cached.values()), default=None)

    def origin(self, key: StateKey) -> Origin | None:
        return self._cached[key].origin if key in self._cached else None

    def open_page(self, key: StateKey) -> bytes | None:
        return self._cached[key].open_page if key in self._cached else None

    def take(self, key: StateKey | None = None) -> Tensor | None:
        """Returns a state for one sequence until `release`, or None if there is no room.

        With a key it is that cached state, and a copy stays cached if there is room. Without one it is uninitialised,
        since prefill does not read it at position 0.
        """
        cached = None if key is None else self._cached.pop(key)
        if cached is None or key is None:
            has_room = self._budget.make_room(self.size_bytes, Cost.IDLE_SLOTS)
            state = torch.empty(self._shape, device=self._where) if has_room else None
        else:
            # A reply that has been continued once is seldom continued again, so its copy displaces nothing current.
            is_reply = cached.origin is Origin.REPLY
            state = cached.values
            if self._budget.make_room(2 * self.size_bytes, Cost.NOTHING if is_reply else Cost.IDLE_SLOTS):
                rank = self._rank_now(Priority.PASSED if is_reply else Priority.RECENT)
                self._cached[key] = _CachedState(state.clone(), Origin.PROMPT, rank, cached.open_page)
        if state is not None:
            self.running += 1
        return state

    def back_up(self, state: Tensor) -> Tensor | None:
        """Returns a copy of the matrices, which filling a chunk overwrites, until `release`, or None without room."""
        if not self._budget.make_room(self.size_bytes, Cost.IDLE_PREFIXES):
            return None
        backup = state[self._matrices].clone()
        self.running += 1
        return backup

    def restore(self, state: Tensor, backup: Tensor) -> None:
        """Reopens the chunk that the state has filled since `back_up`. That chunk's inputs stay in its ring buffers."""
        state[self._matrices] = backup

    def release(self, state: Tensor, key: StateKey | None = None, open_page: bytes | None = None) -> None:
        """Takes a sequence's state back. With a key it stays cached as the end of a reply, which needs no copy."""
        self.running -= 1
        if key is not None and not self.touch(key, Origin.REPLY):
            self._cached[key] = _CachedState(state, Origin.REPLY, self._rank_now(Priority.RECENT), open_page)

    def remember(self, key: StateKey, state: Tensor, origin: Origin, open_page: bytes | None) -> None:
        """Caches a copy of the state, if room can be made at no greater cost than other idle prefixes."""
        if not self.touch(key, origin) and self._budget.make_room(self.size_bytes, Cost.IDLE_PREFIXES):
            self._cached[key] = _CachedState(state.clone(), origin, self._rank_now(Priority.RECENT), open_page)

    def touch(self, key: StateKey, origin: Origin) -> bool:
        """Marks a cached state as just used for this reason, and returns whether there is one."""
        if cached := self._cached.get(key):
            cached.rank = self._rank_now(Priority.RECENT)
            # A state that was reached in two ways is likely to be wanted twice.
            if origin is not Origin.POSSIBLE_STOP:
                cached.origin = origin if cached.origin is Origin.POSSIBLE_STOP else Origin.PROMPT
        return cached is not None

    def rule_out_stop(self, key: StateKey) -> None:
        """Drops the state if it was cached only in case its sequence had stopped there."""
        if self.origin(key) is Origin.POSSIBLE_STOP:
            del self._cached[key]

    def supersede(self, serial: int) -> None:
        """Makes the cached states of the version with this serial the first to be evicted."""
        rank = self._rank_now(Priority.SUPERSEDED)
        for (scope, _), cached in self._cached.items():
            if scope.serial == serial:
                cached.rank = rank

    def forget(self, serial: int | None = None) -> None:
        """Drops the cached states of the version with this serial, or of all versions."""
        self._cached = {key: cached for key, cached in self._cached.items() if serial not in (None, key[0].serial)}

    @property
    def device_bytes(self) -> int:
        return (self.running + len(self._cached)) * self.size_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        if up_to is Cost.RUNNING_SEQUENCES:
            return self.device_bytes
        if up_to is Cost.NOTHING:
            return sum(cached.rank < LEAST_CURRENT for cached in self._cached.values()) * self.size_bytes
        return len(self._cached) * self.size_bytes

    def reclaim(self, cost: Cost) -> bool:
        if cost > Cost.IDLE_PREFIXES or not self._cached:
            return False
        key, least = min(self._cached.items(), key=lambda item: item[1].rank)
        if cost is Cost.NOTHING and least.rank > LEAST_CURRENT:
            return False
        del self._cached[key]
        return True
