"""Pruning, in two steps: a GET says what would go, and a POST removes what of that is named and still qualifies."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from engine.api.bodies import Body, read_json
from engine.api.keys import Admin
from engine.api.services import Services, services_of
from engine.scheduling.pruning import Leftover, WhichCheckpoints, find_leftovers
from engine.store.sessions import STOPPED
from engine.store.usage import DAY_S

router = APIRouter(prefix="/api/v1")


class _Criteria(BaseModel, extra="forbid"):
    user: str | None = None
    older_than_days: float = Field(default=1, ge=0, allow_inf_nan=False)
    checkpoints: WhichCheckpoints = "none"


class _Removal(Body, _Criteria):
    ids: list[str]


@router.get("/prune")
async def plan(criteria: Annotated[_Criteria, Query()], request: Request, _: Admin) -> dict[str, Any]:
    services = services_of(request)
    await services.store.holdings.measure()
    return _describe(_find(criteria, services))


@router.post("/prune")
async def prune(request: Request, admin: Admin) -> dict[str, Any]:
    removal, services = await read_json(request, _Removal), services_of(request)
    named, cause = set(removal.ids), f"pruned by {admin.name}"
    removed = [leftover for leftover in _find(removal, services) if leftover.id in named]
    # Checkpoints go before anything is awaited, so none is published or loaded between the look and the delete.
    await services.store.checkpoints.delete(*(one for leftover in removed for one in leftover.checkpoints))
    for leftover in [leftover for leftover in removed if not leftover.checkpoints]:
        client = services.scheduler.presence.clients.get(leftover.id)
        if client and client.heard_at == leftover.last_used_at:
            await services.models.delete(await services.scheduler.finish_session(leftover.id, STOPPED, cause), cause)
        else:
            removed.remove(leftover)  # it has come back meanwhile
    await services.store.folders.collect()
    return _describe(removed)


def _find(criteria: _Criteria, services: Services) -> list[Leftover]:
    found = find_leftovers(
        services.store,
        services.scheduler.presence,
        age_s=criteria.older_than_days * DAY_S,
        session_timeout_s=services.session_timeout_s,
        checkpoints=criteria.checkpoints,
    )
    return [leftover for leftover in found if criteria.user in (None, leftover.owner)]


def _describe(leftovers: list[Leftover]) -> dict[str, Any]:
    return {
        "items": [vars(leftover) | {"checkpoints": len(leftover.checkpoints)} for leftover in leftovers],
        "size_bytes": sum(leftover.size_bytes for leftover in leftovers),
    }
