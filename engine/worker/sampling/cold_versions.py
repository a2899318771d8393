"""Holds back the sequences whose version is only on disk, while another thread reads it and everything else goes on.

A user has one read at a time, from its start until its weights are on the device. So one user's backlog neither delays
another's first read for long, nor fills the host's memory.
"""

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, wait

from engine.worker.sampling.sequences import Sequence
from engine.worker.weights.versions import CachedVersion, VersionCache


class ColdVersions:
    """The sequences that wait for a cold version, which is one that is neither on the device nor in host memory."""

    def __init__(self, versions: VersionCache) -> None:
        self._versions = versions
        self.waiting: dict[CachedVersion, list[Sequence]] = {}
        self._read_by_user: dict[str, CachedVersion] = {}

    def hold_back(self, sequence: Sequence) -> bool:
        """Takes the sequence if it has to wait for its version, and returns whether it does."""
        cached = sequence.group.version
        if cached is None or cached.is_in_memory or (cached.read and cached not in self.waiting):
            return False
        self.waiting.setdefault(cached, []).append(sequence)
        return True

    def finished_reads(self, timeout_s: float) -> list[str]:
        """Returns the ids of the versions whose reads have ended, after waiting up to this long for the first."""
        reads = {cached.read: cached.version.id for cached in self.waiting if cached.read}
        return [reads[each] for each in wait(reads, timeout_s, FIRST_COMPLETED).done] if reads else []

    def release(self, finished_reads: Collection[str]) -> list[Sequence]:
        """Returns the sequences that can go on, and starts the reads that are due.

        `finished_reads` come from the leader, because only it reads, and every rank must admit the same sequences in
        the same turn.
        """
        released = []
        self._read_by_user = {user: cached for user, cached in self._read_by_user.items() if cached.read}
        for cached, sequences in list(self.waiting.items()):
            user = sequences[0].group.account.user
            if cached.version.id in finished_reads or cached.is_in_memory or not cached.requests:
                released += self.waiting.pop(cached)
            elif not cached.read and user not in self._read_by_user:
                self._versions.start_reading(cached)
                self._read_by_user[user] = cached
        return [sequence for sequence in released if sequence.group.unfinished]
