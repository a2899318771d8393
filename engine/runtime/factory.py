"""Joins a cluster (this machine or Ray) and a sampler (built-in or vLLM) into each model's `Placement`."""

import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import structlog

from engine.records.errors import StartupError
from engine.records.launch import TOO_LARGE, LogStyle, WorkerSettings
from engine.runtime.cluster.group import Cluster
from engine.runtime.cluster.local import LocalCluster
from engine.runtime.cluster.ray.connection import open_ray
from engine.runtime.interface import AskForTrainer, Demand, Placement, Runtime
from engine.runtime.plan import PlacementPlan, uses_gpu
from engine.runtime.runtime import BuiltinRuntime
from engine.runtime.settings import PlacementSettings
from engine.runtime.shares import divide, memory_demand, with_share_of
from engine.runtime.vllm.runtime import VllmRuntime
from engine.system.toolchain import find_vllm

log = structlog.get_logger()


class ModelToPlace(NamedTuple):
    settings: PlacementSettings
    worker: WorkerSettings
    # With the built-in sampler, this is called with the longest sequence that each runtime's memory allows.
    on_longest_sequence: Callable[[int], None] | None = None


@asynccontextmanager
async def open_placements(
    models: Sequence[ModelToPlace], *, versions_dir: Path, scratch_dir: Path, logs: LogStyle
) -> AsyncIterator[list[Placement]]:
    """Yields a placement for each model.

    It raises `StartupError` for conflicting settings, or if vLLM, the cluster or a shared disk is missing. It empties
    `scratch_dir`, so hold the data folder's lock first. Release every runtime before leaving the block.
    """
    alone = [replace(PlacementPlan.of(m.settings, m.worker, versions_dir, scratch_dir), logs=logs) for m in models]
    for model in models:
        if model.settings.sampler == "vllm" and not model.settings.ray_address:
            find_vllm(model.settings.vllm_executable)
    shutil.rmtree(scratch_dir, ignore_errors=True)
    async with AsyncExitStack() as stack:
        clusters: Sequence[Cluster] = [LocalCluster(plan) for plan in alone]
        if models[0].settings.placement == "ray":
            clusters = await stack.enter_async_context(open_ray(alone))
        yield [
            _ClusterPlacement(plan, plan_alone, cluster, model.on_longest_sequence)
            for plan, plan_alone, cluster, model in zip(divide(alone), alone, clusters, models, strict=True)
        ]


@dataclass
class _ClusterPlacement:
    plan: PlacementPlan
    plan_alone: PlacementPlan
    cluster: Cluster
    on_longest_sequence: Callable[[int], None] | None
    can_prewarm = True

    @property
    def replicas(self) -> int:
        return self.plan.worker.trainer_replicas

    async def demand(self) -> Demand:
        return {**memory_demand(self.plan, uses_gpu(self.plan.worker)), **await self.cluster.demand()}

    async def start(self, epoch: int, ask_for_trainer: AskForTrainer) -> Runtime:
        group = await self.cluster.reserve()
        runtime = (
            VllmRuntime(self.plan, epoch, group, ask_for_trainer)
            if self.plan.settings.sampler == "vllm"
            else BuiltinRuntime(self.plan, epoch, group)
        )
        try:
            await runtime.start_sampler()
            if self.on_longest_sequence and isinstance(runtime, BuiltinRuntime):
                self.on_longest_sequence(await runtime.longest_sequence())
        except BaseException as error:
            await runtime.release()
            if isinstance(error, StartupError) and TOO_LARGE in str(error):
                self._stop_dividing()
            raise
        return runtime

    def _stop_dividing(self) -> None:
        """Gives the next start the share of memory that the model would have alone.

        The model then waits for its device if others are in the way.
        """
        if self.plan.worker.memory_fraction != self.plan_alone.worker.memory_fraction:
            log.warning("too large for an equal share of its device", model=self.plan.worker.base_model)
            self.plan = with_share_of(self.plan, self.plan_alone)
