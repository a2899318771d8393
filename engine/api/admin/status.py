"""Serves what the status page and `warmloop status` show of a model. Only an admin sees other users' tenants."""

import time
from dataclasses import asdict
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from engine.api.admin.inspection import measure_usage, total_usage
from engine.api.admin.runtime import describe_runtime
from engine.api.admin.viewer import Viewer
from engine.api.common.bodies import json_reply
from engine.api.common.services import services_of
from engine.scheduling import TenantStatus
from statemachine.table import TABLE, edges
from statemachine.tenants import Phase, TenantStates

# Tenants with pending requests are listed in preference to others, and then the newest.
_TENANTS_LISTED = 100
_WHY = {row.id: row.why for row in TABLE}

router = APIRouter()


@router.get("/api/v1/status")
async def status(request: Request, viewer: Viewer, model: str | None = None) -> Response:
    models = services_of(request).models
    served = models.named(model)
    lifecycle, lanes = served.lifecycle, served.lanes
    usage = total_usage(await measure_usage(lifecycle))
    visible = [tenant for tenant in lanes.status() if viewer.admin or tenant.owner == viewer.name]
    listed = {tenant.id for tenant in sorted(visible, key=lambda tenant: bool(tenant.pending))[-_TENANTS_LISTED:]}
    transitions = [asdict(entry) for entry in lifecycle.history.recent]
    if not viewer.admin:
        own = {tenant.id for tenant in visible}
        transitions = [
            entry if entry["tenant"] in own else entry | {"tenant": None, "cause": _WHY[entry["row"]]}
            for entry in transitions
        ]
        usage = usage and msgspec.structs.replace(usage, resident=tuple(own.intersection(usage.resident)), versions=())
    report = describe_runtime(served, models) | {
        "time": time.time(),
        "model": served.info.name,
        "admin": viewer.admin,
        "keys_problem": request.app.state.keys.problem if viewer.admin else None,
        "edges": [
            {"source": source.name, "dest": dest.name, "rows": [row.id for row in rows]}
            for (source, dest), rows in edges().items()
        ],
        "rules": _WHY,
        "transitions": transitions,
        "tenant_list": [_describe(tenant, lifecycle.data.tenants) for tenant in visible if tenant.id in listed],
        "tenants_listed_of": len(visible),
        "tokens": {
            kind: int(lanes.metrics.registry.get_sample_value("warmloop_tokens_total", {"kind": kind}) or 0)
            for kind in ("trained", "sampled")
        },
        "usage": usage and msgspec.structs.asdict(usage),
    }
    return json_reply(report)


def _describe(tenant: TenantStatus, tenants: TenantStates) -> dict[str, Any]:
    known = tenants.get(tenant.id)
    return vars(tenant) | {
        "phase": known.phase if known else Phase.PARKED,
        "away": bool(known and known.away),
        "replica": known.home if known else None,
    }
