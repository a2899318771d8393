"""Shares the KV cache's pages and the places in the batch among users by weight, and evenly among a user's tenants.

A user's load is the larger of their two shares, divided by their weight. Nothing is held back for an absent user. When
room runs out, the user with the least load is admitted first, and may preempt one whose load would still be greater.
Unlike device time, memory is given back, so users are compared by what they hold now and not by a virtual time.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping

from engine.system.fair_queue import RoundRobin
from engine.worker.memory.plan import MemoryPlan
from engine.worker.request import Account
from engine.worker.sampling.lengths import LengthEstimator
from engine.worker.sampling.sequences import Sequence

# A user preempts only one whose load is this many times as great, so that near equals do not preempt each other.
_MARGIN = 1.1
# Among one user's tenants, one that runs fewer sequences than this goes first. It may also preempt a tenant that runs
# over twice as many as it would.
_FAIR_SEQUENCES = 16


class Shares:
    """Keeps the waiting and the admitted sequences, and says which to admit or preempt next."""

    def __init__(
        self, most_pages: int, plan: MemoryPlan, weights: Mapping[str, float], lengths: LengthEstimator
    ) -> None:
        self._most_pages = most_pages
        self._plan = plan
        self._weights = weights
        self._lengths = lengths
        # The oldest sequence comes first.
        self.admitted: dict[Sequence, None] = {}
        # These count the admitted sequences of each tenant, and of each user.
        self.running: Counter[Account] = Counter()
        self._sequences: Counter[str] = Counter()
        # Each user has a queue for each of their tenants.
        self.waiting: dict[str, RoundRobin[Account, Sequence]] = {}
        # These are the pages that each user's sequences are expected to take. They are counted only when users compete.
        self._pages: Counter[str] | None = None

    @property
    def users(self) -> set[str]:
        return {*self.waiting, *self._sequences}

    def queue_of(self, account: Account) -> deque[Sequence]:
        return self.waiting.setdefault(account.user, RoundRobin()).queue_of(account)

    def head(self, user: str) -> Sequence:
        """Returns the user's sequence that is next to be admitted."""
        queues = self.waiting[user]
        light = (queue for account, queue in queues.items() if self.running[account] < _FAIR_SEQUENCES)
        return (next(light, None) or next(iter(queues.values())))[0]

    def give_way(self, blocked: Sequence) -> bool:
        """Moves a tenant that runs nothing ahead of the same user's tenant whose sequence found no room.

        It returns whether there was such a tenant. Its request may be small enough to fit, or may preempt.
        """
        user = blocked.group.account.user
        queues = self.waiting[user]
        idle = next((account for account in queues if not self.running[account]), None)
        if idle is None or not self.running[blocked.group.account]:
            return False
        queues.move_to_end(idle, last=False)
        return True

    def dequeue(self, sequence: Sequence) -> None:
        """Takes the sequence from the head of its queue. Its tenant stays first until the request's last sample."""
        account = sequence.group.account
        queues = self.waiting[account.user]
        queue = queues[account]
        queue.popleft()
        if not queue or queue[0].group is not sequence.group:
            queues.rotate(account)
        if not queues:
            del self.waiting[account.user]

    def admit(self, sequence: Sequence) -> None:
        self._count(sequence, 1)
        self.admitted[sequence] = None
        sequence.group.running += 1

    def retire(self, sequence: Sequence) -> None:
        sequence.group.running -= 1
        del self.admitted[sequence]
        self._count(sequence, -1)

    def forget_pages(self) -> None:
        """Drops the count of pages, which is out of date once sequences have grown."""
        self._pages = None

    def load(self, user: str, newcomer: Sequence | None = None) -> float:
        """Returns the user's load, or what it would be if `newcomer` were admitted too."""
        if self._pages is None:
            self._pages = self._count_pages(self.admitted)
        pages, sequences = self._pages[user], self._sequences[user]
        if newcomer is not None:
            pages += self._added_pages(newcomer)
            sequences += 1
        return max(pages / self._most_pages, sequences / self._plan.max_sequences) / self._weights[user]

    def victim(self) -> Sequence:
        """Returns the sequence to preempt when memory has run out: the newest of the user with the greatest load."""
        user = max(self._sequences, key=self.load) if len(self._sequences) > 1 else next(iter(self._sequences))
        return next(each for each in reversed(self.admitted) if each.group.account.user == user)

    def victim_for(self, newcomer: Sequence, spared: Collection[Sequence]) -> Sequence | None:
        """Returns a running sequence that has less right to its room than `newcomer`, if there is one."""
        account = newcomer.group.account
        newest_first = (each for each in reversed(self.admitted) if each not in spared)
        if others := [user for user in self._sequences if user != account.user]:
            heaviest = max(others, key=self.load)
            if self.load(heaviest) > _MARGIN * self.load(account.user, newcomer):
                return next((each for each in newest_first if each.group.account.user == heaviest), None)
        running = self.running[account]
        if running >= _FAIR_SEQUENCES:
            return None
        fair = min(running + len(self.queue_of(account)), _FAIR_SEQUENCES)
        for sibling, count in self.running.most_common():
            if sibling.user == account.user and count > 2 * fair:
                return next((each for each in newest_first if each.group.account == sibling), None)
        return None

    def _count(self, sequence: Sequence, change: int) -> None:
        account = sequence.group.account
        if self._pages is not None:
            self._pages[account.user] += change * self._added_pages(sequence)
        self.running[account] += change
        if not self.running[account]:
            del self.running[account]
        self._sequences[account.user] += change
        if not self._sequences[account.user]:
            del self._sequences[account.user]

    def _count_pages(self, sequences: Iterable[Sequence]) -> Counter[str]:
        pages: Counter[str] = Counter()
        groups = set()
        for sequence in sequences:
            pages[sequence.group.account.user] += self._pages_of(sequence, sequence.group in groups)
            groups.add(sequence.group)
        return pages

    def _added_pages(self, sequence: Sequence) -> int:
        return self._pages_of(sequence, shares_prompt=sequence.group.running > 0)

    def _pages_of(self, sequence: Sequence, shares_prompt: bool) -> int:
        shared_tokens = len(sequence.group.command.prompt) if shares_prompt else 0
        return self._plan.pages_held(self._lengths.expected(sequence), shared_tokens)
