"""A training lane sends one run's requests to the trainer, in order.

The run's state is its snapshot plus the jobs in its journal. Whenever the run gets a slot, those jobs are all sent
again. That is also how a cancelled request's half-made gradient is taken out.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from engine.records.accumulation import Accumulation
from engine.records.errors import CANCELLED, AbortedError, ServerError, UserError, WarmloopError, WorkerLostError
from engine.records.requests import LoadCheckpoint, RunReady, SaveCheckpoint, StartRun
from engine.records.training import DropGradient, ForwardBackward, Logprobs, OptimStep, Save
from engine.records.weights import AdapterSpec
from engine.records.wire import Result
from engine.runtime.interface import Link, Pending
from engine.scheduling.queue.commands import (
    adds_gradient,
    attach_command,
    changes_run,
    checkpoint_of,
    conclude,
    ends_gradient,
    to_command,
    with_path,
)
from engine.scheduling.queue.futures import Future
from engine.scheduling.queue.job import Attempt, Job, Waiting
from engine.scheduling.queue.lane import Lane, LaneContext
from engine.scheduling.training.accumulation import refusal_of_step, spoiled, with_late_failure
from engine.scheduling.training.history import HistoryRecorder
from engine.scheduling.training.journal import RunJournal
from engine.scheduling.training.phase import Broken, Closed, Open, Paused, Rebuilding, TrainingPhase
from engine.scheduling.training.replay import Replay
from engine.store import Run

# The request that creates a run has this number.
FIRST_SEQ = 0

# Each save holds a copy of the run in the worker's memory until it is written.
_SAVES_AT_ONCE = 4


def request_id_of(run_id: str, seq: int) -> str:
    return f"{run_id}:{seq}"


class TrainingLane(Lane):
    def __init__(
        self, run: Run, wake: Callable[[], None], on_failed_create: Callable[[], None], context: LaneContext
    ) -> None:
        super().__init__(run.id, run.owner, wake, context, context.admission.training)
        self.run = run
        self.last_seq = run.last_seq
        # This says whether the run's client has sent a request since this server started.
        self.has_heard_client = False
        self.accumulation = run.accumulation or Accumulation(has_earlier_batches=run.last_seq > FIRST_SEQ)
        self.journal = RunJournal()
        self.history = HistoryRecorder(run.id, context.store.history)
        self._phase: TrainingPhase = Closed()
        self._replay = Replay()
        self._on_failed_create = on_failed_create
        # A stale slot has an old spec, or has been dropped by the worker, and must be attached again.
        self._slot_is_stale = False
        self._saves_in_flight = 0
        # This is the journal position of the last job that is known to have run.
        self._answered_through = 0
        # Recalls are counted so that a snapshot which one of them overtakes is not kept.
        self.recalls = 0

    @property
    def is_open(self) -> bool:
        return isinstance(self._phase, Rebuilding | Open)

    @property
    def is_needed(self) -> bool:
        return bool(self.pending) or self._replay.holds_samples

    @property
    def held_samples(self) -> list[Job]:
        return self._replay.held_samples

    @property
    def link(self) -> Link | None:
        """The link to the trainer, for as long as the trainer holds a sound copy of the run."""
        return self._phase.link if isinstance(self._phase, Rebuilding | Open | Paused) else None

    def sent_jobs(self) -> list[Job]:
        """Returns the journal's jobs that the trainer has been sent, which a snapshot taken now would cover."""
        queued = set(self._queue)
        return [job for job in self.journal.jobs if job not in queued]

    def add(self, job: Job) -> Future:
        self.journal.jobs[job] = None
        future = super().add(job)
        if isinstance(self._phase, Broken):
            self.fail_pending(self._phase.error)
        return future

    def set_spec(self, spec: AdapterSpec) -> None:
        """Changes the adapter's spec. Only an untouched run may do so, to fit a checkpoint that it is about to load."""
        if spec != self.run.spec:
            self.run = replace(self.run, spec=spec)
            self._slot_is_stale = True
            self._replace_slot()

    def set_accumulation(self, accumulation: Accumulation) -> None:
        self.accumulation = accumulation
        with suppress(ServerError):  # On a full disk, it is stored with the next request that is accepted.
            self._context.store.runs.mark_failure(self.run.id, self.last_seq, accumulation)

    def add_replay(self, job: Job) -> None:
        """Queues a job that finished under an earlier server, so that it is replayed."""
        self.journal.jobs[job] = None
        self._queue.append(job)
        self._replay.add(job)
        self._answered_through = job.entry.position

    def open(self, link: Link) -> None:
        if isinstance(self._phase, Broken):
            return
        self._phase = Rebuilding(link) if self._replay.remaining else Open(link)
        first = self._queue[0] if self._queue else None
        if first and isinstance(first.request, StartRun):
            self._queue.popleft()
            del self.pending[first], self.journal.jobs[first]
            self._context.futures.end(first, RunReady(self.run.id), replayable=False)
        self._replace_slot()
        self.offer()

    def pause(self) -> None:
        if link := self.link:
            self._phase = Paused(link)

    def recall(self) -> None:
        self._phase = Closed()
        self.recalls += 1
        recalled = list(self.in_flight.items())
        self._end_all_attempts()
        for job, attempt in recalled:
            attempt.call.cancel()
            if job.is_cancelled and self._can_withdraw(job):
                self.fail(job, UserError(CANCELLED))
        self.journal.dirty_since = None
        self.journal.has_published = False
        self._queue.clear()
        self._replay.restart()
        for job in self.journal.jobs:
            self._queue.append(job)
            if not job.pending:
                self._replay.add(job)
        if not self.is_needed:
            self._clear_suspects()

    def cancel(self, job: Job) -> None:
        if not self._can_withdraw(job):
            return
        if attempt := self.in_flight.get(job):
            # The worker decides: it may have run the job, and later ones on top of it.
            job.is_cancelled = True
            attempt.call.cancel()
        else:
            self.fail(job, UserError(CANCELLED))
            self._refill()

    def head(self) -> Job | None:
        while self._queue and self._queue[0] not in self.journal.jobs:
            self._queue.popleft()
        if not self.is_open or self._slot_is_stale or not self._queue:
            return None
        job = self._queue[0]
        # A replay can fail, on a damaged checkpoint for example. So nothing that would reveal the run's state (a new
        # request, or a version published again) is sent until the replays before it have succeeded.
        if (job.pending or job.entry.version) and self._replay.in_flight:
            return None
        if self._saves_in_flight >= _SAVES_AT_ONCE and isinstance(job.request, SaveCheckpoint):
            return None
        return job if self._isolation.admits(job) else None

    def holds_back(self, sample: Job) -> bool:
        """Takes a sample over if its version has to be published again first, and returns whether it did."""
        version = sample.entry.version
        if version is None or not self._replay.will_publish(version):
            return False
        if isinstance(self._phase, Broken):
            sample.lane.fail(sample, self._phase.error)
        else:
            if not self.is_needed:
                self._wake()
            self._replay.hold(sample, version)
        return True

    def fail(self, job: Job, error: WarmloopError) -> None:
        self._account_for_failure(job, str(error))
        super().fail(job, error)
        del self.journal.jobs[job]
        if job.entry.request_id == request_id_of(self.run.id, FIRST_SEQ):
            self._on_failed_create()

    def fail_pending(self, error: WarmloopError) -> None:
        self._replay.fail_samples(error)
        self._clear_suspects()
        # The newest goes first. Otherwise a batch would turn the step behind it into a drop, which then fails too.
        for job in [job for job in reversed(self.pending) if job not in self.in_flight]:
            self.fail(job, error)
        self._refill()

    def give_up(self, cause: WarmloopError) -> None:
        """Fails all requests because the run cannot be rebuilt. Rebuilding is tried again after the next recall."""
        error = ServerError(
            f"the run could not be rebuilt ({cause}): make a new training client from its last checkpoint"
        )
        self._phase = Broken(error)
        self.fail_pending(error)

    def explain(self, job: Job) -> Waiting:
        if isinstance(self._phase, Rebuilding) and job not in self.in_flight:
            left = self._replay.remaining
            return Waiting("paused_capacity", f"the run is being rebuilt: {left} requests left to replay")
        return super().explain(job)

    def _send(self, job: Job) -> Attempt:
        link, store = self.link, self._context.store
        assert link is not None
        request = job.replacement or job.request or store.journal.request(job.entry)
        if not job.pending:
            self._replay.in_flight.add(job)
            # A snapshot follows each replay, or else frequent crashes would let the journal grow without bound.
            self.journal.mark_overdue()
        elif changes_run(request):
            self.journal.mark_dirty()
        command = to_command(request, job.entry, self.run, store)
        if isinstance(command, ForwardBackward):
            is_suspect = job.crashes > 0
            command = replace(command, user_weight=self.weight, position=job.entry.position, is_suspect=is_suspect)
        elif isinstance(command, OptimStep):
            # The step is sent without waiting for its batches, so only the worker can hold it back if one fails.
            command = replace(command, needs=tuple(batch.entry.position for batch in self._unanswered_batches()))
        folder = None
        if isinstance(command, Save):
            self._saves_in_flight += 1
            folder = Path(command.folder)
        return Attempt(link.send(command, user=self.owner), folder, None if job.pending else request)

    async def _follow(self, job: Job, attempt: Attempt) -> None:
        answer = await self._answer_to(job, attempt)
        if isinstance(job.request, OptimStep) and not isinstance(answer, WarmloopError):
            # A step's batches are taken first. The history needs their losses, and if the worker dropped the step for
            # one that failed, that failure names the cause.
            for batch, earlier in list(self.in_flight.items()):
                if batch.entry.position < job.entry.position and adds_gradient(batch.request):
                    await earlier.ended.wait()
        is_current = self.in_flight.get(job) is attempt
        if is_current and isinstance(answer, AbortedError):
            self._rebuild_without(job)
        elif is_current and not isinstance(answer, WorkerLostError):
            self._end_attempt(job)
            self._context.admission.quarantine.clear(job)
            job.strikes = 0
            self.journal.has_published |= job.entry.version is not None
            if job.pending:
                self._end(job, answer)
            else:
                self._end_replay(job, attempt, answer)
            if job in self.journal.jobs:
                self.journal.replay_s += attempt.call.device_s
            self._refill()
        if attempt.folder:
            self._context.store.folders.abandon(attempt.folder)

    def _unanswered_batches(self) -> list[Job]:
        """Returns the batches at the worker that no step has followed."""
        since_step = takewhile(lambda job: not ends_gradient(job.request), reversed(self.in_flight))
        return [job for job in since_step if adds_gradient(job.request)]

    def _account_for_failure(self, job: Job, cause: str) -> None:
        """Makes sure that no step applies a gradient which the failure of an accepted job has made wrong."""
        state = self.accumulation
        if isinstance(job.request, OptimStep | LoadCheckpoint):
            state = replace(state, has_earlier_batches=True)  # The gradient that it would have ended stays.
        elif isinstance(job.request, DropGradient) or adds_gradient(job.request):
            later = takewhile(lambda other: other is not job, reversed(self.pending))
            if endings := [other for other in later if ends_gradient(other.request)]:
                self._refuse_step(endings[-1], cause)
            elif isinstance(job.request, DropGradient):
                state = spoiled(state, cause)
            else:
                state = with_late_failure(state, int(job.entry.request_id.rpartition(":")[2]), cause)
        if state != self.accumulation:
            self.set_accumulation(state)

    def _refuse_step(self, job: Job, cause: str) -> None:
        """Turns a queued optimizer step into a request that drops the gradient, in the stored journal too."""
        if isinstance(job.request, OptimStep):
            job.request = DropGradient(self.run.id, refusal_of_step(cause))
            try:
                self._context.store.journal.replace_request(job.entry, job.request)
            except ServerError:
                job.replacement = job.request
                self.journal.mark_overdue()

    def _can_withdraw(self, job: Job) -> bool:
        """Returns whether the job can still be cancelled without a trace.

        Answers can overtake each other, and a later job that has run may already have shown this one's effect.
        """
        return job.pending and job.entry.position > self._answered_through

    def _rebuild_without(self, job: Job) -> None:
        """Fails a job that was cancelled with part of its gradient added, and replays the run without it."""
        link = self.link if self.is_open else None
        has_published = self.journal.has_published
        self._end_attempt(job)
        self.fail(job, UserError(CANCELLED))
        self.recall()
        if link:
            # The worker has dropped the slot, but it still holds the run's versions.
            self.journal.has_published = has_published
            self._slot_is_stale = True
            self.open(link)

    def _replace_slot(self) -> None:
        """Attaches the run again from its snapshot, if its slot is stale."""
        if self._slot_is_stale and self.is_open and (link := self.link):
            attach = link.send(attach_command(self.tenant, self._context.store), user=self.owner)
            self._context.tasks.start_soon(self._follow_attach, attach, link)

    async def _follow_attach(self, attach: Pending, link: Link) -> None:
        try:
            await attach.result()
        except WarmloopError as error:
            if self.link is link and not isinstance(error, WorkerLostError):
                self.give_up(error)
        else:
            self._slot_is_stale = False
            self.offer()

    def _end(self, job: Job, answer: Result | WarmloopError) -> None:
        assert job.request is not None
        if isinstance(answer, WarmloopError):
            self.fail(job, with_path(checkpoint_of(job.request, self.run), answer))
            return
        self._answered_through = max(self._answered_through, job.entry.position)
        outcome, write_rows = conclude(job.request, job.entry, answer, self.run, self._context.store)
        replayable = changes_run(job.request)
        if isinstance(answer, Logprobs):
            self._context.metrics.trained_tokens.inc(job.entry.tokens)
        write_history = self.history.record(job.request, job.entry.position, answer)
        del self.pending[job]
        stored = self._context.futures.end(
            job, outcome, replayable=replayable, write_rows=write_rows, write_history=write_history
        )
        if not (stored and replayable):
            del self.journal.jobs[job]

    def _end_replay(self, job: Job, attempt: Attempt, answer: Result | WarmloopError) -> None:
        self._context.metrics.replayed.inc()
        self._replay.finish(job)
        if attempt.replayed and not isinstance(answer, WarmloopError):
            self.history.record_replay(attempt.replayed, job.entry.position, answer)
        if isinstance(answer, WarmloopError) and not job.entry.version:
            self.give_up(answer)
        elif isinstance(self._phase, Rebuilding) and not self._replay.remaining:
            self._phase = Open(self._phase.link)

    def _end_attempt(self, job: Job) -> None:
        if self.in_flight[job].folder:
            self._saves_in_flight -= 1
        super()._end_attempt(job)
        self._replay.in_flight.discard(job)

    def _clear_suspects(self) -> None:
        for job in self.journal.jobs:
            self._context.admission.quarantine.clear(job)
