"""Holds the parts of the server that routes work with."""

from collections import deque
from dataclasses import dataclass, field

import anyio
from fastapi import Request

from engine.api.common.settings import ApiSettings
from engine.lifecycle.models import ServedModels
from engine.scheduling import Scheduler
from engine.scheduling.accounts.pruning import Preview
from engine.store import Store

_PREVIEWS_KEPT = 16


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: ApiSettings
    session_timeout_s: float
    store: Store
    scheduler: Scheduler
    models: ServedModels
    importing: anyio.Lock = field(default_factory=anyio.Lock)
    # The newest preview comes first.
    prune_previews: deque[Preview] = field(default_factory=lambda: deque(maxlen=_PREVIEWS_KEPT))


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services
