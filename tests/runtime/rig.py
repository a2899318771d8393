"""Placements on tiny models, and the processes under them."""

import os
from contextlib import asynccontextmanager, suppress

import httpx
import psutil
import pytest

from engine.records.launch import LogStyle, WorkerSettings
from engine.runtime.factory import ModelToPlace, open_placements
from engine.runtime.settings import PlacementSettings

VLLM = os.environ.get("TEST_VLLM_EXECUTABLE")
needs_vllm = pytest.mark.skipif(not VLLM, reason="set TEST_VLLM_EXECUTABLE; .ci/install-vllm builds one")
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # One process fewer has to import vLLM.
SMALL_VLLM = {
    "sampler": "vllm",
    "vllm_executable": VLLM,
    "vllm_args": "--enforce-eager --kv-cache-memory-bytes 16M",
    "vllm_max_adapters": 2,
    "max_lora_rank": 16,
}


@asynccontextmanager
async def placement_for(model, folder, **settings):
    worker = WorkerSettings(**{"base_model": str(model), "device": "cpu"} | settings)
    async with open_placements(
        [ModelToPlace(PlacementSettings(**settings), worker)],
        versions_dir=folder / "versions",
        scratch_dir=folder / "scratch",
        logs=LogStyle(),
    ) as [placement]:
        yield placement


async def never_asked():
    raise AssertionError("the runtime asked for a trainer")


@asynccontextmanager
async def started(placement, epoch=0):
    """Stands in for the lifecycle, and starts the trainer whenever the runtime asks for it."""

    async def ask_for_trainer():
        await runtime.start_trainer()

    runtime = await placement.start(epoch, ask_for_trainer)
    try:
        yield runtime
    finally:
        await runtime.release()


def family(*pids):
    """The processes, and all that they started."""
    return [each for process in map(psutil.Process, pids) for each in (process, *process.children(recursive=True))]


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def command_line(process):
    """The process's arguments, or none if it has ended since it was listed."""
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def listening_beyond_loopback(processes):
    sockets = [each for process in living(processes) for each in process.net_connections() if each.status == "LISTEN"]
    assert sockets
    return [each.laddr for each in sockets if each.laddr.ip not in ("127.0.0.1", "::ffff:127.0.0.1", "::1")]


def workers_among(processes):
    """Returns the processes that already run the worker's module.

    Pausing a child any earlier would also freeze its parent, which waits for its `exec`.
    """
    return [process for process in living(processes) if "engine.worker" in command_line(process)]


def workers_under(pid):
    return workers_among(family(pid))


def vllm_servers(pids):
    return [process for process in living(family(*pids)) if "--enable-lora" in command_line(process)]


def url_of(server):
    (port,) = (argument.removeprefix("--port=") for argument in command_line(server) if argument.startswith("--port="))
    return f"http://127.0.0.1:{port}"


def registered_adapters(server):
    """By vLLM's own model list: name to path."""
    key = server.environ()["VLLM_API_KEY"]
    reply = httpx.get(f"{url_of(server)}/v1/models", headers={"Authorization": f"Bearer {key}"}, timeout=60)
    return {model["id"]: model["root"] for model in reply.json()["data"] if model["parent"] and model["id"] != "base"}
