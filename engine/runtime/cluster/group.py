"""A placement group is a list of bundles. A bundle is the devices for one copy of the model, on one machine."""

import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from engine.records.launch import Launched
from engine.runtime.interface import Demand
from engine.runtime.processes.hangs import Vitals

LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Left to themselves, gloo and NCCL listen on the machine's outward address.
COLLECTIVES_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE}


class DeviceBundle(Protocol):
    """Runs `Child` processes, by name, on its machine."""

    @property
    def host(self) -> str:
        """Where its processes listen."""

    @property
    def first_device(self) -> int:
        """Among the GPUs that its processes see."""

    async def spawn(self, name: str, module: str, request: str, env_defaults: Mapping[str, str]) -> int:
        """Returns the pid, or raises `StartupError`."""

    async def launched(self, name: str) -> Launched: ...

    async def exited(self, name: str) -> str: ...

    async def vitals(self, name: str) -> Vitals | None:
        """Never fails: None if there is no such process yet, or its machine cannot tell."""

    async def stop(self, name: str, at_once: bool = False) -> None:
        """Never fails, and takes bounded time. An unknown name is fine."""


class PlacementGroup(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def bundles(self) -> Sequence[DeviceBundle]: ...

    async def lost(self) -> str: ...

    async def release(self) -> None:
        """Never fails, and takes bounded time."""


class Cluster(Protocol):
    async def demand(self) -> Demand:
        """What one group takes of the cluster's own resources."""

    async def reserve(self) -> PlacementGroup:
        """Raises `StartupError`. Failed or cancelled, it leaves nothing reserved."""
