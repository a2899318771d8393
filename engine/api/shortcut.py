"""Calls the two routes that every sample takes directly, without FastAPI's middleware and routing.

This saves about a seventh of the server's CPU time for a short sample.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from engine.api.common.access import Access, access_of

Endpoint: TypeAlias = Callable[[Request, Access], Awaitable[Response]]


class ShortcutApp(FastAPI):
    """An application that sends a POST to one of `shortcuts` straight to its endpoint.

    The key is checked, and errors are answered, just as on any other route.
    """

    def __init__(self, shortcuts: dict[str, Endpoint], **options: Any) -> None:
        super().__init__(**options)
        self._shortcuts = shortcuts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._shortcuts.get(scope["path"]) if scope.get("method") == "POST" else None
        if endpoint is None:
            await super().__call__(scope, receive, send)
            return
        scope["app"] = self
        request = Request(scope, receive)
        try:
            response = await endpoint(request, await access_of(request))
        except Exception as error:
            handlers: list[Any] = [
                self.exception_handlers[k] for k in type(error).mro() if k in self.exception_handlers
            ]
            if not handlers:
                raise
            response = await handlers[0](request, error)
        await response(scope, receive, send)
