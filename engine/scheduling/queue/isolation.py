"""Keeps a request that crashes its replica from crashing all the others in turn.

Most crashes are nobody's fault, so a job that was on a lost replica is sent to another at once. If that one is lost
too, the job is isolated: it waits until that replica has been started again, and then runs only there. Other jobs are
not held up.
"""

from collections.abc import Set

from engine.scheduling.queue.job import Job

# Each crash with suspects in flight lets this many times fewer of them run together, until one runs alone.
NARROWING = 8
_CRASHES_BEFORE_ISOLATION = 2


class Isolation:
    """The jobs that were in flight when two replicas were lost, and the one replica on which they may run."""

    def __init__(self, in_flight: Set[Job]) -> None:
        self._in_flight = in_flight
        self.jobs: set[Job] = set()
        # This is None if the replica could not be started again. The jobs may then run on any.
        self.replica: int | None = None
        self.awaits_replica = False
        self._limit = 1
        # These were in the latest crash, and have not been cleared since.
        self._latest: set[Job] = set()

    @property
    def has_room(self) -> bool:
        return not self.awaits_replica and len(self.jobs & self._in_flight) < self._limit

    def admits(self, job: Job) -> bool:
        return job not in self.jobs or self.has_room

    def crashed(self, replica: int, jobs: Set[Job]) -> Job | None:
        """Notes that a replica was lost with these jobs, and returns the one that got a strike for it, if any."""
        for job in jobs:
            job.crashes += 1
        repeaters = {job for job in jobs if job.crashes >= _CRASHES_BEFORE_ISOLATION}
        if not repeaters:
            return None
        culprit = None
        if len(repeaters) == 1 and repeaters <= self.jobs:
            [culprit] = repeaters
            culprit.strikes += 1
        self.jobs |= repeaters
        self._latest = repeaters
        self.replica, self.awaits_replica = replica, True
        self._limit = max(1, len(repeaters) // NARROWING)
        return culprit

    def resume(self, replica: int | None) -> None:
        """Lets the jobs run on this replica, or on any."""
        self.replica, self.awaits_replica = replica, False

    def clear(self, job: Job) -> None:
        """Clears a job of suspicion. Once the latest crash is explained, each that ends makes room for one more."""
        job.crashes = 0
        if job in self.jobs:
            self.jobs.remove(job)
            self._latest.discard(job)
            self._limit += not self._latest
