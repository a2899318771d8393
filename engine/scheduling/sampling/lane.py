"""A sampling lane sends one tenant's samples. They have no order and change nothing, so a lost one is sent again."""

from collections.abc import Callable

import anyio
from msgspec.structs import replace

from engine.records.errors import CANCELLED, ServerError, StaleEpochError, UserError, WarmloopError, WorkerLostError
from engine.records.sampling import Progress, Sample, Samples
from engine.scheduling.queue.commands import with_path
from engine.scheduling.queue.job import Attempt, Job
from engine.scheduling.queue.lane import Lane, LaneContext
from engine.scheduling.queue.stream import StreamedTokens
from engine.scheduling.sampling.recording import top_to_ask_for, with_records

# A lost sample is sent again once the loss has been dealt with, or else after this long. One that was only refused as
# stale may have no loss to wait for.
_LOST_DELAY_S = 5.0
_STALE_DELAY_S = 0.5


class SamplingLane(Lane):
    def __init__(
        self,
        tenant: str,
        owner: str,
        wake: Callable[[], None],
        is_held_back: Callable[[Job], bool],
        context: LaneContext,
    ) -> None:
        super().__init__(tenant, owner, wake, context, context.admission.sampling)
        self._is_held_back = is_held_back
        # These jobs wait for room in isolation, outside the queue so that the others can pass them.
        self._isolated: list[Job] = []
        self._is_open = False

    @property
    def is_open(self) -> bool:
        return self._is_open

    def open(self) -> None:
        self._is_open = True
        self.offer()

    def pause(self) -> None:
        self._is_open = False

    def recall(self) -> None:
        recalled = list(self.in_flight.items())
        self.pause()
        self._end_all_attempts()
        for job, attempt in reversed(recalled):
            attempt.call.cancel()
            self._queue.appendleft(job)

    def resend_lost(self) -> list[Job]:
        """Has the jobs that were lost with a replica queued again, once the caller yields, and returns them."""
        lost = [job for job, attempt in self.in_flight.items() if attempt.call.is_lost and not attempt.ended.is_set()]
        for job in lost:
            self.in_flight[job].ended.set()
        return lost

    def cancel(self, job: Job, error: WarmloopError | None = None) -> None:
        if attempt := self.in_flight.get(job):
            attempt.call.cancel()
            self._end_attempt(job)
        if job.pending:
            self.fail(job, error or UserError(CANCELLED))
            self._refill()

    def head(self) -> Job | None:
        if self._isolated and self._isolation.has_room:
            self._queue.extendleft(reversed(self._isolated))
            self._isolated.clear()
        while self.is_open and self._context.route.link and self._queue:
            job = self._queue[0]
            if job.pending and not self._is_held_back(job):
                if self._isolation.admits(job):
                    return job
                self._isolated.append(job)
            self._queue.popleft()
        return None

    def _send(self, job: Job) -> Attempt:
        route = self._context.route
        assert route.link is not None and isinstance(job.request, Sample)
        command = replace(
            job.request,
            tenant=self.tenant,
            epoch=route.epoch,
            user_weight=self._context.allowances.of(job.owner).weight,
            top_logprobs=top_to_ask_for(job.request),
            # Tempering changes nothing at temperature 1, and at 0 it would make every logprob 0 or minus infinity.
            is_tempered=self._context.tempers_logprobs and job.request.params.temperature not in (0, 1),
            is_suspect=job.crashes > 0,
            isolated_on=self._isolation.replica if job in self._isolation.jobs else None,
        )
        return Attempt(route.link.send(command, self._listen(job) if job.on_progress else None, user=job.owner))

    async def _follow(self, job: Job, attempt: Attempt) -> None:
        answer = await self._answer_to(job, attempt)
        if isinstance(answer, WorkerLostError):
            # Meanwhile the loss is dealt with: the job is recalled, or the run whose version it needs is parked.
            with anyio.move_on_after(_STALE_DELAY_S if isinstance(answer, StaleEpochError) else _LOST_DELAY_S):
                await attempt.ended.wait()
        if self.in_flight.get(job) is not attempt:
            return
        self._end_attempt(job)
        if isinstance(answer, WorkerLostError):
            self._queue.appendleft(job)
        elif isinstance(answer, WarmloopError):
            self.fail(job, with_path(job.path, answer))
        else:
            assert isinstance(answer, Samples) and isinstance(job.request, Sample)
            del self.pending[job]
            self._context.admission.quarantine.clear(job)
            self._context.metrics.sampled_tokens.inc(sum(len(one.tokens) for one in answer.completions))
            self._context.futures.end(job, with_records(job.request, answer), replayable=False)
        self._refill()

    def _listen(self, job: Job) -> Callable[[Progress], None]:
        """Returns what takes a new attempt's progress, and passes on the part that the client has not had."""
        job.stream = job.stream or StreamedTokens()
        news_in = job.stream.listen()

        def on_progress(progress: Progress) -> None:
            if not (job.pending and job.on_progress):
                return
            try:
                if news := news_in(progress):
                    job.on_progress(news)
            except ServerError as error:
                self.cancel(job, error)

        return on_progress
