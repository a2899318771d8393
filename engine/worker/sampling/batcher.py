"""Continuous batching: which sequences are prefilled and decoded next.

A sequence waits, is admitted once the memory that it is expected to grow into can be had, is prefilled, and then
decodes until it stops. If memory runs out all the same, the newest goes back to wait, and is later prefilled again.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from engine.records.errors import ServerError, WarmloopError
from engine.worker.memory.ledger import Cost
from engine.worker.memory.pages import pages_for
from engine.worker.memory.plan import Plan
from engine.worker.sampling.lengths import Lengths
from engine.worker.sampling.prefixes import Prefixes
from engine.worker.sampling.sequences import Group, Sequence
from engine.worker.schedule import Schedule
from engine.worker.weights.versions import Versions

# A tenant with fewer sequences running goes first, and takes room from one that has over twice as many.
_FAIR_SEQUENCES = 16


class PrefillChunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Prefill(NamedTuple):
    chunks: list[PrefillChunk]
    followers: list[tuple[Sequence, Sequence]]  # after the pass, the second takes the prompt's end from the first
    has_sequel: bool  # another prefill can follow as soon as this one has run


class Batcher:
    """To the ledger, the way to preempt: what a sequence holds is counted by the cache and the states."""

    device_bytes = 0

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        prefixes: Prefixes,
        versions: Versions,
        fail: Callable[[Group, WarmloopError], None],
    ) -> None:
        self._plan, self._schedule, self._prefixes, self._versions, self._fail = (
            plan,
            schedule,
            prefixes,
            versions,
            fail,
        )
        self.lengths = Lengths()
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self._waiting: dict[str, deque[Sequence]] = {}  # tenants take turns
        self._running: Counter[str] = Counter()  # admitted sequences, by tenant
        self._prefilling: Sequence | None = None
        self._fresh: set[Sequence] = set()  # in the prefill that is being put together
        self._promised_pages = 0  # that admitted sequences are still expected to take
        self._backlog = False  # the last prefill ended for want of tokens, not of memory

    @property
    def has_work(self) -> bool:
        return bool(self.admitted or self._waiting)

    def add(self, group: Group) -> None:
        self._waiting.setdefault(group.command.tenant, deque()).extend(group.sequences)

    def take_prefill(self, room: int) -> Prefill:
        prefixes, chunks, followers = self._prefixes, [], []
        while self._versions.dropped:
            prefixes.forget(self._versions.dropped.pop())
        if self._waiting:
            self._promised_pages = sum(map(self._growth_pages, self.admitted))
        prefixes.start_pass()
        # Also with no room left, since a prompt's further samples need none.
        while (sequence := self._prefilling or self._admit()) is not None:
            self._fresh.add(sequence)
            group, start, whole = sequence.group, sequence.cached, len(sequence) - 1
            if (leader := self._leader_for(sequence)) is not None:
                followers.append((leader, sequence))
                self._fresh.add(leader)
                start = whole
            sequence.cached = end = prefixes.chunk_end(sequence, start, room)
            self._prefilling = sequence if end < whole else None
            if end == whole and prefixes.shares and not sequence.tokens and leader is None:
                group.prefilled = sequence
            if end > start:
                prefixes.name(sequence, start, end)
                chunks.append(PrefillChunk(sequence, start, end))
                self._schedule.charge(group.request, end - start)
                room -= end - start
            if self._prefilling is not None:
                break
        self._backlog = room <= 0
        self._fresh.clear()
        return Prefill(chunks, followers, room > 0 and (self._prefilling is not None or prefixes.is_awaited))

    def take_decode(self) -> tuple[list[Sequence], int]:
        """The sequences, and how many steps they have pages for."""
        wanted = {s: left for s in self.admitted if s is not self._prefilling and (left := s.remaining - s.ahead) > 0}
        steps = min(self._plan.burst_steps, max(wanted.values(), default=0))
        if self._backlog or any(sequence.group.is_penalised for sequence in wanted):
            steps = 1
        for sequence in wanted:
            missing = pages_for(sequence.cached + sequence.ahead + steps) - len(sequence.pages)
            while missing > 0 and sequence in self.admitted:
                if (pages := self._prefixes.cache.take(missing)) is not None:
                    sequence.pages += pages
                    break
                self.preempt(next(reversed(self.admitted)))
        return [sequence for sequence in wanted if sequence in self.admitted], steps

    def preempt(self, sequence: Sequence) -> None:
        self.retire(sequence)
        self._waiting.setdefault(sequence.group.command.tenant, deque()).appendleft(sequence)

    def retire(self, sequence: Sequence) -> None:
        del self.admitted[sequence]
        self._running[tenant := sequence.group.command.tenant] -= 1
        if not self._running[tenant]:
            del self._running[tenant]
        self._prefixes.release(sequence)
        if sequence.group.held:
            sequence.group.held.running -= 1
        if sequence is sequence.group.prefilled:
            sequence.group.prefilled = None
        if sequence is self._prefilling:
            self._prefilling = None

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.RUNNING_SEQUENCES or not self.admitted:
            return False
        self.preempt(next(reversed(self.admitted)))
        return True

    def _leader_for(self, sequence: Sequence) -> Sequence | None:
        """A sample of the same prompt that has all of it. A recurrent state is of use only before it decodes."""
        leader = sequence.group.prefilled
        if leader is None or sequence.tokens or (self._prefixes.is_recurrent and leader not in self._fresh):
            return None
        return leader if sequence is not self._prefilling else None

    def _growth_pages(self, sequence: Sequence) -> int:
        return max(0, pages_for(self.lengths.expected(sequence)) - max(len(sequence.pages), pages_for(len(sequence))))

    def _admit(self) -> Sequence | None:
        while self._waiting:
            light = [tenant for tenant in self._waiting if self._running[tenant] < _FAIR_SEQUENCES]
            heads = {self._waiting[tenant][0].group.request: tenant for tenant in light or self._waiting}
            queue = self._waiting[tenant := heads[self._schedule.next(heads)]]
            sequence = queue[0]
            group = sequence.group
            try:
                if group.unfinished and not self._find_room(sequence):
                    return None
            except WarmloopError as error:
                self._fail(group, error)
            queue.popleft()
            if not queue or queue[0].group is not group:
                del self._waiting[tenant]
                self._waiting |= {tenant: queue} if queue else {}
            if group.unfinished:  # else it failed or was cancelled
                return sequence
        return None

    def _find_room(self, sequence: Sequence) -> bool:
        group, held = sequence.group, sequence.group.held
        if len(self.admitted) >= self._plan.max_sequences and not self._take_from_heaviest(group):
            return False
        if held and not self._versions.bring(held, must=not self.admitted):
            return False
        if held:
            held.running += 1  # before anything else is reclaimed
        growth = self._growth_pages(sequence)
        while not self._prefixes.acquire(
            sequence, self._leader_for(sequence), self._promised_pages + growth if self.admitted else 0
        ):
            if self._prefixes.is_awaited or not self._take_from_heaviest(group):
                if held:
                    held.running -= 1
                if not self.admitted:
                    raise ServerError("the server has no memory for this request beside what it must keep")
                return False
        if group.cached_tokens is None:
            group.cached_tokens = sequence.cached
        self._promised_pages += growth
        self.admitted[sequence] = None
        self._running[group.command.tenant] += 1
        return True

    def _take_from_heaviest(self, group: Group) -> bool:
        if not self._running or self._running[group.command.tenant] >= _FAIR_SEQUENCES:
            return False
        ((heaviest, count),) = self._running.most_common(1)
        # Not one admitted for this same pass, whose pages are yet to be written.
        victims = (s for s in reversed(self.admitted) if s.group.command.tenant == heaviest and s not in self._fresh)
        if count <= 2 * _FAIR_SEQUENCES or (victim := next(victims, None)) is None:
            return False
        self._promised_pages -= self._growth_pages(victim)
        self.preempt(victim)
        return True
