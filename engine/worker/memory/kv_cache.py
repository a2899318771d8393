"""The paged KV cache, which grows and shrinks by slabs. A slab is one allocation of many pages.

A page is what vLLM calls a block. Sequences know it by its number, and kernels by its address: its distance from the
start of the first slab, counted in pages, wherever its own slab lies. A page that is moved to another slab keeps its
number, and only its address changes.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.kv_layout import KvLayout
from engine.worker.memory.pages import LEAST_CURRENT, PageManager
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.states import StatePool
from engine.worker.model.model import Model

# This bounds the size of the temporary tensor that a copy makes.
_PAGES_PER_COPY = 64


class KvCache:
    """Owns the tensors of the KV cache. Its `pages` record who uses which page.

    The recurrent `states` are here too, because whichever of an idle page and a cached state ranks lower makes room for
    the other kind. The memory budget must therefore ask the cache before it asks the states.
    """

    def __init__(self, model: Model, plan: MemoryPlan, budget: MemoryBudget) -> None:
        self._model = model
        self._plan = plan
        self._budget = budget
        self._layout = KvLayout.of(model)
        self.windows = plan.windows
        # In the transformers backend, transformers holds the keys and values, and pages only count them.
        self._page_bytes = self._layout.page_bytes if model.native else 1
        self.pages = PageManager()
        self.states = StatePool(model, budget, self.pages.rank_now)
        self._slabs: list[Tensor] = []
        # This maps a page's number to its place, which is counted through all slabs in order.
        self._places = np.zeros(plan.slab_pages * plan.max_slabs, np.int64)
        self._addresses = np.zeros_like(self._places)
        # These page numbers belong to no slab.
        self._unused = list(range(len(self._places) - 1, -1, -1))
        self._grow()
        # No sequence owns this page. It stands for the pages behind a window, and CUDA graphs are captured on it.
        self.blank_page = self.pages.withdraw(1)[0]
        self.clear_blank_page()
        self.layers = self._layout.layer_caches(self._slabs[0])

    def clear_blank_page(self) -> None:
        self._slabs[0][self._places[self.blank_page]] = 0

    @property
    def most_pages(self) -> int:
        """The number of pages that sequences can have when the cache is at its largest."""
        return len(self._places) - 1

    @property
    def awaits_memory(self) -> bool:
        """Whether a paused training micro-batch holds memory, so that what does not fit now may fit later."""
        return self._budget.lent_bytes > 0

    @property
    def paged_bytes(self) -> int:
        return self._budget.paged_bytes

    def addresses(self, pages: Array) -> Array:
        """Returns the current address of each of these page numbers."""
        addresses: Array = self._addresses[pages]
        return addresses

    def can_allocate(self, count: int, other_bytes: int = 0) -> bool:
        """Returns whether so many pages, and `other_bytes` beside them, can be had without preempting a sequence."""
        # The cache needs so many more slabs. The number is negative if it has some to spare.
        slabs = -((self.pages.available - count) // self._plan.slab_pages)
        if len(self._slabs) + slabs > self._plan.max_slabs:
            return False
        wanted = max(slabs, 1 - len(self._slabs)) * self._plan.slab_bytes + other_bytes
        return wanted <= 0 or wanted <= self._budget.available_bytes(Cost.IDLE_SLOTS, self)

    def take(self, count: int) -> list[int] | None:
        """Returns so many pages, growing the cache if it can, or None if there are too few."""
        while self.pages.free < count:
            has_enough = self.pages.available >= count
            up_to = Cost.NOTHING if has_enough else Cost.IDLE_SLOTS
            if len(self._slabs) < self._plan.max_slabs and self._budget.make_room(self._plan.slab_bytes, up_to, self):
                self._grow()
            elif not has_enough:
                return None
            elif not self.pages.evict(count, below=self.states.least_rank):
                self.states.reclaim(Cost.IDLE_PREFIXES)
        return self.pages.take(count)

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copies the contents of pages. Each pair is a source and a target."""
        by_slabs: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)
        for pair in pairs:
            (source, target), within = np.divmod(self._places[list(pair)], self._plan.slab_pages)
            by_slabs[source, target].append(within)
        for (source, target), places in by_slabs.items():
            for some in self._model.device.upload(np.array(places)).split(_PAGES_PER_COPY):
                self._slabs[target][some[:, 1]] = self._slabs[source][some[:, 0]]

    @property
    def device_bytes(self) -> int:
        return len(self._slabs) * self._plan.slab_bytes

    def reclaimable_bytes(self, up_to: Cost) -> int:
        if up_to is Cost.RUNNING_SEQUENCES:
            return self.device_bytes - self._plan.slab_bytes
        spare = self.pages.free + self.pages.superseded if up_to is Cost.NOTHING else self.pages.available
        return min(spare // self._plan.slab_pages, len(self._slabs) - 1) * self._plan.slab_bytes

    def reclaim(self, cost: Cost) -> bool:
        """Frees the last slab, after moving its pages that are in use to free ones elsewhere."""
        if cost > Cost.IDLE_PREFIXES or not self.reclaimable_bytes(cost):
            return False
        below = LEAST_CURRENT if cost is Cost.NOTHING else self.states.least_rank
        if not self.pages.evict(self._plan.slab_pages, below):
            return False
        edge = (len(self._slabs) - 1) * self._plan.slab_pages
        leaving = self.pages.withdraw(self._plan.slab_pages)
        vacant = [page for page in leaving if self._places[page] < edge]
        occupants = np.setdiff1d(np.flatnonzero(self._places >= edge), leaving).tolist()
        moves = list(zip(occupants, vacant, strict=True))
        try:
            self.copy(move for move in moves if self.pages.holds_keys(move[0]))
        except torch.OutOfMemoryError:
            # Only unused pages have been written to, so the cache can go on as it was.
            self.pages.add(leaving)
            raise
        self._places[occupants] = self._places[vacant]
        self._addresses[occupants] = self._addresses[vacant]
        self._places[leaving] = 0
        self._unused += leaving
        self._slabs.pop()
        return True

    def _grow(self) -> None:
        count, size = self._plan.slab_pages, self._page_bytes
        # A later slab has one page to spare, so that it can start a whole number of pages from the first.
        raw = torch.empty((count + bool(self._slabs)) * size, dtype=torch.uint8, device=self._model.device.where)
        distance = raw.data_ptr() - self._slabs[0].data_ptr() if self._slabs else 0
        skipped = -distance % size
        pages = [self._unused.pop() for _ in range(count)]
        self._places[pages] = np.arange(count) + len(self._slabs) * count
        self._addresses[pages] = np.arange(count) + (distance + skipped) // size
        self._slabs.append(raw[skipped : skipped + count * size].view(count, size))
        self.pages.add(pages)
