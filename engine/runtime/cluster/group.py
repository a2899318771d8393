"""The protocols of a cluster, which is this machine or Ray, and of the placement groups that it reserves.

A placement group is a list of bundles. A bundle is the devices for one copy of the model, on one machine.
"""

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
    """The devices for one copy of the model. It runs named child processes on their machine."""

    @property
    def host(self) -> str:
        """The address at which its processes listen."""

    @property
    def first_device(self) -> int:
        """The index of its first GPU among those that its processes see."""

    async def prepare(self) -> None:
        """Makes sure that the bundle can run processes, or raises `StartupError`. It may have changed machines."""

    async def spawn(self, name: str, module: str, request: str, env_defaults: Mapping[str, str]) -> int:
        """Starts `python -m module` with `request` on its stdin. Returns the pid, or raises `StartupError`."""

    async def launched(self, name: str) -> Launched:
        """Waits until the process is ready or has failed to start, and returns its answer."""

    async def exited(self, name: str) -> str:
        """Waits until the process ends, and returns how it did."""

    async def vitals(self, name: str) -> Vitals | None:
        """Returns the process's signs of progress, or None if it has not started or cannot be measured."""

    async def stop(self, name: str, at_once: bool = False) -> None:
        """Stops the process if there is one of that name. It never fails, and takes bounded time."""


class PlacementGroup(Protocol):
    """Reserved bundles. The loss of a bundle, or of the whole group, shows as the exit of its processes."""

    @property
    def id(self) -> str: ...

    @property
    def bundles(self) -> Sequence[DeviceBundle]: ...

    async def release(self) -> None:
        """Gives the devices back. It never fails, and takes bounded time."""


class Cluster(Protocol):
    async def demand(self) -> Demand:
        """Returns the shares of the cluster's own resources that one group takes."""

    async def reserve(self) -> PlacementGroup:
        """Returns a new group, or raises `StartupError`. If it fails or is cancelled, nothing stays reserved."""
