"""The worker's end of the wire. A thread for each connection reads calls into one queue."""

import hmac
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from engine.records.errors import Failure
from engine.records.replicas import CloseGuest, OpenGuest
from engine.records.sampling import Progress
from engine.records.wire import Call, Cancel, Ok, Reply, Result, Usage, frame, read_record
from engine.system.heartbeat import IDLE_BEAT_S, heartbeat
from engine.worker.request import Request


class Listener:
    """Accepts connections from the server and from other replicas, which must first send the runtime's secret."""

    def __init__(self, host: str, secret: str, take_device_s: Callable[[str], float]) -> None:
        self._take_device_s = take_device_s
        self._socket = socket.create_server((host, 0))
        self._greeting = frame(secret.encode())
        self.url = f"tcp://{host}:{self._socket.getsockname()[1]}"
        self._arrivals: queue.SimpleQueue[Request] = queue.SimpleQueue()
        # These are the ids of the requests that still await their answers.
        self._unanswered: set[int] = set()
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def take(self, wait: bool) -> list[Request]:
        """Returns the requests that have arrived. With `wait`, it blocks until there is at least one."""
        arrivals = [self._wait()] if wait else []
        return arrivals + [self._arrivals.get() for _ in range(self._arrivals.qsize())]

    def _wait(self) -> Request:
        while True:
            # An unanswered request waits for the device or a disk, and a heartbeat would hide it if they hung.
            if not self._unanswered:
                heartbeat.beat()
            with suppress(queue.Empty):
                return self._arrivals.get(timeout=IDLE_BEAT_S)

    def _accept(self) -> None:
        for number in count(1):
            peer, _ = self._socket.accept()
            threading.Thread(target=self._serve, args=[peer, number], name="connection", daemon=True).start()

    def _serve(self, peer: socket.socket, number: int) -> None:
        connection = _Caller(peer, number, self._unanswered, self._take_device_s)
        with peer, peer.makefile("rb") as stream, suppress(OSError):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A replica whose machine is lost never closes its connection, and its guest would stay for ever.
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if not hmac.compare_digest(stream.read(len(self._greeting)), self._greeting):
                return
            while call := read_record(stream, Call):
                self._arrivals.put(connection.request(call))
        if connection.guest:
            self._arrivals.put(Request(0, "", CloseGuest(connection.guest), lambda _: None))


class _Caller:
    """Turns one connection's calls into requests, and sends their answers back from any thread."""

    def __init__(
        self, peer: socket.socket, number: int, unanswered: set[int], take_device_s: Callable[[str], float]
    ) -> None:
        self._take_device_s = take_device_s
        self._peer = peer
        self._sending = threading.Lock()
        self._unanswered = unanswered
        # Each connection numbers its own calls, so this offset makes their ids unique in the worker.
        self._first_id = number << 48
        # Another replica has opened this guest, which must not outlive the connection.
        self.guest: str | None = None

    def request(self, call: Call) -> Request:
        command = call.command
        answer = partial(self._answer, call.id, getattr(command, "tenant", ""))
        if isinstance(command, OpenGuest):
            self.guest = command.tenant
        if isinstance(command, Cancel):
            self._send(Reply(call.id, Ok()))
            command = Cancel(self._first_id + command.call)
        else:
            self._unanswered.add(self._first_id + call.id)
        return Request(self._first_id + call.id, call.user, command, answer)

    def _answer(self, call_id: int, tenant: str, outcome: Result | Progress | Failure) -> None:
        device_s = 0.0
        if not isinstance(outcome, Progress):
            self._unanswered.discard(self._first_id + call_id)
            device_s = self._take_device_s(tenant)
        # A report of usage is no heartbeat, because watching a worker must not hide that it hangs.
        if not isinstance(outcome, Usage):
            heartbeat.beat()
        self._send(Reply(call_id, outcome, device_s))

    def _send(self, reply: Reply) -> None:
        data = frame(reply)
        # A server that has hung up has already failed its own calls, so the error is ignored.
        with self._sending, suppress(OSError):
            self._peer.sendall(data)
