"""Runs inside vLLM, whose own key leaves routes such as `/invocations` open. It may import nothing of warmloop's."""

import hmac
import os
from typing import Any


class RequireKey:
    """ASGI middleware that refuses every request without the API key."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await send({"type": "websocket.close"})
