"""Every acknowledged request has a future. It ends once, and its outcome is stored before any client sees it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.records.errors import Failure, NotFoundError, OverloadedError, ServerError, WarmloopError
from engine.records.requests import CheckpointSaved, Outcome
from engine.records.sampling import Sample, Samples
from engine.scheduling.accounts.allowances import Allowances
from engine.scheduling.accounts.disk_quota import DiskQuota, result_bytes
from engine.scheduling.accounts.presence import Presence
from engine.scheduling.queue.job import Job, Waiting
from engine.scheduling.queue.metering import Meter
from engine.scheduling.settings import SchedulingSettings
from engine.store import Store
from engine.store.journal import JournalEntry
from engine.store.sessions import STOPPED

_LOST = Failure("server", "the request ran, but the disk was full and its result could not be kept")


@dataclass(eq=False, slots=True)
class Future:
    """What a client polls for. It has a job while its request is pending, and an outcome afterwards."""

    session_id: str
    note: bytes | None
    job: Job | None = None
    outcome: Outcome | None = None
    # This much of its owner's disk quota is reserved until the outcome is stored.
    set_aside_bytes: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def waiting(self) -> Waiting:
        """The reason why there is no outcome yet."""
        assert self.job is not None
        return self.job.lane.explain(self.job)


class _Ending(NamedTuple):
    """All that is stored when a request ends."""

    entry: JournalEntry
    outcome: Outcome
    # The request is to stay in the journal.
    replayable: bool = False
    write_history: Callable[[], None] | None = None


class Futures:
    """The futures of all models. Pending ones are in memory, and ended ones are in the store."""

    def __init__(
        self,
        settings: SchedulingSettings,
        store: Store,
        presence: Presence,
        allowances: Allowances,
        disk_quota: DiskQuota,
        meter: Meter,
    ) -> None:
        self._settings = settings
        self._store = store
        self._presence = presence
        self._allowances = allowances
        self._disk_quota = disk_quota
        self._meter = meter
        self._pending: dict[str, Future] = {}
        # These samples have ended, and the next poll stores them all in one transaction.
        self._unwritten: dict[str, Future] = {}
        # Stored samples stay here until `tidy`, so that their polls need not read them back.
        self._just_written: dict[str, Future] = {}
        # A full disk refused these outcomes.
        self._unstored: dict[str, _Ending] = {}
        self._count_by_owner: Counter[str] = Counter()
        self._bytes_by_owner: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._pending)

    def check_room(self, owner: str, arriving: int = 0) -> None:
        """Raises `OverloadedError` if the owner has too much pending.

        `arriving` counts their requests that have been let in and have no future yet.
        """
        count = self._count_by_owner[owner] + arriving
        size_gb = self._bytes_by_owner[owner] / 1e9
        most = self._allowances.quota(owner, "max_queued_requests")
        largest = self._allowances.quota(owner, "max_queued_gb")
        if count >= most.limit or size_gb >= largest.limit:
            raise OverloadedError(
                f"you have {count} requests of {size_gb:.2f} GB pending, which is your limit "
                f"({(most if count >= most.limit else largest).origin}): try again when some have finished"
            )

    def open(self, job: Job) -> Future:
        future = self._pending[job.entry.request_id] = Future(job.entry.session_id, job.entry.note, job)
        self._count_by_owner[job.owner] += 1
        self._bytes_by_owner[job.owner] += job.entry.size_bytes
        if job.entry.position and isinstance(job.request, Sample):
            future.set_aside_bytes = result_bytes(job.request)
            self._disk_quota.set_aside[job.owner] += future.set_aside_bytes
        return future

    def find(self, request_id: str) -> Future | None:
        future = self._pending.get(request_id) or self._unwritten.get(request_id) or self._just_written.get(request_id)
        if future:
            return future
        if request_id in self._unstored:
            entry, outcome, *_ = self._unstored[request_id]
            return Future(entry.session_id, entry.note, outcome=outcome)
        stored = self._store.journal.future(request_id)
        return Future(stored.session_id, stored.note, outcome=stored.decoded() or _LOST) if stored else None

    def known(self, request_ids: list[str]) -> set[str]:
        """Returns those of a client's request ids that `find` would find."""
        return {*self._store.journal.known(request_ids), *(key for key in request_ids if key in self._unstored)}

    async def wait(self, request_id: str, user: str | None, timeout_s: float) -> Future:
        """Returns the future once it has ended or the time is up. With a `user`, only that user's futures are found."""
        future = self.find(request_id)
        client = self._presence.clients.get(future.session_id) if future else None
        if future is None or client is None or user not in (None, client.owner):
            raise NotFoundError(self._why_unknown(request_id, user))
        client.hear()
        if future.outcome is None:
            with client.polling(), suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await future.ended.wait()
        if future.outcome is not None:
            if request_id in self._unwritten:
                self.write_samples()
            await self._store.database.durable()
            client.fetched.append((client.awake_s, request_id))
        return future

    def cancel(self, request_id: str, user: str | None) -> None:
        """Cancels the request if it is pending and, where a `user` is given, is theirs. Its outcome says if it ran."""
        future = self._pending.get(request_id)
        if future and future.job and user in (None, future.job.owner):
            future.job.lane.cancel(future.job)

    def end(
        self,
        job: Job,
        outcome: Outcome,
        *,
        replayable: bool,
        write_rows: Callable[[], object] | None = None,
        write_history: Callable[[], None] | None = None,
    ) -> bool:
        """Ends the job's future, and stores the outcome in one transaction with `write_rows`.

        If that transaction raises, the job fails instead and this returns False. A `replayable` request stays in the
        journal. `write_history` runs in the outcome's transaction too, but on a full disk it waits with the outcome.
        """
        stored = True
        if write_rows is not None:
            try:
                with self._store.database.transaction():
                    # The quota is checked again, because the saves that were queued ahead of this one count by now.
                    if isinstance(outcome, CheckpointSaved):
                        self._disk_quota.check_saving(job.owner, outcome.path)
                    write_rows()
                    self._write(_Ending(job.entry, outcome, replayable, write_history))
            except WarmloopError as error:
                outcome = Failure.of(error)
                stored = replayable = False
                write_rows = write_history = None
        future = self._pending.pop(job.entry.request_id)
        if write_rows is None and job.entry.position:
            if isinstance(outcome, Samples):
                self._unwritten[job.entry.request_id] = future
            else:
                self._record(_Ending(job.entry, outcome, replayable, write_history))
        if job.entry.request_id not in self._unwritten:
            self._release_set_aside(future)
        self._meter.count(job, outcome)
        self._count_by_owner[job.owner] -= 1
        self._bytes_by_owner[job.owner] -= job.entry.size_bytes
        job.pending = False
        job.request = None
        future.outcome = outcome
        future.ended.set()
        return stored

    def record(self, entry: JournalEntry, outcome: Outcome) -> None:
        """Stores an outcome, or holds it in memory until the disk has room."""
        self._record(_Ending(entry, outcome))

    def write_samples(self) -> None:
        """Stores the samples that have ended.

        Nobody has seen them before this, so a crash only makes them run again.
        """
        ended = [
            (future.job.entry, future.outcome)
            for future in self._unwritten.values()
            if future.job and future.outcome and future.session_id in self._presence.clients
        ]
        for future in self._unwritten.values():
            self._release_set_aside(future)
        self._just_written |= self._unwritten
        self._unwritten.clear()
        if not ended:
            return
        try:
            with self._store.database.transaction():
                self._store.journal.set_outcomes(ended)
                self._store.journal.drop(entry for entry, _ in ended)
        except ServerError:
            for entry, outcome in ended:
                self.record(entry, outcome)

    def write_refused_records(self, session_id: str | None) -> None:
        """Stores the sampling records that a full disk refused, which are about to be used. Raises `ServerError`."""
        for entry, outcome, *_ in list(self._unstored.values()):
            if entry.session_id == session_id and isinstance(outcome, Samples) and outcome.records:
                self._write(_Ending(entry, outcome))
                del self._unstored[entry.request_id]

    def tidy(self) -> None:
        """Stores what nobody has polled for or a full disk refused, and drops results that were fetched a while ago."""
        self.write_samples()
        self._just_written.clear()
        for client in self._presence.clients.values():
            stale = []
            while client.fetched and client.awake_s - client.fetched[0][0] >= self._settings.result_retention:
                stale.append(client.fetched.popleft()[1])
            if stale:
                with suppress(ServerError):
                    self._store.journal.drop_outcomes(key for key in stale if key not in self._pending)
        unstored, self._unstored = self._unstored, {}
        for ending in unstored.values():
            if ending.entry.session_id in self._presence.clients:
                self._record(ending)

    def _release_set_aside(self, future: Future) -> None:
        assert future.job
        self._disk_quota.set_aside[future.job.owner] -= future.set_aside_bytes

    def _why_unknown(self, request_id: str, user: str | None) -> str:
        with suppress(NotFoundError):
            session = self._store.sessions.get(request_id.partition(":")[0])
            if session.finish_reason == STOPPED and user in (None, session.owner):
                return session.ending
        return (
            f"there is no request {request_id!r}: it never arrived, its result was fetched long ago, "
            "or its session has finished"
        )

    def _record(self, ending: _Ending) -> None:
        try:
            self._write(ending)
        except ServerError:
            self._unstored[ending.entry.request_id] = ending

    def _write(self, ending: _Ending) -> None:
        with self._store.database.transaction():
            self._store.journal.set_outcomes([(ending.entry, ending.outcome)])
            if not ending.replayable:
                self._store.journal.drop([ending.entry])
            if ending.write_history:
                ending.write_history()
