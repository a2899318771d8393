"""Accepts connections, but never so many that the server could no longer open a file or start a worker."""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Sized
from contextlib import suppress

import anyio
import structlog

log = structlog.get_logger()

# This many file descriptors are kept free for the store, the workers' pipes and Ray.
_KEPT_FILES = 192
_CROWDED_SHARE = 0.6
_PAUSE_S = 0.01
_WARN_EVERY_S = 60


class Acceptor:
    """Accepts connections up to a limit. The rest wait in the socket's backlog.

    Each sample in flight has a connection of its own, so a few clients can reach the limit.
    """

    def __init__(self, open_files: int, connections: Sized) -> None:
        self._open_files = open_files
        self._most = max(open_files - _KEPT_FILES, open_files // 2)
        self._connections = connections
        self._connecting: set[asyncio.Task[None]] = set()
        self._warned_at: dict[str, float] = {}

    def check_crowding(self) -> bool:
        """Returns whether a request should give its connection back at once, so that the backlog keeps moving."""
        is_crowded = len(self._connections) > self._most * _CROWDED_SHARE
        if is_crowded:
            self._warn("short of open files, so results come late: raise the hard limit, `ulimit -Hn`")
        return is_crowded

    async def run(self, listener: socket.socket, new_protocol: Callable[[], asyncio.Protocol]) -> None:
        listener.setblocking(False)
        while True:
            await anyio.wait_readable(listener)
            try:
                while len(self._connections) + len(self._connecting) < self._most:
                    task = asyncio.create_task(_connect(listener.accept()[0], new_protocol))
                    self._connecting.add(task)
                    task.add_done_callback(self._connecting.discard)
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:
                self._warn("connections cannot be accepted", reason=error.strerror)
                await anyio.sleep(_PAUSE_S)
            else:
                await anyio.sleep(_PAUSE_S)
            # Idle connections can use up the limit too, and then no request gets in to notice.
            self.check_crowding()

    def _warn(self, event: str, **details: object) -> None:
        if time.monotonic() - self._warned_at.get(event, -math.inf) >= _WARN_EVERY_S:
            self._warned_at[event] = time.monotonic()
            log.warning(event, limit=self._open_files, **details)


async def _connect(peer: socket.socket, new_protocol: Callable[[], asyncio.Protocol]) -> None:
    # The client may have gone already.
    with suppress(OSError):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().connect_accepted_socket(new_protocol, peer)
