"""A run's journal is what it has done or been asked since its snapshot. This is the part that is kept in memory."""

import math
import time
from dataclasses import dataclass, field

from engine.scheduling.queue.job import Job


@dataclass
class RunJournal:
    # This ordered set holds the pending jobs, and the finished ones that a replay needs.
    jobs: dict[Job, None] = field(default_factory=dict)
    # This is when the worker's copy of the run first differed from the snapshot.
    dirty_since: float | None = None
    # The jobs took this much device time, and so would take it again in a replay.
    replay_s: float = 0
    # The run has published since it got its slot, so a version may exist only in the worker's memory.
    has_published: bool = False

    def mark_dirty(self) -> None:
        self.dirty_since = self.dirty_since or time.monotonic()

    def mark_overdue(self) -> None:
        """Makes a snapshot due as if the run had been changed long ago."""
        self.dirty_since = -math.inf

    def is_due(self, interval_s: float) -> bool:
        """Returns whether the run has differed from its snapshot for that long."""
        return self.dirty_since is not None and time.monotonic() - self.dirty_since >= interval_s
