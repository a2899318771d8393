"""Wraps a Ray placement group that has one actor in each bundle. Its bundles turn Ray's errors into ours."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine.records.errors import StartupError
from engine.records.launch import Launched
from engine.runtime.cluster.ray.node import BundleActor, NodeRequirements
from engine.runtime.processes.child import STOP_DEADLINE_S
from engine.runtime.processes.hangs import Vitals
from engine.runtime.processes.threads import in_thread

# This is long enough for a Python process to start on a busy node.
NODE_DEADLINE_S = 120
_PLACING_DEADLINE_S = 2
_REMOVE_DEADLINE_S = 10


def cannot_run(error: Exception) -> StartupError:
    return StartupError(f"a Ray node cannot run warmloop, which must be installed on each: {_cause(error)}")


def _cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or f"no answer within {NODE_DEADLINE_S} s"


class RayBundle:
    first_device = 0

    def __init__(self, actor: Any, requirements: NodeRequirements) -> None:
        self.host = ""
        self._actor = actor
        self._requirements = requirements

    async def prepare(self) -> None:
        """Asks the actor where it runs. Ray restarts one that has died, on another node if its own is gone."""
        try:
            with anyio.fail_after(NODE_DEADLINE_S):
                self.host, problem = await self._actor.describe_node.remote(self._requirements)
        except (RayError, TimeoutError) as error:
            raise StartupError(self._explain(error)) if self.host else cannot_run(error) from error
        if problem:
            raise StartupError(problem)

    async def spawn(self, name: str, module: str, request: str, env_defaults: Mapping[str, str]) -> int:
        try:
            return int(await self._actor.spawn.remote(name, module, request, env_defaults))
        except RayError as error:
            raise StartupError(self._explain(error)) from error

    async def launched(self, name: str) -> Launched:
        try:
            launched: Launched = await self._actor.launched.remote(name)
        except RayError as error:
            return Launched(error=self._explain(error))
        return launched

    async def exited(self, name: str) -> str:
        try:
            return f"{await self._actor.exited.remote(name)} on {self.host}"
        except RayError as error:
            return self._explain(error)

    async def vitals(self, name: str) -> Vitals | None:
        vitals: Vitals | None = None
        with suppress(RayError):
            vitals = await self._actor.vitals.remote(name)
        return vitals

    async def stop(self, name: str, at_once: bool = False) -> None:
        with anyio.move_on_after(2 * STOP_DEADLINE_S, shield=True), suppress(RayError):
            await self._actor.stop.remote(name, at_once)

    def _explain(self, error: Exception) -> str:
        return f"the Ray actor on {self.host} failed: {_cause(error)}"


class RayGroup:
    def __init__(self, resources: Mapping[str, float], count: int) -> None:
        """Registers the group with Ray, and blocks meanwhile."""
        self._bundle_resources = resources
        self._group = ray.util.placement_group([dict(resources) for _ in range(count)], strategy="PACK")
        self.id: str = self._group.id.hex()
        self.bundles: list[RayBundle] = []

    async def placed(self) -> None:
        await self._group.ready()

    async def start_actors(self, requirements: NodeRequirements) -> None:
        """Starts the actors, and raises `StartupError` if one's node lacks something."""
        self.bundles = [RayBundle(each, requirements) for each in await anyio.to_thread.run_sync(self._create_actors)]
        await asyncio.gather(*(bundle.prepare() for bundle in self.bundles))

    async def release(self) -> None:
        # A cluster that does not answer frees the group when this process leaves it.
        with anyio.move_on_after(_REMOVE_DEADLINE_S, shield=True), suppress(RayError):
            await asyncio.wrap_future(in_thread(self._remove))

    def _remove(self) -> None:
        # A group that is removed while Ray places it can keep its resources for good (seen in Ray 2.61).
        with suppress(Exception):  # Ray raises that bare class if someone else has removed the group.
            self._group.wait(_PLACING_DEADLINE_S)
        ray.util.remove_placement_group(self._group)

    def _create_actors(self) -> list[Any]:
        actor_class = ray.remote(BundleActor)
        return [
            actor_class.options(
                num_cpus=self._bundle_resources["CPU"],
                num_gpus=self._bundle_resources.get("GPU", 0),
                max_restarts=-1,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            ).remote()
            for index in range(self._group.bundle_count)
        ]
