"""Gives a sequence its pages and its recurrent state, reusing as much of its prompt as the prefix cache has.

A prompt's pages are registered in the prefix cache before they are written. A forward pass writes a layer's keys before
any sequence reads them, so pages can be shared within one prefill. A recurrent state exists only after the forward
pass, so a sequence that needs it waits for the next prefill.

A finished reply's pages and state stay cached for the conversation's next turn. Decoding runs a few steps past a stop
before the host learns of it. That harms no full page, but a state that has filled a chunk cannot go back, so the state
is copied first whenever a stop could precede the chunk's end. So are its matrices before a draft that fills a chunk.
"""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from engine.worker.batch.packed import CHUNK_TOKENS, PAGE_TOKENS, CacheView
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.page_tables import PageTables
from engine.worker.memory.pages import first_read_page, page_hashes
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.states import Origin, StateKey
from engine.worker.model.model import Model
from engine.worker.sampling.sequences import Sequence

_PAGES_PER_CHUNK = CHUNK_TOKENS // PAGE_TOKENS
# Caching the recurrent state where two prompts branch takes a forward pass of its own, so it must save so many tokens.
_MIN_BRANCH_TOKENS = 256
# While a reply's state stays cached, that of a prompt which continues it is worth a copy only after so many tokens.
_MIN_TURN_TOKENS = 1024
# Within a long prompt, the state is cached about this often.
_STATE_EVERY_TOKENS = 8192


class Fork(NamedTuple):
    """A sample that skips its prefill, and takes the prompt's pages and state from another sample of its request."""

    parent: Sequence
    child: Sequence


class CacheManager:
    """Allocates and frees each sequence's part of the KV cache and of the state pool."""

    def __init__(self, model: Model, plan: MemoryPlan, cache: KvCache) -> None:
        self.cache = cache
        self.states = cache.states
        self._plan = plan
        self.can_share_pages = model.native is not None
        self.is_recurrent = model.is_recurrent
        self._has_windows = min(plan.windows) != NO_WINDOW
        # These sequences' recurrent states will be cached after this prefill, and another may be waiting for one.
        self._states_to_cache: dict[StateKey, Sequence] = {}
        self._prefilled: list[Sequence] = []
        self.awaits_state = False

    @property
    def forgets_prompts(self) -> bool:
        """Whether a sequence that decodes loses what a fork needs: its state or its window at the prompt's end."""
        return self.is_recurrent or self._has_windows

    def start_prefill(self) -> None:
        self._states_to_cache = {}
        self._prefilled = []
        self.awaits_state = False

    def allocate(self, sequence: Sequence, parent: Sequence | None, spare_pages: int) -> bool:
        """Gives the sequence its pages and state if `spare_pages` more could still be had, and returns whether it did.

        A sequence with a `parent` shares the parent's full pages, and `finish_prefill` copies the rest.
        """
        state_key = None
        sequence.branch_position = sequence.least_state_position = 0
        if parent is not None:
            shared, tables = (len(sequence) - 1) // PAGE_TOKENS, parent.pages.groups
            sequence.pages = PageTables(self.cache, shared, lambda group, first: tables[group].pages[first:shared])
        else:
            scope, hashes, _ = sequence.group.page_keys
            shared = self._match(sequence)
            if self.is_recurrent and shared:
                state_key = scope, hashes[shared - 1]
                if state_key not in self.states:
                    self.awaits_state = True
                    return False
                shared += self._matches_open_page(sequence, state_key, shared)
            sequence.pages = PageTables(
                self.cache,
                shared,
                lambda group, first: list(map(self.cache.pages.index(scope, group).__getitem__, hashes[first:shared])),
            )
        sequence.computed_tokens = shared * PAGE_TOKENS
        has_all = False
        try:
            has_all = self._allocate_rest(sequence, state_key, spare_pages)
        finally:
            # An allocation can also raise, if the device has less memory than the budget counts on.
            if not has_all:
                self.release(sequence)
        return has_all

    def chunk_end(self, sequence: Sequence, start: int, token_budget: int) -> int:
        """Returns where the sequence's next prefill chunk ends, and gives it the pages that its windows need.

        The transformers backend takes a prompt whole.
        """
        prefill_end = len(sequence) - 1
        if not self.can_share_pages:
            return prefill_end
        stops_at_branch = self.is_recurrent and sequence.branch_position > start
        end = min(sequence.branch_position if stops_at_branch else prefill_end, start + token_budget)
        # A window can take as many pages as it has released, unless another sequence still uses those.
        if self._has_windows and not self.reserve(sequence, end + 1):
            end = max(start, min(end, len(sequence.pages) * PAGE_TOKENS - 1))
        return end

    def register(self, sequence: Sequence, start: int, end: int) -> None:
        """Enters the pages that this chunk fills into the prefix cache, and notes whether to cache its state."""
        self._register(sequence, end)
        self._prefilled.append(sequence)
        if not self.is_recurrent or not CHUNK_TOKENS <= end < len(sequence.group.command.prompt):
            return
        ends_prompt = end == len(sequence) - 1 and end >= sequence.least_state_position
        if ends_prompt or end == sequence.branch_position or start // _STATE_EVERY_TOKENS < end // _STATE_EVERY_TOKENS:
            self._states_to_cache[_state_key(sequence, end)] = sequence

    def finish_prefill(self, forks: list[Fork]) -> None:
        """Completes the forks, caches the recurrent states and moves the windows, once the prefill is launched."""
        copies = []
        for parent, child in forks:
            # The prompt's last page cannot be shared, because each sample goes on to fill it.
            last = child.computed_tokens // PAGE_TOKENS
            for source, target in zip(parent.pages.groups, child.pages.groups, strict=True):
                copies.append((source.pages[last], target.pages[last]))
            if child.state is not None and parent.state is not None:
                child.state.copy_(parent.state)
        self.cache.copy(copies)
        for key, sequence in self._states_to_cache.items():
            if sequence.state is not None:
                self.states.remember(key, sequence.state, Origin.PROMPT, _open_page(sequence))
        for sequence in self._prefilled:
            self._slide(sequence)
        self._states_to_cache, self._prefilled = {}, []

    def extend(self, sequence: Sequence, steps: int) -> bool:
        """Prepares for so many decode steps after those in flight, and returns whether there are pages for them."""
        start = sequence.computed_tokens + sequence.in_flight_tokens
        end = start + steps
        if not self.reserve(sequence, end):
            return False
        # With a backup, a draft in flight may be filling the chunk, and `start` is not yet known.
        if sequence.state is not None and sequence.state_backup is None:
            self._before_advancing(sequence, start, end)
        return True

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives the sequence pages for so many tokens, and returns whether it could."""
        if tokens <= len(sequence.pages) * PAGE_TOKENS:
            return True
        self._slide(sequence)
        return sequence.pages.grow(sequence.pages.missing(tokens, tokens))

    def fit_to_chunk(self, sequence: Sequence, depth: int) -> int:
        """Returns how much of a draft can follow the sequence's last token, which must have been read.

        A span stays within its chunk. If it fills the chunk, `settle_draft` must follow once it has been read.
        """
        start = sequence.computed_tokens + sequence.in_flight_tokens
        room = CHUNK_TOKENS - 1 - start % CHUNK_TOKENS
        if sequence.state is None or depth < room:
            return depth
        if room:
            sequence.state_backup = self.states.back_up(sequence.state)
            if sequence.state_backup is None:
                return room - 1
        self._before_advancing(sequence, start, start + 1 + room)
        return room

    def settle_draft(self, sequence: Sequence, is_accepted: bool) -> None:
        """Takes back the chunk that a draft has filled, unless the whole draft `is_accepted`."""
        backup, sequence.state_backup = sequence.state_backup, None
        if backup is None:
            return
        if not is_accepted:
            assert sequence.state is not None
            self.states.restore(sequence.state, backup)
            sequence.state_position -= CHUNK_TOKENS
        self.states.release(backup)

    def view(self, sequences: list[Sequence]) -> CacheView:
        """Returns where these sequences keep their past, for a forward pass in which each has one span."""
        tables = [sequence.pages for sequence in sequences]
        counts = list(map(len, tables))
        groups = range(len(self.cache.windows))
        parts = (own.groups[group].pages[:count] for group in groups for own, count in zip(tables, counts, strict=True))
        pages = np.frombuffer(b"".join(parts), np.int64).reshape(len(groups), -1)
        return CacheView(
            layers=self.cache.layers,
            pages=self.cache.addresses(pages),
            table_starts=np.cumsum(counts) - counts,
            shared=np.array([0, *map(PageTables.shared_tokens, tables, tables[1:])]),
            states=[each.state for each in sequences if each.state is not None],
            private=[each.backend_cache for each in sequences],
        )

    def release(self, sequence: Sequence) -> None:
        """Frees what the sequence holds. If it has finished, its reply stays in the prefix cache."""
        is_reply = sequence.stop_reason is not None
        position = sequence.computed_tokens
        if sequence.state is not None:
            self.settle_draft(sequence, is_accepted=False)
            has_overrun = position < sequence.state_position
            if sequence.possible_stop and is_reply and has_overrun:
                self.states.touch(sequence.possible_stop, Origin.REPLY)
            elif sequence.possible_stop:
                self.states.rule_out_stop(sequence.possible_stop)
            if is_reply and not has_overrun and position >= CHUNK_TOKENS:
                self.states.release(sequence.state, _state_key(sequence, position), _open_page(sequence))
            else:
                self.states.release(sequence.state)
        if is_reply:
            self._register(sequence, position)
        sequence.pages.release()
        sequence.computed_tokens = sequence.in_flight_tokens = sequence.state_position = 0
        sequence.state = sequence.possible_stop = None
        sequence.read_tokens = []
        sequence.backend_cache = {}

    def supersede(self, serial: int) -> None:
        """Makes the prefixes of the version with this serial the first to be evicted, until they are used again."""
        self.states.supersede(serial)
        self.cache.pages.supersede(serial)

    def forget(self, serial: int | None = None) -> None:
        """Empties the prefix cache of the version with this serial, or of all versions."""
        self.cache.pages.forget(serial)
        self.states.forget(serial)

    def _allocate_rest(self, sequence: Sequence, state_key: StateKey | None, spare_pages: int) -> bool:
        """Gives the sequence its state and the pages after those that it shares, and returns whether it got all."""
        start = sequence.computed_tokens
        first_chunk_end = min(len(sequence), start + self._plan.micro_batch_tokens + PAGE_TOKENS)
        missing = sequence.pages.missing(len(sequence), first_chunk_end)
        if not self.cache.can_allocate(sum(missing) + spare_pages, self.states.size_bytes):
            return False
        continues_reply = state_key is not None and self.states.origin(state_key) is Origin.REPLY
        sequence.state = self.states.take(state_key) if self.is_recurrent else None
        if state_key is not None and continues_reply and state_key in self.states:
            sequence.least_state_position = start + _MIN_TURN_TOKENS
        return (sequence.state is not None or not self.is_recurrent) and sequence.pages.grow(missing)

    def _before_advancing(self, sequence: Sequence, start: int, end: int) -> None:
        """Notes whether these positions fill a chunk, and first copies the state if a stop could precede that."""
        assert sequence.state is not None
        if sequence.possible_stop and sequence.computed_tokens >= sequence.state_position:
            self.states.rule_out_stop(sequence.possible_stop)
            sequence.possible_stop = None
        if (chunk_end := end - end % CHUNK_TOKENS) > start:
            sequence.state_position = chunk_end
            is_known = CHUNK_TOKENS <= start - start % CHUNK_TOKENS <= sequence.computed_tokens
            if is_known and _may_stop(sequence, chunk_end):
                sequence.possible_stop = _state_key(sequence, start)
                self.states.remember(sequence.possible_stop, sequence.state, Origin.POSSIBLE_STOP, _open_page(sequence))

    def _match(self, sequence: Sequence) -> int:
        """Returns how many of the prompt's pages need no prefill, and notes where it branches off from the cache."""
        scope, hashes, _ = sequence.group.page_keys
        # Positions that are still to be scored must be computed again, since their hidden states are not cached.
        matched = sequence.group.first_unscored // PAGE_TOKENS if self.can_share_pages else 0
        windowed = []
        for group, window in enumerate(self.cache.windows):
            index = self.cache.pages.index(scope, group)
            if window == NO_WINDOW:
                matched = len(list(takewhile(index.__contains__, hashes[:matched])))
            else:
                windowed.append((index, window))

        # A sequence can start only where the state is cached, and all of each window before it.
        step = _PAGES_PER_CHUNK if self.is_recurrent else 1
        usable = matched = matched - matched % step
        while usable:
            key = scope, hashes[usable - 1]
            if self.is_recurrent and key not in self.states and key not in self._states_to_cache:
                usable -= step
                continue
            gaps = (
                entry
                for index, window in windowed
                for entry in range(first_read_page(usable * PAGE_TOKENS, window), usable)
                if hashes[entry] not in index
            )
            if (gap := next(gaps, None)) is None:
                break
            usable = gap - gap % step
        # Another prompt matched this far and then went its own way, so more prompts are likely to.
        if not self.is_recurrent or (matched - usable) * PAGE_TOKENS >= _MIN_BRANCH_TOKENS:
            sequence.branch_position = (matched if NO_WINDOW in self.cache.windows else usable) * PAGE_TOKENS
        return usable

    def _matches_open_page(self, sequence: Sequence, key: StateKey, page: int) -> bool:
        """Returns whether this page of the prompt, which follows the state with this key, needs no prefill either."""
        scope, hashes, _ = sequence.group.page_keys
        if page >= sequence.group.first_unscored // PAGE_TOKENS or hashes[page] != self.states.open_page(key):
            return False
        return all(hashes[page] in self.cache.pages.index(scope, group) for group in range(len(self.cache.windows)))

    def _slide(self, sequence: Sequence) -> None:
        """Releases the pages behind the sequence's windows, which stay in the prefix cache."""
        if self._has_windows and sequence.computed_tokens:
            self._register(sequence, sequence.computed_tokens)
            likely_starts = sequence.branch_position, len(sequence.group.command.prompt) - 1
            sequence.pages.slide(sequence.computed_tokens, likely_starts)

    def _register(self, sequence: Sequence, position: int) -> None:
        """Enters the sequence's full pages before this position into the prefix cache."""
        first, end = sequence.pages.registered, position // PAGE_TOKENS
        if self.can_share_pages and first < end:
            sequence.pages.register(sequence.group.page_keys.scope, _hashes(sequence, first, end))


def _hashes(sequence: Sequence, first: int, end: int) -> list[bytes]:
    """Returns the hashes of the sequence's pages from `first` up to `end`, which may reach into its reply."""
    _, of_prompt, rest = sequence.group.page_keys
    of_reply = sequence.page_hashes
    if (known := len(of_prompt) + len(of_reply)) < end:
        prompt_tokens = len(sequence.group.command.prompt)
        tokens = sequence.tokens[max(0, known * PAGE_TOKENS - prompt_tokens) : end * PAGE_TOKENS - prompt_tokens]
        content = (b"" if of_reply else rest) + np.array(tokens, np.int64).tobytes()
        of_reply += page_hashes((of_reply or of_prompt or [b""])[-1], content)
    return of_prompt[first:end] + of_reply[max(0, first - len(of_prompt)) : max(0, end - len(of_prompt))]


def _state_key(sequence: Sequence, position: int) -> StateKey:
    """Returns the key of the sequence's state after so many tokens, which must be at least one chunk."""
    pages = position // CHUNK_TOKENS * _PAGES_PER_CHUNK
    return sequence.group.page_keys.scope, _hashes(sequence, pages - 1, pages)[0]


def _open_page(sequence: Sequence) -> bytes | None:
    """Returns the hash of the first page of the sequence's open chunk, or None if that page is not yet full."""
    pages = sequence.computed_tokens // PAGE_TOKENS
    return _hashes(sequence, pages - 1, pages)[0] if pages % _PAGES_PER_CHUNK else None


def _may_stop(sequence: Sequence, position: int) -> bool:
    """Returns whether the sequence may finish with fewer computed tokens than this. Its next step is always kept."""
    group = sequence.group
    has_stops = bool(group.stop_tokens or group.command.params.stop_strings)
    return position > sequence.computed_tokens + (1 if has_stops else sequence.remaining_tokens)
