"""A sequence's page tables, which vLLM calls block tables. There is one for each group of layers.

Entry i of every table covers the same 16 positions. A group with a sliding window takes its pages only as the sequence
reaches them, and gives them back once they lie behind the window. Those entries then name the cache's blank page,
because kernels read whole tiles of keys, and their mask would not stop a NaN in a page that has gone to another tenant.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.pages import PrefixScope, Priority, first_kept_page, first_read_page, pages_for


@dataclass
class PageTable:
    """One sequence's pages in one group of layers."""

    window: int
    # An array joins a batch's tables in one copy, where a list would be walked at every forward pass.
    pages: "array[int]"
    # The sequence holds the pages from this entry on.
    first: int


class PageTables:
    """The pages that one admitted sequence holds."""

    def __init__(self, cache: KvCache, shared_pages: int, find: Callable[[int, int], Sequence[int]]) -> None:
        """Starts after a prefix of so many pages. `find(group, first)` returns a group's from entry `first` on."""
        self._cache = cache
        self.groups: list[PageTable] = []
        for group, window in enumerate(cache.windows):
            first = first_read_page(shared_pages * PAGE_TOKENS, window)
            shared = find(group, first)
            cache.pages.share(shared)
            self.groups.append(PageTable(window, array("q", [cache.blank_page]) * first + array("q", shared), first))
        # So many leading entries have been offered to the prefix cache.
        self.registered = shared_pages
        # Pages are shared only at admission, so the answer of `shared_tokens` holds for as long as the neighbour stays.
        self._neighbour: PageTables | None = None
        self._shared_tokens = 0

    def __len__(self) -> int:
        """Returns the number of entries that all the tables have. The last group's window is the narrowest."""
        return len(self.groups[-1].pages)

    def shared_tokens(self, other: "PageTables") -> int:
        """Returns how many leading tokens lie in pages that both use, in all the groups that have no window."""
        if other is not self._neighbour:
            shared = min(len(self), len(other)) if self.groups[0].window == NO_WINDOW else 0
            for own, theirs in zip(self.groups, other.groups, strict=True):
                if own.window == NO_WINDOW:
                    shared = _common_length(own.pages, theirs.pages, shared)
            self._neighbour, self._shared_tokens = other, shared * PAGE_TOKENS
        return self._shared_tokens

    def missing(self, tokens: int, windowed_tokens: int) -> list[int]:
        """Returns how many more pages each group needs for so many tokens, or `windowed_tokens` if it has a window."""
        wanted = (tokens if table.window == NO_WINDOW else windowed_tokens for table in self.groups)
        return [max(0, pages_for(end) - len(table.pages)) for table, end in zip(self.groups, wanted, strict=True)]

    def grow(self, missing: list[int]) -> bool:
        """Gives each group so many more pages, and returns whether they could all be had."""
        pages = self._cache.take(sum(missing))
        if pages is None:
            return False
        for table, count in zip(self.groups, missing, strict=True):
            table.pages.extend(pages[:count])
            del pages[:count]
        return True

    def register(self, scope: PrefixScope, hashes: list[bytes]) -> None:
        """Enters the next pages into the prefix cache under these hashes."""
        start, end = self.registered, self.registered + len(hashes)
        for group, table in enumerate(self.groups):
            self._cache.pages.register(self._cache.pages.index(scope, group), table.pages[start:end], hashes)
        self.registered = end

    def slide(self, position: int, likely_starts: Sequence[int]) -> None:
        """Releases the pages that lie behind the windows of the token at `position`.

        Other sequences are likely to start at the given positions, so the pages that those would read are evicted last.
        """
        for table in self.groups:
            end = first_kept_page(position, table.window)
            if end <= table.first:
                continue
            windows = [range(first_kept_page(start, table.window), start // PAGE_TOKENS) for start in likely_starts]
            by_priority: dict[Priority, list[int]] = {Priority.PASSED: [], Priority.RECENT: []}
            for entry in range(table.first, end):
                is_wanted = any(entry in window for window in windows)
                by_priority[Priority.RECENT if is_wanted else Priority.PASSED].append(table.pages[entry])
            for priority, pages in by_priority.items():
                self._cache.pages.release(pages, priority)
            table.pages[table.first : end] = array("q", [self._cache.blank_page]) * (end - table.first)
            table.first = end

    def release(self) -> None:
        pages: Sequence[int] = self.groups[0].pages[self.groups[0].first :]
        if len(self.groups) > 1:
            # In the order of their positions, eviction shortens the prefix in all groups alike.
            ends = [(table.first, len(table.pages)) for table in self.groups]
            positions = np.concatenate([np.arange(first, end) for first, end in ends])
            held = np.concatenate([table.pages[table.first :] for table in self.groups], dtype=np.int64)
            pages = held[np.argsort(positions, kind="stable")].tolist()
        self._cache.pages.release(pages)
        self.groups = []
        self._neighbour = None


def _common_length(first: "array[int]", second: "array[int]", most: int) -> int:
    """Returns how many leading entries are equal, up to `most`."""
    if not most or first[0] != second[0]:
        return 0
    # A binary search would not do, because sequences that have sampled the same tokens can share again after a gap.
    differs = np.frombuffer(first, np.int64, most) != np.frombuffer(second, np.int64, most)
    index = int(differs.argmax())
    return index if differs[index] else most
