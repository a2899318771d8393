"""A request on its way through a lane."""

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
from engine.store.journal import Entry


class Waiting(NamedTuple):
    """Why a request has no outcome yet, in the SDK's terms."""

    state: Literal["active", "paused_capacity", "paused_rate_limit"]
    reason: str | None = None


class JobLane(Protocol):
    """What can be asked of the lane that a job is in."""

    tenant: str
    owner: str
    base_model: str

    def explain(self, job: "Job") -> Waiting: ...

    def fail(self, job: "Job", error: WarmloopError) -> None: ...

    def cancel(self, job: "Job") -> None: ...

    def retry(self, job: "Job") -> None: ...


@dataclass(eq=False, slots=True)
class Job:
    entry: Entry
    lane: JobLane
    request: Request | None  # None once it has an outcome: a replay reads it from the journal
    pending: bool = True  # False once it has an outcome; if it is sent after that, it is being replayed
    accepted_at: float = field(default_factory=time.monotonic)
    replacement: Request | None = None  # to replay in place of the journal's request, which a full disk kept
    strikes: int = 0  # workers that died while running it alone
    path: str | None = None  # of the checkpoint that it samples
    on_progress: Callable[[Progress], None] | None = None
    has_streamed: bool = False
    is_cancelled: bool = False  # while in flight: the worker has yet to say whether the cancel came in time


@dataclass(eq=False, slots=True)
class Attempt:
    """One sending of a job to a worker. After a crash, the job gets another."""

    call: Pending
    folder: Path | None = None  # that the worker writes
    ended: asyncio.Event = field(default_factory=asyncio.Event)
