"""The two links of a runtime that samples with vLLM."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
import structlog

from engine.placement.interface import Link, Pending
from engine.placement.vllm.completions import DECLINED
from engine.records.errors import ServerError, StartupError
from engine.records.sampling import Progress, Sample
from engine.records.training import Detach, Publish
from engine.records.wire import Command, Result

log = structlog.get_logger()


class WritingLink:
    """vLLM reads versions from disk, so the trainer must write each one out."""

    def __init__(self, trainer: Link) -> None:
        self._trainer = trainer

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        if isinstance(command, Publish):
            command = msgspec.structs.replace(command, write=True)
        return self._trainer.send(command, on_progress, user=user)


class FallbackLink:
    """Sends everything to the proxy, and the samples that vLLM declines on to a worker."""

    def __init__(self, proxy: Link, running_worker: Callable[[], Awaitable[Link]]) -> None:
        self._proxy = proxy
        self._running_worker = running_worker
        self._last_worker: Link | None = None

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        if isinstance(command, Detach) and self._last_worker:  # It holds the versions that it sampled from.
            self._last_worker.send(command, user=user)
        pending = self._proxy.send(command, on_progress, user=user)
        return _Fallback(pending, command, on_progress, user, self._worker) if isinstance(command, Sample) else pending

    async def _worker(self) -> Link:
        self._last_worker = await self._running_worker()
        return self._last_worker


class _Fallback:
    def __init__(
        self,
        pending: Pending,
        sample: Sample,
        on_progress: Callable[[Progress], None] | None,
        user: str,
        worker: Callable[[], Awaitable[Link]],
    ) -> None:
        self._pending = pending
        self._user = user
        self._cancelled = False
        self._task = asyncio.create_task(self._run(sample, on_progress, worker))
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())  # Nobody need ask for it.

    async def result(self) -> Result:
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        self._cancelled = True
        self._pending.cancel()

    async def _run(
        self, sample: Sample, on_progress: Callable[[Progress], None] | None, worker: Callable[[], Awaitable[Link]]
    ) -> Result:
        try:
            return await self._pending.result()
        except ServerError as error:
            if self._cancelled or not str(error).startswith(DECLINED):
                raise
            declined = str(error)
        log.debug("sampling in the worker", tenant=sample.tenant, cause=declined)
        try:
            link = await worker()
        except StartupError as error:
            raise ServerError(f"{declined}, and no worker could be started for it: {error}") from error
        self._pending = link.send(sample, on_progress, user=self._user)
        if self._cancelled:
            self._pending.cancel()
        return await self._pending.result()
