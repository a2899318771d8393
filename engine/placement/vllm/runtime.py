"""A runtime whose vLLM servers and proxy stay, while workers come and go beside them."""

from pathlib import Path

import anyio

from engine.placement.group import PlacementGroup
from engine.placement.interface import Link
from engine.placement.local import LocalBundle
from engine.placement.plan import PlacementPlan
from engine.placement.processes import ProcessSpec
from engine.placement.runtime import GroupRuntime, open_trainer
from engine.placement.vllm.command import REGISTERED_PER_BATCHED, ProxyLaunch, ReplicaLaunch
from engine.placement.vllm.links import FallbackLink, WritingLink
from engine.placement.vllm.staging import stage_blank
from engine.records.errors import StartupError, WorkerLostError


class VllmRuntime(GroupRuntime):
    """Workers start for training, or for the first sample that vLLM declines, and stop with the trainer."""

    _sampler: Link

    def __init__(self, plan: PlacementPlan, epoch: int, group: PlacementGroup) -> None:
        super().__init__(plan, epoch, group)
        self._samplers = self._new_process_set()
        self._workers = self._new_process_set()
        self._worker_link: Link | None = None
        self._changing_workers = anyio.Lock()
        self._starting = anyio.CancelScope()
        self._failure: StartupError | None = None
        self._released = False

    async def start_sampler(self) -> None:
        plan = self._plan
        blank_adapter = self._new_folder()
        stage_blank(blank_adapter)
        urls = await self._samplers.launch([self._replica(bundle, blank_adapter) for bundle in plan.vllm_bundles])
        launch = ProxyLaunch(
            epoch=self.epoch,
            secret=self._secret,
            replica_urls=urls,
            folder=self._new_folder(),
            registered_versions=plan.settings.vllm_max_adapters * REGISTERED_PER_BATCHED,
        )
        proxy = ProcessSpec("the vLLM proxy", LocalBundle(), "engine.placement.vllm.proxy", launch)
        (self.proxy_url,) = await self._samplers.launch([proxy])
        link = await self._samplers.connect(self.proxy_url, self._secret)
        self._sampler = FallbackLink(link, self._running_workers)

    @property
    def sampler(self) -> Link:
        return self._sampler

    async def start_trainer(self) -> Link:
        try:
            link = await self._running_workers()
        except WorkerLostError as error:
            raise StartupError(str(error)) from error
        await open_trainer(link)
        return WritingLink(link)

    async def stop_trainer(self) -> None:
        async with self._changing_workers:
            self._worker_link = None
            await self._workers.stop()

    async def release(self) -> None:
        self._released = True
        self._starting.cancel()
        with anyio.CancelScope(shield=True):
            async with self._changing_workers:
                await super().release()

    async def _running_workers(self) -> Link:
        earlier_failure = self._failure
        async with self._changing_workers:
            if self._failure and self._failure is not earlier_failure:  # All who waited share one attempt.
                raise self._failure
            if not self._worker_link and not self._released:
                with anyio.CancelScope() as self._starting:
                    try:
                        self._worker_link = await self._start_workers(self._workers)
                    except BaseException as error:
                        self._failure = error if isinstance(error, StartupError) else None
                        await self._workers.stop()
                        raise
            if not self._worker_link:
                raise WorkerLostError("the runtime was released")
            return self._worker_link

    def _replica(self, bundle_index: int, blank_adapter: Path) -> ProcessSpec:
        plan = self._plan
        bundle = self._group.bundles[bundle_index]
        launch = ReplicaLaunch(
            settings=plan.settings,
            worker=plan.worker,
            secret=self._secret,
            host=bundle.host,
            first_device=bundle.first_device,
            blank_adapter=blank_adapter,
        )
        return ProcessSpec(
            f"vLLM replica {plan.vllm_bundles.index(bundle_index)}", bundle, "engine.placement.vllm.serve", launch
        )
