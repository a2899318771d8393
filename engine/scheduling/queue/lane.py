"""A lane is one tenant's queue for training or for sampling. This module holds what the two kinds share."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from anyio.abc import TaskGroup

from engine.records.errors import Failure, WarmloopError
from engine.records.wire import Result
from engine.runtime.interface import Link
from engine.scheduling.accounts.allowances import Allowances
from engine.scheduling.accounts.disk_quota import DiskQuota
from engine.scheduling.accounts.presence import Presence
from engine.scheduling.queue.admission import Admission, AdmissionWindow
from engine.scheduling.queue.futures import Future, Futures
from engine.scheduling.queue.job import Attempt, Job, Waiting
from engine.scheduling.queue.metering import Meter
from engine.scheduling.queue.metrics import QueueMetrics
from engine.store import Store


@dataclass
class Route:
    """The destination of a model's samples: the link to its published proxy URL, if it has one."""

    link: Link | None = None
    epoch: int = 0


@dataclass(frozen=True)
class LaneContext:
    """The services that all of a model's lanes share."""

    base_model: str
    store: Store
    allowances: Allowances
    presence: Presence
    disk_quota: DiskQuota
    meter: Meter
    futures: Futures
    admission: Admission
    metrics: QueueMetrics
    route: Route
    tasks: TaskGroup
    tempers_logprobs: bool


class Lane(ABC):
    """A queue of jobs, with those of them that are at the worker. Admission decides when its head is sent."""

    def __init__(
        self, tenant: str, owner: str, wake: Callable[[], None], context: LaneContext, window: AdmissionWindow
    ) -> None:
        self.tenant = tenant
        self.owner = owner
        self.base_model = context.base_model
        self.in_flight: dict[Job, Attempt] = {}
        # This is an ordered set, in the order in which the jobs were accepted.
        self.pending: dict[Job, None] = {}
        self._queue: deque[Job] = deque()
        self._wake = wake
        self._context = context
        self._window = window
        self._isolation = context.admission.quarantine.isolation

    @property
    def weight(self) -> float:
        return self._context.allowances.of(self.owner).weight

    @property
    def is_running(self) -> bool:
        return bool(self.in_flight)

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """Whether the lane sends its jobs."""

    @abstractmethod
    def pause(self) -> None:
        """Stops sending jobs. Answers to the jobs in flight still count."""

    @abstractmethod
    def recall(self) -> None:
        """Closes the lane, and queues the jobs in flight again. Their answers will be ignored."""

    @abstractmethod
    def cancel(self, job: Job) -> None:
        """Fails the job without any effect, unless it is too late for that."""

    @abstractmethod
    def head(self) -> Job | None:
        """Returns the next job to send, or None if none can be sent now."""

    @abstractmethod
    def _send(self, job: Job) -> Attempt: ...

    @abstractmethod
    async def _follow(self, job: Job, attempt: Attempt) -> None:
        """Waits for the worker's answer and acts on it. Without an answer, the job stays in flight until `recall`."""

    def add(self, job: Job) -> Future:
        future = self._context.futures.open(job)
        # Only the first job asks for a slot. Later jobs share that request, and a refusal fails them all.
        if not self.pending:
            self._wake()
        self.pending[job] = None
        self._queue.append(job)
        self.offer()
        return future

    def offer(self) -> None:
        """Tells admission that the lane may have a job to send."""
        self._window.offer(self)

    def retry(self, job: Job) -> None:
        """Queues a job again that was held elsewhere."""
        self._queue.append(job)
        self.offer()

    def send_head(self) -> None:
        job = self._queue.popleft()
        if job.pending:
            self._context.metrics.wait_s.observe(time.monotonic() - job.accepted_at)
        attempt = self.in_flight[job] = self._send(job)
        self._context.tasks.start_soon(self._follow, job, attempt)

    def fail(self, job: Job, error: WarmloopError) -> None:
        """Fails a pending job that is not at the worker."""
        del self.pending[job]
        self._context.admission.quarantine.clear(job)
        self._context.futures.end(job, Failure.of(error), replayable=False)

    def fail_pending(self, error: WarmloopError) -> None:
        for job in [job for job in self.pending if job not in self.in_flight]:
            self.fail(job, error)
        self._refill()

    def explain(self, job: Job) -> Waiting:
        if job in self.in_flight:
            return Waiting("active")
        if not self._isolation.admits(job):
            return Waiting("paused_capacity", "two replicas were lost with this request, so it waits to be tried apart")
        if not self.is_open:
            return Waiting("paused_capacity", self._context.admission.obstacle or "the model is being loaded")
        if self._context.admission.quarantine.is_shut:
            return Waiting("paused_capacity", self._context.admission.obstacle)
        if self._window.user_count > 1:
            others = self._window.user_count - 1
            return Waiting("paused_rate_limit", f"you have your share of the device, beside {others} other user(s)")
        return Waiting("paused_capacity", "the device is busy with your earlier requests")

    async def _answer_to(self, job: Job, attempt: Attempt) -> Result | WarmloopError:
        """Returns the worker's result or error. Its device time is charged even if the job has been recalled."""
        try:
            return await attempt.call.result()
        except WarmloopError as error:
            return error
        finally:
            if attempt.call.device_s:
                self._context.meter.add(job, device_s=attempt.call.device_s)

    def _end_attempt(self, job: Job) -> None:
        self.in_flight.pop(job).ended.set()
        self._window.release(job)

    def _end_all_attempts(self) -> None:
        for job in list(self.in_flight):
            self._end_attempt(job)
        self._refill()

    def _refill(self) -> None:
        self._context.admission.refill(self._window, self)
