"""Runs processes that start, fail and stop together, and holds the link to the one that takes commands."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

import anyio
from pydantic import BaseModel

from engine.records.errors import StartupError
from engine.runtime.cluster.group import DeviceBundle
from engine.runtime.processes.hangs import CHECKS_PER_TIMEOUT, HangDetector, Vitals
from engine.runtime.processes.link import TcpLink

# A process's socket closes just before its exit is known, and the exit is what explains the loss.
_EXIT_FOLLOWS_WITHIN_S = 0.5


@dataclass(frozen=True)
class ProcessSpec:
    """How to start one process: `python -m module` on a bundle's machine, with `request` on its stdin."""

    name: str
    bundle: DeviceBundle
    module: str
    request: BaseModel
    env_defaults: Mapping[str, str] = field(default_factory=dict)
    listens: bool = True
    # A process that is polled reads and writes all the time, so after its start that is no sign of progress.
    is_polled: bool = False


class ProcessSet:
    """Processes that are useful only together.

    Once connected, it calls `on_loss` if one of them exits or they hang. Its owner must always call `stop`.
    """

    def __init__(self, on_loss: Callable[[str], None], timeout_s: float) -> None:
        self._on_loss = on_loss
        self._timeout_s = timeout_s
        self._specs: list[ProcessSpec] = []
        self._watchers: list[asyncio.Task[str]] = []
        self._link: TcpLink | None = None
        self._hangs = False
        self.pids: tuple[int, ...] = ()

    async def launch(self, specs: list[ProcessSpec]) -> list[str]:
        """Starts the processes together, and returns the URLs of those that listen. The first failure raises."""
        launching = asyncio.create_task(self._launch(specs))
        hanging = asyncio.create_task(self._hung([*self._specs, *specs], starting=True))
        try:
            await asyncio.wait([launching, hanging], return_when=asyncio.FIRST_COMPLETED)
            if not launching.done():
                raise StartupError(hanging.result())
            return launching.result()
        finally:
            launching.cancel()
            hanging.cancel()

    async def _launch(self, specs: list[ProcessSpec]) -> list[str]:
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
        self._watch(self._hung(self._specs, starting=False))
        for spec in self._specs:
            self._watch(spec.bundle.exited(spec.name))
        return self._link

    def disconnect(self, reason: str) -> None:
        """Stops watching, and fails every call. A peer on a lost machine would never close the connection."""
        for watcher in self._watchers:
            watcher.cancel()
        self._watchers = []
        if self._link:
            self._link.close(reason)

    async def stop(self) -> None:
        self.disconnect("the worker was stopped")
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as stops:
                for spec in self._specs:
                    stops.start_soon(spec.bundle.stop, spec.name, self._hangs)
        self._specs = []
        self.pids = ()
        self._hangs = False

    async def _hung(self, specs: list[ProcessSpec], *, starting: bool) -> str:
        """Waits until none of the processes makes progress, and returns a message that says so."""
        gap_s = self._timeout_s / CHECKS_PER_TIMEOUT
        detector = HangDetector(self._timeout_s, len(specs))
        while not self._hangs:
            await anyio.sleep(gap_s)
            readings = await asyncio.gather(*(_vitals(spec, gap_s, starting) for spec in specs))
            self._hangs = detector.is_hung(readings, starting=starting)
        names = ", ".join(spec.name for spec in specs)
        when = " while starting" if starting else ""
        return f"{names} made no progress for {self._timeout_s:g} s{when} (--worker-timeout)"

    def _watch(self, ending: Coroutine[Any, Any, str]) -> None:
        def report(watcher: asyncio.Task[str]) -> None:
            if not watcher.cancelled():
                self._on_loss(watcher.result())

        self._watchers.append(asyncio.create_task(ending))
        self._watchers[-1].add_done_callback(report)


async def _vitals(spec: ProcessSpec, within_s: float, starting: bool) -> Vitals | None:
    with anyio.move_on_after(within_s):
        vitals = await spec.bundle.vitals(spec.name)
        return vitals._replace(io_bytes=0) if vitals and spec.is_polled and not starting else vitals
    return None


async def _disconnected(link: TcpLink) -> str:
    reason = await link.closed()
    await anyio.sleep(_EXIT_FOLLOWS_WITHIN_S)
    return reason
