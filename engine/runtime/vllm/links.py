"""The two links of a runtime that samples with vLLM."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import structlog

from engine.records.errors import ServerError, WorkerLostError
from engine.records.sampling import Progress, Sample
from engine.records.training import Detach, Publish
from engine.records.wire import Command, Result
from engine.runtime.interface import AskForTrainer, Link, Pending
from engine.runtime.vllm.completions import DECLINED, REFUSED_ADAPTER

log = structlog.get_logger()


class WritingLink:
    """A link to the trainer that has every published version written to disk, where vLLM reads it."""

    def __init__(self, trainer: Link) -> None:
        self._trainer = trainer

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        if isinstance(command, Publish):
            command = msgspec.structs.replace(command, write=True)
        return self._trainer.send(command, on_progress, user=user)


class FallbackLink:
    """A link that sends everything to the proxy, and passes the samples that vLLM declines on to a worker."""

    def __init__(self, proxy: Link, ask_for_trainer: AskForTrainer) -> None:
        self._proxy = proxy
        self._ask_for_trainer = ask_for_trainer
        self._asking: asyncio.Future[None] | None = None
        # These are the kinds of cause that have been logged for each tenant.
        self._reported: defaultdict[str, set[str]] = defaultdict(set)
        # The runtime sets this while the trainer is up.
        self.worker: Link | None = None

    def send(
        self, command: Command, on_progress: Callable[[Progress], None] | None = None, *, user: str = ""
    ) -> Pending:
        if isinstance(command, Detach):
            self._reported.pop(command.tenant, None)
            # The worker holds the versions that it has sampled from.
            if self.worker:
                self.worker.send(command, user=user)
        pending = self._proxy.send(command, on_progress, user=user)
        return (
            _Fallback(pending, command, on_progress, user, partial(self._fall_back, command, user))
            if isinstance(command, Sample)
            else pending
        )

    def _report(self, sample: Sample, user: str, declined: str) -> None:
        """Warns of a declined sample, once for each tenant and kind of cause.

        Otherwise the trainer might sample a whole run unnoticed, while vLLM's GPUs stand idle.
        """
        kind = declined.removeprefix(DECLINED).partition(":")[0]
        reported = self._reported[sample.tenant]
        if kind not in reported:
            reported.add(kind)
            if kind == REFUSED_ADAPTER and sample.version and sample.version.spec.train_unembed:
                declined += "; for many models it takes only runs that are created with train_unembed=False"
            log.warning("the trainer samples in vLLM's place", tenant=sample.tenant, user=user, cause=declined)

    async def _fall_back(self, sample: Sample, user: str, declined: str) -> Link:
        self._report(sample, user, declined)
        if self.worker is None:
            if self._asking is None or self._asking.done():  # All samples that wait share one request.
                self._asking = asyncio.ensure_future(self._ask_for_trainer())
            await asyncio.shield(self._asking)
        if self.worker is None:
            raise WorkerLostError("the trainer has stopped")
        return self.worker


class _Fallback:
    """A pending sample that goes on to a worker if vLLM declines it."""

    def __init__(
        self,
        pending: Pending,
        sample: Sample,
        on_progress: Callable[[Progress], None] | None,
        user: str,
        worker: Callable[[str], Awaitable[Link]],
    ) -> None:
        self._pending = pending
        self._user = user
        self._cancelled = False
        self._task = asyncio.create_task(self._run(sample, on_progress, worker))
        # Reading the exception keeps asyncio from warning if nobody awaits the result.
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    @property
    def device_s(self) -> float:
        return self._pending.device_s

    @property
    def is_lost(self) -> bool:
        return self._pending.is_lost

    async def result(self) -> Result:
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        self._cancelled = True
        self._pending.cancel()

    async def _run(
        self, sample: Sample, on_progress: Callable[[Progress], None] | None, worker: Callable[[str], Awaitable[Link]]
    ) -> Result:
        try:
            return await self._pending.result()
        except ServerError as error:
            if self._cancelled or not str(error).startswith(DECLINED):
                raise
            declined = str(error)
        try:
            link = await worker(declined)
        except ServerError as error:
            raise ServerError(f"{declined}, and no worker could be started for it: {error}") from error
        self._pending = link.send(sample, on_progress, user=self._user)
        if self._cancelled:
            self._pending.cancel()
        return await self._pending.result()
