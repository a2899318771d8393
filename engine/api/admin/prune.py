"""The routes that prune in two steps.

A GET previews what would be removed. A POST removes those of its items that it names and that still qualify.
"""

import uuid
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from engine.api.common.bodies import Body, json_reply, read_json
from engine.api.common.keys import Admin
from engine.api.common.services import Services, services_of
from engine.records.errors import ConflictError
from engine.scheduling.accounts.pruning import Leftover, Preview, Pruning, WhichCheckpoints, as_shown
from engine.store.sessions import STOPPED
from engine.store.usage import DAY_S

router = APIRouter(prefix="/api/v1")


class _Criteria(BaseModel, extra="forbid"):
    user: str | None = None
    older_than_days: float = Field(default=1, ge=0, allow_inf_nan=False)
    checkpoints: WhichCheckpoints = "none"


class _Removal(Body, _Criteria):
    ids: list[str]
    # This is the id that the GET returned. By default, the caller's latest preview with the same `checkpoints` is used.
    preview: str | None = None


@router.get("/prune")
async def plan(criteria: Annotated[_Criteria, Query()], request: Request, admin: Admin) -> Response:
    services = services_of(request)
    await services.store.holdings.measure()
    preview = Preview(uuid.uuid4().hex, admin.name, criteria.checkpoints, await _find(criteria, services))
    services.prune_previews.appendleft(preview)
    return json_reply(_describe(preview.leftovers) | {"preview": preview.id})


@router.post("/prune")
async def prune(request: Request, admin: Admin) -> Response:
    removal = await read_json(request, _Removal)
    services = services_of(request)
    if not removal.ids:
        return json_reply(_describe([]))
    named = set(removal.ids)
    cause = f"pruned by {admin.name}"
    shown = [leftover for leftover in _preview(removal, admin.name, services).leftovers if leftover.id in named]
    doomed = await anyio.to_thread.run_sync(as_shown, await _find(removal, services), shown)
    pruning = _pruning(removal, services)
    removed = await pruning.delete_checkpoints(doomed)
    for session in [leftover for leftover in doomed if leftover.is_session]:
        client = services.scheduler.presence.clients.get(session.id)
        # A session that has been heard from in the meantime is spared.
        if client and client.heard_at == session.last_used_at:
            await services.models.delete(await services.scheduler.finish_session(session.id, STOPPED, cause), cause)
            removed.append(session)
    removed = await pruning.delete_histories(doomed, removed)
    await services.store.folders.collect()
    return json_reply(_describe(removed))


def _preview(removal: _Removal, admin: str, services: Services) -> Preview:
    for preview in services.prune_previews:
        is_alike = preview.admin == admin and preview.checkpoints == removal.checkpoints
        if is_alike and removal.preview in (None, preview.id):
            return preview
    raise ConflictError("only what was shown is removed, and the server has no such preview: ask for the list again")


def _pruning(criteria: _Criteria, services: Services) -> Pruning:
    return Pruning(
        store=services.store,
        presence=services.scheduler.presence,
        age_s=criteria.older_than_days * DAY_S,
        session_timeout_s=services.session_timeout_s,
        checkpoints=criteria.checkpoints,
    )


async def _find(criteria: _Criteria, services: Services) -> list[Leftover]:
    found = await _pruning(criteria, services).find()
    return [leftover for leftover in found if criteria.user in (None, leftover.owner)]


def _describe(leftovers: list[Leftover]) -> dict[str, Any]:
    return {
        "items": [vars(leftover) | {"checkpoints": len(leftover.checkpoints)} for leftover in leftovers],
        "size_bytes": sum(leftover.size_bytes for leftover in leftovers),
    }
