"""Processes that start, fail and stop together, with the link to the one that takes calls."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

import anyio
from pydantic import BaseModel

from engine.placement.group import DeviceBundle
from engine.placement.link import TcpLink
from engine.records.errors import StartupError

# A process's socket closes just before its exit is known, and the exit is what explains the loss.
_EXIT_FOLLOWS_WITHIN_S = 0.5


@dataclass(frozen=True)
class ProcessSpec:
    name: str
    bundle: DeviceBundle
    module: str
    request: BaseModel
    env_defaults: Mapping[str, str] = field(default_factory=dict)
    listens: bool = True


class ProcessSet:
    """Once connected, it tells `on_loss` of anything that ends unasked. Its owner always calls `stop`."""

    def __init__(self, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._specs: list[ProcessSpec] = []
        self._watchers: list[asyncio.Task[str]] = []
        self._link: TcpLink | None = None
        self.pids: tuple[int, ...] = ()

    async def launch(self, specs: list[ProcessSpec]) -> list[str]:
        """Start them all at once, and return the URLs of those that listen. The first failure ends the wait."""
        for spec in specs:
            self._specs.append(spec)
            request = spec.request.model_dump_json()
            self.pids += (await spec.bundle.spawn(spec.name, spec.module, request, spec.env_defaults),)

        answers = [asyncio.create_task(spec.bundle.launched(spec.name)) for spec in specs]
        needed = [answer for answer, spec in zip(answers, specs, strict=True) if spec.listens]
        try:
            for answer in asyncio.as_completed(answers):
                if error := (await answer).error:
                    raise StartupError(error)
                if all(each.done() and each.result().url for each in needed):
                    break
        finally:
            for task in answers:
                task.cancel()
        return [str(answer.result().url) for answer in needed]

    async def connect(self, url: str, secret: str) -> TcpLink:
        self._link = await TcpLink.connect(url, secret)
        self._watch(_disconnected(self._link))
        for spec in self._specs:
            self._watch(spec.bundle.exited(spec.name))
        return self._link

    def disconnect(self, reason: str) -> None:
        """Stop watching, and fail every call. A peer on a lost machine would never close the connection itself."""
        for watcher in self._watchers:
            watcher.cancel()
        if self._link:
            self._link.close(reason)

    async def stop(self) -> None:
        self.disconnect("the worker was stopped")
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as stops:
                for spec in self._specs:
                    stops.start_soon(spec.bundle.stop, spec.name)
        self._specs, self.pids = [], ()

    def _watch(self, ending: Coroutine[Any, Any, str]) -> None:
        def report(watcher: asyncio.Task[str]) -> None:
            if not watcher.cancelled():
                self._on_loss(watcher.result())

        self._watchers.append(asyncio.create_task(ending))
        self._watchers[-1].add_done_callback(report)


async def _disconnected(link: TcpLink) -> str:
    reason = await link.closed()
    await anyio.sleep(_EXIT_FOLLOWS_WITHIN_S)
    return reason
