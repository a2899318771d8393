"""Tracks the versions that are registered with one vLLM server. None is unregistered while it is in use.

No name or path is used twice, because vLLM keys its prefix cache by those and not by the weights.
"""

import os
import secrets
import shutil
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import anyio

from engine.adapters.serve.family import Family
from engine.records.errors import Failure, WarmloopError
from engine.records.weights import Version, versions_folder
from engine.records.wire import Ok
from engine.runtime.vllm.client import VllmClient
from engine.runtime.vllm.staging import stage


@dataclass(eq=False)
class _Registration:
    version: Version
    name: str
    # This is how registering ended. A refusal is kept, so that later samples do not try again.
    outcome: Ok | Failure | None = None
    users: int = 0
    # These tenants have sampled from the version.
    tenants: set[str] = field(default_factory=set)
    registering: anyio.Lock = field(default_factory=anyio.Lock)


class Registry:
    def __init__(self, client: VllmClient, family: Family, folder: Path, capacity: int) -> None:
        self._family = family
        self._client = client
        self._folder = folder
        self._capacity = capacity
        # The keys are version ids, with the least recently used first.
        self._entries: OrderedDict[str, _Registration] = OrderedDict()

    @property
    def versions(self) -> set[str]:
        return {version for version, entry in self._entries.items() if not isinstance(entry.outcome, Failure)}

    @asynccontextmanager
    async def use(self, version: Version, tenant: str) -> AsyncIterator[str]:
        """Keeps a version registered during the block, and yields the model name to ask vLLM for."""
        entry = self._entries.get(version.id)
        if not entry:
            name = f"{quote(version.id, safe='')[-100:]}-{secrets.token_hex(8)}"
            entry = self._entries[version.id] = _Registration(version, name)
        self._entries.move_to_end(version.id)
        with suppress(OSError):
            os.utime(version.folder)  # Workers prune the folders that were used longest ago.
        entry.tenants.add(tenant)
        entry.users += 1
        try:
            async with entry.registering:
                entry.outcome = entry.outcome or await self._register(entry)
            if isinstance(entry.outcome, Failure):
                raise entry.outcome.error()
            yield entry.name
        finally:
            entry.users -= 1
            if not entry.users and self._entries.get(version.id) is not entry:  # It was dropped while in use.
                await self._unregister(entry)
            idle = [each for each in self._entries.values() if not each.users]
            await self._drop(idle[: max(0, len(self._entries) - self._capacity)])

    async def detach(self, tenant: str) -> None:
        """Drops the versions that the tenant published, and those that only it sampled from."""
        for entry in self._entries.values():
            entry.tenants.discard(tenant)
        own = versions_folder(tenant)
        entries = self._entries.values()
        await self._drop([each for each in entries if not each.tenants or Path(each.version.folder).parent.name == own])

    async def _register(self, entry: _Registration) -> Ok | Failure:
        # If this were cancelled, we would not know whether vLLM has the name.
        with anyio.CancelScope(shield=True):
            try:
                folder = self._folder / entry.name
                stacks_experts = await anyio.to_thread.run_sync(stage, entry.version, self._family, folder)
                await self._client.register(entry.name, folder, stacks_experts)
            except WarmloopError as error:
                return Failure.of(error)
        return Ok()

    async def _drop(self, entries: list[_Registration]) -> None:
        for entry in entries:
            del self._entries[entry.version.id]
        for entry in [each for each in entries if not each.users]:
            await self._unregister(entry)

    async def _unregister(self, entry: _Registration) -> None:
        with anyio.CancelScope(shield=True):
            if isinstance(entry.outcome, Ok):
                await self._client.unregister(entry.name)
            await anyio.to_thread.run_sync(lambda: shutil.rmtree(self._folder / entry.name, ignore_errors=True))
