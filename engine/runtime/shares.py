"""Divides each device's memory among the models. Those with no share in their settings split what the others leave."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from engine.records.launch import DEFAULT_GPU_SHARE, DEFAULT_HOST_CACHE_SHARE, DEFAULT_RAM_SHARE
from engine.runtime.interface import Demand
from engine.runtime.plan import PlacementPlan, uses_gpu, vllm_share
from engine.system.host import memory_bytes

_RAM = "RAM"
# These map whether a model is on a GPU to the share that it takes alone, and that several take together.
_ALONE = {True: DEFAULT_GPU_SHARE, False: DEFAULT_RAM_SHARE}
# The total on a GPU is lower, because each process's CUDA context comes on top of it.
_TOGETHER = {True: 0.9, False: 0.5}


def memory_demand(plan: PlacementPlan, on_gpu: bool) -> Demand:
    """Returns the share of each local device's memory that a plan takes.

    Ray gives a model whole GPUs, so those are not counted here. Nor is RAM on a cluster, whose nodes each have their
    own.
    """
    if plan.settings.ray_address or (on_gpu and plan.settings.placement == "ray"):
        return {}
    trainer = plan.worker.memory_fraction or _ALONE[on_gpu]
    sampler = vllm_share(plan.settings)
    if not on_gpu:
        return {_RAM: min(1, trainer + sampler * len(plan.vllm_bundles))}
    demand: dict[str, float] = {}
    for bundles, share in ((range(plan.worker.trainer_replicas), trainer), (plan.vllm_bundles, sampler)):
        for device in [f"GPU {index}" for bundle in bundles for index in plan.devices_of(bundle)]:
            demand[device] = demand.get(device, 0) + share
    return demand


def divide(plans: Sequence[PlacementPlan], has_gpu: bool | None = None) -> list[PlacementPlan]:
    """Returns the plans with their shares of memory scaled to fit together.

    `plans` has each model's plan as it would be alone. `has_gpu` says what `--device auto` finds.
    """
    if len(plans) == 1:
        return list(plans)
    on_gpu = [uses_gpu(p.worker) if has_gpu is None else has_gpu and p.worker.device != "cpu" for p in plans]
    demands = list(map(memory_demand, plans, on_gpu))
    models = Counter(device for demand in demands for device in demand)
    fixed = [demand for plan, demand in zip(plans, demands, strict=True) if plan.is_share_given]

    def part_of(device: str) -> float:
        whole = _TOGETHER[device != _RAM]
        taken = [demand[device] for demand in fixed if device in demand]
        dividing = models[device] - len(taken)
        left = (whole - sum(taken)) / dividing
        # If next to nothing is left, it is better to alternate on the device with the models that have a set share.
        return left if left >= whole / models[device] / 2 else whole / dividing

    divided = []
    for plan, demand, gpu in zip(plans, demands, on_gpu, strict=True):
        shared = [] if plan.is_share_given else [device for device in demand if models[device] > 1]
        scale = min((part_of(device) / demand[device] for device in shared), default=1)
        divided.append(_with_host_cache(_scaled(plan, scale, gpu) if scale < 1 else plan, len(plans)))
    return divided


def with_share_of(plan: PlacementPlan, other: PlacementPlan) -> PlacementPlan:
    worker = plan.worker.model_copy(update={"memory_fraction": other.worker.memory_fraction})
    return replace(plan, worker=worker, settings=other.settings)


def _scaled(plan: PlacementPlan, scale: float, on_gpu: bool) -> PlacementPlan:
    def scaled(share: float) -> float:
        return math.floor(round(share * scale * 1e4, 6)) / 1e4

    return replace(
        plan,
        worker=plan.worker.model_copy(
            update={"memory_fraction": scaled(plan.worker.memory_fraction or _ALONE[on_gpu])}
        ),
        settings=plan.settings.model_copy(update={"vllm_memory_fraction": scaled(vllm_share(plan.settings))}),
    )


def _with_host_cache(plan: PlacementPlan, models: int) -> PlacementPlan:
    if plan.worker.host_cache_gb is not None or plan.settings.ray_address:
        return plan
    host_cache_gb = memory_bytes() * DEFAULT_HOST_CACHE_SHARE / models / (1 << 30)
    return replace(plan, worker=plan.worker.model_copy(update={"host_cache_gb": host_cache_gb}))
