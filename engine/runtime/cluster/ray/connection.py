"""Connects this process to Ray: to a cluster that it leaves running, or to a private one that it owns."""

import asyncio
import importlib
import importlib.util
import logging
import os
import secrets
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from pydantic import BaseModel

from engine.records.errors import StartupError
from engine.runtime.cluster.group import Cluster
from engine.runtime.plan import PlacementPlan
from engine.runtime.processes.child import Child
from engine.runtime.processes.threads import in_thread

# Ray reads these as it is imported.
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback, and from finding an address by way of a public DNS server.
    # In a joined cluster, the address of the local node applies either way.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray's handler would answer an ordinary SIGTERM with a stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # Releasing a group fails the calls that were only watching it.
    # Workers' log lines are passed on as they are.
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS": "0",
}

_LEAVE_DEADLINE_S = 10


class HeadLaunch(BaseModel):
    cpus: int


@asynccontextmanager
async def open_ray(plans: Sequence[PlacementPlan]) -> AsyncIterator[list[Cluster]]:
    """Connects to Ray once, and yields each model's view of the cluster."""
    settings = plans[0].settings
    bundles = sum(plan.bundles for plan in plans)
    if not importlib.util.find_spec("ray"):
        raise StartupError("--placement ray needs Ray; install it with: pip install ray")
    for name, value in QUIET_RAY.items():
        os.environ.setdefault(name, value)

    async with AsyncExitStack() as stack:
        address = settings.ray_address or await stack.enter_async_context(_private_ray(bundles))
        await stack.enter_async_context(_joined(address, settings.ray_timeout))

        from engine.runtime.cluster.ray.cluster import RayCluster

        clusters = [RayCluster(plan, bundles) for plan in plans]
        for cluster in clusters:
            await cluster.check()
        yield list(clusters)


@asynccontextmanager
async def _private_ray(bundles: int) -> AsyncIterator[str]:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        raise StartupError("this program is already connected to Ray; set ray_address to that cluster's address")
    # Ray would otherwise leave a token in the home folder, and take it for that of any cluster joined later.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    launch = HeadLaunch(cpus=max(os.cpu_count() or 1, bundles))
    head = Child("Ray", "engine.runtime.cluster.ray.head", launch.model_dump_json(), {})
    try:
        # Ray is slow to import, so that overlaps with the start of the head.
        await asyncio.wrap_future(in_thread(lambda: importlib.import_module("ray")))
        launched = await head.launched()
        if not launched.url:
            raise StartupError(launched.error)
        yield launched.url
    finally:
        await head.stop()


@asynccontextmanager
async def _joined(address: str, timeout_s: float) -> AsyncIterator[None]:
    import ray

    if ray.is_initialized():  # The program that embeds the engine has a connection, and keeps it.
        yield
        return
    try:
        with anyio.fail_after(timeout_s):
            await _check_reachable(address)
            # Off the main thread, Ray leaves SIGTERM alone.
            await asyncio.wrap_future(in_thread(lambda: ray.init(address, logging_level=logging.ERROR)))
    except TimeoutError:
        raise StartupError(
            f"Ray at {address} did not let the server join within {timeout_s:g} s; "
            f"the server must run on one of its nodes (ray start --address {address})"
        ) from None
    except Exception as error:
        raise StartupError(f"Ray at {address} cannot be joined: {' '.join(str(error).split())}") from error
    try:
        yield
    finally:
        with anyio.move_on_after(_LEAVE_DEADLINE_S, shield=True):
            await asyncio.wrap_future(in_thread(ray.shutdown))


async def _check_reachable(address: str) -> None:
    """Fails quickly for a wrong address, which Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise ValueError("the address must be HOST:PORT of the head node, as `ray start --head` prints it")
    _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    writer.close()
