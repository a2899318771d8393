"""Continuous batching: the scheduler decides which sequences are prefilled and decoded next. It touches no tensors.

A sequence waits, is admitted once the memory that it is expected to grow into can be had, is prefilled, and then
decodes until it stops. If memory runs out all the same, a sequence is preempted: it gives up its pages, goes back to
waiting, and is later prefilled again.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torch import OutOfMemoryError

from engine.records.errors import ServerError, WarmloopError
from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.memory.budget import Cost
from engine.worker.memory.plan import MemoryPlan
from engine.worker.sampling.cache_manager import CacheManager, Fork
from engine.worker.sampling.cold_versions import ColdVersions
from engine.worker.sampling.host_budget import within_host_budget
from engine.worker.sampling.lengths import LengthEstimator
from engine.worker.sampling.passes import Span
from engine.worker.sampling.sequences import Sequence, SequenceGroup
from engine.worker.sampling.shares import Shares
from engine.worker.weights.versions import VersionCache

# So many samples of one prompt are admitted in a row, so that they share its prefill and are neighbours in the batch.
_FORKS_IN_A_ROW = 16


class ScheduledStep(NamedTuple):
    """A prefill's chunks and the sequences that decode beside them, either of which may be empty."""

    chunks: list[Span]
    forks: list[Fork]
    decoding: list[Span]
    # Those sequences have pages for so many tokens.
    steps: int
    # So much of the token budget is left for another prefill that can follow at once, or 0 if none can.
    budget_left: int


class BatchScheduler:
    """Admits, batches and preempts the sampler's sequences.

    The memory budget calls `reclaim` to free memory by preempting. The scheduler owns no bytes itself: the KV cache and
    the state pool count them.
    """

    device_bytes = 0

    def __init__(
        self,
        plan: MemoryPlan,
        weights: Mapping[str, float],
        cache_manager: CacheManager,
        versions: VersionCache,
        fail: Callable[[SequenceGroup, WarmloopError], None],
        on_retire: Callable[[Sequence], None],
    ) -> None:
        self._plan = plan
        self._cache_manager = cache_manager
        self._versions = versions
        self._fail = fail
        self._on_retire = on_retire
        self.lengths = LengthEstimator()
        self.cold = ColdVersions(versions)
        self.shares = Shares(cache_manager.cache.most_pages, plan, weights, self.lengths)
        self.admitted = self.shares.admitted

        # Each admitted sequence is in one of three stages. A user has at most one sequence that is partly prefilled.
        self._prefilling: dict[str, Sequence] = {}
        # A sequence stays here until its prompt has been scored, and then decodes.
        self._prefilled: dict[Sequence, None] = {}
        self._decoding: dict[Sequence, None] = {}

        # These sequences take part in the prefill that is being scheduled.
        self._in_this_prefill: set[Sequence] = set()
        # That prefill admits no more once a sequence has found no room, or making room has taken long.
        self._is_full = False
        # The admitted sequences are expected to take so many more pages, which a newcomer must leave for them.
        self._promised_pages = 0
        # The device ran out of memory while this sequence was being admitted. It is still at the head of its queue.
        self._failed_to_admit: Sequence | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.admitted or self.shares.waiting)

    @property
    def decoding(self) -> Collection[Sequence]:
        """The sequences that are past their prefill."""
        return self._decoding | self._prefilled if self._prefilled else self._decoding

    def add(self, group: SequenceGroup) -> None:
        self.shares.queue_of(group.account).extend(group.sequences)

    def resume(self, finished_reads: Collection[str]) -> None:
        """Puts the sequences whose versions have been read back at the front of their queues."""
        for sequence in reversed(self.cold.release(finished_reads)):
            self.shares.queue_of(sequence.group.account).appendleft(sequence)

    def schedule(
        self, token_budget: int, users: tuple[str, ...], only: Collection[str] | None, most_steps: int
    ) -> ScheduledStep:
        """Chooses what to prefill for these users, and the sequences to decode, of all users or `only` these."""
        # Decoding takes its pages first, because that can preempt, and a prefill's pages must be written once chosen.
        ready, steps = self._schedule_decode(users, only, most_steps)
        chunks, forks, budget_left = self._schedule_prefill(token_budget, users)
        decoding = []
        for sequence in ready:
            if sequence in self._decoding:
                position = sequence.computed_tokens + sequence.in_flight_tokens
                decoding.append(Span(sequence, position, position + 1, [sequence]))
        return ScheduledStep(chunks, forks, decoding, 1 if chunks else steps, budget_left)

    def _schedule_prefill(self, token_budget: int, users: Collection[str]) -> tuple[list[Span], list[Fork], int]:
        """Admits what fits of these users' sequences. Returns one prefill's chunks and forks, and `budget_left`."""
        manager = self._cache_manager
        while self._versions.dropped:
            manager.forget(self._versions.dropped.pop())
        while self._versions.superseded:
            manager.supersede(self._versions.superseded.pop(0))
        if self.shares.waiting:
            self._promised_pages = sum(map(self._growth_pages, self.admitted))
        self.shares.forget_pages()
        manager.start_prefill()
        self._is_full = False
        paging_limit = manager.cache.paged_bytes + self._plan.paging_bytes
        chunks: dict[Sequence, Span] = {}
        forks = []
        is_cut_short = False
        # The loop goes on when the budget is just spent, because a fork needs none of it.
        while not is_cut_short and (sequence := self._next_to_prefill(users)) is not None:
            self._in_this_prefill.add(sequence)
            group = sequence.group
            start, prefill_end = sequence.computed_tokens, len(sequence) - 1
            if (parent := self._parent_for(sequence)) is not None:
                forks.append(Fork(parent, sequence))
                self._in_this_prefill.add(parent)
                start = prefill_end
                if parent in chunks and chunks[parent].sampled:
                    chunks[parent].sampled.append(sequence)
            sequence.computed_tokens = end = manager.chunk_end(sequence, start, token_budget)
            is_cut_short = end < prefill_end
            if not is_cut_short:
                self._prefilled[self._prefilling.pop(group.account.user)] = None
                if manager.can_share_pages and not sequence.tokens and parent is None:
                    group.fork_parent = sequence
            if end > start:
                manager.register(sequence, start, end)
                chunks[sequence] = Span(sequence, start, end, [])
                token_budget -= end - start
            if not is_cut_short and parent is None and self._samples_in_prefill(sequence):
                chunks[sequence] = Span(sequence, start, end + 1, [sequence])
            # The transformers backend takes a prompt whole, so it can overspend the budget.
            is_cut_short |= token_budget < 0
            self._is_full |= manager.cache.paged_bytes >= paging_limit
        self._in_this_prefill.clear()
        has_more = token_budget > 0 and ((is_cut_short and bool(chunks)) or manager.awaits_state)
        return list(chunks.values()), forks, token_budget if has_more else 0

    def _samples_in_prefill(self, sequence: Sequence) -> bool:
        """Returns whether the sequence's last chunk can take in its last token too, and so give the next one."""
        group = sequence.group
        # That token would advance the recurrent state past the one that a repeat of this prompt must start from.
        fills_chunk = self._cache_manager.is_recurrent and len(sequence) % CHUNK_TOKENS == 0
        return not (fills_chunk or group.command.scoring or group.has_costly_reports or group.must_compile)

    def _schedule_decode(
        self, users: tuple[str, ...], only: Collection[str] | None, most_steps: int
    ) -> tuple[list[Sequence], int]:
        """Returns the sequences to decode, and how many steps they have pages for.

        Sequences that need the host take part only in the turns of their own user, who pays for that work.
        """
        for sequence in [each for each in self._prefilled if not each.group.unscored_hidden]:
            del self._prefilled[sequence]
            self._decoding[sequence] = None
        ready = self._decoding if only is None else [s for s in self._decoding if s.group.account.user in only]
        steps_left = {each: left for each in ready if (left := each.remaining_tokens - each.in_flight_tokens) > 0}
        with_host = [sequence for sequence in steps_left if sequence.group.needs_host_step]
        joining = within_host_budget(with_host, users)
        for sequence in with_host:
            if sequence not in joining:
                del steps_left[sequence]
        if any(not sequence.group.has_costly_reports for sequence in joining):
            # A logit processor needs each token before it can prepare the next.
            steps = 1
        else:
            steps = min(most_steps, max(steps_left.values(), default=0))
        return self._with_pages(steps_left, steps), steps

    def preempt(self, sequence: Sequence) -> None:
        self.retire(sequence)
        self.shares.queue_of(sequence.group.account).appendleft(sequence)

    def preempt_all(self) -> list[Sequence]:
        """Preempts every sequence after the device has run out of memory, and returns those that were using it.

        They are in the order of their admission, so the last is any that was being admitted at that moment.
        """
        involved = [*self.admitted, *([] if self._failed_to_admit is None else [self._failed_to_admit])]
        for sequence in reversed(list(self.admitted)):
            self.preempt(sequence)
        self._in_this_prefill.clear()
        self._failed_to_admit = None
        return involved

    def retire(self, sequence: Sequence) -> None:
        """Frees all that an admitted sequence holds, because it has stopped, failed or been preempted."""
        group = sequence.group
        self.shares.retire(sequence)
        self._on_retire(sequence)
        self._cache_manager.release(sequence)
        if group.version:
            group.version.running -= 1
        if sequence is group.fork_parent:
            group.fork_parent = None
        if sequence is self._prefilling.get(group.account.user):
            del self._prefilling[group.account.user]
        for stage in (self._prefilled, self._decoding):
            stage.pop(sequence, None)

    def reclaimable_bytes(self, up_to: Cost) -> int:
        return 0

    def reclaim(self, cost: Cost) -> bool:
        if cost is not Cost.RUNNING_SEQUENCES or not self.admitted:
            return False
        self.preempt(self.shares.victim())
        return True

    def _with_pages(self, sequences: Collection[Sequence], steps: int) -> list[Sequence]:
        """Gives the sequences pages for so many more tokens, preempting if need be, and returns those that remain."""
        for sequence in sequences:
            while sequence in self.admitted and not self._cache_manager.extend(sequence, steps):
                self.preempt(self.shares.victim())
        return [sequence for sequence in sequences if sequence in self.admitted]

    def _parent_for(self, sequence: Sequence) -> Sequence | None:
        """Returns a sample of the same request that has the whole prompt in its pages, if the sequence can fork it.

        A recurrent state or a sliding window can be forked only before its sequence has decoded anything.
        """
        parent = sequence.group.fork_parent
        if (
            parent is None
            or sequence.tokens
            or (self._cache_manager.forgets_prompts and parent not in self._in_this_prefill)
        ):
            return None
        return parent

    def _growth_pages(self, sequence: Sequence) -> int:
        """Returns how many more pages the sequence is expected to need before it stops."""
        held = self._plan.pages_held
        return max(0, held(self.lengths.expected(sequence)) - held(len(sequence) + sequence.in_flight_tokens))

    def _next_to_prefill(self, users: Collection[str]) -> Sequence | None:
        """Returns the next sequence of the user with the lightest load, admitting it if it was waiting.

        If there is no room for it, no user with a heavier load is admitted either.
        """
        shares, prefilling = self.shares, self._prefilling
        while ready := [user for user in users if user in prefilling or (user in shares.waiting and not self._is_full)]:
            user = min(ready, key=self._load_with_next) if len(ready) > 1 else ready[0]
            if user in prefilling:
                return prefilling[user]
            sequence = shares.head(user)
            group = sequence.group
            if group.unfinished and self.cold.hold_back(sequence):
                shares.dequeue(sequence)
                continue
            try:
                if group.unfinished and not self._try_admit(sequence):
                    self._is_full = self._cache_manager.awaits_state or not shares.give_way(sequence)
                    continue
            except WarmloopError as error:
                self._fail(group, error)
            except OutOfMemoryError:
                self._failed_to_admit = sequence
                raise
            shares.dequeue(sequence)
            # The group has no unfinished sequences if it has failed or was cancelled.
            if group.unfinished:
                prefilling[user] = sequence
                return sequence
        return None

    def _load_with_next(self, user: str) -> float:
        """Returns the user's load once their next sequence is admitted, or 0 to keep a run of forks together."""
        if user in self._prefilling:
            return self.shares.load(user)
        sequence = self.shares.head(user)
        if sequence.group.fork_parent in self._in_this_prefill and sequence.group.running % _FORKS_IN_A_ROW:
            return 0
        return self.shares.load(user, sequence)

    def _try_admit(self, sequence: Sequence) -> bool:
        """Admits the sequence if it can have a place in the batch, its version on the device, and its pages."""
        group, version = sequence.group, sequence.group.version
        if len(self.admitted) >= self._plan.max_sequences and not self._preempt_for(sequence):
            return False
        can_wait = self._cache_manager.cache.awaits_memory
        while version and not self._versions.move_to_device(version, must=not (self.admitted or can_wait)):
            if not self._preempt_for(sequence):
                return False
        growth = self._growth_pages(sequence)
        is_allocated = False
        if version:
            # This pins the version to the device before anything else is reclaimed.
            version.running += 1
        try:
            is_allocated = self._allocate(sequence, growth)
        finally:
            if version and not is_allocated:
                version.running -= 1
        if not is_allocated:
            if not (self.admitted or can_wait):
                raise ServerError("the server has no memory for this request beside what it must keep")
            return False
        if group.cached_tokens is None:
            group.cached_tokens = sequence.computed_tokens
        self._promised_pages += growth
        self.shares.admit(sequence)
        return True

    def _allocate(self, sequence: Sequence, growth_pages: int) -> bool:
        """Gives the sequence its pages and state, preempting any that it may, and returns whether it could."""
        manager = self._cache_manager
        while not manager.allocate(
            sequence, self._parent_for(sequence), self._promised_pages + growth_pages if self.admitted else 0
        ):
            if manager.awaits_state or not self._preempt_for(sequence):
                return False
        return True

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Preempts a sequence that has less right to its memory than this one, and returns whether there was one."""
        # The sequences of this same prefill are spared, because their pages have yet to be written.
        if (victim := self.shares.victim_for(sequence, spared=self._in_this_prefill)) is None:
            return False
        self._promised_pages -= self._growth_pages(victim)
        self.preempt(victim)
        return True
