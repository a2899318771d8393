"""Finds the request that kills workers, without blaming those that were only there.

Most crashes are nobody's fault, so after the first, everything is sent again as usual. The jobs that were in flight
become suspects. Each further crash with a suspect in flight cuts concurrency 8x, until one job runs alone. Only a job
that crashes the worker alone gets a strike.
"""

from engine.scheduling.queue.job import Job

_NARROWING = 8


class Quarantine:
    def __init__(self) -> None:
        self.in_flight: set[Job] = set()
        self.is_shut = False  # by `Admission.shut`: no job is admitted, whatever the limit
        self._suspects: set[Job] = set()
        self._limit: int | None = None

    @property
    def is_full(self) -> bool:
        return self.is_shut or (self._limit is not None and len(self.in_flight) >= self._limit)

    def crashed(self) -> Job | None:
        """Returns the job that got a strike, if one did."""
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
        """The job is no longer a suspect: it finished, or will never run."""
        self._suspects.discard(job)
        if not self._suspects:
            self._limit = None
