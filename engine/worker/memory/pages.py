"""Who owns which page of the key-value cache. A full page of a prompt is shared by one user's sequences.

It is never shared between users, since a hit would confirm a guess at another's prompt. Every page is free, in use, or
idle: unused but still findable by its key.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import xxhash

from engine.records.base import Array
from engine.worker.batch.packed import PAGE_TOKENS

# The user stands beside the hash and not in it, because collisions of this hash can be crafted.
Prefix: TypeAlias = tuple[str, int]  # the user, and a hash of all content up to the page's end
Key: TypeAlias = tuple[int, Prefix]  # with the version's serial


def page_keys(serial: int, user: str, content_ids: Array) -> list[Key]:
    digest, keys = xxhash.xxh3_128(), []
    for end in range(PAGE_TOKENS, len(content_ids) + 1, PAGE_TOKENS):
        digest.update(content_ids[end - PAGE_TOKENS : end].tobytes())
        keys.append((serial, (user, digest.intdigest())))
    return keys


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Pages:
    def __init__(self) -> None:
        self.total = 0
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._idle: dict[int, None] = {}  # longest idle first
        self._by_key: defaultdict[int, dict[Prefix, int]] = defaultdict(dict)
        self._key_of: dict[int, Key] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def add(self, pages: list[int]) -> None:
        self._free += reversed(pages)
        self.total += len(pages)

    def withdraw(self, count: int) -> list[int]:
        pages = self.take(count)
        for page in pages:
            del self._users[page]
        self.total -= count
        return pages

    def holds_keys(self, page: int) -> bool:
        return bool(self._users.get(page)) or page in self._idle

    def find(self, keys: Iterable[Key]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for serial, prefix in keys:
            if (page := self._by_key.get(serial, {}).get(prefix)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1
        return pages

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._unregister(next(iter(self._idle)))
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._users[page] = 1
        return pages

    def register_prefix(self, page: int, key: Key) -> None:
        if self._by_key[key[0]].setdefault(key[1], page) == page:
            self._key_of[page] = key

    def release(self, pages: list[int]) -> None:
        # From the end, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self, serial: int | None = None) -> None:
        """One version's keys, or all."""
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
