"""The health checks, and the routes that show, prewarm and unload a runtime. `?model=` chooses the model."""

import shutil
from typing import Any

from fastapi import APIRouter, HTTPException, Request

from engine.api.admin.viewer import Viewer
from engine.api.common.keys import Admin
from engine.api.common.services import Services, services_of
from engine.lifecycle.lifecycle import Lifecycle
from engine.lifecycle.models import ServedModel, ServedModels
from engine.records.errors import UserError
from statemachine import Prewarm, State, Unload
from statemachine.data import Data, ServicePhase
from statemachine.replicas import ReplicaState

_LEAST_FREE_BYTES = 1 << 20

router = APIRouter(prefix="/api/v1")


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def readyz(request: Request, model: str | None = None) -> dict[str, str]:
    # This route takes no key, so its errors do not say which models there are.
    services = services_of(request)
    try:
        models = list(services.models) if model is None else [services.models.named(model)]
    except UserError:
        raise HTTPException(503, "that model is not served here") from None
    if obstacle := why_not_ready(services, models):
        raise HTTPException(503, obstacle)
    return {"status": "ready"}


@router.get("/runtime")
async def get_runtime(request: Request, _: Viewer, model: str | None = None) -> dict[str, Any]:
    models = services_of(request).models
    return describe_runtime(models.named(model), models)


@router.post("/runtime/prewarm")
async def prewarm(request: Request, admin: Admin, model: str | None = None) -> dict[str, Any]:
    models = services_of(request).models
    await models.named(model).lifecycle.submit(Prewarm(cause=f"asked for by {admin.name}"))
    return describe_runtime(models.named(model), models)


@router.post("/runtime/unload")
async def unload(request: Request, admin: Admin, model: str | None = None) -> dict[str, Any]:
    """Unloads one model, or all of them if none is named, since the caller then wants the devices back."""
    models = services_of(request).models
    event = Unload(cause=f"asked for by {admin.name}")
    await (models.submit_to_all(event) if model is None else models.named(model).lifecycle.submit(event))
    return describe_runtime(models.named(model), models)


def why_not_ready(services: Services, models: list[ServedModel]) -> str | None:
    """Returns why the server should get no requests, or None if it is ready.

    After start-up, one model that can work is enough: another model's crash must not take it out of service.
    """
    obstacles = [_obstacle(model.lifecycle.data) for model in models]
    if all(obstacles):
        return obstacles[0]
    if any(model.lifecycle.is_in_first_prewarm for model in models):
        return "the runtime is starting"
    if shutil.disk_usage(services.store.root).free < _LEAST_FREE_BYTES:
        return "the data folder's disk is full"
    return None


def _obstacle(data: Data) -> str | None:
    """Returns why a model cannot work now, or None.

    A cold model with nothing wrong counts as ready, or nobody would send it the request that warms it.
    """
    if data.service is not ServicePhase.OPEN:
        return "the server is shutting down"
    if data.state is State.DRAINING:
        return "the runtime is being released"
    if data.state is State.COLD and (data.pinned or (data.faults and data.awaited)):
        return "the runtime is starting again after a fault" if data.faults else "the runtime is starting"
    return None


def describe_runtime(model: ServedModel, models: ServedModels) -> dict[str, Any]:
    """Returns a model's runtime as JSON. With several models, it also has the model's name and a list of all."""
    if len(models) == 1:
        return _describe(model.lifecycle)
    described = {
        each.info.name: _describe(each.lifecycle) | {"model": each.info.name, "waiting": each.lanes.admission.obstacle}
        for each in models
    }
    return described[model.info.name] | {"models": list(described.values())}


def _describe(lifecycle: Lifecycle) -> dict[str, Any]:
    data = lifecycle.data
    return {
        "state": data.state.name,
        "epoch": data.epoch,
        "tenants": len({tenant.id for tenant in (*data.tenants.in_runtime, *data.tenants.waiting)}),
        "placement_group": data.runtime and data.runtime.placement_group,
        "proxy_url": data.runtime and data.runtime.proxy_url,
        "worker_pids": list(lifecycle.runtime.worker_pids) if lifecycle.runtime else [],
        "replicas": [_describe_replica(replica, lifecycle) for replica in data.replicas],
        "trainer": data.trainer,
        "pinned": data.pinned,
        "starting": data.starting,
    }


def _describe_replica(replica: ReplicaState, lifecycle: Lifecycle) -> dict[str, Any]:
    assert lifecycle.runtime
    index = replica.id.index
    status = lifecycle.runtime.replica_status(index)
    return {
        "index": index,
        "phase": replica.phase,
        "stalled": status.is_stalled,
        "restarts": replica.id.restarts,
        "runs": len(lifecycle.data.tenants.living_on(index)),
        "routed_sequences": status.routed_sequences,
        "worker_pids": list(status.pids),
    }
