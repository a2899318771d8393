"""Gives a sequence its pages and its recurrent state, reusing as much of its prompt as the prefix cache has.

Pages are registered in the prefix cache before they are written. A forward pass writes a layer's keys before any
sequence reads them, so pages can be shared within one prefill. A recurrent state exists only after the forward pass, so
a sequence that needs it waits for the next prefill.
"""

from typing import NamedTuple

from engine.worker.batch.packed import CHUNK_TOKENS, PAGE_TOKENS
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.pages import PageKey, pages_for
from engine.worker.memory.states import StatePool
from engine.worker.model.model import Model
from engine.worker.sampling.sequences import Sequence

_PAGES_PER_CHUNK = CHUNK_TOKENS // PAGE_TOKENS
# Caching the recurrent state where two prompts branch takes a forward pass of its own, so it must save so many tokens.
_MIN_BRANCH_TOKENS = 256


class Fork(NamedTuple):
    """A sample that skips its prefill, and takes the prompt's pages and state from another sample of its request."""

    parent: Sequence
    child: Sequence


class CacheManager:
    """Allocates and frees each sequence's part of the KV cache and of the state pool."""

    def __init__(self, model: Model, cache: KvCache, states: StatePool) -> None:
        self.cache = cache
        self.states = states
        self.can_share_pages = model.native is not None
        self.is_recurrent = model.is_recurrent
        # These sequences' recurrent states will be cached after this prefill, and another may be waiting for one.
        self._states_to_cache: dict[PageKey, Sequence] = {}
        self.awaits_state = False

    def start_prefill(self) -> None:
        self._states_to_cache = {}
        self.awaits_state = False

    def allocate(self, sequence: Sequence, parent: Sequence | None, spare_pages: int) -> bool:
        """Gives the sequence its pages and state if `spare_pages` more could still be had, and returns whether it did.

        A sequence with a `parent` shares the parent's full pages, and `finish_prefill` copies the rest.
        """
        state_key = None
        if parent is not None:
            shared = parent.pages[: (len(sequence) - 1) // PAGE_TOKENS]
        else:
            # Positions that are still to be scored must be computed again, since their hidden states are not cached.
            keys = sequence.group.page_keys[: sequence.group.first_unscored // PAGE_TOKENS]
            shared = self.cache.pages.find(keys)
            if self.is_recurrent:
                # Cached pages are of use only up to a chunk's end at which the recurrent state is cached too.
                matched = len(shared) // _PAGES_PER_CHUNK * _PAGES_PER_CHUNK
                usable = next(
                    (end for end in range(matched, 0, -_PAGES_PER_CHUNK) if self._has_state(keys[end - 1])), 0
                )
                state_key = keys[usable - 1] if usable else None
                if state_key is not None and state_key not in self.states:
                    self.awaits_state = True
                    return False
                # Another prompt matched this far and then went its own way, so more prompts are likely to.
                is_worth_caching = (matched - usable) * PAGE_TOKENS >= _MIN_BRANCH_TOKENS
                sequence.branch_position = matched * PAGE_TOKENS if is_worth_caching else 0
                shared = shared[:usable]
        sequence.pages = self.cache.pages.share(shared)
        missing = pages_for(len(sequence)) - len(shared)
        if self.cache.can_allocate(missing + spare_pages, self.states.size_bytes):
            sequence.state = self.states.take(state_key) if self.is_recurrent else None
            own = self.cache.take(missing) if sequence.state is not None or not self.is_recurrent else None
            if own is not None:
                sequence.pages = shared + own
                sequence.computed_tokens = len(shared) * PAGE_TOKENS
                return True
        self.release(sequence)
        return False

    def chunk_end(self, sequence: Sequence, start: int, token_budget: int) -> int:
        """Returns where the sequence's next prefill chunk ends. The transformers backend takes a prompt whole."""
        prefill_end = len(sequence) - 1
        if not self.can_share_pages:
            return prefill_end
        return min(sequence.branch_position if sequence.branch_position > start else prefill_end, start + token_budget)

    def register(self, sequence: Sequence, start: int, end: int) -> None:
        """Enters the prompt's pages that this chunk fills into the prefix cache."""
        keys = sequence.group.page_keys
        for index in range(start // PAGE_TOKENS, min(end // PAGE_TOKENS, len(keys))):
            self.cache.pages.register_prefix(sequence.pages[index], keys[index])
        whole_chunk_pages = end // CHUNK_TOKENS * _PAGES_PER_CHUNK
        if self.is_recurrent and 0 < whole_chunk_pages <= len(keys):
            self._states_to_cache[keys[whole_chunk_pages - 1]] = sequence

    def finish_prefill(self, forks: list[Fork]) -> None:
        """Completes the forks and caches the recurrent states, once the prefill has been launched."""
        copies = []
        for parent, child in forks:
            # The page of the prompt's last token cannot be shared, because each sample goes on to fill it.
            last_page = child.computed_tokens // PAGE_TOKENS
            copies.append((parent.pages[last_page], child.pages[last_page]))
            if child.state is not None and parent.state is not None:
                child.state.copy_(parent.state)
        self.cache.copy(copies)
        for key, sequence in self._states_to_cache.items():
            if sequence.state is not None:
                self.states.remember(key, sequence.state)

    def release(self, sequence: Sequence) -> None:
        self.cache.pages.release(sequence.pages)
        if sequence.state is not None:
            self.states.release()
        sequence.pages = []
        sequence.computed_tokens = sequence.in_flight_tokens = 0
        sequence.state = None
        sequence.backend_cache = {}

    def forget(self, serial: int | None = None) -> None:
        """Empties the prefix cache of the version with this serial, or of all versions."""
        self.cache.pages.forget(serial)
        self.states.forget(serial)

    def _has_state(self, key: PageKey) -> bool:
        """Returns whether the recurrent state at the end of this page is cached, or will be after this prefill."""
        return key in self.states or key in self._states_to_cache
