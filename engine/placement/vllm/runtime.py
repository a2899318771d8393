"""A runtime whose vLLM servers and proxy stay, while workers come and go beside them."""

from pathlib import Path

from engine.placement.group import PlacementGroup
from engine.placement.interface import AskForTrainer, Link
from engine.placement.local import LocalBundle
from engine.placement.plan import PlacementPlan
from engine.placement.processes import ProcessSpec
from engine.placement.runtime import GroupRuntime, open_trainer
from engine.placement.vllm.command import REGISTERED_PER_BATCHED, ProxyLaunch, ReplicaLaunch
from engine.placement.vllm.links import FallbackLink, WritingLink
from engine.placement.vllm.staging import stage_blank


class VllmRuntime(GroupRuntime):
    """Workers run exactly while the trainer is up. They also take the samples that vLLM declines."""

    _sampler: FallbackLink

    def __init__(self, plan: PlacementPlan, epoch: int, group: PlacementGroup, ask_for_trainer: AskForTrainer) -> None:
        super().__init__(plan, epoch, group)
        self._samplers = self._new_process_set()
        self._workers = self._new_process_set()
        self._ask_for_trainer = ask_for_trainer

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
            timeout_s=plan.settings.worker_timeout,
            logs=plan.logs,
        )
        proxy = ProcessSpec("the vLLM proxy", LocalBundle(), "engine.placement.vllm.proxy", launch)
        (self.proxy_url,) = await self._samplers.launch([proxy])
        link = await self._samplers.connect(self.proxy_url, self._secret)
        self._sampler = FallbackLink(link, self._ask_for_trainer)

    @property
    def sampler(self) -> Link:
        return self._sampler

    async def start_trainer(self) -> Link:
        try:
            link = await self._start_workers(self._workers)
            await open_trainer(link)
        except BaseException:
            await self._workers.stop()
            raise
        self._sampler.worker = link
        return WritingLink(link)

    async def stop_trainer(self) -> None:
        self._sampler.worker = None
        await self._workers.stop()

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
            logs=plan.logs,
        )
        return ProcessSpec(
            f"vLLM replica {plan.vllm_bundles.index(bundle_index)}",
            bundle,
            "engine.placement.vllm.serve",
            launch,
            beats=False,
        )
