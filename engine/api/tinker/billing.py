"""The routes for the SDK's usage and storage reports.

Nothing has a price. An admin sees everyone's usage, and any other user sees their own.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from engine.api.common.bodies import json_reply
from engine.api.common.keys import Authenticated
from engine.api.common.services import services_of
from engine.api.tinker.listings import moment
from engine.records.errors import NotFoundError, UserError
from engine.store import Session, Store
from engine.store.usage import HOUR_S, DeviceUsage, DiskUsage

router = APIRouter(prefix="/billing/usage")


class _HourWindow(BaseModel, extra="forbid"):
    starting_on: datetime
    ending_before: datetime


class _StorageQuery(BaseModel, extra="forbid"):
    project_id: str | None = None


@router.get("/events")
async def events(window: Annotated[_HourWindow, Query()], request: Request, caller: Authenticated) -> Response:
    store = services_of(request).store
    owner = None if caller.admin else caller.name
    start, end = (_hour(name, value) for name, value in window)
    if end <= start:
        raise UserError("ending_before must be later than starting_on")
    await store.refresh_usage()
    return await store.database.in_thread(lambda: _events(store, start, end, owner, caller.name))


def _events(store: Store, start: float, end: float, owner: str | None, caller: str) -> Response:
    works = store.usage.work(start, end, owner, HOUR_S, "session_id")
    sessions: dict[str, Session] = {}
    for session_id in {work.session_id for work in works}:
        # Usage is kept after its session has been deleted.
        with suppress(NotFoundError):
            sessions[session_id] = store.sessions.get(session_id)

    data = [event for work in works for event in _of_work(work, sessions.get(work.session_id))]
    data += [
        _event(disk, {"type": "storage", "gigabyte_hours": disk.size_bytes / 1e9})
        for disk in store.usage.disk(start, end, owner, HOUR_S)
    ]
    data.sort(key=lambda event: (event["bucket_start"], -event["event_info"].get("token_count", 0)))
    own_metadata = {key: session.user_metadata for key, session in sessions.items() if session.owner == caller}
    named = {work.session_id: {"user_metadata": own_metadata.get(work.session_id)} for work in works if work.session_id}
    return json_reply({"data": data, "sessions": named})


@router.get("/checkpoints/current")
async def storage(query: Annotated[_StorageQuery, Query()], request: Request, caller: Authenticated) -> Response:
    store = services_of(request).store
    owner = None if caller.admin else caller.name
    groups = await store.database.in_thread(lambda: store.checkpoints.storage(owner, query.project_id))
    data = [
        {
            "project_id": group.project_id,
            "org_user_urn": group.owner,
            "user_name": group.owner,
            "checkpoint_count": group.count,
            "size_bytes": group.size_bytes,
            "size_gigabytes": group.size_bytes / 1e9,
        }
        for group in groups
    ]
    return json_reply({"data": data})


def _hour(name: str, value: datetime) -> float:
    """Returns a time as a Unix timestamp, and refuses one that is not a whole hour."""
    seconds = value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    if seconds % HOUR_S:
        raise UserError(f"{name} is {value.isoformat()}, but usage is kept by the hour: give a whole hour of UTC")
    return seconds


def _of_work(work: DeviceUsage, session: Session | None) -> Iterator[dict[str, Any]]:
    """Returns an event for each kind of work that was done in one hour."""
    where = {
        "base_model": work.base_model,
        "session_id": work.session_id or None,
        "project_id": session and session.project_id,
    }
    infos: list[dict[str, object]] = [
        {"type": "training", "token_count": work.trained_tokens},
        {"type": "sampling_prefill", "cached": False, "token_count": work.prefilled_tokens},
        {"type": "sampling_prefill", "cached": True, "token_count": work.cached_tokens},
        {"type": "sampling_sample", "token_count": work.sampled_tokens},
        {"type": "checkpoint", "count": work.saved_checkpoints},
    ]
    return (_event(work, info) | where for info in infos if info.get("token_count") or info.get("count"))


def _event(row: DeviceUsage | DiskUsage, info: dict[str, object]) -> dict[str, Any]:
    hour = {"bucket_start": moment(row.start), "bucket_end": moment(row.start + HOUR_S)}
    return {**hour, "user_id": row.owner, "user_name": row.owner, "event_info": info}
