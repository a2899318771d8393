"""Continuous batching: which sequences are prefilled and decoded next.

A sequence waits, is admitted once the memory that it is expected to grow into can be had, is prefilled, and then
decodes until it stops. If memory runs out all the same, one goes back to wait, and is later prefilled again.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from engine.records.errors import ServerError, WarmloopError
from engine.worker.memory.budget import Cost
from engine.worker.memory.pages import pages_for
from engine.worker.memory.plan import MemoryPlan
from engine.worker.sampling.cold_versions import ColdVersions
from engine.worker.sampling.lengths import Lengths
from engine.worker.sampling.prefixes import Prefixes
from engine.worker.sampling.sequences import Group, Sequence
from engine.worker.sampling.shares import Shares
from engine.worker.weights.versions import Versions

_TOGETHER = 16  # of one prompt's samples are admitted in a row, to share its prefill and lie side by side
_COSTLY_CELLS = 1 << 20  # in one pass: top tokens to report, tokens to penalise, stop strings to look for, and masks
_PROCESSED_CELLS = _COSTLY_CELLS // 256
_GRAMMAR_CELLS = _COSTLY_CELLS // 64


class PrefillChunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Prefill(NamedTuple):
    chunks: list[PrefillChunk]
    followers: list[tuple[Sequence, Sequence]]  # after the pass, the second takes the prompt's end from the first
    has_sequel: bool  # another prefill can follow as soon as this one has run


class Batcher:
    """To the memory budget, the way to preempt: what a sequence holds is counted by the cache and the states."""

    device_bytes = 0

    def __init__(
        self,
        plan: MemoryPlan,
        weights: Mapping[str, float],
        prefixes: Prefixes,
        versions: Versions,
        fail: Callable[[Group, WarmloopError], None],
    ) -> None:
        self._plan, self._prefixes, self._versions, self._fail = plan, prefixes, versions, fail
        self.lengths, self.cold = Lengths(), ColdVersions(versions)
        self.shares = Shares(prefixes.cache.most_pages, plan.max_sequences, weights, self.lengths)
        self.admitted = self.shares.admitted
        # Each of those is in one of these four.
        self._prefilling: dict[str, Sequence] = {}  # by user
        self._prefilled: dict[Sequence, None] = {}  # until its prompt has been scored
        self._decoding: dict[Sequence, None] = {}
        self._costly: dict[Sequence, None] = {}
        self._fresh: set[Sequence] = set()  # in the prefill that is being put together
        self._is_full = False  # that prefill admits no more: a sequence found no room, or room was slow to make
        self._promised_pages = 0  # that admitted sequences are still expected to take
        self._is_filling = False  # prompts have just been prefilled, so more are likely to be waiting or on their way

    @property
    def has_work(self) -> bool:
        return bool(self.admitted or self.shares.waiting)

    def add(self, group: Group) -> None:
        self.shares.queue_of(group.account).extend(group.sequences)

    def resume(self, finished_reads: Collection[str]) -> None:
        """Puts the sequences whose versions have been read back at the front of their queues."""
        for sequence in reversed(self.cold.release(finished_reads)):
            self.shares.queue_of(sequence.group.account).appendleft(sequence)

    def take_prefill(self, room: int, users: Collection[str]) -> Prefill:
        prefixes, chunks, followers, is_cut = self._prefixes, [], [], False
        while self._versions.dropped:
            prefixes.forget(self._versions.dropped.pop())
        if self.shares.waiting:
            self._promised_pages = sum(map(self._growth_pages, self.admitted))
        self.shares.forget_pages()
        prefixes.start_pass()
        self._is_full, most_paged_bytes = False, prefixes.cache.paged_bytes + self._plan.paging_bytes
        # Also with no room left, since a prompt's further samples need none.
        while not is_cut and (sequence := self._next_to_prefill(users)) is not None:
            self._fresh.add(sequence)
            group, start, whole = sequence.group, sequence.cached, len(sequence) - 1
            if (leader := self._leader_for(sequence)) is not None:
                followers.append((leader, sequence))
                self._fresh.add(leader)
                start = whole
            sequence.cached = end = prefixes.chunk_end(sequence, start, room)
            if not (is_cut := end < whole):
                self._prefilled[self._prefilling.pop(group.account.user)] = None
                if prefixes.shares and not sequence.tokens and leader is None:
                    group.prefilled = sequence
            if end > start:
                prefixes.register(sequence, start, end)
                chunks.append(PrefillChunk(sequence, start, end))
                room -= end - start
            is_cut |= room < 0  # the plain path takes a prompt whole
            self._is_full |= prefixes.cache.paged_bytes >= most_paged_bytes
        self._is_filling = bool(chunks) or room <= 0
        self._fresh.clear()
        return Prefill(chunks, followers, room > 0 and (is_cut or prefixes.is_awaited))

    def take_decode(self, only: Collection[str] | None) -> tuple[list[Sequence], int]:
        """The sequences of all users or `only` those, and how many steps they have pages for."""
        for sequence in [each for each in self._prefilled if not each.group.hidden]:
            del self._prefilled[sequence]
            (self._costly if sequence.group.needs_host_step else self._decoding)[sequence] = None
        ready = self._decoding if only is None else [s for s in self._decoding if s.group.account.user in only]
        wanted = {s: left for s in ready if (left := s.remaining - s.ahead) > 0}
        steps = 1 if self._is_filling else min(self._plan.burst_steps, max(wanted.values(), default=0))
        return self._with_pages(wanted, steps), steps

    def take_host_steps(self, users: tuple[str, ...]) -> list[Sequence]:
        """For one step, once all that was launched for them has been read. The shortest go first."""
        ready = [each for each in self._costly if each.group.account.user in users]
        wanted: set[Sequence] = set()
        widest = on_host = 0
        for sequence in sorted(ready, key=lambda each: (users.index(each.group.account.user), len(each.tokens))):
            widest = max(widest, sequence.group.command.top_logprobs)
            on_host += _host_cells(sequence)
            if wanted and (len(wanted) + 1) * widest + on_host > _COSTLY_CELLS:
                break
            wanted.add(sequence)
        return self._with_pages([each for each in ready if each in wanted], 1)

    def preempt(self, sequence: Sequence) -> None:
        self.retire(sequence)
        self.shares.queue_of(sequence.group.account).appendleft(sequence)

    def retire(self, sequence: Sequence) -> None:
        group = sequence.group
        self.shares.retire(sequence)
        self._prefixes.release(sequence)
        if group.held:
            group.held.running -= 1
        if sequence is group.prefilled:
            group.prefilled = None
        if sequence is self._prefilling.get(group.account.user):
            del self._prefilling[group.account.user]
        for stage in (self._prefilled, self._decoding, self._costly):
            stage.pop(sequence, None)

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.RUNNING_SEQUENCES or not self.admitted:
            return False
        self.preempt(self.shares.victim())
        return True

    def _with_pages(self, sequences: Collection[Sequence], steps: int) -> list[Sequence]:
        for sequence in sequences:
            missing = pages_for(sequence.cached + sequence.ahead + steps) - len(sequence.pages)
            while missing > 0 and sequence in self.admitted:
                if (pages := self._prefixes.cache.take(missing)) is not None:
                    sequence.pages += pages
                    break
                self.preempt(self.shares.victim())
        return [sequence for sequence in sequences if sequence in self.admitted]

    def _leader_for(self, sequence: Sequence) -> Sequence | None:
        """A sample of the same prompt that has all of it. A recurrent state is of use only before it decodes."""
        leader = sequence.group.prefilled
        if leader is None or sequence.tokens or (self._prefixes.is_recurrent and leader not in self._fresh):
            return None
        return leader

    def _growth_pages(self, sequence: Sequence) -> int:
        return max(0, pages_for(self.lengths.expected(sequence)) - max(len(sequence.pages), pages_for(len(sequence))))

    def _next_to_prefill(self, users: Collection[str]) -> Sequence | None:
        """The lightest user's. If there is no room for it, no heavier user is admitted either."""
        shares, prefilling = self.shares, self._prefilling
        while ready := [user for user in users if user in prefilling or (user in shares.waiting and not self._is_full)]:
            user = min(ready, key=self._load_with_next) if len(ready) > 1 else ready[0]
            if user in prefilling:
                return prefilling[user]
            group = (sequence := shares.head(user)).group
            if group.unfinished and self.cold.hold_back(sequence):
                shares.dequeue(sequence)
                continue
            try:
                if group.unfinished and not self._find_room(sequence):
                    self._is_full = self._prefixes.is_awaited or not shares.give_way(sequence)
                    continue
            except WarmloopError as error:
                self._fail(group, error)
            shares.dequeue(sequence)
            if group.unfinished:  # else it failed or was cancelled
                prefilling[user] = sequence
                return sequence
        return None

    def _load_with_next(self, user: str) -> float:
        if user in self._prefilling:
            return self.shares.load(user)
        group = (sequence := self.shares.head(user)).group
        return 0 if group.prefilled in self._fresh and group.running % _TOGETHER else self.shares.load(user, sequence)

    def _find_room(self, sequence: Sequence) -> bool:
        group, held = sequence.group, sequence.group.held
        if len(self.admitted) >= self._plan.max_sequences and not self._preempt_for(sequence):
            return False
        can_wait = self._prefixes.cache.awaits_memory
        while held and not self._versions.bring(held, must=not (self.admitted or can_wait)):
            if not self._preempt_for(sequence):
                return False
        if held:
            held.running += 1  # before anything else is reclaimed
        growth = self._growth_pages(sequence)
        while not self._prefixes.acquire(
            sequence, self._leader_for(sequence), self._promised_pages + growth if self.admitted else 0
        ):
            if self._prefixes.is_awaited or not self._preempt_for(sequence):
                if held:
                    held.running -= 1
                if not (self.admitted or can_wait):
                    raise ServerError("the server has no memory for this request beside what it must keep")
                return False
        if group.cached_tokens is None:
            group.cached_tokens = sequence.cached
        self._promised_pages += growth
        self.shares.admit(sequence)
        return True

    def _preempt_for(self, sequence: Sequence) -> bool:
        # Not one admitted for this same pass, whose pages are yet to be written.
        if (victim := self.shares.victim_for(sequence, spared=self._fresh)) is None:
            return False
        self._promised_pages -= self._growth_pages(victim)
        self.preempt(victim)
        return True


def _host_cells(sequence: Sequence) -> int:
    """What the sequence's next token costs the host, counted like top tokens to report."""
    group, params = sequence.group, sequence.group.command.params
    cells = group.stop_cells + len(params.logit_bias) + len(params.allowed_tokens) + len(sequence) * group.is_penalised
    if params.grammar is None:
        return cells + _PROCESSED_CELLS * group.is_processed
    # Compiling may take a whole turn, however short the grammar is.
    return cells + (_GRAMMAR_CELLS if group.matcher else _COSTLY_CELLS)
