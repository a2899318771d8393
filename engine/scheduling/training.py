"""Takes new runs and their numbered requests. Each is on disk before its id is returned, and runs once."""

import uuid

from msgspec.structs import replace

from engine.records.errors import Failure, OverloadedError, ServerError, UserError
from engine.records.launch import ModelInfo
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint, StartRun, TrainingRequest
from engine.records.training import ForwardBackward, Optimizer, OptimStep
from engine.records.weights import AdapterSpec
from engine.scheduling.compatibility import (
    check_loadable,
    check_optimizer,
    check_served,
    check_step,
    needs_other_layout,
    spec_for_new_run,
)
from engine.scheduling.job import Job
from engine.scheduling.lane import LaneContext
from engine.scheduling.notices import Notices
from engine.scheduling.presence import Presence
from engine.scheduling.tenants import Tenants
from engine.scheduling.training_lane import FIRST_SEQ, TrainingLane, request_id_of
from engine.store import Run
from engine.store.journal import Entry


def run_id_of(session_id: str, model_seq: int) -> str:
    return f"{session_id}:train:{model_seq}"  # the SDK works this out for itself


class Training:
    def __init__(self, model: ModelInfo, presence: Presence, tenants: Tenants, context: LaneContext) -> None:
        self._model = model
        self._presence = presence
        self._tenants = tenants
        self._store = context.store
        self._futures = context.futures
        self._disk_quota = context.disk_quota
        self._allowances = context.allowances
        self._notices = Notices()

    async def create(
        self,
        session_id: str,
        model_seq: int,
        spec: AdapterSpec,
        *,
        optimizer: Optimizer = "adamw",
        source: LoadCheckpoint | None = None,
        user_metadata: dict[str, str] | None = None,
    ) -> str:
        """Returns the id of a request that ends in `RunReady` once the run has a slot; if it fails, the run closes."""
        client = self._presence.hear(session_id)
        run_id = run_id_of(session_id, model_seq)
        entry = Entry(request_id=request_id_of(run_id, FIRST_SEQ), session_id=session_id, run_id=run_id)
        if not (self._futures.find(entry.request_id) or self._store.runs.find(run_id)):
            self._futures.check_room(client.owner)
            run = Run(
                id=run_id,
                session_id=session_id,
                owner=client.owner,
                base_model=self._model.name,
                spec=spec if source else spec_for_new_run(spec, self._model),
                optimizer=optimizer,
                user_metadata=user_metadata,
                project_id=self._store.sessions.get(session_id).project_id,
            )
            request = source or StartRun()
            try:
                with self._store.database.transaction():
                    self._check_permitted(run)
                    check_optimizer(run)
                    self._disk_quota.check_keeping(run.owner)
                    self._store.runs.add(run)
                    entry = self._store.journal.append(self._describe(entry, run, request), request)
            except (UserError, ServerError) as error:
                self._futures.record(entry, Failure.of(error))
            else:
                lane = self._tenants.add(run_id, client, run).training
                assert lane
                lane.add(Job(entry, lane, request))
        await self._store.database.durable()
        return entry.request_id

    async def submit(self, run_id: str, seq: int, request: TrainingRequest | Failure) -> str:
        """Returns the request's id, the same for a resend. Numbers start at 1 and may have gaps.

        Raises `OverloadedError`, or `UserError` if the run is unknown or closed. Any other refusal uses up the
        number and becomes the outcome, as does one that the caller passes as a `Failure`.
        """
        tenant = self._tenants.find(run_id)
        if tenant is None or tenant.training is None:
            run = self._store.runs.get(run_id)
            check_served(run.base_model, self._model, f"run {run_id}")
            raise UserError(f"{run.ending}: make a new training client from one of its checkpoints")
        if seq <= FIRST_SEQ:
            raise UserError(f"seq_id is {seq}, but a run's requests are numbered from 1")
        tenant.client.hear()
        lane = tenant.training
        entry = Entry(request_id=request_id_of(run_id, seq), session_id=tenant.client.session_id, run_id=run_id)
        if self._futures.find(entry.request_id):
            pass
        elif seq <= lane.last_seq:
            late = f"request {seq} is not run, as the run has reached {lane.last_seq}: it came late, or ran long ago"
            self._futures.record(entry, Failure("user", late))
        else:
            self._futures.check_room(lane.owner)
            if self._disk_quota.free_bytes(lane.owner) < 0:
                if isinstance(refusal := self._disk_quota.refusal(lane.owner), OverloadedError):
                    raise refusal
                request = Failure.of(refusal)
            lane.last_seq = seq
            try:
                if isinstance(request, Failure):
                    raise request.error()
                with self._store.database.transaction():
                    self._store.runs.mark_request(run_id, seq)
                    run = self._take_layout(lane, request.path) if isinstance(request, LoadCheckpoint) else lane.run
                    entry = self._store.journal.append(self._describe(entry, run, request), request)
            except (UserError, ServerError) as error:
                self._futures.record(entry, Failure.of(error))
            else:
                self._notices.give(lane, request)
                lane.set_spec(run.spec)
                lane.add(Job(entry, lane, request))
        await self._store.database.durable()
        return entry.request_id

    def _take_layout(self, lane: TrainingLane, path: str) -> Run:
        """Older SDKs resume by loading into a new run, which then has to adapt experts as the checkpoint does."""
        run, checkpoint = lane.run, self._store.checkpoints.get(path)
        is_untouched = (
            all(isinstance(job.request, StartRun) for job in lane.journal.jobs)
            and not self._store.runs.get(run.id).snapshot
            and not self._store.checkpoints.page(run_id=run.id, limit=0).total
        )
        if is_untouched and needs_other_layout(checkpoint, run.spec):
            run = replace(run, spec=replace(run.spec, expert_layout=checkpoint.spec.expert_layout))
            self._store.runs.set_spec(run.id, run.spec)
        return run

    def _describe(self, entry: Entry, run: Run, request: TrainingRequest) -> Entry:
        """Check the request against what is stored, and note in its entry what it uses."""
        match request:
            case ForwardBackward():
                return replace(entry, tokens=len(request.batch.tokens))
            case OptimStep():
                check_step(request, run)
            case PublishSampler():
                return replace(entry, version=uuid.uuid4().hex)
            case LoadCheckpoint():
                checkpoint = self._store.checkpoints.get(request.path)
                check_served(checkpoint.base_model, self._model, checkpoint.path)
                check_loadable(checkpoint, run, with_optimizer=request.optimizer)
                return replace(entry, folder=checkpoint.folder)
            case SaveCheckpoint():
                self._store.checkpoints.check_name(run.id, request)
                self._disk_quota.check_keeping(run.owner)
        return entry

    def _check_permitted(self, run: Run) -> None:
        if run.spec.rank == 0 and not self._allowances.of(run.owner).full_fine_tuning:
            raise UserError(
                f"full fine-tuning (rank 0) keeps everyone else out, and the keys file withholds it from {run.owner}: "
                "use a LoRA rank, or ask an admin to set full_fine_tuning = true"
            )
