"""One run's requests, in order.

The run's state is its snapshot plus the jobs kept here. Whenever it gets a slot, they are all sent again.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import anyio
import structlog

from engine.placement.interface import Link
from engine.records.errors import ServerError, WarmloopError, WorkerLostError
from engine.records.requests import RunReady, StartRun
from engine.records.training import Logprobs, Save, Stepped
from engine.records.weights import Stored
from engine.records.wire import Result
from engine.scheduling.commands import changes_run, checkpoint_of, conclude, to_command, with_path
from engine.scheduling.futures import Future
from engine.scheduling.job import Attempt, Job, Waiting
from engine.scheduling.lane import Lane, LaneContext
from engine.store import Run

FIRST_SEQ = 0  # of the request that creates a run
_RECENT_LOSSES = 200

log = structlog.get_logger()


def request_id_of(run_id: str, seq: int) -> str:
    return f"{run_id}:{seq}"


class TrainingLane(Lane):
    def __init__(
        self, run: Run, wake: Callable[[], None], on_failed_create: Callable[[], None], context: LaneContext
    ) -> None:
        super().__init__(run.id, run.owner, wake, context, context.admission.training)
        self.run = run
        self.last_seq = run.last_seq
        self.step: int | None = None
        self.losses: deque[float] = deque(maxlen=_RECENT_LOSSES)  # per token
        self.changed_at: float | None = None  # when the run first differed from its snapshot
        self._on_failed_create = on_failed_create
        self._link: Link | None = None
        self._journal: dict[Job, None] = {}  # pending jobs and those to replay, in order
        self._replaying: set[Job] = set()
        self._to_replay = 0  # jobs at the worker or queued that already have their outcome
        self._unbuilt: dict[str, list[Job]] = {}  # versions that a replay has yet to publish, and their samples
        self._has_versions = False  # that may be only in the worker's memory
        self._fault: ServerError | None = None
        self._snapshotting = anyio.Lock(fast_acquire=True)

    @property
    def is_needed(self) -> bool:
        return bool(self.pending) or any(self._unbuilt.values())

    def add(self, job: Job) -> Future:
        self._journal[job] = None
        future = super().add(job)
        if self._fault:
            self.fail_pending(self._fault)
        return future

    def add_replay(self, job: Job) -> None:
        self._journal[job] = None
        self._queue_replay(job)

    def open(self, link: Link) -> None:
        self._link, self.is_open = link, True
        first = self._queue[0] if self._queue else None
        if first and isinstance(first.request, StartRun):
            self._queue.popleft()
            del self.pending[first], self._journal[first]
            self._context.futures.end(first, RunReady(self.run.id), replayable=False)
        self.offer()

    def recall(self) -> None:
        super().recall()
        self._link, self._fault, self._has_versions = None, None, False
        self.changed_at = None
        self._queue.clear()
        self._to_replay = 0
        for job in self._journal:
            if job.pending:
                self._queue.append(job)
            else:
                self._queue_replay(job)
        if not self.is_needed:
            self._clear_suspects()

    def head(self) -> Job | None:
        while self._queue and self._queue[0] not in self._journal:
            self._queue.popleft()
        if not self.is_open or self._fault or not self._queue:
            return None
        job = self._queue[0]
        # A replay can fail, on a damaged checkpoint for example. Nothing may show a state that followed that.
        if (job.pending or job.entry.version) and self._replaying:
            return None
        return job

    def holds_back(self, sample: Job) -> bool:
        """Keep a sample until its version has been published again, if it has to be."""
        waiting = self._unbuilt.get(sample.entry.version or "")
        if waiting is None:
            return False
        if self._fault:
            sample.lane.fail(sample, self._fault)
        else:
            waiting.append(sample)
            self._wake()
        return True

    def fail(self, job: Job, error: WarmloopError) -> None:
        super().fail(job, error)
        del self._journal[job]
        if job.entry.request_id == request_id_of(self.run.id, FIRST_SEQ):
            self._on_failed_create()

    def fail_pending(self, error: WarmloopError) -> None:
        for waiting in self._unbuilt.values():
            while waiting:
                if (sample := waiting.pop()).pending:
                    sample.lane.fail(sample, error)
        self._clear_suspects()
        super().fail_pending(error)

    def give_up(self, error: WarmloopError) -> None:
        """The run cannot be rebuilt. It is tried again when it next gets a slot."""
        self._fault = ServerError(
            f"the run could not be rebuilt ({error}): make a new training client from its last checkpoint"
        )
        self.fail_pending(self._fault)

    def erase(self) -> None:
        """Drop the journal of a run that is closed."""
        entries, self._journal = [job.entry for job in self._journal], {}
        self._context.store.journal.drop(entries)

    def explain(self, job: Job) -> Waiting:
        if self.is_open and self._to_replay and job not in self.in_flight:
            return Waiting("paused_capacity", f"the run is being rebuilt: {self._to_replay} requests left to replay")
        return super().explain(job)

    async def snapshot(self, leaving: bool) -> None:
        """Save the run as of the last job sent, and cut the journal there. If that fails, the journal still holds."""
        async with self._snapshotting:
            link, store = self._link, self._context.store
            queued = set(self._queue)
            covered = [job for job in self._journal if job not in queued]
            self.changed_at = None
            if link is None or self._fault or not (covered or (leaving and self._has_versions)):
                return
            attempts = list(self.in_flight.values())
            folder = store.folders.new()
            save = Save(self.tenant, str(folder), "gradients", "all" if leaving else "recent")
            try:
                stored = await link.send(save, user=self.owner).result()
                assert isinstance(stored, Stored)
                for attempt in attempts:
                    await attempt.ended.wait()
                if self._link is link and not self._fault:
                    self._commit_snapshot(stored, covered)
            except WarmloopError as error:
                log.warning("snapshot failed", run=self.tenant, reason=str(error))
                self.changed_at = self.changed_at or time.monotonic()
            finally:
                store.folders.abandon(folder)

    def _commit_snapshot(self, stored: Stored, covered: list[Job]) -> None:
        store = self._context.store
        with store.database.transaction():
            store.runs.set_snapshot(self.run, stored)
            store.journal.drop(job.entry for job in covered)
        for job in covered:
            self._journal.pop(job, None)
        self._context.metrics.snapshots.inc()
        self._context.metrics.snapshot_bytes.inc(stored.size_bytes)

    def _send(self, job: Job) -> Attempt:
        assert self._link is not None
        store = self._context.store
        request = job.request or store.journal.request(job.entry)
        if not job.pending:
            self._replaying.add(job)
            self.changed_at = -math.inf  # a snapshot is due at once, or frequent crashes would let the journal grow
        elif changes_run(request):
            self.changed_at = self.changed_at or time.monotonic()
        command = to_command(request, job.entry, self.run, store)
        return Attempt(
            self._link.send(command, user=self.owner), Path(command.folder) if isinstance(command, Save) else None
        )

    async def _follow(self, job: Job, attempt: Attempt) -> None:
        answer: Result | WarmloopError
        try:
            answer = await attempt.call.result()
        except WarmloopError as error:
            answer = error
        if self.in_flight.get(job) is attempt and not isinstance(answer, WorkerLostError):
            self._end_attempt(job)
            self._context.admission.quarantine.clear(job)
            job.strikes = 0
            self._has_versions |= job.entry.version is not None
            if job.pending:
                self._end(job, answer)
            else:
                self._end_replay(job, answer)
            self._refill()
        if attempt.folder:
            self._context.store.folders.abandon(attempt.folder)

    def _end(self, job: Job, answer: Result | WarmloopError) -> None:
        assert job.request is not None
        if isinstance(answer, WarmloopError):
            self.fail(job, with_path(checkpoint_of(job.request, self.run), answer))
            return
        outcome, write_rows = conclude(job.request, job.entry, answer, self.run, self._context.store)
        replayable = changes_run(job.request)
        if isinstance(answer, Logprobs):
            self._context.metrics.trained_tokens.inc(job.entry.tokens)
            if replayable:
                self.losses.append(answer.loss / job.entry.tokens)
        elif isinstance(answer, Stepped):
            self.step = answer.step
        del self.pending[job]
        if not (self._context.futures.end(job, outcome, replayable=replayable, write_rows=write_rows) and replayable):
            del self._journal[job]

    def _end_replay(self, job: Job, answer: Result | WarmloopError) -> None:
        self._to_replay -= 1
        self._context.metrics.replayed.inc()
        if job.entry.version:
            # If that failed, the worker tells the samples that their version is gone.
            for sample in self._unbuilt.pop(job.entry.version):
                sample.lane.retry(sample)
        elif isinstance(answer, WarmloopError):
            self.give_up(answer)

    def _queue_replay(self, job: Job) -> None:
        self._queue.append(job)
        self._to_replay += 1
        if job.entry.version:
            self._unbuilt.setdefault(job.entry.version, [])

    def _end_attempt(self, job: Job) -> None:
        super()._end_attempt(job)
        self._replaying.discard(job)

    def _clear_suspects(self) -> None:
        for job in self._journal:
            self._context.admission.quarantine.clear(job)
