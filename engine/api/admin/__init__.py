"""The routes for operators: health, the runtime, users' jobs, histories and usage, metrics and the status page."""

from fastapi import APIRouter

from engine.api.admin import history, jobs, metrics, page, prune, runtime, status, usage

router = APIRouter()
for part in (runtime, status, jobs, history, usage, prune, metrics, page):
    router.include_router(part.router)
