"""The routes that open, keep alive, finish and look up client sessions."""

from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import Field

from engine.api.common.access import Accessor
from engine.api.common.bodies import Body, json_reply, read_json
from engine.api.tinker.fields import Label, Metadata, Paging, Scope

# Older SDKs open a session even to delete a checkpoint, so a full disk quota refuses only a session larger than this.
_FREE_SESSION_BYTES = 8192

router = APIRouter()


class _CreateSession(Body):
    type: Literal["create_session"] = "create_session"
    sdk_version: Label
    tags: Annotated[list[Label], Field(max_length=1000)] = Field(default_factory=list)
    user_metadata: Metadata | None = None
    project_id: Label | None = None
    display_name: Label | None = None


class _SessionHeartbeat(Body):
    type: Literal["session_heartbeat"] = "session_heartbeat"
    session_id: str


class _Reason(Body):
    type: Literal["success", "errored", "interrupted"]


class _FinishSession(Body):
    reason: _Reason
    detail: Annotated[str, Field(max_length=1 << 20)] | None = None


class _SetProject(Body):
    project_id: Label


@router.post("/session_heartbeat")
async def heartbeat(request: Request, access: Accessor) -> Response:
    session = access.session((await read_json(request, _SessionHeartbeat)).session_id)
    if session.finish_reason is not None:
        # A 410 stops the SDK's heartbeats.
        raise HTTPException(410, session.ending)
    access.services.scheduler.presence.hear(session.id)
    return json_reply({})


@router.post("/create_session")
async def create_session(request: Request, access: Accessor) -> Response:
    body = await read_json(request, _CreateSession)
    if len(body.model_dump_json()) > _FREE_SESSION_BYTES:
        access.services.scheduler.disk_quota.check_keeping(access.owner)
    session = await access.services.scheduler.open_session(
        access.owner,
        tags=body.tags,
        user_metadata=body.user_metadata,
        project_id=body.project_id,
        display_name=body.display_name,
    )
    return json_reply({"type": "create_session", "session_id": session.id})


@router.post("/sessions/{session_id}/finish", status_code=204)
async def finish(session_id: str, request: Request, access: Accessor) -> None:
    body = await read_json(request, _FinishSession)
    services = access.services
    closed = await services.scheduler.finish_session(access.session(session_id).id, body.reason.type, body.detail)
    await services.models.delete(closed)


@router.put("/sessions/{session_id}/project", status_code=204)
async def set_project(session_id: str, request: Request, access: Accessor) -> None:
    body = await read_json(request, _SetProject)
    await access.services.store.sessions.set_project(access.session(session_id).id, body.project_id)


@router.get("/sessions")
async def list_sessions(paging: Annotated[Paging, Query()], access: Accessor) -> Response:
    store = access.services.store

    def read() -> Response:
        page = store.sessions.page(owner=access.owner, limit=paging.limit, offset=paging.offset)
        return json_reply({"sessions": [session.id for session in page.items]})

    return await store.database.in_thread(read)


@router.get("/sessions/{session_id}")
async def get_session(session_id: str, _scope: Annotated[Scope, Query()], access: Accessor) -> Response:
    session = access.session(session_id)
    store = access.services.store

    def read() -> Response:
        return json_reply(
            {
                "training_run_ids": [run.id for run in reversed(store.runs.page(session_id=session.id).items)],
                "sampler_ids": [sampler.id for sampler in store.samplers.of_session(session.id)],
                "user_metadata": session.user_metadata,
                "display_name": session.display_name,
            }
        )

    return await store.database.in_thread(read)
