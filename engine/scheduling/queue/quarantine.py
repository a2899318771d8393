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

    def crashed(self) -> Job | None:
        """Notes that the worker has crashed, and returns the job that got a strike for it, if one did."""
        culprit = None
        if not self._suspects.isdisjoint(self.in_flight):
            if self._limit == 1:
                [culprit] = self.in_flight
                culprit.strikes += 1
            self._limit = max(1, len(self.in_flight) // _NARROWING)
            self._suspects.clear()
        self._suspects |= self.in_flight
        return culprit

    def clear(self, job: Job) -> None:
        """Clears a job of suspicion, because it has finished or will never run."""
        self._suspects.discard(job)
        if not self._suspects:
            self._limit = None
