"""Allocates the pages of the KV cache, and keeps the prefix cache's index. It holds no tensors.

Every page is free, in use, or idle, which means unused but still to be found by its key. A full page is shared among
one user's sequences. It is never shared between users, since a hit would confirm a guess at another user's prompt.

Idle pages and cached recurrent states are evicted in one order, which is that of their `EvictionRank`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from enum import IntEnum
from itertools import count
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_digest

from engine.records.base import Array
from engine.worker.batch.packed import CHUNK_TOKENS, PAGE_TOKENS

_PAGE_ID_BYTES = 8 * PAGE_TOKENS

# An index finds a page by the hash of all content up to the page's end.
PageIndex: TypeAlias = dict[bytes, int]


class PrefixScope(NamedTuple):
    """The version whose weights computed a prefix, and the user who may reuse it.

    The user is kept beside the hashes and not in them, because their collisions can be crafted.
    """

    serial: int
    user: str


class PageKeys(NamedTuple):
    """What the prefix cache knows a prompt by."""

    scope: PrefixScope
    # Each full page has one hash.
    hashes: list[bytes]
    # These int64 content ids follow the last full page. A reply's first page starts with them.
    rest: bytes


class Priority(IntEnum):
    """How likely an idle prefix is to be used again."""

    # Its run has published a newer version since it was last used.
    SUPERSEDED = 0
    # Its sequence has moved past it, so only another branch of the conversation could use it.
    PASSED = 1
    RECENT = 2


class EvictionRank(NamedTuple):
    """An idle prefix's place in the order of eviction. The least goes first."""

    priority: Priority
    last_use: int


# Only superseded prefixes rank below this.
LEAST_CURRENT = EvictionRank(Priority.PASSED, -1)


def page_keys(serial: int, user: str, content_ids: Array) -> PageKeys:
    """Returns the keys of a prompt under the version with this serial."""
    content = content_ids.tobytes()
    hashes = page_hashes(b"", content)
    return PageKeys(PrefixScope(serial, user), hashes, content[len(hashes) * _PAGE_ID_BYTES :])


def page_hashes(previous: bytes, content: bytes) -> list[bytes]:
    """Returns the hash of each full page of these int64 ids, which follow a page whose hash is `previous`."""
    ends = range(_PAGE_ID_BYTES, len(content) + 1, _PAGE_ID_BYTES)
    return [previous := xxh3_128_digest(previous + content[end - _PAGE_ID_BYTES : end]) for end in ends]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_read_page(position: int, window: int) -> int:
    """Returns the first page that the token at this position reads in a layer with this window."""
    return max(0, position + 1 - window) // PAGE_TOKENS


def first_kept_page(position: int, window: int) -> int:
    """Returns the first page that a sequence keeps there. Its next turn may start up to a chunk before its end."""
    return first_read_page(position - CHUNK_TOKENS, window)


class PageManager:
    """Counts the references to each page and finds pages by their prefix, as vLLM's block manager does."""

    def __init__(self) -> None:
        self.total = 0
        self._free: list[int] = []
        self._references: dict[int, int] = {}
        self._clock = count()
        # For each priority, the idle pages are in the order of their last use.
        self._idle: list[OrderedDict[int, int]] = [OrderedDict() for _ in Priority]
        # Under a version's serial, each user has an index for each group of layers.
        self._indexes: defaultdict[int, dict[tuple[str, int], PageIndex]] = defaultdict(dict)
        self._key_of: dict[int, tuple[PageIndex, bytes]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """The number of pages that `take` can give: those that are free or idle."""
        return len(self._free) + sum(map(len, self._idle))

    @property
    def superseded(self) -> int:
        return len(self._idle[Priority.SUPERSEDED])

    def rank_now(self, priority: Priority = Priority.RECENT) -> EvictionRank:
        """Returns the rank of something that is used at this moment."""
        return EvictionRank(priority, next(self._clock))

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
        return bool(self._references.get(page)) or page in self._key_of

    def index(self, scope: PrefixScope, group: int) -> PageIndex:
        """Returns the cached pages of one group of layers. Only `register` may add to them."""
        return self._indexes[scope.serial].setdefault((scope.user, group), {})

    def share(self, pages: Sequence[int]) -> None:
        """Adds a reference to each of the pages."""
        references = self._references
        for page in pages:
            references[page] += 1
        for idle in filter(None, self._idle):
            for page in pages:
                idle.pop(page, None)

    def take(self, count: int) -> list[int]:
        """Returns so many pages for one sequence, evicting idle ones if too few are free."""
        self.evict(count, None)
        pages = [self._free.pop() for _ in range(count)]
        self._references.update(dict.fromkeys(pages, 1))
        return pages

    def evict(self, wanted: int, below: EvictionRank | None) -> bool:
        """Evicts idle pages that rank `below` this until so many are free, and returns whether they are."""
        for priority, idle in enumerate(self._idle):
            while len(self._free) < wanted and idle:
                page = next(iter(idle))
                if below is not None and (priority, idle[page]) > below:
                    return False
                self._unregister(page)
        return len(self._free) >= wanted

    def register(self, index: PageIndex, pages: Sequence[int], hashes: Sequence[bytes]) -> None:
        """Enters pages that are in use into the prefix cache, unless others in use have the same hashes."""
        for page, hash_ in zip(pages, hashes, strict=True):
            # An idle twin gives way, or it could be evicted before the pages that continue it.
            if hash_ in index and not self._references[index[hash_]]:
                self._unregister(index[hash_])
            if index.setdefault(hash_, page) == page:
                self._key_of[page] = index, hash_

    def release(self, pages: Sequence[int], priority: Priority = Priority.RECENT) -> None:
        references, idle, now = self._references, self._idle[priority], next(self._clock)
        # The last page becomes idle first, so that a prefix is evicted later than what follows it.
        for page in reversed(pages):
            references[page] -= 1
            if references[page]:
                continue
            if page in self._key_of:
                idle[page] = now
            else:
                self._free.append(page)

    def supersede(self, serial: int) -> None:
        """Makes the idle pages of the version with this serial the first to be evicted."""
        pages = (page for index in self._indexes.get(serial, {}).values() for page in index.values())
        now = next(self._clock)
        for page in reversed([page for page in pages if self._leave_idle(page)]):
            self._idle[Priority.SUPERSEDED][page] = now

    def forget(self, serial: int | None = None) -> None:
        """Empties the prefix cache of the version with this serial, or of all versions."""
        for known in list(self._indexes) if serial is None else [serial]:
            for index in self._indexes.pop(known, {}).values():
                for page in list(index.values()):
                    self._unregister(page)

    def _unregister(self, page: int) -> None:
        index, hash_ = self._key_of.pop(page)
        del index[hash_]
        if self._leave_idle(page):
            self._free.append(page)

    def _leave_idle(self, page: int) -> bool:
        """Takes a registered page out of the order of eviction, and returns whether it was idle."""
        if self._references[page]:
            return False
        for idle in self._idle:
            idle.pop(page, None)
        return True
