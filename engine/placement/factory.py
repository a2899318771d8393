"""Joins a cluster (this machine or Ray) and a sampler (built-in or vLLM) into a `Placement`."""

import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from engine.logs import LogStyle
from engine.placement.group import Cluster
from engine.placement.interface import AskForTrainer, Placement, Runtime
from engine.placement.local import LocalCluster
from engine.placement.plan import PlacementPlan
from engine.placement.ray.connection import open_ray
from engine.placement.runtime import BuiltinRuntime
from engine.placement.settings import PlacementSettings
from engine.placement.vllm.command import find_vllm
from engine.placement.vllm.runtime import VllmRuntime
from engine.records.launch import WorkerSettings


@asynccontextmanager
async def open_placement(
    settings: PlacementSettings,
    worker: WorkerSettings,
    *,
    versions_dir: Path,
    scratch_dir: Path,
    logs: LogStyle,
    on_longest_sequence: Callable[[int], None] | None = None,
) -> AsyncIterator[Placement]:
    """Raises `StartupError` for what is wrong already: clashing settings, no vLLM, no cluster, no shared disk.

    It empties `scratch_dir`, so hold the data folder's lock first. Release every runtime before leaving.
    `on_longest_sequence` hears what each runtime's memory allows, unless vLLM samples.
    """
    plan = replace(PlacementPlan.of(settings, worker, versions_dir, scratch_dir), logs=logs)
    if settings.sampler == "vllm" and not settings.ray_address:
        find_vllm(settings.vllm_executable)
    shutil.rmtree(plan.scratch_dir, ignore_errors=True)
    if settings.placement == "local":
        yield _Placement(plan, LocalCluster(plan), on_longest_sequence)
    else:
        async with open_ray(plan) as cluster:
            yield _Placement(plan, cluster, on_longest_sequence)


@dataclass(frozen=True)
class _Placement:
    plan: PlacementPlan
    cluster: Cluster
    on_longest_sequence: Callable[[int], None] | None
    can_prewarm = True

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
        except BaseException:
            await runtime.release()
            raise
        return runtime
