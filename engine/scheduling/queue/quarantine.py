"""The quarantine finds the request that crashes workers, without blaming those that only ran beside it.

Most crashes are nobody's fault, so after the first, everything is sent again as usual. The jobs that were in flight
become suspects. Each further crash with a suspect in flight cuts concurrency 8x, until one job runs alone. Only a job
that crashes the worker alone gets a strike.
"""

from engine.scheduling.queue.job import Job

_NARROWING = 8


class Quarantine:
    """Limits how many jobs are in flight while some are suspected of crashing the worker."""

    def __init__(self) -> None:
        self.in_flight: set[Job] = set()
        # `Admission.shut` sets this, and then no job is admitted, whatever the limit.
        self.is_shut = False
        self._suspects: set[Job] = set()
        self._limit: int | None = None

    @property
    def is_full(self) -> bool:
        return self.is_shut or (self._limit is not None and len(self.in_flight) >= self._limit)

    def crashed(self, jobs: set[Job]) -> Job | None:
        """Notes that a worker has crashed with these jobs, and returns the one that got a strike for it, if any."""
        culprit = None
        if not self._suspects.isdisjoint(jobs):
            if self._limit == 1 and len(jobs) == 1:
                [culprit] = jobs
                culprit.strikes += 1
            self._limit = max(1, len(jobs) // _NARROWING)
            self._suspects.clear()
        self._suspects |= jobs
        return culprit

    def suspects(self, job: Job) -> bool:
        return job in self._suspects

    def clear(self, job: Job) -> None:
        """Clears a job of suspicion, because it has finished or will never run."""
        self._suspects.discard(job)
        if not self._suspects:
            self._limit = None
