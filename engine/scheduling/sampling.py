"""Takes new samplers and their samples. A sample's `tenant`, `version` and `epoch` are filled in here."""

import time
import uuid
from collections.abc import Callable

from msgspec.structs import replace

from engine.records.errors import Failure, ServerError, UserError
from engine.records.launch import ModelInfo
from engine.records.sampling import Progress, Sample, Samples
from engine.scheduling.commands import version_of
from engine.scheduling.compatibility import check_served
from engine.scheduling.futures import Future
from engine.scheduling.job import Job
from engine.scheduling.lane import LaneContext
from engine.scheduling.presence import Client, Presence
from engine.scheduling.sampling_lane import SamplingLane
from engine.scheduling.tenants import Tenants
from engine.store import Checkpoint, Sampler
from engine.store.journal import Entry
from engine.store.samplers import sampler_id

# What a sequence is charged at most: `max_tokens` is often the whole context, and few sequences get that far.
_CHARGED_NEW_TOKENS = 512


def sampler_of(request_id: str) -> str:
    return request_id.rpartition(":")[0]


class Sampling:
    def __init__(self, model: ModelInfo, presence: Presence, tenants: Tenants, context: LaneContext) -> None:
        self._model = model
        self._presence = presence
        self._tenants = tenants
        self._store = context.store
        self._futures = context.futures

    async def create(self, session_id: str, sampler_seq: int, checkpoint: Checkpoint | None) -> str:
        """Open a sampler on a checkpoint or the base model, and wake the runtime for it. Returns its id."""
        client = self._presence.hear(session_id)
        sampler = Sampler(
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

    async def submit(self, sampler: Sampler, seq: int, sample: Sample, note: bytes | None = None) -> str:
        """Returns the request's id, the same for a resend. `note` comes back with its future.

        Raises `OverloadedError`, or `UserError` if the session has finished; other refusals become its outcome.
        """
        client = self._presence.hear(sampler.session_id)
        entry = Entry(
            request_id=f"{sampler.id}:{seq}",
            session_id=client.session_id,
            run_id=sampler.run_id,
            is_sample=True,
            note=note,
        )
        if not self._futures.find(entry.request_id):
            self._futures.check_room(client.owner)
            try:
                entry = replace(entry, tokens=_charge(sample), folder=sampler.folder, version=self._version(sampler))
                entry = self._store.journal.append(entry, sample)
            except (UserError, ServerError) as error:
                self._futures.record(entry, Failure.of(error))
            else:
                self.enqueue(client, entry, sample, sampler.model_path)
        await self._store.database.durable()
        return entry.request_id

    def cancel(self, request_id: str, user: str | None) -> None:
        """Does nothing unless it is a pending sample, and `user`'s if one is given."""
        future = self._futures.find(request_id)
        job = future.job if future else None
        if job and isinstance(job.lane, SamplingLane) and user in (None, job.lane.owner):
            job.lane.cancel(job)

    async def run(
        self,
        user: str,
        checkpoint: Checkpoint | None,
        sample: Sample,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Samples:
        """Sample without a client session. Nothing is stored, and cancelling the caller frees the sequences."""
        session_id = f"direct:{user}"
        client = self._presence.clients.get(session_id) or self._presence.add(session_id, user, time.time())
        client.hear()
        self._futures.check_room(user)
        entry = Entry(
            request_id=uuid.uuid4().hex,
            session_id=session_id,
            run_id=None,
            is_sample=True,
            tokens=_charge(sample),
            size_bytes=sample.prompt.nbytes,
        )
        if checkpoint:
            check_served(checkpoint.base_model, self._model, checkpoint.path)
            checkpoint = self._store.checkpoints.get(checkpoint.path)  # it may have gone since the caller looked
            entry = replace(entry, run_id=checkpoint.run_id, folder=checkpoint.folder)
        future = self.enqueue(client, entry, sample, checkpoint.path if checkpoint else None, on_progress)
        try:
            await future.ended.wait()
        finally:
            assert future.job and isinstance(future.job.lane, SamplingLane)
            future.job.lane.cancel(future.job)
        if isinstance(future.outcome, Failure):
            raise future.outcome.error()
        assert isinstance(future.outcome, Samples)
        return future.outcome

    def enqueue(
        self,
        client: Client,
        entry: Entry,
        sample: Sample,
        path: str | None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Future:
        version = version_of(entry, self._store.runs.get(entry.run_id), self._store) if entry.run_id else None
        lane = self._tenants.for_samples(client, entry.run_id).sampling
        return lane.add(Job(entry, lane, replace(sample, version=version), path=path, on_progress=on_progress))

    def _version(self, sampler: Sampler) -> str | None:
        """The unnamed version that the sampler answers from, if any. Raises `UserError` if its weights are gone."""
        check_served(sampler.base_model, self._model, f"sampler {sampler.id}")
        if sampler.model_path and not sampler.folder:
            raise UserError(f"{sampler.model_path} was deleted or has expired")
        if sampler.version is None or sampler.run_id is None:
            return None
        if self._tenants.find(sampler.run_id) is None:
            raise UserError(f"run {sampler.run_id} is closed, and its unnamed weights went with it")
        return self._store.runs.get(sampler.run_id).inflight_version if sampler.inflight else sampler.version


def _charge(sample: Sample) -> int:
    return len(sample.prompt) + sample.num_samples * min(sample.params.max_tokens, _CHARGED_NEW_TOKENS)
