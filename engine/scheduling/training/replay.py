"""Tracks the rebuilding of a run: its finished jobs are sent again, on top of its snapshot.

A published version that was only in the lost worker's memory comes back when its job is replayed. Until then, its
samples are held here.
"""

from engine.records.errors import WarmloopError
from engine.scheduling.queue.job import Job


class Replay:
    def __init__(self) -> None:
        self.remaining = 0  # jobs, queued or in flight
        self.in_flight: set[Job] = set()
        self._held_samples: dict[str, list[Job]] = {}  # by version that is yet to be published again

    @property
    def holds_samples(self) -> bool:
        return any(self._held_samples.values())

    @property
    def held_samples(self) -> list[Job]:
        return [sample for samples in self._held_samples.values() for sample in samples]

    def restart(self) -> None:
        """Before the jobs are added again. Held samples go on waiting."""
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
                if (sample := samples.pop()).pending:
                    sample.lane.fail(sample, error)
