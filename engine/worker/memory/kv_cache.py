"""The keys and values, in blocks that come and go with the need for them.

A page's address is its distance from the start of the first block, counted in pages, wherever its own block lies.
A page keeps its number when it moves between blocks, and only its address changes.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.kv_layout import layer_caches, page_bytes
from engine.worker.memory.pages import Pages
from engine.worker.memory.plan import MemoryPlan
from engine.worker.model.model import Model

_PAGES_PER_COPY = 64  # bounds the temporary


class KvCache:
    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget) -> None:
        self._model, self._plan, self._budget = model, plan, budget
        # On the plain path transformers holds the keys and values, and pages only count them.
        self._page_bytes = page_bytes(model) if model.native else 1
        self.pages = Pages()
        self._blocks: list[Tensor] = []
        # Each page's place is counted through all blocks.
        self._places = np.zeros(plan.block_pages * plan.most_blocks, np.int64)
        self._block_addresses = np.zeros(plan.most_blocks, np.int64)
        self._unused = list(range(len(self._places) - 1, -1, -1))  # page numbers
        self._grow()
        self.padding_page = self.pages.withdraw(1)[0]
        self.layers = layer_caches(model, self._blocks[0])

    @property
    def most_pages(self) -> int:
        return len(self._places) - 1

    @property
    def awaits_memory(self) -> bool:
        """Then what does not fit now may fit later."""
        return self._budget.lent_bytes > 0

    @property
    def paged_bytes(self) -> int:
        return self._budget.paged_bytes

    def addresses(self, pages: Array) -> Array:
        blocks, within = np.divmod(self._places[pages], self._plan.block_pages)
        addresses: Array = self._block_addresses[blocks] + within
        return addresses

    def could_have(self, count: int, other_bytes: int = 0) -> bool:
        """Whether so many pages, and `other_bytes` beside them, can be had without preempting anyone."""
        blocks = -((self.pages.available - count) // self._plan.block_pages)  # below zero if some are to spare
        if len(self._blocks) + blocks > self._plan.most_blocks:
            return False
        wanted = max(blocks, 1 - len(self._blocks)) * self._plan.block_bytes + other_bytes
        return wanted <= 0 or wanted <= self._budget.available_bytes(Cost.IDLE_SLOTS, self)

    def take(self, count: int) -> list[int] | None:
        while self.pages.free < count and len(self._blocks) < self._plan.most_blocks:
            up_to = Cost.NOTHING if self.pages.available >= count else Cost.IDLE_SLOTS
            if not self._budget.make_room(self._plan.block_bytes, up_to, self):
                break
            self._grow()
        return self.pages.take(count) if self.pages.available >= count else None

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Pages, from and to."""
        by_blocks: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)
        for pair in pairs:
            (source, target), within = np.divmod(self._places[list(pair)], self._plan.block_pages)
            by_blocks[source, target].append(within)
        for (source, target), places in by_blocks.items():
            for some in self._model.device.upload(np.array(places)).split(_PAGES_PER_COPY):
                self._blocks[target][some[:, 1]] = self._blocks[source][some[:, 0]]

    @property
    def device_bytes(self) -> int:
        return len(self._blocks) * self._plan.block_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        if up_to is Cost.RUNNING_SEQUENCES:
            return self.device_bytes - self._plan.block_bytes
        spare = self.pages.free if up_to is Cost.NOTHING else self.pages.available
        return min(spare // self._plan.block_pages, len(self._blocks) - 1) * self._plan.block_bytes

    def reclaim(self, cost: Cost) -> bool:
        """Drops the last block, after moving its pages that are in use to free ones elsewhere."""
        if cost > Cost.IDLE_PREFIXES or not self.reclaimable_bytes(cost):
            return False
        edge, leaving = (len(self._blocks) - 1) * self._plan.block_pages, self.pages.withdraw(self._plan.block_pages)
        vacant = [page for page in leaving if self._places[page] < edge]
        occupants = np.setdiff1d(np.flatnonzero(self._places >= edge), leaving).tolist()
        moves = list(zip(occupants, vacant, strict=True))
        self.copy(move for move in moves if self.pages.holds_keys(move[0]))
        self._places[occupants] = self._places[vacant]
        self._places[leaving] = 0
        self._unused += leaving
        self._blocks.pop()
        return True

    def _grow(self) -> None:
        count, size = self._plan.block_pages, self._page_bytes
        # A later block has one page to spare, so that it can start a whole number of pages from the first.
        raw = torch.empty((count + bool(self._blocks)) * size, dtype=torch.uint8, device=self._model.device.where)
        distance = raw.data_ptr() - self._blocks[0].data_ptr() if self._blocks else 0
        skipped = -distance % size
        self._block_addresses[len(self._blocks)] = (distance + skipped) // size
        pages = [self._unused.pop() for _ in range(count)]
        self._places[pages] = np.arange(count) + len(self._blocks) * count
        self._blocks.append(raw[skipped : skipped + count * size].view(count, size))
        self.pages.add(pages)
