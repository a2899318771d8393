"""Gives a sequence its pages and its recurrent state, starting from as much of its past as is already there.

Pages are named before they are written: a pass writes a layer's keys before any sequence reads them, so they can be
shared within the same pass. A recurrent state exists only after the pass, so whoever needs it waits for the next.
"""

from engine.worker.batch.packed import CHUNK_TOKENS, PAGE_TOKENS
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.pages import Key, pages_for
from engine.worker.memory.states import States
from engine.worker.model.model import Model
from engine.worker.sampling.sequences import Sequence

_PAGES_PER_CHUNK = CHUNK_TOKENS // PAGE_TOKENS
_FORK_TOKENS = 256  # a snapshot at a fork must save this many, to be worth a pass of its own


class Prefixes:
    def __init__(self, model: Model, cache: KvCache, states: States) -> None:
        self.cache, self.states = cache, states
        self.shares, self.is_recurrent = model.native is not None, model.is_recurrent
        self._coming: dict[Key, Sequence] = {}  # snapshots to take after this pass
        self.is_awaited = False  # a sequence waits for one of them

    def start_pass(self) -> None:
        self._coming, self.is_awaited = {}, False

    def acquire(self, sequence: Sequence, leader: Sequence | None, spare_pages: int) -> bool:
        """With a `leader`, all but the prompt's last page is shared, and the rest is copied by `finish_pass`."""
        pages, keys, snapshot = self.cache.pages, sequence.group.keys, None
        if leader is not None:
            shared = pages.share(leader.pages[: (len(sequence) - 1) // PAGE_TOKENS])
        else:
            found = pages.find(keys[: sequence.group.unscored // PAGE_TOKENS])
            usable = len(found)
            if self.is_recurrent:
                ends = range(len(found) // _PAGES_PER_CHUNK * _PAGES_PER_CHUNK, 0, -_PAGES_PER_CHUNK)
                usable = next((end for end in ends if keys[end - 1] in self.states or keys[end - 1] in self._coming), 0)
                snapshot = keys[usable - 1] if usable else None
                if snapshot in self._coming and snapshot not in self.states:
                    self.is_awaited = True
                    return False
                # Another prompt went this far and then its own way, so more are likely to.
                fork = ends.start * PAGE_TOKENS
                sequence.fork = fork if fork - usable * PAGE_TOKENS >= _FORK_TOKENS else 0
            shared = pages.share(found[:usable])
        sequence.pages, missing = shared, pages_for(len(sequence)) - len(shared)
        if self.cache.could_have(missing + spare_pages, self.states.size_bytes):
            sequence.state = self.states.take(snapshot) if self.is_recurrent else None
            own = self.cache.take(missing) if sequence.state is not None or not self.is_recurrent else None
            if own is not None:
                sequence.pages, sequence.cached = shared + own, len(shared) * PAGE_TOKENS
                return True
        self.release(sequence)
        return False

    def chunk_end(self, sequence: Sequence, start: int, room: int) -> int:
        whole = len(sequence) - 1
        return min(sequence.fork if sequence.fork > start else whole, start + room) if self.shares else whole

    def register(self, sequence: Sequence, start: int, end: int) -> None:
        keys = sequence.group.keys
        for index in range(start // PAGE_TOKENS, min(end // PAGE_TOKENS, len(keys))):
            self.cache.pages.register_prefix(sequence.pages[index], keys[index])
        if self.is_recurrent and 0 < (pages := end // CHUNK_TOKENS * _PAGES_PER_CHUNK) <= len(keys):
            self._coming[keys[pages - 1]] = sequence

    def finish_pass(self, followers: list[tuple[Sequence, Sequence]]) -> None:
        """The prompt's last page cannot be shared, as each sample goes on to fill it."""
        last_pages = (
            (leader, each, each.cached // PAGE_TOKENS) for leader, each in followers if each.cached % PAGE_TOKENS
        )
        self.cache.copy((leader.pages[index], each.pages[index]) for leader, each, index in last_pages)
        for leader, each in followers:
            if each.state is not None and leader.state is not None:
                each.state.copy_(leader.state)
        for key, sequence in self._coming.items():
            if sequence.state is not None:
                self.states.remember(key, sequence.state)

    def release(self, sequence: Sequence) -> None:
        self.cache.pages.release(sequence.pages)
        if sequence.state is not None:
            self.states.release()
        sequence.pages, sequence.cached, sequence.ahead, sequence.state, sequence.private = [], 0, 0, None, {}

    def forget(self, serial: int | None = None) -> None:
        self.cache.pages.forget(serial)
        self.states.forget(serial)
