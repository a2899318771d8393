"""The routes that only the hosted service has. Each answers that it is not supported, and what to do instead."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends

from engine.api.common.keys import authenticate
from engine.records.errors import NotFoundError

_REFUSALS = {
    ("POST", "/unload_model"): "unloading one run is not supported: finish its session, or use `warmloop stop`",
    ("GET", "/billing/{report:path}"): "this billing report is not supported: there are only usage and storage",
    ("GET", "/audit"): "the audit log is not supported: it belongs to the hosted service's organizations",
    ("GET", "/sessions/{session_id}/trace_export"): "trace export is not supported: see the status page and /metrics",
    ("GET", "/auth/apikey/me"): "logging in is not supported: set TINKER_API_KEY",
    ("DELETE", "/auth/apikey/me"): "revoking by request is not supported: an operator runs `warmloop keys revoke`",
}

router = APIRouter(dependencies=[Depends(authenticate)])


def _refusal(reason: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise NotFoundError(reason)

    return refuse


for (_method, _path), _reason in _REFUSALS.items():
    router.add_api_route(_path, _refusal(_reason), methods=[_method])
