"""A replay rebuilds a run by sending its finished jobs again, on top of its snapshot.

A published version that was only in the lost worker's memory comes back when its job is replayed. Until then, its
samples are held here.
"""

from engine.records.errors import WarmloopError
from engine.scheduling.queue.job import Job


class Replay:
    """The progress of one run's replay, with the samples that wait for it."""

    def __init__(self) -> None:
        # This counts the jobs to replay, whether they are queued or in flight.
        self.remaining = 0
        self.in_flight: set[Job] = set()
        # Each version that is yet to be published again has a key here.
        self._held_samples: dict[str, list[Job]] = {}

    @property
    def holds_samples(self) -> bool:
        return any(self._held_samples.values())

    @property
    def held_samples(self) -> list[Job]:
        return [sample for samples in self._held_samples.values() for sample in samples]

    def restart(self) -> None:
        """Resets the count, before the jobs are added again. Held samples go on waiting."""
        self.remaining = 0

    def add(self, job: Job) -> None:
        self.remaining += 1
        if job.entry.version:
            self._held_samples.setdefault(job.entry.version, [])

    def finish(self, job: Job) -> None:
        self.remaining -= 1
        if job.entry.version:
            # If publishing failed, the worker tells the samples that their version is gone.
            for sample in self._held_samples.pop(job.entry.version):
                sample.lane.retry(sample)

    def will_publish(self, version: str) -> bool:
        return version in self._held_samples

    def hold(self, sample: Job, version: str) -> None:
        self._held_samples[version].append(sample)

    def fail_samples(self, error: WarmloopError) -> None:
        for samples in self._held_samples.values():
            while samples:
                sample = samples.pop()
                if sample.pending:
                    sample.lane.fail(sample, error)
