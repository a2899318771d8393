"""The routes that compare runs: a list of them all, and each one's history.

A user sees their own runs. An admin also sees the figures of other users' runs, but nothing that those users wrote
except a session's display name.
"""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from engine.api.admin.viewer import Viewer, find_visible, visible_owner
from engine.api.common.bodies import brief, json_reply
from engine.api.common.keys import User
from engine.api.common.services import Services, services_of
from engine.records.errors import NotFoundError
from engine.store import Checkpoint
from engine.store.history import LAST_STEP, RunSummary
from engine.store.sessions import STOPPED

router = APIRouter(prefix="/api/v1")


class _RunListing(BaseModel, extra="forbid"):
    user: str | None = None
    limit: int = Field(default=2000, ge=1, le=100_000)


class _Range(BaseModel, extra="forbid"):
    first: int = Field(default=0, ge=0, le=LAST_STEP)
    last: int = Field(default=LAST_STEP, ge=0, le=LAST_STEP)
    points: int | None = Field(default=None, ge=0)


@router.get("/runs/summaries")
async def list_runs(query: Annotated[_RunListing, Query()], request: Request, viewer: Viewer) -> Response:
    services = services_of(request)
    owner = visible_owner(viewer, query.user)

    def read() -> Response:
        page = services.store.history.summaries(owner=owner, limit=query.limit)
        return json_reply({"total": page.total, "runs": [_describe(run, viewer, services) for run in page.items]})

    return await services.store.database.in_thread(read)


@router.get("/runs/{run_id}/history")
async def get_history(run_id: str, query: Annotated[_Range, Query()], request: Request, viewer: Viewer) -> Response:
    services = services_of(request)
    store = services.store

    def read() -> Response:
        found = find_visible(run_id, viewer, store)
        if not (found and (run := store.history.summary(found.id))):
            raise NotFoundError(f"you have no training run {brief(run_id)}: see `warmloop runs --all` for their ids")
        if query.points is None:
            pieces = store.history.read(run.id, query.first, query.last)
        else:
            pieces = store.history.thinned(run.id, query.first, query.last, query.points)
        # The encoder holds the interpreter's lock, so a long history in one call would stall the event loop.
        steps = b"[%b]" % b",".join(msgspec.json.encode(piece)[1:-1] for piece in pieces)
        checkpoints = store.checkpoints.page(run_id=run.id).items if run.owner == viewer.name else []
        details = {
            "checkpoints": [_checkpoint(checkpoint) for checkpoint in reversed(checkpoints)],
            "total_steps": store.history.count(run.id),
            "steps": msgspec.Raw(steps),
        }
        return json_reply(_describe(run, viewer, services) | details)

    return await store.database.in_thread(read)


def session_state(session_id: str, finish_reason: str | None, services: Services) -> str:
    if client := services.scheduler.presence.clients.get(session_id):
        return "silent" if client.is_silent(services.session_timeout_s) else "open"
    return "stopped" if finish_reason == STOPPED else "finished"


def overview(run: RunSummary, viewer: User, services: Services) -> dict[str, Any]:
    """Returns what every listing shows of a run."""
    if run.closed:
        state = "stopped" if run.close_reason else "finished"
    else:
        state = session_state(run.session_id, run.finish_reason, services)
    return {
        "id": run.id,
        "name": (_metadata(run, viewer) or {}).get("name") or run.display_name,
        "model": run.base_model,
        "rank": run.rank,
        "state": state,
        "last_used_at": run.last_request_at,
        "step": run.step,
        "loss": run.loss,
        "learning_rate": run.learning_rate,
        "diverged": run.diverged,
    }


def _describe(run: RunSummary, viewer: User, services: Services) -> dict[str, Any]:
    return overview(run, viewer, services) | {
        "rank": run.rank or None,
        "session_id": run.session_id,
        "owner": run.owner,
        "created_at": run.created_at,
        "metadata": _metadata(run, viewer),
        "started_from": run.started_from if run.owner == viewer.name else None,
    }


def _metadata(run: RunSummary, viewer: User) -> dict[str, str] | None:
    """Returns the run's metadata on top of its session's, or None unless the viewer owns it."""
    return (run.session_metadata or {}) | (run.user_metadata or {}) if run.owner == viewer.name else None


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: getattr(checkpoint, name) for name in ("path", "kind", "name", "step", "created_at", "size_bytes")}
