"""The operator hears whenever the server is short of open files."""

import errno
import gc
import socket
from contextlib import ExitStack, asynccontextmanager

import anyio
import pytest
from starlette.responses import Response
from structlog.testing import capture_logs

from engine.cli import http_server
from tests.server import until

pytestmark = pytest.mark.anyio

OPEN_FILES = 20  # room for ten connections, of which seven are a crowd


@asynccontextmanager
async def serving_a_burst(clients, monkeypatch):
    """All of them wait in the backlog already, so they are accepted at once and none comes afterwards."""
    monkeypatch.setattr(http_server, "raise_open_files", lambda: OPEN_FILES)
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)
    server = http_server.HttpServer(Response())
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack, anyio.fail_after(30):
        peers = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(clients)]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            await until(lambda: len(server.server_state.connections) == clients)
            yield peers
            await server.hang_up()


async def is_told_to_leave(peer):
    peer.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    await anyio.wait_readable(peer)
    return b"connection: close" in peer.recv(1024)


def shortages(logs):
    return [record["limit"] for record in logs if "short of open files" in record["event"]]


@pytest.mark.parametrize(("clients", "is_crowded"), [(6, False), (9, True)])
async def test_a_burst_that_crowds_out_requests_is_logged_once(monkeypatch, clients, is_crowded):
    with capture_logs() as logs:
        async with serving_a_burst(clients, monkeypatch) as peers:
            assert [await is_told_to_leave(peer) for peer in peers[:2]] == [is_crowded] * 2

    assert shortages(logs) == [OPEN_FILES] * is_crowded


async def test_a_failed_accept_does_not_hide_that_warning(monkeypatch):
    def fail_once(_):
        monkeypatch.setattr(socket.socket, "accept", accept)
        raise OSError(errno.ENOBUFS, "no buffers")

    accept = socket.socket.accept
    monkeypatch.setattr(socket.socket, "accept", fail_once)
    with capture_logs() as logs:
        async with serving_a_burst(9, monkeypatch) as peers:
            assert await is_told_to_leave(peers[0])

    assert logs[0]["reason"] == "no buffers"
    assert shortages(logs) == [OPEN_FILES]
