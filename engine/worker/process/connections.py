"""The worker's end of the wire. A thread for each connection reads calls into one queue."""

import hmac
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import BinaryIO

from engine.records.base import decode
from engine.records.errors import Failure
from engine.records.sampling import Progress
from engine.records.wire import LENGTH, Call, Cancel, Ok, Reply, Result, Usage, frame
from engine.system.heartbeat import IDLE_BEAT_S, heartbeat
from engine.worker.request import Request


class Listener:
    def __init__(self, host: str, secret: str, take_device_s: Callable[[str], float]) -> None:
        self._take_device_s = take_device_s
        self._socket, self._greeting = socket.create_server((host, 0)), frame(secret.encode())
        self.url = f"tcp://{host}:{self._socket.getsockname()[1]}"
        self._arrivals: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._unanswered: set[int] = set()  # request ids
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def take(self, wait: bool) -> list[Request]:
        arrivals = [self._wait()] if wait else []
        return arrivals + [self._arrivals.get() for _ in range(self._arrivals.qsize())]

    def _wait(self) -> Request:
        while True:
            if not self._unanswered:  # or else the device or a disk still owes something, and may hang
                heartbeat.beat()
            with suppress(queue.Empty):
                return self._arrivals.get(timeout=IDLE_BEAT_S)

    def _accept(self) -> None:
        for number in count(1):
            peer, _ = self._socket.accept()
            threading.Thread(target=self._serve, args=[peer, number], name="connection", daemon=True).start()

    def _serve(self, peer: socket.socket, number: int) -> None:
        connection = _Connection(peer, number, self._unanswered, self._take_device_s)
        with peer, peer.makefile("rb") as stream, suppress(OSError):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not hmac.compare_digest(stream.read(len(self._greeting)), self._greeting):
                return
            while call := _read_call(stream):
                self._arrivals.put(connection.request(call))


class _Connection:
    def __init__(
        self, peer: socket.socket, number: int, unanswered: set[int], take_device_s: Callable[[str], float]
    ) -> None:
        self._take_device_s = take_device_s
        self._peer, self._sending, self._unanswered = peer, threading.Lock(), unanswered
        self._first_id = number << 48  # each connection counts its own calls

    def request(self, call: Call) -> Request:
        command, answer = call.command, partial(self._answer, call.id, getattr(call.command, "tenant", ""))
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
        if not isinstance(outcome, Usage):  # watching a worker must not hide that it hangs
            heartbeat.beat()
        self._send(Reply(call_id, outcome, device_s))

    def _send(self, reply: Reply) -> None:
        data = frame(reply)
        with self._sending, suppress(OSError):  # whoever hung up has failed its own calls
            self._peer.sendall(data)


def _read_call(stream: BinaryIO) -> Call | None:
    header = stream.read(LENGTH.size)
    if len(header) < LENGTH.size:
        return None
    (size,) = LENGTH.unpack(header)
    body = stream.read(size)
    return decode(body, Call) if len(body) == size else None
