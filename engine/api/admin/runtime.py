"""Health, and the runtime: looking at it, warming it up and unloading it."""

import shutil
from typing import Any

import anyio
from fastapi import APIRouter, HTTPException, Request

from engine.api.admin.viewer import Viewer
from engine.api.keys import Admin
from engine.api.services import Services, services_of
from engine.lifecycle.lifecycle import Lifecycle
from engine.records.errors import WarmloopError
from engine.records.wire import Inspect, Usage
from statemachine import Prewarm, State, Unload
from statemachine.data import ServicePhase

_INSPECT_TIMEOUT_S = 5
_LEAST_FREE_BYTES = 1 << 20

router = APIRouter(prefix="/api/v1")


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def readyz(request: Request) -> dict[str, str]:
    if obstacle := why_not_ready(services_of(request)):
        raise HTTPException(503, obstacle)
    return {"status": "ready"}


@router.get("/runtime")
async def get_runtime(request: Request, _: Viewer) -> dict[str, Any]:
    return describe_runtime(services_of(request).models.first.lifecycle)


@router.post("/runtime/prewarm")
async def prewarm(request: Request, admin: Admin) -> dict[str, Any]:
    lifecycle = services_of(request).models.first.lifecycle
    await lifecycle.submit(Prewarm(cause=f"asked for by {admin.name}"))
    return describe_runtime(lifecycle)


@router.post("/runtime/unload")
async def unload(request: Request, admin: Admin) -> dict[str, Any]:
    lifecycle = services_of(request).models.first.lifecycle
    await lifecycle.submit(Unload(cause=f"asked for by {admin.name}"))
    return describe_runtime(lifecycle)


def why_not_ready(services: Services) -> str | None:
    """A cold server with nothing wrong is ready, or nobody would send it the request that warms it."""
    data = services.models.first.lifecycle.data
    if data.service is not ServicePhase.OPEN:
        return "the server is shutting down"
    if data.state is State.DRAINING:
        return "the runtime is being released"
    if data.state is State.COLD and (data.pinned or (data.faults and data.awaited)):
        return "the runtime is starting again after a fault" if data.faults else "the runtime is starting"
    if shutil.disk_usage(services.store.scratch_dir.parent).free < _LEAST_FREE_BYTES:
        return "the data folder's disk is full"
    return None


def describe_runtime(lifecycle: Lifecycle) -> dict[str, Any]:
    data = lifecycle.data
    return {
        "state": data.state.name,
        "epoch": data.epoch,
        "tenants": len({tenant.id for tenant in (*data.tenants.in_runtime, *data.tenants.waiting)}),
        "placement_group": data.runtime and data.runtime.placement_group,
        "proxy_url": data.runtime and data.runtime.proxy_url,
        "worker_pids": list(lifecycle.runtime.worker_pids) if lifecycle.runtime else [],
        "trainer": data.trainer,
        "pinned": data.pinned,
        "starting": data.starting,
    }


async def measure_usage(lifecycle: Lifecycle) -> Usage | None:
    """Asked afresh. None while no worker is up, or if it is too busy to answer."""
    if lifecycle.data.runtime is None or lifecycle.runtime is None:
        return None
    with anyio.move_on_after(_INSPECT_TIMEOUT_S):
        try:
            usage = await lifecycle.runtime.sampler.send(Inspect()).result()
        except WarmloopError:
            return None
        assert isinstance(usage, Usage)
        return usage
    return None
