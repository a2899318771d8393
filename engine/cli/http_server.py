"""Runs uvicorn on a socket that is bound early, and leaves signals to the lifecycle."""

import asyncio
import errno
import gc
import ipaddress
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import anyio
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.api.tinker.futures import CROWDED
from engine.cli.acceptor import Acceptor
from engine.config import Config
from engine.records.errors import StartupError
from engine.system.host import raise_open_files

# The backlog is large, because each sample in flight has a long poll of its own.
_BACKLOG = 4096
# This is longer than the SDK keeps an idle connection, so that it never picks up a closed one.
_KEEP_ALIVE_S = 120
_LAST_REPLIES_S = 0.05
# A request in flight holds about a hundred objects. At the default of 700, collecting takes an eighth of the time.
_GC_THRESHOLD = 25_000


def listen(config: Config) -> socket.socket:
    """Returns the listening socket. It is bound before anything slow starts, so a wrong address is reported at once."""
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if config.api_keys_file is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise StartupError(
                f"--host {config.host} would let anyone in as an admin: add --api-keys-file, or stay on 127.0.0.1"
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"port {config.port} is in use: stop what uses it, or pass another --port") from None
        raise StartupError(
            f"cannot listen on {config.host!r}, port {config.port} ({error}): pass another --host or --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    """A uvicorn server whose connections come through an `Acceptor`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._accepting: asyncio.Task[None] | None = None
        super().__init__(
            uvicorn.Config(
                self._answer,
                interface="asgi3",
                ws="none",
                server_header=False,
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_S,
                log_config=None,
                # There is no access log, because the URL of a signed link is a secret.
                access_log=False,
            )
        )
        self._acceptor = Acceptor(raise_open_files(), self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        gc.set_threshold(_GC_THRESHOLD)
        await super().startup([])
        assert sockets
        protocol_class: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        protocol = partial(protocol_class, self.config, self.server_state, self.lifespan.state)
        self._accepting = asyncio.create_task(self._acceptor.run(sockets[0], protocol))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def hang_up(self) -> None:
        """Drops the connections without waiting for their long polls, since the SDK retries until a server is back."""
        self.should_exit = True
        if self._accepting:
            self._accepting.cancel()
        await anyio.sleep(_LAST_REPLIES_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await anyio.lowlevel.checkpoint()
        for task in self.server_state.tasks:
            task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._acceptor.check_crowding():
            scope[CROWDED], send = True, partial(_send_and_close, send)
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            # During shutdown, uvicorn would log each request that `hang_up` ended as a crash.
            if not self.should_exit:
                raise


async def _send_and_close(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
    await send(message)
