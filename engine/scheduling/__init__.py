"""Scheduling takes requests, keeps them in order and on disk, and feeds them fairly to whichever runtime is live.

The folders import downwards: `intake` uses the tenants, which use `training` and `sampling`, which use `queue`, which
uses `accounts`.
"""

from engine.scheduling.model_lanes import ModelLanes
from engine.scheduling.queue.job import Waiting
from engine.scheduling.scheduler import ClosedTenant, Scheduler
from engine.scheduling.status import TenantStatus
from engine.scheduling.tenant import LifecycleRequest, Tenant

__all__ = ["ClosedTenant", "LifecycleRequest", "ModelLanes", "Scheduler", "Tenant", "TenantStatus", "Waiting"]
