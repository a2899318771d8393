"""The two ways in which the server and the worker share something: by weight among users, and in rotation.

Neither class is thread-safe, and neither reads a real clock, so the same calls always give the same order.
"""

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Mapping
from itertools import count
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeightedFairQueue:
    """Orders waiting users by virtual time, which is what a user has been charged, divided by their weight.

    The caller chooses the unit of cost, such as tokens or seconds. The queue's clock is the virtual time of the user
    who was last first in line. A user who returns starts no earlier than the clock, so being idle earns nothing.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._clock = 0.0
        self._times: dict[str, float] = {}
        # An entry is a virtual time, a serial number that breaks ties in order of arrival, and a user.
        self._line: list[tuple[float, int, str]] = []
        self._entries: dict[str, tuple[float, int, str]] = {}
        self._serials = count()

    @property
    def waiting(self) -> list[str]:
        """The users in line, furthest behind first."""
        return [user for _, _, user in self._line]

    def join(self, user: str, credit: float = 0.0) -> None:
        """Puts the user in line if they are not, at most `credit` units of cost behind the clock."""
        earliest = self._clock - credit / self._weights[user]
        if user not in self._entries or self._times[user] < earliest:
            self._times[user] = max(self._times.get(user, earliest), earliest)
            self._place(user)

    def leave(self, user: str) -> None:
        """Takes the user out of line. What they have been charged still counts when they return."""
        if entry := self._entries.pop(user, None):
            del self._line[bisect_left(self._line, entry)]

    def forget(self, user: str) -> None:
        """Takes the user out of line, and drops what they have been charged."""
        self.leave(user)
        self._times.pop(user, None)

    def forgive(self) -> None:
        """Moves the clock up to the user who is furthest ahead, so that nobody returns with a debt."""
        self._clock = max([self._clock, *self._times.values()])

    def charge(self, user: str, cost: float) -> None:
        self._times[user] = self._times.get(user, self._clock) + cost / self._weights[user]
        if user in self._entries:
            self._place(user)

    def choose(self) -> str | None:
        """Returns the user who is furthest behind, and moves the clock up to them. They stay in line."""
        if not self._line:
            return None
        time, _, user = self._line[0]
        self._clock = max(self._clock, time)
        return user

    def lead(self, user: str, other: str) -> float:
        """Returns how far `user` is ahead of `other`, as a cost to whichever of them has the greater weight."""
        return (self._times[user] - self._times[other]) * max(self._weights[user], self._weights[other])

    def has_credit(self, user: str) -> bool:
        """Returns whether the user is behind the clock, which only the credit given to `join` allows."""
        return self._times[user] < self._clock

    def _place(self, user: str) -> None:
        self.leave(user)
        self._entries[user] = (self._times[user], next(self._serials), user)
        insort(self._line, self._entries[user])


class RoundRobin(OrderedDict[K, deque[V]]):
    """Queues that are served in rotation. The first key is the one that has waited longest."""

    def queue_of(self, key: K) -> deque[V]:
        """Returns the key's queue. A new one goes last, and the caller must put something in it."""
        return self.setdefault(key, deque())

    def rotate(self, key: K) -> None:
        """Sends the key's queue to the back after it has been served, or drops it if it is empty."""
        if self[key]:
            self.move_to_end(key)
        else:
            del self[key]
