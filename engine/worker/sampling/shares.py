"""Shares the sampler's pages and its places in the batch among users by weight, and evenly among a user's tenants.

A user's load is the larger of their two shares, over their weight. Nothing is held back for an absent user. When room
runs out, the lightest is admitted first, and may preempt one who would still be heavier.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping

from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.memory.pages import pages_for
from engine.worker.request import Account
from engine.worker.sampling.lengths import Lengths
from engine.worker.sampling.sequences import Sequence

_MARGIN = 1.1  # so that users with about equal loads do not preempt each other
# Of one user's tenants, one with fewer sequences running goes first, and takes room from one with over twice as many.
_FAIR_SEQUENCES = 16


class Shares:
    def __init__(self, most_pages: int, most_sequences: int, weights: Mapping[str, float], lengths: Lengths) -> None:
        self._most_pages, self._most_sequences = most_pages, most_sequences
        self._weights, self._lengths = weights, lengths
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self.running: Counter[Account] = Counter()  # their number
        self.waiting: dict[str, dict[Account, deque[Sequence]]] = {}  # by user, whose tenants take turns
        self._sequences: Counter[str] = Counter()  # admitted, by user
        self._pages: Counter[str] | None = None  # that those are expected to take; counted only when users compete

    @property
    def users(self) -> set[str]:
        return {*self.waiting, *self._sequences}

    def queue_of(self, account: Account) -> deque[Sequence]:
        return self.waiting.setdefault(account.user, {}).setdefault(account, deque())

    def head(self, user: str) -> Sequence:
        queues = self.waiting[user]
        light = (queue for account, queue in queues.items() if self.running[account] < _FAIR_SEQUENCES)
        return (next(light, None) or next(iter(queues.values())))[0]

    def give_way(self, blocked: Sequence) -> bool:
        """Lets the same user's first tenant with nothing running go before one that has, if there is one."""
        user = blocked.group.account.user
        queues = self.waiting[user]
        idle = next((account for account in queues if not self.running[account]), None)
        if idle is None or not self.running[blocked.group.account]:
            return False
        self.waiting[user] = {idle: queues[idle]} | queues
        return True

    def dequeue(self, sequence: Sequence) -> None:
        account = sequence.group.account
        queues = self.waiting[account.user]
        (queue := queues[account]).popleft()
        if not queue or queue[0].group is not sequence.group:
            del queues[account]
            queues |= {account: queue} if queue else {}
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
        """Call when sequences have grown."""
        self._pages = None

    def load(self, user: str, newcomer: Sequence | None = None) -> float:
        if self._pages is None:
            self._pages = self._count_pages(self.admitted)
        pages, sequences = self._pages[user], self._sequences[user]
        if newcomer is not None:
            pages, sequences = pages + self._added_pages(newcomer), sequences + 1
        return max(pages / self._most_pages, sequences / self._most_sequences) / self._weights[user]

    def victim(self) -> Sequence:
        """When memory has run out: the heaviest user's newest."""
        user = max(self._sequences, key=self.load) if len(self._sequences) > 1 else next(iter(self._sequences))
        return next(each for each in reversed(self.admitted) if each.group.account.user == user)

    def victim_for(self, newcomer: Sequence, spared: Collection[Sequence]) -> Sequence | None:
        """One that has less right to its room than the newcomer."""
        account = newcomer.group.account
        newest_first = (each for each in reversed(self.admitted) if each not in spared)
        if others := [user for user in self._sequences if user != account.user]:
            heaviest = max(others, key=self.load)
            if self.load(heaviest) > _MARGIN * self.load(account.user, newcomer):
                return next((each for each in newest_first if each.group.account.user == heaviest), None)
        if (running := self.running[account]) >= _FAIR_SEQUENCES:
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
        shared = len(sequence.group.command.prompt) // PAGE_TOKENS if shares_prompt else 0
        return pages_for(self._lengths.expected(sequence)) - shared
