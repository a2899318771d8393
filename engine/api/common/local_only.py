"""Keeps web pages away from a server without keys.

Such a server listens on loopback, but the operator's browser can reach that for any site: by a request across origins,
or under a name that the site has pointed at 127.0.0.1 (DNS rebinding). A page cannot forge `Host` or `Origin`.
"""

from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.api.common.errors import error_reply


class LocalOnly:
    """Wraps an application that is bound to `bound_host`, and answers 403 to a foreign `Host` or `Origin`."""

    def __init__(self, app: ASGIApp, bound_host: str) -> None:
        self._app = app
        self._bound_host = bound_host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if foreign := _foreign_header(headers.get(b"host"), headers.get(b"origin"), self._bound_host):
            message = (
                f"this server has no keys, so it takes no request with {foreign}: "
                "call it at 127.0.0.1 or localhost, or start it with --api-keys-file"
            )
            await error_reply(Request(scope), 403, message)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


# The answer is cached, because a client sends the same headers with thousands of requests a second.
@lru_cache(maxsize=64)
def _foreign_header(host: bytes | None, origin: bytes | None, bound_host: str) -> str | None:
    """Returns the header that shows a request to come from a foreign web page, or None."""
    if host is not None:
        name = _host_name(b"//" + host)
        # Rebinding needs a name, so any address will do, such as that of a forwarded port.
        if not (_is_local(name, bound_host) or _is_address(name)):
            return f"Host {host.decode('latin-1')!r}"
    if origin is not None and origin.partition(b"://")[2] != host and not _is_local(_host_name(origin), bound_host):
        return f"Origin {origin.decode('latin-1')!r}"
    return None


def _host_name(url: bytes) -> str:
    try:
        return (urlsplit(url.decode("latin-1")).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_local(name: str, bound_host: str) -> bool:
    if _is_address(name):
        return ip_address(name).is_loopback
    return name in ("localhost", bound_host) or name.endswith(".localhost")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
