"""The routes that list sessions and runs, and stop them. An admin reaches everyone's, and other users their own.

Of what another user wrote, only a session's display name is shown: no metadata, checkpoint name, request or result.
"""

import math
from collections import defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from engine.api.admin.history import overview, session_state
from engine.api.admin.viewer import Viewer, find_visible, visible_owner
from engine.api.common.bodies import Body, brief, json_reply, read_json
from engine.api.common.keys import Authenticated, User
from engine.api.common.services import Services, services_of
from engine.records.errors import NotFoundError
from engine.store import Session
from engine.store.sessions import STOPPED
from engine.store.usage import HOUR_S, DeviceUsage

_ALL_TIME_S = 1 << 40

router = APIRouter(prefix="/api/v1")


class _SessionListing(BaseModel, extra="forbid"):
    user: str | None = None
    finished: bool = False
    limit: int = Field(default=100, ge=1, le=10_000)


class _Stop(Body):
    id: str


@router.get("/runs")
async def list_sessions(query: Annotated[_SessionListing, Query()], request: Request, viewer: Viewer) -> Response:
    """Lists up to `limit` of the sessions that were heard from last, ordered by when they began."""
    services = services_of(request)
    owner = visible_owner(viewer, query.user)
    store, clients = services.store, services.scheduler.presence.clients
    await store.refresh_usage()
    # Only open sessions hold requests and results. Their counts are in a temporary table, which no thread can read.
    held = {key: store.holdings.of_session(client.owner, key) for key, client in clients.items()}

    def read() -> Response:
        found = store.sessions.page(owner=owner).items if query.finished else store.sessions.unfinished()
        sessions = [session for session in found if owner in (None, session.owner)]
        listed = sorted(sessions, key=lambda session: -(clients.get(session.id) or session).heard_at)[: query.limit]

        # This order is stable between refreshes, so rows do not move under a Stop button.
        listed.sort(key=lambda session: -session.created_at)

        since = min((session.created_at for session in listed), default=math.inf) - HOUR_S
        work_by_id: defaultdict[tuple[str, str], list[DeviceUsage]] = defaultdict(list)
        for work in store.usage.work(since, math.inf, owner, _ALL_TIME_S, "session_id", "run_id"):
            work_by_id[work.owner, work.session_id].append(work)
            work_by_id[work.owner, work.run_id].append(work)
        rows = [_session(session, work_by_id, held.get(session.id, 0), viewer, services) for session in listed]
        return json_reply({"sessions": rows, "total": len(sessions)})

    return await store.database.in_thread(read)


@router.post("/stop")
async def stop(request: Request, caller: Authenticated) -> dict[str, Any]:
    services = services_of(request)
    wanted = (await read_json(request, _Stop)).id.strip()
    if not (found := find_visible(wanted, caller, services.store)):
        raise NotFoundError(f"there is no session or run {brief(wanted)} that you may stop: see `warmloop runs`")
    reason = f"stopped by {caller.name}; its checkpoints stay"
    if isinstance(found, Session):
        kind = "session"
        was_open = found.finish_reason is None
        tenants = await services.scheduler.finish_session(found.id, STOPPED, reason)
    else:
        kind = "run"
        was_open = not found.closed
        tenants = await services.scheduler.stop_run(found, reason)
    await services.models.delete(tenants, f"stopped by {caller.name}")
    return {"id": found.id, "kind": kind, "owner": found.owner, "was_open": was_open}


def _session(
    session: Session, work: dict[tuple[str, str], list[DeviceUsage]], held_bytes: int, viewer: User, services: Services
) -> dict[str, Any]:
    store = services.store
    client = services.scheduler.presence.clients.get(session.id)
    runs = store.runs.page(session_id=session.id).items[::-1]
    weights_bytes = {run.id: store.state_bytes(run) + store.checkpoints.bytes_of_run(run.id) for run in runs}
    summaries = {run.id: run for run in store.history.summaries(session_id=session.id).items}
    return {
        "id": session.id,
        "owner": session.owner,
        "name": session.display_name,
        "models": store.sessions.models(session.id),
        "state": session_state(session.id, session.finish_reason, services),
        "last_used_at": (client or session).heard_at,
        **_totals(work[session.owner, session.id]),
        "disk_bytes": held_bytes + sum(weights_bytes.values()),
        "runs": [
            {
                **overview(summaries[run.id], viewer, services),
                **_totals(work[run.owner, run.id]),
                "disk_bytes": weights_bytes[run.id] + store.journal.bytes_of_run(run),
            }
            for run in runs
        ],
    }


def _totals(work: list[DeviceUsage]) -> dict[str, float]:
    return {name: sum(getattr(one, name) for one in work) for name in ("trained_tokens", "sampled_tokens", "device_s")}
