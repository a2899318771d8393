"""The quarantine finds the request that crashes workers, without blaming those that only ran beside it.

Most crashes are nobody's fault, so after the first, everything is sent again as usual. The jobs that were in flight
become suspects. Each further crash with a suspect in flight cuts concurrency to an eighth, until one job runs alone.
Only a job that crashes the worker alone gets a strike. That is for the loss of a whole runtime. `isolation.py` deals
with the loss of one replica among several.

While concurrency is cut, the runs that wait for a slot get it before any job is sent. Each further crash would
otherwise use up one of their attempts, and their requests would fail before the culprit does.
"""

from engine.scheduling.queue.isolation import NARROWING, Isolation
from engine.scheduling.queue.job import Job


class Quarantine:
    """Limits how many jobs are in flight while some are suspected of crashing the worker."""

    def __init__(self) -> None:
        self.in_flight: set[Job] = set()
        self.isolation = Isolation(self.in_flight)
        # `Admission.shut` sets this, and then no job is admitted, whatever the limit.
        self.is_shut = False
        # These runs have waited for a slot since the latest crash.
        self.waiting_runs: set[str] = set()
        self._suspects: set[Job] = set()
        self._limit: int | None = None

    @property
    def is_full(self) -> bool:
        if self._limit is None:
            return self.is_shut
        return self.is_shut or bool(self.waiting_runs) or len(self.in_flight) >= self._limit

    def crashed(self) -> Job | None:
        """Notes that the runtime has crashed, and returns the job that got a strike for it, if any."""
        jobs, culprit = self.in_flight, None
        for job in jobs:
            job.crashes += 1
        if not self._suspects.isdisjoint(jobs):
            if self._limit == 1 and len(jobs) == 1:
                [culprit] = jobs
                culprit.strikes += 1
            self._limit = max(1, len(jobs) // NARROWING)
            self._suspects.clear()
        self._suspects |= jobs
        return culprit

    def replica_crashed(self, replica: int, jobs: set[Job]) -> Job | None:
        """Notes that one replica has crashed with these jobs, and returns the one that got a strike for it, if any."""
        culprit = self.isolation.crashed(replica, jobs)
        if self.isolation.awaits_replica:
            # The isolated jobs will wait for a while, and a limit that lasted until they end would hold up all others.
            self._limit = None
        return culprit

    def clear(self, job: Job) -> None:
        """Clears a job of suspicion, because it has finished or will never run."""
        self.isolation.clear(job)
        self._suspects.discard(job)
        if not self._suspects:
            self._limit = None
