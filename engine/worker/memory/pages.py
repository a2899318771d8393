"""Allocates the pages of the KV cache, and keeps the prefix cache. It holds no tensors.

Every page is free, in use, or idle, which means unused but still to be found by its key. A full page of a prompt is
shared among one user's sequences. It is never shared between users, since a hit would confirm a guess at another user's
prompt.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import xxhash

from engine.records.base import Array
from engine.worker.batch.packed import PAGE_TOKENS

# A prefix is a user, and a hash of all content up to the page's end. The user is kept beside the hash and not in it,
# because collisions of this hash can be crafted.
Prefix: TypeAlias = tuple[str, int]
# The number is the serial of the version whose weights computed the page.
PageKey: TypeAlias = tuple[int, Prefix]


def page_keys(serial: int, user: str, content_ids: Array) -> list[PageKey]:
    """Returns the prefix cache's key for each full page of a prompt, under the version with this serial."""
    digest, keys = xxhash.xxh3_128(), []
    for end in range(PAGE_TOKENS, len(content_ids) + 1, PAGE_TOKENS):
        digest.update(content_ids[end - PAGE_TOKENS : end].tobytes())
        keys.append((serial, (user, digest.intdigest())))
    return keys


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageManager:
    """Counts the references to each page and finds pages by their prefix, as vLLM's block manager does."""

    def __init__(self) -> None:
        self.total = 0
        self._free: list[int] = []
        self._references: dict[int, int] = {}
        # The page that has been idle longest is first.
        self._idle: dict[int, None] = {}
        self._by_key: defaultdict[int, dict[Prefix, int]] = defaultdict(dict)
        self._key_of: dict[int, PageKey] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """The number of pages that `take` can give: those that are free or idle."""
        return len(self._free) + len(self._idle)

    def add(self, pages: list[int]) -> None:
        self._free += reversed(pages)
        self.total += len(pages)

    def withdraw(self, count: int) -> list[int]:
        """Takes so many pages out of circulation, and returns them."""
        pages = self.take(count)
        for page in pages:
            del self._references[page]
        self.total -= count
        return pages

    def holds_keys(self, page: int) -> bool:
        """Returns whether the page's contents still matter, because it is in use or idle."""
        return bool(self._references.get(page)) or page in self._idle

    def find(self, keys: Iterable[PageKey]) -> list[int]:
        """Returns the pages of the longest cached prefix."""
        pages = []
        for serial, prefix in keys:
            if (page := self._by_key.get(serial, {}).get(prefix)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: list[int]) -> list[int]:
        """Adds a reference to each of the pages, and returns them."""
        for page in pages:
            self._idle.pop(page, None)
            self._references[page] += 1
        return pages

    def take(self, count: int) -> list[int]:
        """Returns so many pages for one sequence, evicting the longest idle if too few are free."""
        while len(self._free) < count:
            self._unregister(next(iter(self._idle)))
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._references[page] = 1
        return pages

    def register_prefix(self, page: int, key: PageKey) -> None:
        """Enters the page into the prefix cache, unless another page already has this key."""
        serial, prefix = key
        if self._by_key[serial].setdefault(prefix, page) == page:
            self._key_of[page] = key

    def release(self, pages: list[int]) -> None:
        # The last page becomes idle first, so that a prefix is evicted later than what follows it.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self, serial: int | None = None) -> None:
        """Empties the prefix cache of the version with this serial, or of all versions."""
        for known in list(self._by_key) if serial is None else [serial]:
            for page in list(self._by_key[known].values()):
                self._unregister(page)
            del self._by_key[known]

    def _unregister(self, page: int) -> None:
        serial, prefix = self._key_of.pop(page)
        del self._by_key[serial][prefix]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)
