"""Treats this machine as a cluster. Nothing is really reserved: the bundles take the model's GPUs in order."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine.records.errors import StartupError
from engine.records.launch import Launched
from engine.runtime.cluster.group import LOOPBACK
from engine.runtime.interface import Demand
from engine.runtime.plan import PlacementPlan
from engine.runtime.processes.child import Child
from engine.runtime.processes.hangs import Vitals


class LocalBundle:
    host = LOOPBACK

    def __init__(self, first_device: int = 0) -> None:
        self.first_device = first_device
        self._children: dict[str, Child] = {}

    async def prepare(self) -> None:
        pass

    async def spawn(self, name: str, module: str, request: str, env_defaults: Mapping[str, str]) -> int:
        assert name not in self._children
        try:
            self._children[name] = Child(name, module, request, env_defaults)
        except OSError as error:
            raise StartupError(f"{name} cannot be started: {error}") from error
        return self._children[name].pid

    async def launched(self, name: str) -> Launched:
        return await self._children[name].launched()

    async def exited(self, name: str) -> str:
        return await self._children[name].exited()

    async def vitals(self, name: str) -> Vitals | None:
        return await self._children[name].vitals() if name in self._children else None

    async def stop(self, name: str, at_once: bool = False) -> None:
        if child := self._children.get(name):
            await child.stop(at_once)
            self._children.pop(name, None)


@dataclass(frozen=True)
class LocalGroup:
    bundles: Sequence[LocalBundle]
    id: str = field(default_factory=lambda: f"local-{secrets.token_hex(8)}")

    async def release(self) -> None:
        pass


@dataclass(frozen=True)
class LocalCluster:
    plan: PlacementPlan

    async def reserve(self) -> LocalGroup:
        return LocalGroup([LocalBundle(self.plan.devices_of(index)[0]) for index in range(self.plan.bundles)])

    async def demand(self) -> Demand:
        return {}
