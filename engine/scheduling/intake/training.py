"""This module accepts new runs and their numbered requests.

Each is on disk before its id is returned, and runs once.
"""

import uuid
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from engine.records.accumulation import Accumulation, BatchPart, Cuts
from engine.records.errors import Failure, OverloadedError, ServerError, UserError
from engine.records.launch import ModelInfo
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint, StartRun, TrainingRequest
from engine.records.training import DropGradient, ForwardBackward, Optimizer, OptimStep
from engine.records.weights import AdapterSpec
from engine.scheduling.intake.batch_end import BatchEnd
from engine.scheduling.intake.compatibility import (
    check_loadable,
    check_optimizer,
    check_served,
    check_step,
    needs_other_layout,
    spec_for_new_run,
)
from engine.scheduling.intake.notices import Notices
from engine.scheduling.queue.commands import adds_gradient
from engine.scheduling.queue.job import Job
from engine.scheduling.queue.lane import LaneContext
from engine.scheduling.tenants import Tenants
from engine.scheduling.training.accumulation import (
    emptied,
    may_get_more_failed_parts,
    refusal_of_step,
    renumbered,
    spoiled,
    with_accepted_part,
    with_gap,
    with_part,
    with_refused_part,
)
from engine.scheduling.training.lane import FIRST_SEQ, TrainingLane, request_id_of
from engine.store import Run
from engine.store.checkpoints import checkpoint_path
from engine.store.journal import JournalEntry


def run_id_of(session_id: str, model_seq: int) -> str:
    # The SDK builds the same id for itself, so its form is fixed.
    return f"{session_id}:train:{model_seq}"


def _lost(last_seq: int, seq: int) -> Failure:
    return Failure(
        "server",
        f"the server has lost this client's requests {last_seq + 1} to {seq - 1}: it was restored from an older "
        f"backup, or could not take them at the time. The run is as request {last_seq} left it; this one did not run",
    )


class TrainingIntake:
    def __init__(self, model: ModelInfo, tenants: Tenants, context: LaneContext) -> None:
        self._model = model
        self._presence = context.presence
        self._tenants = tenants
        self._store = context.store
        self._futures = context.futures
        self._disk_quota = context.disk_quota
        self._allowances = context.allowances
        self._notices = Notices()
        self._batch_ends: WeakKeyDictionary[TrainingLane, BatchEnd] = WeakKeyDictionary()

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
        """Creates a run, and returns the id of a request that ends in `RunReady` once the run has a slot.

        If that request fails, the run is closed.
        """
        client = self._presence.hear(session_id)
        run_id = run_id_of(session_id, model_seq)
        entry = JournalEntry(request_id=request_id_of(run_id, FIRST_SEQ), session_id=session_id, run_id=run_id)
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
                    self._disk_quota.check_new_run(run.owner)
                    self._store.runs.add(run)
                    entry = self._store.journal.append(self._describe(entry, run, request), request)
            except (UserError, ServerError) as error:
                self._futures.record(entry, Failure.of(error))
            else:
                lane = self._tenants.add(run_id, client, run).training
                assert lane
                lane.has_heard_client = True
                lane.add(Job(entry, lane, run.owner, request))
        await self._store.database.durable()
        return entry.request_id

    async def submit(
        self, run_id: str, seq: int, request: TrainingRequest | Failure, part: BatchPart | None = None
    ) -> str:
        """Accepts a run's request and returns its id, which is the same for a resend.

        Numbers start at 1 and may have gaps. This raises `OverloadedError`, or `UserError` if the run is unknown or
        closed. Any other refusal uses up the number and becomes the outcome, as does one that the caller passes as a
        `Failure`. `part` describes a batch from a client that may have cut it into several requests.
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
        entry = JournalEntry(request_id=request_id_of(run_id, seq), session_id=tenant.client.session_id, run_id=run_id)
        if self._futures.find(entry.request_id):
            pass  # This is a resend, which gets the future that it has already.
        elif seq <= lane.last_seq:
            late = f"request {seq} is not run, as the run has reached {lane.last_seq}: it came late, or ran long ago"
            self._futures.record(entry, Failure("user", late))
        else:
            if part and self._batch_end(lane).is_followed_by(seq, part):
                lane.accumulation = replace(lane.accumulation, cuts=Cuts())
            self._futures.check_room(lane.owner)
            if part is None and isinstance(request, ForwardBackward):
                part = BatchPart(request.loss, request.forward_only)
            if self._disk_quota.free_bytes(lane.owner) < 0:
                refusal = self._disk_quota.refusal(lane.owner)
                if isinstance(refusal, OverloadedError):
                    raise refusal
                request = Failure.of(refusal)
            self._take(lane, entry, seq, request, part)
        await self._store.database.durable()
        return entry.request_id

    async def wait_for_end_of_batch(self, request_id: str) -> None:
        """Holds back a request's failure while its client may still be sending the rest of a failed batch."""
        tenant = self._tenants.find(request_id.rpartition(":")[0])
        if tenant and (lane := tenant.training):
            await self._batch_end(lane).wait(lambda: may_get_more_failed_parts(lane.accumulation, lane.last_seq))

    def _batch_end(self, lane: TrainingLane) -> BatchEnd:
        return self._batch_ends.setdefault(lane, BatchEnd())

    def _take(
        self,
        lane: TrainingLane,
        entry: JournalEntry,
        seq: int,
        request: TrainingRequest | Failure,
        part: BatchPart | None,
    ) -> None:
        """Uses up a new number, and either queues its request or stores its refusal."""
        state = lane.accumulation
        learns = part is not None and not part.forward_only
        if seq > lane.last_seq + 1 and self._has_lost_requests(lane, seq):
            request = _lost(lane.last_seq, seq)
            state = spoiled(state, request.message)
        elif seq > lane.last_seq + 1:
            state = with_gap(state, lane.last_seq + 1)
        lane.last_seq = seq
        lane.has_heard_client = True
        if part:
            state = with_part(state, seq, part)
            if isinstance(request, Failure):
                request = replace(request, message=renumbered(state.cuts, request.message))
            elif learns and state.cuts.is_continuation and state.failure:
                request = Failure("user", f"the part of this batch before this request failed: {state.failure}")
        try:
            if isinstance(request, Failure):
                raise request.error()
            self._queue(lane, entry, request, state)
        except (UserError, ServerError) as error:
            lane.set_accumulation(with_refused_part(state, str(error)) if learns else state)
            self._futures.record(entry, Failure.of(error))

    def _has_lost_requests(self, lane: TrainingLane, seq: int) -> bool:
        """Returns whether a gap opened while this server was not running, as when an older backup is restored."""
        return not lane.has_heard_client and not self._futures.find(request_id_of(lane.run.id, seq - 1))

    def _queue(self, lane: TrainingLane, entry: JournalEntry, request: TrainingRequest, state: Accumulation) -> None:
        """Journals the request and adds it to the lane. A gradient that holds a failed batch is dropped first."""
        with self._store.database.transaction():
            run = self._take_layout(lane, request.path) if isinstance(request, LoadCheckpoint) else lane.run
            queued: list[tuple[JournalEntry, TrainingRequest]] = [(self._describe(entry, run, request), request)]
            if adds_gradient(request):
                if state.has_only_failed_parts:
                    drop = DropGradient(run.id, "the accepted parts of a failed batch were dropped")
                    queued.insert(0, (replace(entry, request_id=f"{entry.request_id}:drop"), drop))
                state = with_accepted_part(state)
            elif isinstance(request, OptimStep | LoadCheckpoint):
                if isinstance(request, OptimStep) and (cause := state.spoilage or state.failure):
                    queued = [(entry, DropGradient(run.id, refusal_of_step(cause)))]
                state = emptied(state)
            self._store.runs.mark_request(run.id, lane.last_seq, state)
            jobs = [Job(self._store.journal.append(own, each), lane, run.owner, each) for own, each in queued]
        lane.accumulation = state
        self._notices.give(lane, request)
        lane.set_spec(run.spec)
        for job in jobs:
            lane.add(job)

    def _take_layout(self, lane: TrainingLane, path: str) -> Run:
        """Returns the run, with the checkpoint's expert layout if the run is still untouched.

        A client may resume by loading into a new run, which then has to adapt experts as the checkpoint does.
        """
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

    def _describe(self, entry: JournalEntry, run: Run, request: TrainingRequest) -> JournalEntry:
        """Checks the request against what is stored, and returns its entry with what the request uses filled in."""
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
                self._disk_quota.check_saving(run.owner, checkpoint_path(run.id, request.kind, request.name))
        return entry

    def _check_permitted(self, run: Run) -> None:
        if run.spec.rank == 0 and not self._allowances.of(run.owner).full_fine_tuning:
            raise UserError(
                f"full fine-tuning (rank 0) keeps everyone else out, and the keys file withholds it from {run.owner}: "
                "use a LoRA rank, or ask an admin to set full_fine_tuning = true"
            )
