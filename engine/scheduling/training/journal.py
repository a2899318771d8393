"""What a run has done or been asked since its snapshot: the in-memory side of its rows in the store's journal."""

import math
import time
from dataclasses import dataclass, field

from engine.scheduling.queue.job import Job


@dataclass
class RunJournal:
    jobs: dict[Job, None] = field(default_factory=dict)  # in order: the pending ones, and those that a replay needs
    dirty_since: float | None = None  # when the worker's copy of the run first differed from the snapshot
    replay_s: float = 0  # the device time that its jobs took, and so would take again
    has_published: bool = False  # since it got its slot, so a version may exist only in the worker's memory

    def mark_dirty(self) -> None:
        self.dirty_since = self.dirty_since or time.monotonic()

    def mark_overdue(self) -> None:
        self.dirty_since = -math.inf

    def is_due(self, interval_s: float) -> bool:
        return self.dirty_since is not None and time.monotonic() - self.dirty_since >= interval_s
