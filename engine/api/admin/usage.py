"""Serves each user's usage by the day, and what they store now. Only an admin sees other users."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from engine.api.admin.viewer import Viewer, visible_owner
from engine.api.common.services import services_of
from engine.store.usage import AMOUNTS, DAY_S

router = APIRouter(prefix="/api/v1")


class _DayWindow(BaseModel, extra="forbid"):
    user: str | None = None
    # Days are counted in UTC, and include today.
    days: int = Field(default=30, ge=1, le=36_500)


@router.get("/usage")
async def usage(query: Annotated[_DayWindow, Query()], request: Request, viewer: Viewer) -> dict[str, Any]:
    services = services_of(request)
    owner = visible_owner(viewer, query.user)
    store = services.store
    start = (time.time() // DAY_S - query.days + 1) * DAY_S
    await store.refresh_usage()

    days: dict[tuple[int, str], dict[str, Any]] = {}

    def row(day: int, user: str) -> dict[str, Any]:
        date = datetime.fromtimestamp(day, UTC).date().isoformat()
        return days.setdefault((day, user), {"day": date, "owner": user, "disk_bytes": 0, "models": []})

    for disk in await store.database.in_thread(lambda: store.usage.disk(start, math.inf, owner, DAY_S)):
        row(disk.start, disk.owner)["disk_bytes"] = disk.size_bytes
    for work in await store.database.in_thread(lambda: store.usage.work(start, math.inf, owner, DAY_S)):
        amounts = {name: getattr(work, name) for name in AMOUNTS}
        row(work.start, work.owner)["models"].append({"model": work.base_model, **amounts})
    stored = [
        {
            "owner": user,
            "disk_bytes": store.holdings.of(user).total_bytes,
            "limit_bytes": round(services.scheduler.allowances.quota(user, "max_disk_gb").limit * 1e9),
        }
        for user in store.holdings.owners()
        if owner in (None, user)
    ]
    return {"days": [days[key] for key in sorted(days)], "stored": stored}
