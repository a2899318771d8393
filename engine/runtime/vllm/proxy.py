"""The process at the proxy URL. It takes a worker's sampling calls, and keeps vLLM's JSON out of the server."""

import asyncio
import hmac
import sys
from contextlib import closing, suppress
from functools import partial

import anyio
import httpx
import structlog

from engine.records.base import decode
from engine.records.errors import Failure, ServerError, StaleEpochError, StartupError, WarmloopError
from engine.records.launch import Launched
from engine.records.sampling import Progress, Sample
from engine.records.training import Detach
from engine.records.wire import LENGTH, Call, Cancel, Inspect, Ok, Reply, Result, frame
from engine.runtime.cluster.group import LOOPBACK
from engine.runtime.processes.hangs import CHECKS_PER_TIMEOUT
from engine.runtime.processes.parent_watchdog import answer, read_request
from engine.runtime.vllm.command import ProxyLaunch
from engine.runtime.vllm.replicas import VllmReplicas
from engine.system.heartbeat import heartbeat
from engine.system.logs import configure_logs

log = structlog.get_logger()


class _Connection:
    def __init__(self, replicas: VllmReplicas, epoch: int, writer: asyncio.StreamWriter) -> None:
        self._replicas = replicas
        self._epoch = epoch
        self._writer = writer
        self._running: dict[int, anyio.CancelScope] = {}

    async def serve(self, reader: asyncio.StreamReader) -> None:
        async with anyio.create_task_group() as calls:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    call = decode(await reader.readexactly(length), Call)
                    self._running[call.id] = anyio.CancelScope()
                    calls.start_soon(self._answer, call)
            calls.cancel_scope.cancel()

    async def _answer(self, call: Call) -> None:
        outcome: Result | Failure = Failure("server", "the sample was cancelled")
        try:
            with self._running[call.id]:
                outcome = await self._run(call)
        except WarmloopError as error:
            outcome = Failure.of(error)
        except httpx.HTTPError:
            # A replica is lost. Hanging up tells the server so, which sends its calls again to the next runtime.
            self._writer.close()
        except Exception as error:
            log.exception("the vLLM proxy failed", user=call.user)
            outcome = Failure("server", f"the vLLM proxy failed: {error!r}")
        del self._running[call.id]
        self._reply(call.id, outcome)

    async def _run(self, call: Call) -> Result:
        match call.command:
            case Sample(epoch=epoch) if epoch != self._epoch:
                raise StaleEpochError(f"the sample was meant for epoch {epoch}, but this is epoch {self._epoch}")
            case Sample() as sample:
                return await self._replicas.sample(sample, call.user, partial(self._reply, call.id))
            case Detach(tenant=tenant):
                await self._replicas.detach(tenant)
            case Cancel(call=earlier):
                if scope := self._running.get(earlier):
                    scope.cancel()
            case Inspect():
                return self._replicas.usage()
            case other:
                raise ServerError(f"the vLLM proxy does not take {type(other).__name__}")
        return Ok()

    def _reply(self, call: int, outcome: Result | Progress | Failure) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(Reply(call, outcome)))


async def _serve(launch: ProxyLaunch) -> None:
    configure_logs(launch.logs, epoch=launch.epoch)
    replicas = VllmReplicas(launch)
    try:
        if launch.checks_adapters:
            await replicas.check()
    except (StartupError, OSError, httpx.HTTPError) as error:
        cause = "it stopped, and the log may say why" if isinstance(error, httpx.HTTPError) else error
        answer(Launched(error=f"vLLM failed its trial run: {cause}"))
        return
    greeting = frame(launch.secret.encode())

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            if hmac.compare_digest(await reader.readexactly(len(greeting)), greeting):
                await _Connection(replicas, launch.epoch, writer).serve(reader)

    server = await asyncio.start_server(accept, LOOPBACK, 0)
    answer(Launched(url=f"tcp://{LOOPBACK}:{server.sockets[0].getsockname()[1]}"))
    heartbeat.connect(sys.stdout.fileno())
    heartbeat.discount_cpu_time()
    # The proxy beats only when the replicas make progress, so its heartbeat stands for theirs.
    while True:
        with suppress(httpx.HTTPError):  # The exit of a replica is reported by whoever started it.
            await replicas.wait_for_progress(launch.timeout_s / CHECKS_PER_TIMEOUT)
            heartbeat.beat()


if __name__ == "__main__":
    anyio.run(_serve, read_request(ProxyLaunch))
