"""One real server under a tight limit on open files, whose worker freezes."""

import asyncio
import json
import os
import signal

import pytest

from tests.runtime.scripts import Learner
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

OPEN_FILES = 256


def readiness(server):
    reply = server.http.get("/api/v1/readyz", headers={"X-API-Key": ""})
    return reply.status_code, reply.json()


async def poll_all_at_once(server, request_id, polls):
    """The status of each reply, until a health check that came after them all has been answered."""

    async def send(route, body=None):
        reader, writer = await asyncio.open_connection(*server.url.removeprefix("http://").split(":"))
        head = f"Host: localhost\r\nX-API-Key: {server.key}\r\nContent-Type: application/json\r\nContent-Length: "
        writer.write(f"{route} HTTP/1.1\r\n{head}{len(body or '')}\r\n\r\n{body or ''}".encode())
        return writer, asyncio.create_task(reader.readline())

    body = json.dumps({"request_id": request_id})
    sent = [await send("POST /api/v1/retrieve_future", body) for _ in range(polls)]
    sent.append(await send("GET /api/v1/healthz"))
    await sent[-1][1]
    statuses = [line.result()[9:12] for _, line in sent if line.done()]
    for writer, line in sent:
        line.cancel()
        writer.close()
    return statuses


def test_it_outlasts_a_hang_and_more_connections_than_it_may_open_files(tmp_path, tiny_model):
    server = Server(tmp_path, tiny_model, "--worker-timeout", 3, "--prewarm-inference")
    limited = f'ulimit -Sn 64; ulimit -Hn {OPEN_FILES}; exec "$@"'
    server._command = ["sh", "-c", limited, "sh", *server._command]
    with server, server.client() as service:
        assert readiness(server) == (503, {"detail": "the runtime is starting"})
        learner = Learner(service, server.model)
        learner.step()
        assert readiness(server) == (200, {"status": "ready"})

        os.kill(server.runtime()["worker_pids"][0], signal.SIGSTOP)
        session = server.http.post("/api/v1/create_session", json={"tags": [], "sdk_version": "0.43"}).json()
        run = {"model_seq_id": 0, "base_model": server.model, "lora_config": {"rank": 1}}
        future = server.http.post("/api/v1/create_model", json=run | {"session_id": session["session_id"]}).json()
        *polls, health = asyncio.run(poll_all_at_once(server, future["request_id"], 2 * OPEN_FILES))
        assert health == b"200"
        assert polls.count(b"429") > OPEN_FILES and b"" not in polls, "none is dropped"

        wait_until(lambda: readiness(server) == (503, {"detail": "the runtime is starting again after a fault"}))
        learner.step()
        assert learner.losses[1] < learner.losses[0]
        assert readiness(server)[0] == 200

    records = server.log_records()
    assert [record["limit"] for record in records if "open files" in record["event"]] == [OPEN_FILES]
    assert sum("made no progress for 3 s" in record.get("cause", "") for record in records) == 1
    assert [record["epoch"] for record in records if record["event"] == "model ready"] == [1, 2]
    assert all({"level", "timestamp"} <= record.keys() for record in records)
    assert {record["user"] for record in records if "tenant" in record} == {"local"}
    others = [line for line in server.log.read_text().splitlines() if line and not line.startswith(("{", "  "))]
    assert others == [f"warmloop is serving {server.model} at {server.url}"]
