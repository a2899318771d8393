"""Calls from one replica to another, and transfers of tensors between them.

Everything here blocks, so it runs on background threads. Each transfer has a gloo process group of its own, with two
members, which takes a few milliseconds to set up. So replicas share no state that the death of one could spoil, and one
that hangs holds up only the transfers that it is part of.
"""

import hmac
import secrets
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar
from urllib.parse import urlsplit

import structlog
import torch
import torch.distributed as dist
from torch import Tensor

from engine.records.errors import Failure, WarmloopError, WorkerLostError
from engine.records.replicas import Rendezvous
from engine.records.weights import Peer
from engine.records.wire import Call, Command, Reply, frame, read_record
from engine.worker.device import PIECE_BYTES

T = TypeVar("T")

log = structlog.get_logger()

# A replica gives up on another that has not connected, or not moved one piece of a tensor, within this time.
TIMEOUT_S = 30

_CALLER, _CALLED = 0, 1


class Connection:
    """A connection to another replica, which carries one call at a time. Any thread may close it."""

    def __init__(self, peer: Peer, secret: str, user: str) -> None:
        address = urlsplit(peer.url)
        self.peer = peer
        self._user = user
        self._ids = count()
        with _as_lost():
            self._socket = socket.create_connection((address.hostname, address.port or 0), TIMEOUT_S)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(frame(secret.encode()))

    def call(self, command: Command, timeout_s: float | None) -> Reply:
        """Returns the reply, or raises the command's own error or `WorkerLostError`."""
        with _as_lost(), self._socket.makefile("rb") as stream:
            self._socket.settimeout(timeout_s)
            self._socket.sendall(frame(Call(next(self._ids), command, self._user)))
            reply: Reply | None = read_record(stream, Reply)
        if reply is None:
            raise WorkerLostError(f"the connection to replica {self.peer.replica} closed")
        if isinstance(reply.outcome, Failure):
            raise reply.outcome.error()
        return reply

    def while_open(self, what: str, task: Callable[[], T]) -> T:
        """Returns the task's result, or raises `WorkerLostError` as soon as the other replica has died.

        A transfer would otherwise wait until its timeout for a replica that has died just before joining it. The
        connection takes no further calls.
        """
        done = in_background(what, task)
        done.add_done_callback(lambda _: self.interrupt())
        with suppress(OSError):
            self._socket.settimeout(None)
            self._socket.recv(1)
        if not done.done():
            raise WorkerLostError(f"the connection to replica {self.peer.replica} closed")
        return done.result()

    def interrupt(self) -> None:
        """Ends the connection from another thread, which fails the call that is waiting on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class Transfer:
    """One movement of flat host tensors between two replicas. Each side calls `send` or `receive`, once.

    The caller makes its side without a `rendezvous`, and names its own in a call. Both raise `WorkerLostError`.
    torch.distributed admits anybody, so no tensor moves until the other side has shown that it knows the secret.
    """

    def __init__(self, host: str, secret: str, rendezvous: Rendezvous | None) -> None:
        self._host = host
        self._secret = secret
        self._rank = _CALLED if rendezvous else _CALLER
        self._timeout = timedelta(seconds=TIMEOUT_S)
        tcp_store = dist.TCPStore  # type: ignore[attr-defined]
        options: dict[str, Any] = {}
        with _as_lost():
            if rendezvous is None:
                # The socket is made here, because a store that makes its own listens on every interface.
                listener = socket.create_server((host, 0))
                rendezvous = Rendezvous(host, listener.getsockname()[1], secrets.randbits(63))
                options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
            store = tcp_store(rendezvous.host, rendezvous.port, timeout=self._timeout, **options)
        self._store = dist.PrefixStore(str(rendezvous.token), store)  # type: ignore[attr-defined]
        self.rendezvous = rendezvous

    def send(self, tensors: Iterable[Tensor]) -> None:
        with _as_lost():
            group = self._meet()
            for piece in _pieces(tensors):
                group.send([piece], 1 - self._rank, 0).wait()
            # gloo resets a connection when it closes it, which would discard what the other side has yet to read.
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], 1 - self._rank, 0).wait()

    def receive(self, tensors: Iterable[Tensor]) -> None:
        """Fills the tensors, which must have the sizes of those that are sent."""
        with _as_lost():
            group = self._meet()
            for piece in _pieces(tensors):
                group.recv([piece], 1 - self._rank, 0).wait()
            group.send([torch.zeros(1)], 1 - self._rank, 0).wait()

    def _meet(self) -> Any:
        """Returns the group, once its other member has proved to be the other side of this very transfer."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self._host)]
        options._timeout = self._timeout
        options._threads = 1
        # The group lives as long as the transfer, because closing it takes 20 ms that nobody should wait for.
        self._group = gloo(self._store, self._rank, 2, options)
        other = 1 - self._rank
        own, expected = self._proof(self._rank), self._proof(other)
        found = torch.zeros_like(expected)
        for work in [self._group.send([own], other, 0), self._group.recv([found], other, 0)]:
            work.wait()
        if not hmac.compare_digest(found.numpy().tobytes(), expected.numpy().tobytes()):
            raise WorkerLostError("the other side of a transfer does not have this runtime's secret")
        return self._group

    def _proof(self, rank: int) -> Tensor:
        digest = hmac.digest(self._secret.encode(), f"{self.rendezvous.token}:{rank}".encode(), "sha256")
        return torch.tensor(list(digest), dtype=torch.uint8)


class Network:
    """Opens this replica's connections and transfers."""

    def __init__(self, host: str, secret: str) -> None:
        self._host = host
        self._secret = secret

    def connect(self, peer: Peer, user: str) -> Connection:
        return Connection(peer, self._secret, user)

    def transfer(self, rendezvous: Rendezvous | None = None) -> Transfer:
        return Transfer(self._host, self._secret, rendezvous)


def in_background(what: str, task: Callable[[], T]) -> Future[T]:
    """Runs a task on a thread of its own, so that a replica that hangs keeps no other task waiting."""

    def logged() -> T:
        try:
            return task()
        except WarmloopError as error:
            log.info(f"gave up {what}", error=str(error))
            raise
        except Exception:
            log.exception(f"failed at {what}")
            raise

    return ThreadPoolExecutor(1, "replicas").submit(logged)


@contextmanager
def _as_lost() -> Iterator[None]:
    """Turns a socket's error, or the `RuntimeError` with which torch.distributed reports any, into a lost worker."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise WorkerLostError(f"another replica cannot be reached: {' '.join(str(error).split()[:40])}") from error


def _pieces(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Returns the tensors in the pieces in which they travel, so that the timeout need not grow with their size."""
    return (piece for tensor in tensors for piece in tensor.split(PIECE_BYTES // tensor.itemsize))
