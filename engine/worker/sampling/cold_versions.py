"""Holds back the sequences whose version is only on disk, while another thread reads it and everything else goes on.

A user has one read at a time, from its start until its weights are on the device. So one user's backlog neither delays
another's first read for long, nor fills the host's memory.
"""

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, wait

from engine.worker.sampling.sequences import Sequence
from engine.worker.weights.versions import CachedVersion, Versions


class ColdVersions:
    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        self.waiting: dict[CachedVersion, list[Sequence]] = {}
        self._last_read: dict[str, CachedVersion] = {}  # by user

    def hold_back(self, sequence: Sequence) -> bool:
        """Takes the sequence if it has to wait for its version, and returns whether it does."""
        held = sequence.group.held
        if held is None or held.is_in_memory or (held.read and held not in self.waiting):
            return False
        self.waiting.setdefault(held, []).append(sequence)
        return True

    def finished_reads(self, timeout_s: float) -> list[str]:
        """Returns the ids of the versions whose reads have ended, after waiting up to this long for the first."""
        reads = {held.read: held.version.id for held in self.waiting if held.read}
        return [reads[each] for each in wait(reads, timeout_s, FIRST_COMPLETED).done] if reads else []

    def release(self, finished_reads: Collection[str]) -> list[Sequence]:
        """Returns the sequences that can go on, and starts the reads that are due.

        `finished_reads` are the leader's, since every rank must admit the same sequences in the same turn.
        """
        released = []
        self._last_read = {user: held for user, held in self._last_read.items() if held.read}
        for held, sequences in list(self.waiting.items()):
            if held.version.id in finished_reads or held.is_in_memory or not held.requests:
                released += self.waiting.pop(held)
            elif not held.read and (user := sequences[0].group.account.user) not in self._last_read:
                self._versions.start_reading(held)
                self._last_read[user] = held
        return [sequence for sequence in released if sequence.group.unfinished]
