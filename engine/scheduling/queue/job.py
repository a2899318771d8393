"""A job is an accepted request on its way through a lane. It has at most one attempt in flight at a time."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from engine.records.errors import WarmloopError
from engine.records.requests import Request
from engine.records.sampling import Progress
from engine.runtime.interface import Pending
from engine.scheduling.queue.stream import StreamedTokens
from engine.store.journal import JournalEntry


class Waiting(NamedTuple):
    """The reason why a request has no outcome yet, in the SDK's terms."""

    state: Literal["active", "paused_capacity", "paused_rate_limit"]
    reason: str | None = None


class JobLane(Protocol):
    """The part of a lane's interface that the holder of one of its jobs may use."""

    tenant: str
    owner: str
    base_model: str

    def explain(self, job: "Job") -> Waiting: ...

    def fail(self, job: "Job", error: WarmloopError) -> None: ...

    def cancel(self, job: "Job") -> None: ...

    def retry(self, job: "Job") -> None: ...

    def offer(self) -> None: ...


@dataclass(eq=False, slots=True)
class Job:
    """An accepted request, together with its place in the journal and in a lane."""

    entry: JournalEntry
    lane: JobLane
    # This user sent it. That is the lane's owner, unless the job samples another user's running full fine-tune.
    owner: str
    # This is None once the job has an outcome. A replay reads the request from the journal.
    request: Request | None
    # This is False once the job has an outcome. A job that is sent after that is being replayed.
    pending: bool = True
    accepted_at: float = field(default_factory=time.monotonic)
    # This is replayed in place of the journal's request, which a full disk kept from being replaced.
    replacement: Request | None = None
    # These count the workers that have died while they had this job, and those among them that had no other suspect.
    crashes: int = 0
    strikes: int = 0
    # This is the path of the checkpoint that the job samples.
    path: str | None = None
    on_progress: Callable[[Progress], None] | None = None
    # This is what the client has received of the job's stream, over all its attempts.
    stream: StreamedTokens | None = None
    # The job was cancelled in flight, and the worker has yet to say whether that came in time.
    is_cancelled: bool = False


@dataclass(eq=False, slots=True)
class Attempt:
    """One sending of a job to a worker. After a crash, the job gets another."""

    call: Pending
    # A save has the worker write this folder.
    folder: Path | None = None
    # A replay sent this request, which its job no longer holds.
    replayed: Request | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
