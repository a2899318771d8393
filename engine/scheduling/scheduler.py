"""Puts scheduling together over a store, and runs its periodic clean-up."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import structlog
from anyio.abc import TaskGroup

from engine.records.errors import ServerError, UserError
from engine.records.launch import ModelInfo
from engine.scheduling.admission import Admission
from engine.scheduling.allowances import AllowanceOf, Allowances, default_allowance
from engine.scheduling.disk_quota import DiskQuota
from engine.scheduling.futures import Futures
from engine.scheduling.housekeeping import ROUND_S, keep_house
from engine.scheduling.lane import LaneContext, Route
from engine.scheduling.metering import Meter
from engine.scheduling.metrics import QueueMetrics
from engine.scheduling.presence import Presence
from engine.scheduling.recovery import recover
from engine.scheduling.sampling import Sampling
from engine.scheduling.settings import SchedulingSettings
from engine.scheduling.status import TenantStatus, tenant_statuses
from engine.scheduling.task_pool import TaskPool
from engine.scheduling.tenants import Tenants
from engine.scheduling.training import Training
from engine.store import Run, Session, Store
from engine.store.sessions import STOPPED

_PRUNING_S = 3600  # it reads whole tables

log = structlog.get_logger()


class Scheduler:
    """Requests go to `training` and `sampling`, and end in `futures`. The lifecycle acts on `tenants`."""

    def __init__(
        self, settings: SchedulingSettings, store: Store, model: ModelInfo, allowance_of: AllowanceOf, tasks: TaskGroup
    ) -> None:
        self._settings = settings
        self._store = store
        self._pruned_at = -math.inf
        self._admission = Admission(settings.admission_tokens)
        self.allowances = Allowances(settings, allowance_of)
        self.presence = Presence(store)
        self.disk_quota = DiskQuota(store, self.presence, self.allowances)
        meter = Meter(store.usage, model.name)
        self.futures = Futures(settings, store, self.presence, self.allowances, self.disk_quota, meter)
        self.metrics = QueueMetrics(lambda: len(self.futures), lambda: store.database.busy_s)
        context = LaneContext(
            store,
            self.allowances,
            self.presence,
            self.disk_quota,
            meter,
            self.futures,
            self._admission,
            self.metrics,
            Route(),
            tasks,
            TaskPool(tasks),
        )
        self.tenants = Tenants(context)
        self.training = Training(model, self.presence, self.tenants, context)
        self.sampling = Sampling(model, self.presence, self.tenants, context)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, settings: SchedulingSettings, store: Store, model: ModelInfo, allowance_of: AllowanceOf = default_allowance
    ) -> AsyncIterator["Scheduler"]:
        async with anyio.create_task_group() as tasks:
            scheduler = cls(settings, store, model, allowance_of, tasks)
            try:
                recover(store, model, scheduler.presence, scheduler.futures, scheduler.tenants, scheduler.sampling)
                tasks.start_soon(keep_house, store, scheduler.futures, scheduler.presence)
                tasks.start_soon(scheduler._take_snapshots)
                yield scheduler
            finally:
                tasks.cancel_scope.cancel()
                scheduler.tenants.shut()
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

    async def finish_session(self, session_id: str, reason: str, detail: str | None = None) -> list[str]:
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
        tenant_ids = sorted(client.tenants)
        for tenant_id in tenant_ids:
            if tenant := self.tenants.find(tenant_id):
                self.tenants.close(tenant, UserError(ending))
        self._store.clear_session(session_id, stop_reason)
        await self._store.database.durable()
        return tenant_ids

    async def stop_run(self, run: Run, reason: str) -> list[str]:
        """Close one run, and end the samples of its unnamed versions. Returns the tenants to delete."""
        if run.closed:
            return []
        error, tenant = UserError(f"run {run.id} is closed ({reason})"), self.tenants.find(run.id)
        for lane in [other.sampling for other in self.tenants if other is not tenant]:
            for job in [job for job in lane.pending if job.entry.run_id == run.id and job.entry.version]:
                lane.cancel(job, error)
        if tenant:
            self.tenants.close(tenant, error)
        self._store.close_run(run, reason)
        await self._store.database.durable()
        return [run.id] if tenant else []

    async def finish_abandoned(self, timeout_s: float, retention_s: float) -> list[str]:
        """Finish the sessions that have been silent for both times together. Returns the tenants to delete."""
        tenant_ids = []
        try:
            for session_id in self.presence.abandoned(timeout_s, retention_s):
                tenant_ids += await self.finish_session(session_id, "abandoned")
            if time.monotonic() - self._pruned_at >= min(retention_s, _PRUNING_S):
                self._pruned_at = time.monotonic()
                self._store.sessions.prune(time.time() - timeout_s - retention_s)
        except ServerError as error:
            log.warning("housekeeping failed", reason=str(error))
        return tenant_ids

    def status(self) -> list[TenantStatus]:
        return tenant_statuses(self.tenants, self._admission)

    async def _take_snapshots(self) -> None:
        """One at a time, so that they never crowd the disk or the worker."""
        interval_s = self._settings.snapshot_interval
        while True:
            await anyio.sleep(min(interval_s, ROUND_S))
            waiting, self.disk_quota.waiting_owners = self.disk_quota.waiting_owners, set()
            for tenant in self.tenants:
                if tenant.snapshotter:
                    await tenant.snapshotter.take_if_due(0 if tenant.client.owner in waiting else interval_s)
