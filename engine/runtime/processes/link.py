"""The server's end of a connection to a worker or the vLLM proxy. Every call ends in its reply or in an error.

It is an asyncio protocol, so neither a call nor its reply waits for a task to be scheduled.
"""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from engine.records.base import decode
from engine.records.errors import Failure, StartupError, WarmloopError, WorkerLostError
from engine.records.sampling import Progress
from engine.records.wire import LENGTH, Call, Cancel, Command, Reply, Result, frame


class PendingCall:
    """A call in flight. Many tasks may wait for its result, and one that gives up does not disturb the others."""

    def __init__(self, on_progress: Callable[[Progress], None] | None, on_cancel: Callable[[], object]) -> None:
        self.on_progress = on_progress
        self.device_s = 0.0
        self._on_cancel = on_cancel
        self._settled = asyncio.Event()
        self._outcome: Result | WarmloopError | None = None
        self._on_settled: Callable[[Result | WarmloopError], None] | None = None

    @property
    def is_settled(self) -> bool:
        return self._outcome is not None

    @property
    def is_lost(self) -> bool:
        return isinstance(self._outcome, WorkerLostError)

    def settle(self, outcome: Result | WarmloopError) -> None:
        self._outcome = outcome
        self._settled.set()
        if self._on_settled:
            self._on_settled(outcome)

    def when_settled(self, callback: Callable[[Result | WarmloopError], None]) -> None:
        """Has the call's one callback called with its outcome, at once if there already is one."""
        self._on_settled = callback
        if self._outcome is not None:
            callback(self._outcome)

    async def result(self) -> Result:
        await self._settled.wait()
        assert self._outcome is not None
        if isinstance(self._outcome, WarmloopError):
            raise self._outcome
        return self._outcome

    def cancel(self) -> None:
        if not self._settled.is_set():
            self._on_cancel()


class TcpLink(asyncio.Protocol):
    def __init__(self, url: str) -> None:
        self.url = url
        self._transport: asyncio.Transport
        self._received = bytearray()
        self._ids = itertools.count()
        self._calls: dict[int, PendingCall] = {}
        self._closed = asyncio.Event()
        self._reason = f"the connection to {url} closed"

    @classmethod
    async def connect(cls, url: str, secret: str) -> "TcpLink":
        link, address = cls(url), urlsplit(url)
        assert address.hostname and address.port
        try:
            # The event loop sets TCP_NODELAY on the sockets that it makes.
            link._transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: link, address.hostname, address.port
            )
        except OSError as error:
            raise StartupError(f"the server cannot connect to its worker at {url}: {error}") from error
        link._transport.write(frame(secret.encode()))
        return link

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> PendingCall:
        call = Call(next(self._ids), command, user)
        pending = PendingCall(on_progress, partial(self._cancel, call.id, user))
        if self._transport.is_closing():
            pending.settle(WorkerLostError(self._reason))
        else:
            self._transport.write(frame(call))
            self._calls[call.id] = pending
        return pending

    def close(self, reason: str) -> None:
        """Closes the connection, and fails every pending and later call with `reason`."""
        if not self._closed.is_set():
            self._reason = reason
            self._transport.abort()

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    async def closed(self) -> str:
        await self._closed.wait()
        return self._reason

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            self._deliver(decode(bytes(received[LENGTH.size : end]), Reply))
            del received[:end]

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
        calls, self._calls = self._calls, {}
        for pending in calls.values():
            pending.settle(WorkerLostError(self._reason))

    def _deliver(self, reply: Reply) -> None:
        outcome = reply.outcome
        if not isinstance(outcome, Progress):
            pending = self._calls.pop(reply.id)
            pending.device_s = reply.device_s
            pending.settle(outcome.error() if isinstance(outcome, Failure) else outcome)
        elif on_progress := self._calls[reply.id].on_progress:
            on_progress(outcome)

    def _cancel(self, call: int, user: str) -> None:
        self.send(Cancel(call), user=user)
