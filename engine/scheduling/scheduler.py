"""The scheduler joins every model's lanes to the store, and owns what spans models: sessions, futures and quotas."""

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
from engine.scheduling.recovery import recover
from engine.scheduling.sampling.rollouts import OpenRollouts
from engine.scheduling.settings import SchedulingSettings
from engine.store import Run, Session, Store
from engine.store.sessions import STOPPED

# Old sessions are forgotten only this often, because finding them reads whole tables.
_PRUNING_S = 3600

log = structlog.get_logger()


class ClosedTenant(NamedTuple):
    """A tenant that the scheduler has closed, and that its model's lifecycle has yet to delete."""

    base_model: str
    id: str


class Scheduler:
    """The entry point of scheduling. A request goes to its model's `lanes`, and its outcome comes back in `futures`."""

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
        self.rollouts = OpenRollouts(settings, store, self.disk_quota)
        meter = Meter(store.usage)
        self.futures = Futures(settings, store, self.presence, self.allowances, self.disk_quota, meter)
        # The key is the model's name.
        self.lanes: dict[str, ModelLanes] = {}
        for model in models:
            context = LaneContext(
                base_model=model.name,
                store=store,
                allowances=self.allowances,
                presence=self.presence,
                disk_quota=self.disk_quota,
                meter=meter,
                futures=self.futures,
                admission=Admission(settings.admission_tokens),
                metrics=QueueMetrics(),
                route=Route(),
                tasks=tasks,
                tempers_logprobs=settings.sampled_logprobs == "tempered",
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
        """Yields a scheduler that has recovered what the store holds, and runs its background tasks meanwhile."""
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
                    scheduler.rollouts,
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
        """Closes a session's runs and drops its results, and returns the tenants to delete.

        Its checkpoints stay, and calling this again does no harm.
        """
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
        """Closes one run, fails the samples of its unnamed versions, and returns the tenants to delete."""
        if run.closed:
            return []
        error = UserError(f"run {run.id} is closed ({reason})")
        closed = []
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
        """Fails other users' pending samples of checkpoints that have just been unpublished or deleted."""
        for lanes in self.lanes.values():
            lanes.sampling.end_unshared()

    async def finish_abandoned(self, timeout_s: float, retention_s: float) -> list[ClosedTenant]:
        """Finishes the sessions that have been silent for both times together, and returns the tenants to delete."""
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
