"""Builds the FastAPI application from the routes of every protocol."""

from fastapi import Depends, FastAPI

from engine.api import admin, models
from engine.api.anthropic import routes as anthropic
from engine.api.chat.grammar.checks import GrammarChecks
from engine.api.common.errors import ANTHROPIC_PREFIX, OPENAI_PREFIX, handle_errors
from engine.api.common.keys import Keys
from engine.api.common.services import Services
from engine.api.openai import routes as openai
from engine.api.openai.responses import routes as responses
from engine.api.rollouts import routes as rollouts
from engine.api.shortcut import Endpoint, ShortcutApp
from engine.api.tinker import (
    billing,
    checkpoints,
    downloads,
    futures,
    handshake,
    runs,
    sampling,
    search,
    sessions,
    training,
    unsupported,
    uploads,
)

TINKER_PREFIX = "/api/v1"

_SHORTCUTS: dict[str, Endpoint] = {
    f"{TINKER_PREFIX}/asample": sampling.sample,
    f"{TINKER_PREFIX}/retrieve_future": futures.retrieve,
}


def create_app(services: Services, keys: Keys) -> FastAPI:
    app = ShortcutApp(_SHORTCUTS, title="warmloop", openapi_url=None, redirect_slashes=False)
    app.state.services = services
    app.state.keys = keys
    app.state.grammar_checks = GrammarChecks()
    app.state.max_body_mb = services.settings.max_body_mb
    handle_errors(app)
    # Routes are tried in order, so the busiest come first.
    for router in (openai.chat_router, responses.router, anthropic.router, models.router):
        app.include_router(router, prefix=rollouts.AGENT_PREFIX, dependencies=[Depends(rollouts.admit_agent)])
    busy = (futures, sampling, training, sessions, handshake, rollouts)
    for routes in (*busy, runs, checkpoints, downloads, uploads, search, billing, unsupported):
        app.include_router(routes.router, prefix=TINKER_PREFIX)
    app.include_router(openai.chat_router, prefix=OPENAI_PREFIX)
    app.include_router(responses.router, prefix=OPENAI_PREFIX)
    app.include_router(openai.router, prefix=OPENAI_PREFIX)
    app.include_router(anthropic.router, prefix=ANTHROPIC_PREFIX)
    for prefix in (OPENAI_PREFIX, ANTHROPIC_PREFIX):
        app.include_router(models.router, prefix=prefix)
    app.include_router(admin.router)
    return app
