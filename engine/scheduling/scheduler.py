"""Puts scheduling together over a store, and runs its periodic clean-up."""

import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import anyio
import structlog
from anyio.abc import TaskGroup

from engine.records.errors import ServerError, UserError
from engine.records.launch import ModelInfo
from engine.scheduling.accounts.allowances import AllowanceOf, Allowances, default_allowance
from engine.scheduling.accounts.disk_quota import DiskQuota
from engine.scheduling.accounts.presence import Presence
from engine.scheduling.housekeeping import keep_house
from engine.scheduling.model_lanes import ModelLanes
from engine.scheduling.queue.admission import Admission
from engine.scheduling.queue.futures import Futures
from engine.scheduling.queue.lane import LaneContext, Route
from engine.scheduling.queue.metering import Meter
from engine.scheduling.queue.metrics import QueueMetrics
from engine.scheduling.queue.task_pool import TaskPool
from engine.scheduling.recovery import recover
from engine.scheduling.settings import SchedulingSettings
from engine.store import Run, Session, Store
from engine.store.sessions import STOPPED

_PRUNING_S = 3600  # it reads whole tables

log = structlog.get_logger()


class ClosedTenant(NamedTuple):
    """Its model's lifecycle has yet to delete it."""

    base_model: str
    id: str


class Scheduler:
    """Requests go to their model's `lanes`, and end in `futures`. A session, and a user's quotas, span all models."""

    def __init__(
        self,
        settings: SchedulingSettings,
        store: Store,
        models: Sequence[ModelInfo],
        allowance_of: AllowanceOf,
        tasks: TaskGroup,
    ) -> None:
        self._store = store
        self._pruned_at = -math.inf
        self.allowances = Allowances(settings, allowance_of)
        self.presence = Presence(store)
        self.disk_quota = DiskQuota(store, self.presence, self.allowances, [model.name for model in models])
        meter, followers = Meter(store.usage), TaskPool(tasks)
        self.futures = Futures(settings, store, self.presence, self.allowances, self.disk_quota, meter)
        self.lanes: dict[str, ModelLanes] = {}  # by the model's name
        for model in models:
            context = LaneContext(
                model.name,
                store,
                self.allowances,
                self.presence,
                self.disk_quota,
                meter,
                self.futures,
                Admission(settings.admission_tokens),
                QueueMetrics(),
                Route(),
                tasks,
                followers,
                settings.sampled_logprobs == "tempered",
            )
            self.lanes[model.name] = ModelLanes(model, context)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        settings: SchedulingSettings,
        store: Store,
        models: Sequence[ModelInfo],
        allowance_of: AllowanceOf = default_allowance,
    ) -> AsyncIterator["Scheduler"]:
        async with anyio.create_task_group() as tasks:
            scheduler = cls(settings, store, models, allowance_of, tasks)
            try:
                recover(store, list(scheduler.lanes.values()), scheduler.presence, scheduler.futures)
                tasks.start_soon(
                    keep_house,
                    store,
                    scheduler.futures,
                    scheduler.presence,
                    scheduler.disk_quota,
                    scheduler.end_unshared,
                )
                for lanes in scheduler.lanes.values():
                    tasks.start_soon(lanes.take_snapshots, settings.snapshot_interval, scheduler.disk_quota)
                yield scheduler
            finally:
                tasks.cancel_scope.cancel()
                for lanes in scheduler.lanes.values():
                    lanes.tenants.shut()
                scheduler.futures.write_samples()
                with suppress(ServerError):
                    store.usage.write()

    async def open_session(
        self,
        owner: str,
        *,
        tags: list[str] | None = None,
        user_metadata: dict[str, str] | None = None,
        project_id: str | None = None,
        display_name: str | None = None,
    ) -> Session:
        session = self._store.sessions.add(owner, tags or [], user_metadata, project_id, display_name)
        self.presence.add(session.id, owner, session.heard_at)
        await self._store.database.durable()
        return session

    async def finish_session(self, session_id: str, reason: str, detail: str | None = None) -> list[ClosedTenant]:
        """Close its runs and drop its results; checkpoints stay. Returns the tenants to delete. Safe to repeat."""
        client = self.presence.clients.get(session_id)
        if client is None:
            return []

        def finish() -> None:
            self._store.sessions.finish(session_id, reason, detail)
            self._store.sessions.mark_heard(session_id, client.heard_at)

        self._store.database.freeing(finish)
        stop_reason = detail if reason == STOPPED else None
        ending = f"session {session_id} has finished ({stop_reason or reason})"
        del self.presence.clients[session_id]
        closed = [ClosedTenant(*key) for key in sorted(client.tenants)]
        for base_model, tenant_id in closed:
            tenants = self.lanes[base_model].tenants
            if tenant := tenants.find(tenant_id):
                tenants.close(tenant, UserError(ending))
        self._store.clear_session(session_id, stop_reason)
        await self._purge_and_flush()
        return closed

    async def stop_run(self, run: Run, reason: str) -> list[ClosedTenant]:
        """Close one run, and end the samples of its unnamed versions. Returns the tenants to delete."""
        if run.closed:
            return []
        error, closed = UserError(f"run {run.id} is closed ({reason})"), []
        for base_model, lanes in self.lanes.items():
            tenant = lanes.tenants.find(run.id)
            for lane in [other.sampling for other in lanes.tenants if other is not tenant]:
                for job in [job for job in lane.pending if job.entry.run_id == run.id and job.entry.version]:
                    lane.cancel(job, error)
            if tenant:
                lanes.tenants.close(tenant, error)
                closed.append(ClosedTenant(base_model, run.id))
        self._store.close_run(run, reason)
        await self._purge_and_flush()
        return closed

    async def _purge_and_flush(self) -> None:
        """Frees the room of what has just been closed, so that its owner can use it as soon as they are answered."""
        with suppress(ServerError):  # On a full disk, housekeeping tries again.
            await self._store.journal.purge()
        await self._store.database.durable()

    def end_unshared(self) -> None:
        """Call it when a checkpoint has been unpublished or has gone, to end other users' pending samples of it."""
        for lanes in self.lanes.values():
            lanes.sampling.end_unshared()

    async def finish_abandoned(self, timeout_s: float, retention_s: float) -> list[ClosedTenant]:
        """Finish the sessions that have been silent for both times together. Returns the tenants to delete."""
        closed = []
        try:
            for session_id in self.presence.abandoned(timeout_s, retention_s):
                closed += await self.finish_session(session_id, "abandoned")
            if time.monotonic() - self._pruned_at >= min(retention_s, _PRUNING_S):
                self._pruned_at = time.monotonic()
                await self._store.sessions.prune(time.time() - timeout_s - retention_s)
        except ServerError as error:
            log.warning("housekeeping failed", reason=str(error))
        return closed
