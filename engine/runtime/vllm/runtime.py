"""A runtime whose vLLM servers and proxy stay, while workers come and go beside them."""

from collections.abc import Sequence
from pathlib import Path

import structlog

from engine.adapters.serve.family import Family, read_model_config
from engine.records.wire import OpenTrainer
from engine.runtime.cluster.group import PlacementGroup
from engine.runtime.cluster.local import LocalBundle
from engine.runtime.interface import AskForTrainer, Link
from engine.runtime.plan import PlacementPlan
from engine.runtime.process_set import ProcessSet, ProcessSpec
from engine.runtime.runtime import GroupRuntime
from engine.runtime.vllm.command import ProxyLaunch, ReplicaLaunch
from engine.runtime.vllm.links import FallbackLink, WritingLink
from engine.runtime.vllm.slots import VllmSlots
from engine.runtime.vllm.staging import write_adapter

log = structlog.get_logger()


class VllmRuntime(GroupRuntime):
    """A runtime that samples with vLLM. Its workers run only while the trainer is up.

    The workers also take the samples that vLLM declines.
    """

    _sampler: FallbackLink

    def __init__(self, plan: PlacementPlan, epoch: int, group: PlacementGroup, ask_for_trainer: AskForTrainer) -> None:
        super().__init__(plan, epoch, group)
        self._samplers = ProcessSet(self._report_loss, plan.settings.worker_timeout)
        self._process_sets.insert(0, self._samplers)
        self._ask_for_trainer = ask_for_trainer

    async def start_sampler(self) -> None:
        plan = self._plan
        source, revision = plan.worker.base_model, plan.worker.revision
        slots = VllmSlots.of(plan.settings, plan.worker, read_model_config(source, revision))
        blank_adapter = self._new_folder()
        log.info("vLLM's adapter slots", adapters=slots.adapters, rank=slots.rank)
        write_adapter(blank_adapter, value=0)
        urls = await self._samplers.launch(
            [self._replica(bundle, slots, blank_adapter) for bundle in plan.vllm_bundles]
        )
        launch = ProxyLaunch(
            epoch=self.epoch,
            secret=self._secret,
            replica_urls=urls,
            folder=self._new_folder(),
            family=Family.of(source, revision),
            registered_versions=slots.registered,
            # With random weights vLLM gives every token the same logprob, so the check would fail.
            checks_adapters=not plan.worker.random_weights,
            timeout_s=plan.settings.worker_timeout,
            logs=plan.logs,
        )
        proxy = ProcessSpec("the vLLM proxy", LocalBundle(), "engine.runtime.vllm.proxy", launch)
        (self.proxy_url,) = await self._samplers.launch([proxy])
        link = await self._samplers.connect(self.proxy_url, self._secret)
        self._sampler = FallbackLink(link, self._ask_for_trainer)

    @property
    def sampler(self) -> Link:
        return self._sampler

    @property
    def inspectable(self) -> Sequence[Link]:
        return [self._sampler]

    async def start_trainer(self) -> Sequence[Link]:
        await self._start_workers()
        try:
            await self._open_trainer()
        except BaseException:
            await self._stop_workers()
            raise
        self._sampler.worker = self._router
        return [WritingLink(home) for home in self._homes]

    async def stop_trainer(self) -> None:
        self._sampler.worker = None
        await self._stop_workers()

    def _trainer_command(self) -> OpenTrainer:
        return OpenTrainer()

    def _report_loss(self, reason: str) -> None:
        if not self._loss.done():
            self._loss.set_result(reason)
        for processes in self._process_sets:
            processes.disconnect(reason)

    def _replica(self, bundle_index: int, slots: VllmSlots, blank_adapter: Path) -> ProcessSpec:
        plan = self._plan
        bundle = self._group.bundles[bundle_index]
        launch = ReplicaLaunch(
            settings=plan.settings,
            worker=plan.worker,
            secret=self._secret,
            host=bundle.host,
            first_device=bundle.first_device,
            blank_adapter=blank_adapter,
            slots=slots,
            logs=plan.logs,
        )
        return ProcessSpec(
            f"vLLM replica {plan.vllm_bundles.index(bundle_index)}",
            bundle,
            "engine.runtime.vllm.serve",
            launch,
            is_polled=True,
        )
