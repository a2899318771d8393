"""A background thread on which users take turns, so that one's backlog does not hold up another's first task."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, TypeVar

T = TypeVar("T")


class FairThread:
    def __init__(self, name: str) -> None:
        self._thread, self._lock = ThreadPoolExecutor(1, name), Lock()
        self._tasks: dict[str, deque[tuple[Callable[[], Any], Future[Any]]]] = {}  # by user, longest waiting first

    def submit(self, user: str, task: Callable[[], T]) -> Future[T]:
        """One user's tasks run in order."""
        future: Future[T] = Future()
        with self._lock:
            self._tasks.setdefault(user, deque()).append((task, future))
        self._thread.submit(self._run_next)
        return future

    def drain(self) -> None:
        self._thread.submit(int).result()

    def _run_next(self) -> None:
        with self._lock:
            tasks = self._tasks.pop(user := next(iter(self._tasks)))
            task, future = tasks.popleft()
            self._tasks |= {user: tasks} if tasks else {}
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
