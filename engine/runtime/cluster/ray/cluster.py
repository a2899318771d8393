"""Reserves one Ray placement group per runtime. Groups belong to this process, so Ray frees them if it dies."""

import asyncio
import secrets
from collections.abc import Mapping
from pathlib import Path

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.records.errors import StartupError
from engine.runtime.cluster.ray.group import NODE_DEADLINE_S, RayGroup, cannot_run
from engine.runtime.cluster.ray.node import NodeRequirements, check_node
from engine.runtime.interface import Demand
from engine.runtime.plan import PlacementPlan


class RayCluster:
    def __init__(self, plan: PlacementPlan, bundles_of_all_models: int) -> None:
        self._plan = plan
        self._bundles_of_all_models = bundles_of_all_models
        self._requirements = NodeRequirements(
            marker=plan.scratch_dir / f"marker-{secrets.token_hex(8)}",
            model_folder=Path(plan.worker.base_model) if Path(plan.worker.base_model).is_dir() else None,
            vllm_executable=plan.settings.vllm_executable if plan.vllm_bundles else None,
        )

    async def check(self) -> None:
        """Refuses at start-up what would fail every runtime, or those that land on the wrong node."""
        try:
            self._requirements.marker.parent.mkdir(parents=True, exist_ok=True)
            self._requirements.marker.touch()
        except OSError as error:
            raise StartupError(f"{self._requirements.marker.parent} cannot be written to: {error.strerror}") from error
        resources = await anyio.to_thread.run_sync(self._bundle_resources)
        nodes = [node for node in await anyio.to_thread.run_sync(ray.nodes) if node["Alive"]]
        room = {node["NodeID"]: _bundles_in(node["Resources"], resources) for node in nodes}
        # A private Ray cannot grow, so waiting for room would not help.
        if not self._plan.settings.ray_address and sum(room.values()) < self._plan.bundles:
            raise StartupError(await anyio.to_thread.run_sync(self._no_room, resources))

        checks = [
            ray.remote(check_node)
            .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False))
            .remote(self._requirements)
            for node_id, bundles in room.items()
            if bundles
        ]
        try:
            with anyio.fail_after(NODE_DEADLINE_S):
                problems = await asyncio.gather(*checks)
        except (RayError, TimeoutError) as error:
            raise cannot_run(error) from error
        if problem := next(filter(None, problems), None):
            raise StartupError(problem)

    async def reserve(self) -> RayGroup:
        with anyio.CancelScope(shield=True):  # A group that is made must be known, or nobody would remove it.
            resources = await anyio.to_thread.run_sync(self._bundle_resources)
            group = await anyio.to_thread.run_sync(RayGroup, resources, self._plan.bundles)
        try:
            with anyio.move_on_after(self._plan.settings.ray_timeout) as waiting:
                await group.placed()
            if waiting.cancelled_caught:
                raise StartupError(await anyio.to_thread.run_sync(self._no_room, resources))
            await group.start_actors(self._requirements)  # Nodes may have joined since start-up.
        except BaseException as error:
            await group.release()
            if isinstance(error, RayError):
                raise cannot_run(error) from error
            raise
        return group

    async def demand(self) -> Demand:
        return await anyio.to_thread.run_sync(self._demand)

    def _demand(self) -> Demand:
        """Returns one group's shares of all the resources that the cluster has, or may grow to."""
        present, most = ray.cluster_resources(), _most_resources()
        return {
            f"Ray's {kind}s": count * self._plan.bundles / max(present.get(kind, 0), most.get(kind, 0), 1)
            for kind, count in self._bundle_resources().items()
        }

    def _bundle_resources(self) -> dict[str, float]:
        plan = self._plan
        total = ray.cluster_resources()
        devices = plan.worker.tensor_parallel_size
        share = (
            devices if plan.settings.ray_address else max(1, int(total.get("CPU", 0)) // self._bundles_of_all_models)
        )
        resources: dict[str, float] = {"CPU": plan.settings.ray_cpus or share}
        if plan.worker.device == "cuda" or (plan.worker.device == "auto" and (total.get("GPU") or _can_grow_gpus())):
            resources["GPU"] = plan.settings.ray_gpu_share or devices
        return resources

    def _no_room(self, resources: Mapping[str, float]) -> str:
        total, free = ray.cluster_resources(), ray.available_resources()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        asked = " and ".join(f"{count:g} {kind}" for kind, count in resources.items())
        has = " and ".join(
            f"{total.get(kind, 0):g} {kind} ({free.get(kind, 0):g} free, "
            f"at most {max(node.get(kind, 0) for node in nodes):g} on a node)"
            for kind in resources
        )
        return (
            f"the placement group does not fit: it asks for {self._plan.bundles} x ({asked} on one node), "
            f"and the Ray cluster has {has}"
        )


def _can_grow_gpus() -> bool:
    """Returns whether the autoscaler has a node type with GPUs. It starts one only for a group that asks."""
    return bool(_most_resources().get("GPU"))


def _most_resources() -> Mapping[str, int]:
    """Returns the resources that the autoscaler may grow to, or none if there is no autoscaler."""
    return ray._private.state.state.get_max_resources_from_cluster_config() or {}


def _bundles_in(node: Mapping[str, float], resources: Mapping[str, float]) -> int:
    # Ray counts resources to four decimal places.
    return min(int(round(node.get(kind, 0) / count, 4)) for kind, count in resources.items())
