"""This module holds one base model's tenants and queues.

Sessions, futures and quotas span all models, so they belong to the `Scheduler`.
"""

import anyio

from engine.records.launch import ModelInfo
from engine.scheduling.accounts.disk_quota import DiskQuota
from engine.scheduling.housekeeping import ROUND_S
from engine.scheduling.intake.sampling import SamplingIntake
from engine.scheduling.intake.training import TrainingIntake
from engine.scheduling.queue.lane import LaneContext
from engine.scheduling.status import TenantStatus, tenant_statuses
from engine.scheduling.tenants import Tenants


class ModelLanes:
    """One base model's part of the scheduler.

    Requests go to `training` and `sampling`, and the model's lifecycle acts on `tenants`.
    """

    def __init__(self, model: ModelInfo, context: LaneContext) -> None:
        self.model = model
        self.admission = context.admission
        self.metrics = context.metrics
        self.tenants = Tenants(context)
        self.training = TrainingIntake(model, self.tenants, context)
        self.sampling = SamplingIntake(model, self.tenants, context)
        self.metrics.depth.set_function(lambda: sum(len(lane.pending) for each in self.tenants for lane in each.lanes))

    def status(self) -> list[TenantStatus]:
        return tenant_statuses(self.tenants, self.admission)

    async def take_snapshots(self, interval_s: float | None, disk_quota: DiskQuota) -> None:
        """Takes the snapshots that fall due, one at a time so that they never crowd the disk or the worker."""
        while True:
            await anyio.sleep(min(interval_s or ROUND_S, ROUND_S))
            waiting = disk_quota.take_waiting_owners(self.model.name)
            for tenant in self.tenants:
                if tenant.snapshotter:
                    await tenant.snapshotter.take_if_due(0 if tenant.client.owner in waiting else interval_s)
