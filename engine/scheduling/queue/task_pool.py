"""Runs coroutines in a task group, on tasks that are used again. Starting one takes a tenth of a sample's CPU time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from anyio.abc import TaskGroup

_Work: TypeAlias = Callable[[], Awaitable[None]]

_MOST_IDLE = 1024


class TaskPool:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._idle: list[asyncio.Future[_Work]] = []

    def start_soon(self, work: _Work) -> None:
        if self._idle and not (idle := self._idle.pop()).cancelled():
            idle.set_result(work)
        else:
            self._tasks.start_soon(self._serve, [work])

    async def _serve(self, next_work: list[_Work]) -> None:
        """Work is popped from a list, so that an idle task keeps none of its arguments alive."""
        while True:
            await next_work.pop()()
            if len(self._idle) >= _MOST_IDLE:
                return
            self._idle.append(asyncio.get_running_loop().create_future())
            next_work.append(await self._idle[-1])
