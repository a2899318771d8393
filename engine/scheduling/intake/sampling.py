"""This module accepts new samplers and their samples. A session's sample is on disk before its id is returned."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from engine.records.errors import Failure, NotFoundError, OverloadedError, ServerError, UserError, WarmloopError
from engine.records.images import files_bytes
from engine.records.launch import ModelInfo
from engine.records.sampling import Progress, Sample, Samples
from engine.records.weights import Version
from engine.scheduling.accounts.disk_quota import result_bytes
from engine.scheduling.accounts.presence import Client
from engine.scheduling.intake.compatibility import check_served
from engine.scheduling.queue.commands import version_of
from engine.scheduling.queue.futures import Future
from engine.scheduling.queue.job import Job
from engine.scheduling.queue.lane import LaneContext
from engine.scheduling.tenants import Tenants
from engine.store import Checkpoint, StoredSampler
from engine.store.journal import JournalEntry
from engine.store.samplers import sampler_id
from engine.store.sessions import direct_session

# Admission charges a sequence for at most this many new tokens, because `max_tokens` is often the whole context and few
# sequences get that far.
_CHARGED_NEW_TOKENS = 512


def sampler_of(request_id: str) -> str:
    return request_id.rpartition(":")[0]


@dataclass(slots=True)
class _Arrival:
    """A submitted sample that waits for the end of the event loop's turn, to be journaled with the others."""

    sampler: StoredSampler
    entry: JournalEntry
    sample: Sample
    has_future: bool = False
    refusal: WarmloopError | None = None


class SamplingIntake:
    def __init__(self, model: ModelInfo, tenants: Tenants, context: LaneContext) -> None:
        self._model = model
        self._presence = context.presence
        self._tenants = tenants
        self._store = context.store
        self._futures = context.futures
        self._disk_quota = context.disk_quota
        self._arrivals: list[_Arrival] = []

    async def create(self, session_id: str, sampler_seq: int, checkpoint: Checkpoint | None) -> str:
        """Opens a sampler on a checkpoint or the base model, wakes the runtime for it, and returns its id."""
        client = self._presence.hear(session_id)
        sampler = StoredSampler(
            id=sampler_id(session_id, sampler_seq),
            session_id=session_id,
            owner=client.owner,
            base_model=self._model.name,
        )
        if checkpoint:
            check_served(checkpoint.base_model, self._model, checkpoint.path)
            sampler = replace(sampler, run_id=checkpoint.run_id, model_path=checkpoint.path, folder=checkpoint.folder)
        if not self._store.samplers.find(sampler.id):
            self._store.samplers.add(sampler)
        self._tenants.for_samples(client, sampler.run_id).wake()
        await self._store.database.durable()
        return sampler.id

    async def submit(self, sampler: StoredSampler, seq: int, sample: Sample, note: bytes | None = None) -> str:
        """Accepts a sample and returns its request id, which is the same for a resend.

        `note` comes back with its future. This raises `OverloadedError`, or `UserError` if the session has finished.
        Any other refusal becomes the request's outcome.
        """
        entry = JournalEntry(
            request_id=f"{sampler.id}:{seq}",
            session_id=sampler.session_id,
            run_id=sampler.run_id,
            is_sample=True,
            tokens=_charge(sample),
            note=note,
        )
        arrival = _Arrival(sampler, entry, sample)
        self._arrivals.append(arrival)
        try:
            # Yielding lets all samples that arrive in this turn of the event loop share one transaction.
            await asyncio.sleep(0)
        finally:
            if self._arrivals and self._arrivals[0] is arrival:
                self._accept_arrivals()
        if arrival.refusal:
            raise arrival.refusal
        if not arrival.has_future:
            raise ServerError("the request was not taken, because of a fault that the server's log shows")
        await self._store.database.durable()
        return entry.request_id

    def _accept_arrivals(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        new = self._let_in(arrivals)
        try:
            with self._store.database.transaction() if new else nullcontext():
                entries = [self._store.journal.append(arrival.entry, arrival.sample) for arrival in new]
        except ServerError as error:
            for arrival in new:
                self._futures.record(arrival.entry, Failure.of(error))
        else:
            entry_by_sampler = {arrival.sampler.id: arrival.entry for arrival in new}
            versions = {key: self._version_of(entry) for key, entry in entry_by_sampler.items()}
            for arrival, entry in zip(new, entries, strict=True):
                client, sampler = self._presence.clients[entry.session_id], arrival.sampler
                self._add_job(client, entry, replace(arrival.sample, version=versions[sampler.id]), sampler.model_path)
        for arrival in arrivals:
            arrival.has_future = arrival.refusal is None

    def _let_in(self, arrivals: list[_Arrival]) -> list[_Arrival]:
        """Returns the arrivals to journal, leaving out resends and those that are refused or fail at once."""
        known = self._futures.known([arrival.entry.request_id for arrival in arrivals])
        sources: dict[str, tuple[StoredSampler, str | None]] = {}
        count_by_owner: Counter[str] = Counter()
        free_bytes = {owner: self._disk_quota.free_bytes(owner) for owner in {each.sampler.owner for each in arrivals}}
        new = []
        for arrival in arrivals:
            entry, sampler_id = arrival.entry, arrival.sampler.id
            try:
                owner = self._presence.hear(entry.session_id).owner
                if entry.request_id in known:
                    continue
                self._futures.check_room(owner, count_by_owner[owner])
            except WarmloopError as error:
                arrival.refusal = error
                continue
            try:
                needed_bytes = result_bytes(arrival.sample)
                if free_bytes[owner] < needed_bytes:
                    raise self._disk_quota.refusal(owner, needed_bytes)
                if sampler_id not in sources:
                    # The sampler is read again, because its checkpoint may have gone since the sample arrived.
                    sampler = self._store.samplers.get(sampler_id)
                    sources[sampler_id] = sampler, self.version_to_use(sampler)
            except OverloadedError as error:
                arrival.refusal = error
                continue
            except (UserError, ServerError) as error:
                self._futures.record(entry, Failure.of(error))
                known.add(entry.request_id)
                continue
            known.add(entry.request_id)
            arrival.sampler, version = sources[sampler_id]
            arrival.entry = replace(
                entry, run_id=arrival.sampler.run_id, folder=arrival.sampler.folder, version=version
            )
            count_by_owner[owner] += 1
            free_bytes[owner] -= needed_bytes
            new.append(arrival)
        return new

    async def run(
        self,
        user: str,
        source: Checkpoint | StoredSampler | None,
        sample: Sample,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Samples:
        """Samples without a client session. Nothing is stored, and cancelling the caller frees the sequences."""
        session_id = direct_session(user)
        client = self._presence.clients.get(session_id) or self._presence.add(session_id, user, time.time())
        client.hear()
        self._futures.check_room(user)
        entry = JournalEntry(
            request_id=uuid.uuid4().hex,
            session_id=session_id,
            run_id=None,
            is_sample=True,
            tokens=_charge(sample),
            size_bytes=sample.prompt.nbytes + files_bytes(sample.images),
        )
        path = None
        # The source is read again, because its checkpoint may have gone since the caller looked it up.
        if isinstance(source, StoredSampler):
            sampler = self._store.samplers.get(source.id)
            path = sampler.model_path
            entry = replace(entry, run_id=sampler.run_id, folder=sampler.folder, version=self.version_to_use(sampler))
        elif source:
            path = source.path
            check_served(source.base_model, self._model, path)
            if (checkpoint := self._store.checkpoints.use(path, user)) is None:
                raise _unavailable(path)
            entry = replace(entry, run_id=checkpoint.run_id, folder=checkpoint.folder)
        future = self.enqueue(client, entry, sample, path, on_progress)
        try:
            with client.polling(), self._store.folders.serving(entry.folder) if entry.folder else nullcontext():
                await future.ended.wait()
        finally:
            assert future.job
            future.job.lane.cancel(future.job)
        if isinstance(future.outcome, Failure):
            raise future.outcome.error()
        assert isinstance(future.outcome, Samples)
        return future.outcome

    def end_unshared(self) -> None:
        """Fails the pending samples of other users' checkpoints that have been unpublished, deleted or have expired."""
        # The answers are cached by path and user.
        is_withdrawn: dict[tuple[str, str], bool] = {}
        for lane in [tenant.sampling for tenant in self._tenants]:
            withdrawn = []
            for job in lane.pending:
                if job.path and job.entry.session_id in self._presence.clients:
                    key = (job.path, job.owner)
                    if key not in is_withdrawn:
                        is_withdrawn[key] = self._is_withdrawn(job.path, job.entry.run_id, job.owner)
                    if is_withdrawn[key]:
                        withdrawn.append((job, job.path))
            # They are cancelled from the end of the queue, so that none is sent as room frees up.
            for job, path in reversed(withdrawn):
                lane.cancel(job, _unavailable(path))

    def _is_withdrawn(self, path: str, run_id: str | None, user: str) -> bool:
        """Returns whether the user may no longer sample the checkpoint.

        Its owner's own samples were accepted before they deleted it, and still run.
        """
        run = self._store.runs.find(run_id or "")
        return not (run and run.owner == user) and self._store.checkpoints.use(path, user) is None

    def enqueue(
        self,
        client: Client,
        entry: JournalEntry,
        sample: Sample,
        path: str | None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Future:
        """Queues a sample that has been accepted already, and returns its future."""
        return self._add_job(client, entry, replace(sample, version=self._version_of(entry)), path, on_progress)

    def _add_job(
        self,
        client: Client,
        entry: JournalEntry,
        sample: Sample,
        path: str | None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Future:
        lane = self._tenants.for_samples(client, entry.run_id).sampling
        return lane.add(Job(entry, lane, client.owner, sample, path=path, on_progress=on_progress))

    def _version_of(self, entry: JournalEntry) -> Version | None:
        return version_of(entry, self._store.runs.get(entry.run_id), self._store) if entry.run_id else None

    def version_to_use(self, sampler: StoredSampler) -> str | None:
        """Returns the sampler's unnamed version, if it has one. Raises `UserError` if its weights are gone."""
        check_served(sampler.base_model, self._model, f"sampler {sampler.id}")
        path = sampler.model_path
        if path and not (sampler.folder and self._store.checkpoints.use(path, sampler.owner)):
            raise _unavailable(path)
        if sampler.version is None or sampler.run_id is None:
            return None
        if self._tenants.find(sampler.run_id) is None:
            raise UserError(f"{self._store.runs.get(sampler.run_id).ending}, and its unnamed weights went with it")
        return self._store.runs.get(sampler.run_id).inflight_version if sampler.inflight else sampler.version


def _unavailable(path: str) -> NotFoundError:
    return NotFoundError(f"{path} was deleted or has expired, or its owner has unpublished it")


def _charge(sample: Sample) -> int:
    """Returns the number of tokens that admission charges for the sample."""
    return len(sample.prompt) + sample.num_samples * min(sample.params.max_tokens, _CHARGED_NEW_TOKENS)
