"""What the routes work with."""

from dataclasses import dataclass, field

import anyio
from fastapi import Request

from engine.api.settings import ApiSettings
from engine.lifecycle.lifecycle import Lifecycle
from engine.records.launch import ModelInfo
from engine.scheduling import Scheduler
from engine.store import Store


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: ApiSettings
    max_lora_rank: int
    session_timeout_s: float
    model: ModelInfo
    store: Store
    scheduler: Scheduler
    lifecycle: Lifecycle
    importing: anyio.Lock = field(default_factory=anyio.Lock)


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services
